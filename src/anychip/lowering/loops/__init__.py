"""Our own code generator for whatever no kernel takes.

IREE groups ops into dispatches well. Its code for them, outside the CPU, is often missing or wrong when sizes are
dynamic: it races on shared memory, exceeds a device's limits, or does not compile. So between IREE's two halves, each
dispatch is rewritten here as loops simple enough to be right on every device.
"""

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir, passmanager

from anychip.errors import CompileError
from anychip.lowering.loops.code import Unsupported
from anychip.lowering.loops.dispatch import Dispatch
from anychip.lowering.loops.ordered import SCAN, SCATTER, Ordered
from anychip.lowering.loops.reductions import is_product
from anychip.progress import log
from anychip.targets.target import Loops

PHASE = "executable-sources"
_TO_GENERICS = "builtin.module(func.func({}))".format(
    "iree-codegen-decompose-softmax,convert-elementwise-to-linalg,linalg-generalize-named-ops,cse"
)


def rewrite_dispatches(source: str, style: Loops) -> str:
    """`source` is a module at the end of IREE's phase `PHASE`, and so is the result."""
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.parse(source)
        for executable in [op for op in _children(module.operation) if op.name == "hal.executable"]:
            try:
                text = _as_loops(executable, style)
            except Unsupported as reason:
                log.debug("IREE generates %s: %s", executable.attributes["sym_name"], reason)
                continue
            except Exception as error:  # IREE's own code might be silently wrong, so this must not pass
                name = executable.attributes["sym_name"]
                raise CompileError(
                    f"Generating loops for {name} failed: {error!r}\nThis is a bug in anychip."
                ) from error
            holder = ir.Module.parse(text)
            (replacement,) = _children(holder.operation)
            replacement.walk(lambda op, location=executable.location: _locate(op, location))
            replacement.move_before(executable)
            executable.erase()
        return str(module.operation.get_asm(enable_debug_info=True))


def _children(op: Any) -> Iterator[Any]:
    return (child.operation for child in op.regions[0].blocks[0].operations)


def _locate(op: Any, location: Any) -> Any:
    op.location = location
    return ir.WalkResult.ADVANCE


def _as_loops(executable: Any, style: Loops) -> str:
    (variant,) = (op for op in _children(executable) if op.name == "hal.executable.variant")
    parts = {op.name: op for op in _children(variant)}
    if "builtin.module" not in parts:
        raise Unsupported("a kernel of ours")
    scratch = parts["builtin.module"].clone(False)  # IREE gets the original back if we cannot do it
    passmanager.PassManager.parse(_TO_GENERICS).run(scratch)
    function, *others = _children(scratch)
    if others:
        raise Unsupported("several functions")
    if style.takes != "all" and any(op.name == "linalg.generic" and is_product(op) for op in _children(function)):
        raise Unsupported("a product")
    ordered = style.threads > 1 and any(op.name in (SCAN, SCATTER) for op in _children(function))
    dispatch, export = (Ordered if ordered else Dispatch)(function, style), parts["hal.executable.export"]
    workload = len(export.regions[0].blocks[0].arguments) - 1
    return f"""hal.executable private @{executable.attributes["sym_name"]} {{
      hal.executable.variant public @{variant.attributes["sym_name"]} target({variant.attributes["target"]}) {{
        hal.executable.export public @{export.attributes["sym_name"]} ordinal(0) layout({export.attributes["layout"]})
            count(%device: !hal.device{"".join(f", %w{n}: index" for n in range(workload))}) -> (index, index, index) {{
          {dispatch.count()}
        }}
        builtin.module {{ {dispatch.function()} }}
      }}
    }}"""

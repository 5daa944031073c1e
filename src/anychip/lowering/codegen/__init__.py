"""Our own code generator for whatever no kernel takes.

IREE groups ops into dispatches well. Its code for them, outside the CPU, is often missing or wrong when sizes are
dynamic: it races on shared memory, exceeds a device's limits, or does not compile. So between IREE's two halves, each
dispatch is rewritten here as loops simple enough to be right on every device.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from iree.compiler import ir, passmanager

from anychip.core.target import Loops
from anychip.errors import CompileError
from anychip.kernels.launch import Launch, ShaderCode
from anychip.lowering.codegen.code import Code, Unsupported
from anychip.lowering.codegen.dispatch import Dispatch
from anychip.lowering.codegen.elements import reduced_loops
from anychip.lowering.codegen.index_limits import check_sizes, extent_check
from anychip.lowering.codegen.reductions import is_product
from anychip.lowering.codegen.scan_scatter import SCAN, SCATTER, ScanScatter
from anychip.lowering.codegen.sums import is_long_scan, long_sums, multiplies_matrices, terms
from anychip.lowering.codegen.trip_counts import call_before_dispatches, count_trips, counter, shader_counter
from anychip.lowering.codegen.widening import widen
from anychip.support.progress import log

PHASE = "executable-sources"
_TO_GENERICS = "builtin.module(func.func({}))".format(
    "iree-codegen-decompose-softmax,convert-elementwise-to-linalg,linalg-generalize-named-ops,cse"
)
_MAX_TILED = 32768  # inner axis of a product of matrices that IREE's tiles add up on a GPU, as cuBLAS's do


def rewrite_dispatches(module: Any, style: Loops, kernels: Mapping[str, Launch]) -> None:
    """Replace the dispatches that our own loops take. `module` is at the end of IREE's phase `PHASE`."""
    counters: dict[str, str] = {}
    checks: dict[str, str] = {}
    for executable in [op for op in _children(module.operation) if op.name == "hal.executable"]:
        name = executable.attributes["sym_name"].value
        if (kernel := kernels.get(name)) and isinstance(kernel.code, ShaderCode):
            counters[name] = shader_counter(kernel.code.steps, kernel.sizes)
            continue
        try:
            text, steps, check = _as_loops(executable, style)
            holder = ir.Module.parse(text)
        except Unsupported as reason:
            log.debug("IREE generates %s: %s", name, reason)
            continue
        except CompileError:
            raise
        except Exception as error:  # IREE's own code might be silently wrong, so this must not pass
            raise CompileError(f"Generating loops for {name} failed: {error!r}\nThis is a bug in anychip.") from error
        (replacement,) = _children(holder.operation)
        replacement.walk(lambda op, location=executable.location: _locate(op, location))
        replacement.move_before(executable)
        executable.erase()
        counters |= {name: steps} if steps else {}
        checks |= {name: check} if check else {}
    if style.threads > 1:
        check_sizes(module, kernels, style.narrow)
        call_before_dispatches(module, "check_extents", checks)
    if style.counted:
        count_trips(module, counters)


def _children(op: Any) -> Iterator[Any]:
    return (child.operation for child in op.regions[0].blocks[0].operations)


def _locate(op: Any, location: Any) -> Any:
    op.location = location
    return ir.WalkResult.ADVANCE


def _only_gathers(function: Any) -> bool:
    """Whether a dispatch gathers and does not reduce.

    IREE's code for a CPU works out every element's address anew, even where whole lines are moved.
    """
    generics = [op for op in _children(function) if op.name == "linalg.generic"]
    gathers = any(op.name == "tensor.extract" for generic in generics for op in _children(generic))
    return gathers and not any(map(reduced_loops, generics))


def _is_sliced(generic: Any) -> bool:
    """Whether slices of its result are read.

    IREE 3.14 moves a widening cast into the dispatch that reads slices of it, and puts all of it on the stack.
    """
    return any(use.owner.name == "tensor.extract_slice" for result in generic.results for use in result.uses)


def _suits_tiles(generic: Any) -> bool:
    if not is_product(generic):
        return False
    return not long_sums(generic) or (multiplies_matrices(generic) and terms(generic) <= _MAX_TILED)


def _widen_sums(original: Any, scratch: Any, sums: list[tuple[Any, int]]) -> None:
    """Accumulate `sums` in f64. `scratch`, which holds them, takes the place of `original`."""
    for generic, result in sums:
        widen(generic, result)
    passmanager.PassManager.parse("builtin.module(resolve-shaped-type-result-dims,canonicalize,cse)").run(scratch)
    ir.InsertionPoint(original).insert(scratch)
    original.erase()


def _as_loops(executable: Any, style: Loops) -> tuple[str, str | None, str | None]:
    """The new executable, the function that counts its steps, and the one that checks its extents."""
    (variant,) = (op for op in _children(executable) if op.name == "hal.executable.variant")
    parts = {op.name: op for op in _children(variant)}
    if "builtin.module" not in parts:
        raise Unsupported("a kernel of ours")
    scratch = parts["builtin.module"].clone(False)  # IREE gets the original back if we cannot do it
    passmanager.PassManager.parse(_TO_GENERICS).run(scratch)
    function, *others = _children(scratch)
    if others:
        raise Unsupported("several functions")
    generics = [op for op in _children(function) if op.name == "linalg.generic"]
    sums = [(generic, result) for generic in generics for result in long_sums(generic)]
    long_scan = any(op.name == SCAN and is_long_scan(op) for op in _children(function))
    sliced = style.softmaxes and any(map(_is_sliced, generics))
    if style.takes == "gathers" and not long_scan and not sliced and not _only_gathers(function):
        # A softmax stays written out, so that its `exp` reaches the subnormal numbers as any other does.
        if not sums and "linalg.softmax" not in str(parts["builtin.module"]):
            raise Unsupported("no gather")
        if not style.softmaxes and all(str(generic.results[n].type.element_type) == "f32" for generic, n in sums):
            _widen_sums(parts["builtin.module"], scratch, sums)
            raise Unsupported("its sums are in f64")
    if style.takes == "all but contractions" and any(map(_suits_tiles, generics)):
        raise Unsupported("a product")
    ordered = long_scan or (style.threads > 1 and any(op.name in (SCAN, SCATTER) for op in _children(function)))
    export, code = parts["hal.executable.export"], Code()
    try:
        dispatch = (ScanScatter if ordered else Dispatch)(function, style)
        count, body = dispatch.count(), dispatch.function(code)
    except Unsupported as reason:
        if ordered and style.takes == "all":
            raise CompileError(
                f"Cannot compile a cumulative op or a scatter for a GPU ({reason}): IREE's code for it can be wrong.\n"
                "Write that step with other PyTorch ops, or leave that target out."
            ) from None
        raise
    constants = int(found[1]) if (found := re.search(r"constants = (\d+)", str(export.attributes["layout"]))) else 0
    steps = counter(code, constants) if style.counted else None
    workload = len(export.regions[0].blocks[0].arguments) - 1
    text = f"""hal.executable private @{executable.attributes["sym_name"]} {{
      hal.executable.variant public @{variant.attributes["sym_name"]} target({variant.attributes["target"]}) {{
        hal.executable.export public @{export.attributes["sym_name"]} ordinal(0) layout({export.attributes["layout"]})
            count(%device: !hal.device{"".join(f", %w{n}: index" for n in range(workload))}) -> (index, index, index) {{
          {count}
        }}
        builtin.module {{ {body} }}
      }}
    }}"""
    return text, steps, extent_check(code, constants) if style.narrow else None

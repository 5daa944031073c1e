"""Wrap a kernel's code as an IREE executable. Its workload is its grid, which the call site computes."""

import re
from collections.abc import Mapping
from typing import Any

from iree.compiler import ir, passmanager

from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.kernels.launch import Launch, Ptx, ShaderCode, VectorCode

_GRID = "%x: index, %y: index, %z: index"
_BARRIER = "util.optimization_barrier"
_COUNT = "-> (index, index, index)"


def entry_point(launch: Launch) -> str:
    """The symbol to give `flow.dispatch`."""
    return f"@{launch.name}::{'' if isinstance(launch.code, VectorCode | ShaderCode) else '@binary::'}@{launch.name}"


def declare(launch: Launch, hollow: bool = False, translation: str = "") -> str:
    """The module-level op for `launch`, to be called as `flow.dispatch entry_point[x, y, z](inputs, sizes)`.

    IREE's first half has nothing to do for a CPU kernel, but would spend most of its time walking it. So a `hollow` one
    has a barrier in place of its body, until `fill` puts that back. A shader needs its target's `translation`.
    """
    name, code = launch.name, launch.code
    if isinstance(code, VectorCode):
        if hollow:
            names, types = (", ".join(column) for column in zip(*code.given, strict=True))
            mark = f"%mark = arith.constant {int(name.rpartition('_')[2], 16)} : i64"  # or equal shells would be merged
            code = replace(code, body=f"{mark}\n%all:{len(code.given) + 1} = {_BARRIER} {names}, %mark : {types}, i64")
        return f"""stream.executable private @{name} {{
          stream.executable.export public @{name} workgroups({_GRID}) {_COUNT} {{
            stream.return %x, %y, %z : index, index, index
          }}
          builtin.module {{ func.func @{name}{code.text} }}
        }}"""
    if isinstance(code, ShaderCode):
        info = re.sub(r"workgroup_size = \[\d+", f"workgroup_size = [{code.threads}", translation)
        info = f"{info.removesuffix('>')} subgroup_size = {code.subgroup}>" if code.subgroup else info
        return f"""hal.executable.source private @{name} {{
          hal.executable.export public @{name} ordinal(0) {code.layout} count(%device: !hal.device, {_GRID}) {_COUNT} {{
            hal.return %x, %y, %z : index, index, index
          }}
          builtin.module {{ func.func @{name}() attributes {{translation_info = {info}}} {{ {code.text}\nreturn }} }}
        }}"""
    bindings = ["#hal.pipeline.binding<storage_buffer, ReadOnly>"] * len(launch.inputs)
    bindings += ["#hal.pipeline.binding<storage_buffer>"] * (launch.results + bool(launch.scratch))
    if isinstance(code, Ptx):
        target, binary, dynamic_memory = '"cuda", "cuda-nvptx-fb"', code.image, code.shared_memory
    else:
        target, binary, dynamic_memory = '"rocm", "rocm-hsaco-fb", {abi = "hip"}', code.data, 0
    data = f'dense<"0x{binary.hex()}"> : vector<{len(binary)}xi8>'
    return f"""hal.executable private @{name} {{
      hal.executable.variant public @binary target(#hal.executable.target<{target}>)
          objects([#hal.executable.object<{{path = "{name}", data = {data}}}>]) {{
        hal.executable.export public @{name} ordinal(0)
            layout(#hal.pipeline.layout<constants = {len(launch.sizes)}, bindings = [{", ".join(bindings)}]>)
            count(%device: !hal.device, {_GRID}) {_COUNT} {{
          hal.return %x, %y, %z : index, index, index
        }} <workgroup_size = [{code.threads} : index, 1 : index, 1 : index],
            workgroup_local_memory = {dynamic_memory}>
      }}
    }}"""


def fill(module: Any, launches: Mapping[str, Launch]) -> None:
    barriers = []

    def visit(op: Any) -> Any:
        function = op.parent if op.name == _BARRIER and op.parent.name == "func.func" else None
        if function is not None and (launch := launches.get(function.attributes["sym_name"].value)):
            barriers.append((op, launch))
        return ir.WalkResult.SKIP if op.name in ("util.func", "util.initializer") else ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    for barrier, launch in barriers:
        code = launch.code
        assert isinstance(code, VectorCode)
        try:
            holder = ir.Module.parse(
                f"func.func @body({', '.join(map(': '.join, code.given))}) {{ {code.body}\nreturn }}"
            )
        except ir.MLIRError as error:
            raise CompileError(f"The kernel {launch.name} is not valid.\nThis is a bug in anychip.") from error
        passmanager.PassManager.parse("builtin.module(canonicalize,cse)").run(holder.operation)
        block = holder.body.operations[0].regions[0].blocks[0]
        for op in list(block.operations)[:-1]:
            op.move_before(barrier)
        for argument, value in zip(block.arguments, barrier.operands, strict=False):
            argument.replace_all_uses_with(value)
        barrier.erase()


def alone(launch: Launch) -> str:
    """A function of a CPU kernel's inputs, as bytes, and of a vector: the grid, the result's bytes and the sizes."""
    count, buffers = 4 + len(launch.sizes), [f"%in_{name}" for name in launch.inputs]
    lines = [
        f"%c{n} = arith.constant {n} : index\n%e{n} = tensor.extract %numbers[%c{n}] : tensor<{count}xi64>\n"
        f"%n{n} = arith.index_cast %e{n} : i64 to index"
        for n in range(count)
    ]
    lines += [f"{name}_bytes = tensor.dim {name}, %c0 : tensor<?xi8>" for name in buffers]
    operands = [*buffers, *(f"%n{n}" for n in range(4, count))]
    types = [*(f"tensor<?xi8>{{{name}_bytes}}" for name in buffers), *["index"] * len(launch.sizes)]
    return "\n".join([
        declare(launch),
        f"util.func public @main({''.join(f'{name}: tensor<?xi8>, ' for name in buffers)}",
        f"%numbers: tensor<{count}xi64>) -> tensor<?xi8> {{",
        *lines,
        f"%result = flow.dispatch {entry_point(launch)}[%n0, %n1, %n2]({', '.join(operands)})",
        f": ({', '.join(types)}) -> tensor<?xi8>{{%n3}}",
        "util.return %result : tensor<?xi8> }",
    ])  # fmt: skip

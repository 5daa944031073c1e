"""Have the host work out the trip count of a thread's loops, since lavapipe silently ends loops after 65,535.

The module keeps the largest count, and the runtime asks for it on such a driver.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from iree.compiler import ir

from anychip.core.program import TRIP_COUNT_FUNCTION
from anychip.kernels.launch import TripCount
from anychip.lowering.codegen.code import Code, Loop, Scalar, Size
from anychip.lowering.iree.queueing import find

_HARMLESS = 1024
_KEEPER = f"""
  util.global private mutable @most_steps = 0 : index
  util.func public @{TRIP_COUNT_FUNCTION}() -> index {{
    %most = util.global.load @most_steps : index
    %zero = arith.constant 0 : index
    util.global.store %zero, @most_steps : index
    util.return %most : index
  }}"""


def on_host(size: Size, code: Code, host: Code) -> Size:
    """A size in a dispatch's `code`, as `host` computes it from the dispatch's constants %c0, %c1 and so on."""
    if isinstance(size, int):
        return size
    text, operands = code.definitions[size.name]
    if text.startswith('"hal.interface.constant.load"'):
        ordinal = re.findall(r"\bordinal = (\d+)", text)[0]
        return Scalar(f"%c{ordinal}", size.type, host.top)
    if number := re.fullmatch(r'(?:arith.constant |"arith.constant"\(\) {value = )(\d+) : index.*', text):
        return int(number[1])
    names = {operand.name: host.index(on_host(operand, code, host)).name for operand in operands}
    return host.emit(re.sub(r"%v\d+", lambda name: names[name[0]], text), [size.type], [])[0]


def counter(code: Code, constants: int) -> str | None:
    """A function's signature and body, from the dispatch's constants. `None` if its loops are always short."""
    host = Code()

    def steps(loops: list[Loop]) -> Size:
        total: Size = 0
        for loop in loops:
            turns = host.divide_up(on_host(loop.end, code, host), loop.stride)
            # The turn that finds the end counts too, and runs the inner loops with no lane active.
            total = host.add(total, host.multiply(host.add(turns, 1), host.add(steps(loop.inner), 1)))
        return total

    if not any(loop.inner or loop.stride < _HARMLESS for loop in code.top.loops):  # they only share out the results
        return None
    total = steps(code.top.loops)
    if isinstance(total, int) and total < _HARMLESS:
        return None
    return _keeping_max(host, total, constants)


def shader_counter(steps: TripCount, sizes: Sequence[str]) -> str:
    """As `counter`, for a kernel of ours whose constants are `sizes`."""
    host = Code()
    total: Size = steps.fixed
    for name in filter(None, (steps.size, *steps.others)):
        size = host.op("arith.index_castui", "index", Scalar(f"%c{sizes.index(name)}", "i32", host.top))
        total = host.add(host.multiply(host.divide_up(size, steps.every), steps.more), total)
    return _keeping_max(host, total, len(sizes))


def _keeping_max(host: Code, total: Size, constants: int) -> str:
    result = host.index(total).name
    return "\n".join([
        f"({', '.join(f'%c{n}: i32' for n in range(constants))}) {{",
        *host.top.lines,
        "%before = util.global.load @most_steps : index",
        f"%most = arith.maxui %before, {result} : index",
        "util.global.store %most, @most_steps : index",
        "util.return }",
    ])  # fmt: skip


def count_trips(module: Any, counters: Mapping[str, str]) -> None:
    call_before_dispatches(module, "count_steps", counters, _KEEPER)


def call_before_dispatches(module: Any, prefix: str, bodies: Mapping[str, str], shared: str = "") -> None:
    """Have the host call a function before each dispatch.

    `bodies` are functions of a dispatch's constants, by executable. `shared` has the other ops that they need.
    """
    names = {executable: f"{prefix}_{number}" for number, executable in enumerate(bodies)}
    functions = [f"util.func private @{names[executable]}{body}" for executable, body in bodies.items()]
    holder = ir.Module.parse("\n".join([shared, *functions]))
    for op in list(holder.body.operations):
        module.body.append(op)
    for commands in find(module.operation, "stream.cmd.execute"):
        for dispatch in find(commands, "stream.cmd.dispatch"):
            if name := names.get(dispatch.attributes["entry_points"][0].value[0]):
                workload, constants = list(dispatch.attributes["operandSegmentSizes"])[:2]
                operands = list(dispatch.operands)[workload : workload + constants]
                callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
                ir.Operation.create("util.call", [], operands, callee, ip=ir.InsertionPoint(commands))

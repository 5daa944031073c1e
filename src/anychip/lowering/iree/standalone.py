"""Write a launch plan that needs none of IREE's drivers: it also says how the module starts.

The module is at IREE's stream level, and stays as it is. What the host has to compute goes into a second module.
"""

from collections.abc import Callable, Iterator
from typing import Any

from iree.compiler import ir

from anychip.artifact.launch_plan import (
    Allocation,
    Command,
    Constant,
    Initializer,
    LaunchPlan,
    Place,
    Standalone,
    Weight,
)
from anychip.core.program import TRIP_COUNT_FUNCTION
from anychip.core.records import replace
from anychip.lowering.iree.commands import ALLOCATIONS, CommandReader, NoPlan, groups, inside, unknown
from anychip.lowering.iree.launch_plan import CallReader

_NUMBERS = "plan$initial_numbers"
_LOAD, _MAP = "stream.cmd.parameter.load", "stream.resource.try_map"


def plan_of(module: Any, results: int, donated: int, compile_host: Callable[[str], bytes]) -> LaunchPlan | str:
    """As `launch_plan.add_plan`. `compile_host` turns the host's module into code."""
    symbols, ops = ir.SymbolTable(module.operation), list(inside(module.operation))
    try:
        call, start = CallReader(symbols, (), checks=True), _InitializerReader(symbols)
        workspace_size, plan = call.workspace_size(), call.plan(results, donated)
        initializer = start.read([op for op in ops if op.name == "util.initializer"], list(call.globals))
    except NoPlan as reason:
        return str(reason)
    functions = [*call.functions(), start.function(_NUMBERS), *map(_constant_function, start.constants)]
    functions += [op.get_asm(use_local_scope=True) for op in ops if _is_for_checks(op)]
    host = ir.Module.parse("\n".join(functions))
    for name, value in start.constants.items():  # whose text may only name bytes that the module holds elsewhere
        next(inside(ir.SymbolTable(host.operation)[name].operation)).attributes["value"] = value
    return replace(plan, standalone=Standalone(compile_host(str(host)), initializer, workspace_size))


def _constant_function(name: str) -> str:
    return (
        f"util.func public @{name}() -> !util.buffer {{\n"
        '%bytes = util.buffer.constant : !util.buffer = ""\n'
        "util.return %bytes : !util.buffer }"
    )


def _is_for_checks(op: Any) -> bool:
    """Whether it is a function that checks sizes or counts trips, or the count itself."""
    if op.name == "util.global":
        return "is_mutable" in op.attributes and str(op.attributes["type"]) == "index"
    if op.name != "util.func":
        return False
    name = op.attributes["sym_name"].value
    return bool(name == TRIP_COUNT_FUNCTION or name.startswith(("count_steps", "check_extents")))


class _InitializerReader(CommandReader):
    def __init__(self, symbols: Any):
        super().__init__(symbols, (), checks=True)
        self._buffers: list[Weight | Constant | Allocation] = []
        self._places: dict[Any, Place] = {}
        self._stored: dict[str, Place] = {}
        self.constants: dict[str, Any] = {}  # by the functions that are to give them

    def read(self, initializers: list[Any], wanted: list[str]) -> Initializer:
        commands: list[Command] = []
        for initializer in initializers:
            for op in self._path(initializer.regions[0].blocks[0]):
                if op.name == "util.global.store":
                    self._stored[str(op.attributes["global"])] = self._place(op.operands[0])
                elif op.name not in (_LOAD, _MAP, "util.buffer.constant"):
                    commands += self._read(op)
        places = tuple(map(self._global, wanted))
        return Initializer(_NUMBERS, len(self.numbers), tuple(self._buffers), tuple(commands), places)

    def _path(self, block: Any) -> Iterator[Any]:
        """The ops that run from that block on, where constants can be mapped into the device's memory."""
        *ops, last = (each.operation for each in block.operations)
        yield from ops
        if last.name == "cf.cond_br" and getattr(last.operands[0].owner, "name", None) == _MAP:
            self._captured |= dict(zip(last.successors[0].arguments, groups(last)[1], strict=True))
            yield from self._path(last.successors[0])
        elif last.name != "util.return":
            raise NoPlan("it has a branch or a loop")

    def _global(self, symbol: str) -> Place:
        if symbol not in self._stored:
            raise unknown("a global that nothing sets")
        return self._stored[symbol]

    def _origin(self, resource: Any) -> Place:
        if getattr(op := resource.owner, "name", None) == "util.global.load":
            return self._global(str(op.attributes["global"]))
        if resource not in self._places:
            buffer, offsets = self._buffer(resource)
            self._places[resource] = Place(len(self._buffers), tuple(map(self._number, offsets)))
            self._buffers.append(buffer)
        return self._places[resource]

    def _buffer(self, resource: Any) -> tuple[Weight | Constant | Allocation, list[Any]]:
        """What a resource is a part of, and its offset there."""
        name = getattr(op := resource.owner, "name", "an argument")
        if name in ALLOCATIONS:
            return Allocation(self._number(op.operands[0])), []
        if name == _LOAD:
            _, keys, offsets, *_ = groups(op)
            key = keys[resource.result_number].owner.attributes["value"].value
            return Weight(key), [offsets[resource.result_number]]
        if name != _MAP:
            raise unknown(name)
        data, offset, *_ = op.operands
        self.constants[function := f"plan$constant{len(self.constants)}"] = data.owner.attributes["value"]
        return Constant(function), [offset]

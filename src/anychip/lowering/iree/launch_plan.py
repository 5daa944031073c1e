"""Write the launch plan of a module that is at IREE's stream level.

Only a straight line of commands has one. Two functions are added to the module: one repeats the call's arithmetic on
sizes, and one gives the buffers of its globals.
"""

from collections.abc import Collection, Iterator
from typing import Any

from iree.compiler import ir

from anychip.artifact.launch_plan import LaunchPlan, Place, Result
from anychip.lowering.iree.commands import ALLOCATIONS, CommandReader, NoPlan, inside, unknown

_NUMBERS, _GLOBALS = "plan$numbers", "plan$globals"


def add_plan(module: Any, results: int, donated: int, early: Collection[str]) -> LaunchPlan | str:
    """The plan, still without its kernels, or why there is none.

    `results` is how many the runtime reads, `donated` is as in the signature, and `early` names the kernels that wait
    for the previous one themselves.
    """
    try:
        reader = CallReader(ir.SymbolTable(module.operation), early, checks=False)
        plan = reader.plan(results, donated)
    except NoPlan as reason:
        return str(reason)
    holder = ir.Module.parse("\n".join([reader.function(_NUMBERS), *reader.globals_function()]))
    for op in list(holder.body.operations):
        if op.operation.name == "util.func":
            module.body.append(op)
    return plan


def _unhidden(view: Any) -> Any:
    """The value behind a barrier. State that is written in place is imported from behind a barrier."""
    return view.owner.operands[0] if getattr(view.owner, "name", None) == "util.optimization_barrier" else view


class CallReader(CommandReader):
    """The reader of a module's call."""

    def __init__(self, symbols: Any, early: Collection[str], checks: bool):
        super().__init__(symbols, early, checks)
        function = symbols["main$async"].operation
        self._ops = list(inside(function))
        if len(function.regions[0].blocks) > 1 or any(op.name.startswith("scf.") for op in self._ops):
            raise NoPlan("it has a branch or a loop")
        if any(op.name == "stream.resource.load" for op in self._ops):
            raise NoPlan("it reads a tensor's value on the host, as `.item()` does")
        self._arguments = [value for value in function.regions[0].blocks[0].arguments if "fence" not in str(value.type)]
        self._allocations = [op for op in self._ops if op.name in ALLOCATIONS]
        self.globals: dict[str, str] = {}  # their types

    def plan(self, count: int, donated: int) -> LaunchPlan:
        commands = [command for op in self._ops[:-1] for command in self._read(op)]
        views = list(self._ops[-1].operands)[:count]
        results = tuple(map(self._result, views[: count - donated]))
        tensors = [value for value in self._arguments if str(value.type) == "!hal.buffer_view"]
        for view, given in zip(views[count - donated :], tensors[len(tensors) - donated :], strict=True):
            if view != given and self._place(view.owner.operands[0]) != Place(self._arguments.index(given)):
                raise NoPlan("it does not update its KV cache in place")
        allocations = tuple(self._number(op.operands[0]) for op in self._allocations)
        return LaunchPlan(
            arguments=len(self._arguments),
            sizes=tuple(self.sizes),
            numbers_function=_NUMBERS,
            numbers=len(self.numbers),
            globals_function=_GLOBALS,
            globals=len(self.globals),
            allocations=allocations,
            commands=tuple(commands),
            results=results,
        )

    def workspace_size(self) -> int:
        """The number for the bytes of the workspace. Call this before `plan`, which counts the numbers."""
        if "main$async_transients_size" not in self._symbols:
            return self._position(self._code.index(0))
        *_, returned = inside(self._symbols["main$async_transients_size"].operation)
        return self._number(returned.operands[0])

    def globals_function(self) -> Iterator[str]:
        """Its lines, if there are globals."""
        if not self.globals:
            return
        types = ", ".join(["!hal.buffer_view"] * len(self.globals))
        yield from (f"util.global private {name} : {kind}" for name, kind in self.globals.items())
        yield f"util.func public @{_GLOBALS}() -> ({types}) {{\n%one = arith.constant 1 : index"
        for n, (name, kind) in enumerate(self.globals.items()):
            yield f"%g{n} = util.global.load immutable {name} : {kind}"
            yield f"%v{n} = stream.tensor.export %g{n} : tensor<1xi8> in {kind}{{%one}} -> !hal.buffer_view"
        yield f"util.return {', '.join(f'%v{n}' for n in range(len(self.globals)))} : {types} }}"

    def _result(self, view: Any) -> Result:
        if (view := _unhidden(view)) in self._arguments:
            return Result(Place(self._arguments.index(view)), None)
        if (export := view.owner).name != "stream.tensor.export":
            raise unknown(export.name)
        kind, (resource, *dynamic, _) = export.attributes["source_encoding"].value, export.operands
        shape = [self._scalar(dynamic.pop(0)) if size < 0 else self._code.index(size) for size in kind.shape]
        return Result(self._place(resource), tuple(map(self._position, shape)))

    def _origin(self, resource: Any) -> Place:
        name = getattr(op := resource.owner, "name", "an argument")
        if name == "stream.tensor.import" and (view := _unhidden(op.operands[0])) in self._arguments:
            return Place(self._arguments.index(view))
        if name in ALLOCATIONS:
            return Place(len(self._arguments) + self._allocations.index(op.operation))
        if name == "util.global.load" and "is_immutable" in op.attributes:
            self.globals[symbol := str(op.attributes["global"])] = str(resource.type)
            return Place(len(self._arguments) + len(self._allocations) + list(self.globals).index(symbol))
        raise unknown(name)

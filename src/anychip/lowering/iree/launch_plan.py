"""Write the launch plan of a module that is at IREE's stream level.

Functions are added to the module: one for each straight line repeats its arithmetic on sizes, and one gives the buffers
of the globals.
"""

import functools
from collections.abc import Collection, Iterator
from typing import Any

from iree.compiler import ir

from anychip.artifact.launch_plan import Jump, LaunchPlan, Part, Place, Read, Result
from anychip.core.records import replace
from anychip.lowering.codegen.code import Scalar
from anychip.lowering.iree.commands import ALLOCATIONS, CommandReader, NoPlan, inside, unknown
from anychip.lowering.iree.splitting import LOAD, Edge, Line, is_resource, lines_of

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
    holder = ir.Module.parse("\n".join([*reader.functions(), *reader.globals_function()]))
    for op in list(holder.body.operations):
        if op.operation.name == "util.func":
            module.body.append(op)
    return plan


def _unhidden(view: Any) -> Any:
    """The value behind a barrier. State that is written in place is imported from behind a barrier."""
    return view.owner.operands[0] if getattr(view.owner, "name", None) == "util.optimization_barrier" else view


class CallReader:
    """The reader of a module's call. It numbers the buffers and the values that its lines share."""

    def __init__(self, symbols: Any, early: Collection[str], checks: bool):
        function = symbols["main$async"].operation
        self.arguments = [value for value in function.regions[0].blocks[0].arguments if "fence" not in str(value.type)]
        self.lines = lines = lines_of(function)
        if len(lines) > 1 and "main$async_transients_size" in symbols:
            raise unknown("a workspace beside a value that the host reads")
        self.passed = dict.fromkeys(value for line in lines for edge in line.edges for value in edge.passed)
        *earlier, last = ([op.results[0] for op in line.ops if op.name in ALLOCATIONS] for line in lines)
        variables = [*filter(is_resource, self.passed), *(resource for each in earlier for resource in each)]
        self._variables = len(variables)
        self.buffers = {resource: n for n, resource in enumerate([*variables, *last], len(self.arguments))}
        self.values: dict[Any, int] = {}  # for a resource, the value is its offset in its buffer
        self.globals: dict[str, str] = {}  # their types
        # What a split call asserts may depend on values, so IREE's first call does not vouch for the later ones.
        self._readers = [_LineReader(symbols, early, checks or len(lines) > 1, self, line) for line in lines]

    def plan(self, count: int, donated: int) -> LaunchPlan:
        *earlier, last = self._readers
        plan, parts = last.plan(count, donated), [reader.part() for reader in earlier]
        known = None
        while known != len(self.values):  # to pass a value on, a line may need another
            known, jumps = len(self.values), [reader.jumps() for reader in earlier]
        parts = [
            reader.completed(replace(part, numbers_function=f"{_NUMBERS}{n}", jumps=own))
            for n, (reader, part, own) in enumerate(zip(earlier, parts, jumps, strict=True))
        ]
        variables = range(len(self.arguments), len(self.arguments) + self._variables)
        parts = _with_liveness(parts, plan, variables)
        return replace(plan, globals=len(self.globals), parts=tuple(parts), variables=self._variables)

    def workspace_size(self) -> int:
        """The number for the bytes of the workspace. Call this before `plan`, which counts the numbers."""
        return self._readers[-1].workspace_size()

    def functions(self) -> list[str]:
        """Those that give the numbers."""
        *earlier, last = self._readers
        return [*(reader.function(f"{_NUMBERS}{n}") for n, reader in enumerate(earlier)), last.function(_NUMBERS)]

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


def _with_liveness(parts: list[Part], plan: LaunchPlan, variables: range) -> list[Part]:
    live = [{place.buffer for place in part.places}.difference(part.allocated) for part in parts]
    live.append({place.buffer for place in plan.places})
    known = None
    while known != sum(map(len, live)):
        known = sum(map(len, live))
        for own, part in reversed(list(zip(live, parts, strict=False))):
            for jump in part.jumps:
                own |= live[jump.part].difference(dict(jump.buffers), part.allocated)
    return [
        replace(part, live=tuple(sorted(n for n in own if n in variables)))
        for own, part in zip(live, parts, strict=False)
    ]


class _LineReader(CommandReader):
    def __init__(self, symbols: Any, early: Collection[str], checks: bool, call: CallReader, line: Line):
        super().__init__(symbols, early, checks)
        self._call, self._line, self._arguments = call, line, call.arguments
        self._allocations = [op for op in line.ops if op.name in ALLOCATIONS]

    def plan(self, count: int, donated: int) -> LaunchPlan:
        """The last line as a plan."""
        *ops, returned = self._line.ops
        commands = [command for op in ops for command in self._read(op)]
        views = list(returned.operands)[:count]
        results = tuple(map(self._result, views[: count - donated]))
        tensors = [value for value in self._arguments if str(value.type) == "!hal.buffer_view"]
        for view, given in zip(views[count - donated :], tensors[len(tensors) - donated :], strict=True):
            if view != given and self._place(view.owner.operands[0]) != Place(self._arguments.index(given)):
                raise NoPlan("it does not update its KV cache in place")
        allocations = tuple(self._number(op.operands[0]) for op in self._allocations)
        return LaunchPlan(
            arguments=len(self._arguments),
            sizes=tuple(self.sizes),
            values=tuple(self.values),
            numbers_function=_NUMBERS,
            numbers=len(self.numbers),
            globals_function=_GLOBALS,
            globals=0,
            allocations=allocations,
            commands=tuple(commands),
            results=results,
        )

    def part(self) -> Part:
        """Any other line, without its jumps and what depends on them."""
        commands = tuple(command for op in self._line.ops for command in self._read(op))
        reads = tuple(
            Read(self._place(op.operands[0], op.operands[2]), (op.result.type.width + 7) // 8, self._slot(op.result))
            for op in self._line.loads
        )
        allocations = tuple(self._number(op.operands[0]) for op in self._allocations)
        allocated = tuple(self._call.buffers[op.results[0]] for op in self._allocations)
        return Part((), (), "", 0, (), allocations, allocated, commands, reads, ())

    def jumps(self) -> tuple[Jump, ...]:
        """They pass on only what some line has asked for so far."""
        return tuple(map(self._jump, self._line.edges))

    def completed(self, part: Part) -> Part:
        return replace(part, sizes=tuple(self.sizes), values=tuple(self.values), numbers=len(self.numbers))

    def workspace_size(self) -> int:
        if "main$async_transients_size" not in self._symbols:
            return self._position(self._code.index(0))
        *_, returned = inside(self._symbols["main$async_transients_size"].operation)
        return self._number(returned.operands[0])

    def _jump(self, edge: Edge) -> Jump:
        call, values, buffers = self._call, [], []
        for variable, given in edge.passed.items():
            if variable not in call.values:
                continue
            if is_resource(variable):
                buffers.append((call.buffers[variable], (place := self._place(given)).buffer))
                offsets = [Scalar(list(self.numbers)[n], "i64", self._code.top) for n in place.offsets]
                add = functools.partial(self._code.op, "arith.addi", "i64")
                number = self._position(functools.reduce(add, offsets, self._code.constant(0, "i64")))
            else:
                number = self._number(given)
            values.append((call.values[variable], number))
        condition = None if edge.condition is None else self._number(edge.condition)
        return Jump(condition, call.lines.index(edge.target), tuple(values), tuple(buffers))

    def _slot(self, value: Any) -> int:
        return self._call.values.setdefault(value, len(self._call.values))

    def _bits(self, value: Any) -> Scalar:
        self.values[slot := self._slot(value)] = None
        return Scalar(f"%value{slot}", "i64", self._code.top)

    def _variable(self, value: Any) -> Scalar:
        if value not in self._call.passed and getattr(value.owner, "name", None) != LOAD:
            return super()._variable(value)
        bits, kind = self._bits(value), str(value.type)
        if kind == "index":
            return self._code.op("arith.index_cast", kind, bits)
        if value.type.width < 64:
            bits = self._code.op("arith.trunci", f"i{value.type.width}", bits)
        return bits if bits.type == kind else self._code.op("arith.bitcast", kind, bits)

    def _result(self, view: Any) -> Result:
        if (view := _unhidden(view)) in self._arguments:
            return Result(Place(self._arguments.index(view)), None)
        if (name := getattr(export := view.owner, "name", "an argument")) != "stream.tensor.export":
            raise unknown(name)
        kind, (resource, *dynamic, _) = export.attributes["source_encoding"].value, export.operands
        shape = [self._scalar(dynamic.pop(0)) if size < 0 else self._code.index(size) for size in kind.shape]
        return Result(self._place(resource), tuple(map(self._position, shape)))

    def _origin(self, resource: Any) -> Place:
        name = getattr(op := resource.owner, "name", "an argument")
        if resource in self._arguments:
            return Place(self._arguments.index(resource))
        if name in ("stream.tensor.import", "stream.tensor.export"):
            return self._place(op.operands[0])
        call = self._call
        if resource in call.buffers:
            offsets = (self._position(self._bits(resource)),) if resource in call.passed else ()
            return Place(call.buffers[resource], offsets)
        if name == "util.global.load" and "is_immutable" in op.attributes:
            call.globals[symbol := str(op.attributes["global"])] = str(resource.type)
            return Place(len(self._arguments) + len(call.buffers) + list(call.globals).index(symbol))
        raise unknown(name)

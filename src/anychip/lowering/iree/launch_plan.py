"""Write the launch plan of a module that is at IREE's stream level.

Only a straight line of commands has one. Two functions are added to the module: one repeats the call's arithmetic on
sizes, and one gives the buffers of its globals.
"""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from iree.compiler import ir

from anychip.artifact.launch_plan import Command, Copy, Fill, Launch, LaunchPlan, Place, Result
from anychip.lowering.codegen.code import Code, Scalar

_NUMBERS, _GLOBALS = "plan$numbers", "plan$globals"
_ARITHMETIC = ("arith.", "affine.", "math.", "util.align", "util.global.load")
_SAME = ("util.assume.int", "util.optimization_barrier", "stream.timepoint.await", "stream.resource.dealloca")
# A call is replayed only after IREE has made it once, so its assertions hold.
_CHECKS = ("hal.buffer_view.", "hal.buffer.length", "hal.element_type", "hal.encoding_type", "cf.assert")
_HARMLESS = (*_ARITHMETIC, *_SAME, *_CHECKS, "stream.timepoint.", "stream.tensor.", "stream.resource.subview")
_ALLOCATIONS = ("stream.resource.alloca", "stream.resource.alloc")


class _NoPlan(Exception):
    """The module can have no launch plan. Its text is the reason, for users."""


def add_plan(module: Any, results: int, donated: int, early: Collection[str]) -> LaunchPlan | str:
    """The plan, still without its kernels, or why there is none.

    `results` is how many the runtime reads, `donated` is as in the signature, and `early` names the kernels that wait
    for the previous one themselves.
    """
    symbols = ir.SymbolTable(module.operation)
    try:
        reader = _Reader(symbols, symbols["main$async"].operation, early)
        plan = reader.plan(results, donated)
    except _NoPlan as reason:
        return str(reason)
    holder = ir.Module.parse("\n".join(reader.functions()))
    for op in list(holder.body.operations):
        if op.operation.name == "util.func":
            module.body.append(op)
    return plan


def _unknown(op: str) -> _NoPlan:
    return _NoPlan(f"it uses {op}, which a plan cannot hold")


def _inside(op: Any) -> Iterator[Any]:
    return (child.operation for child in op.regions[0].blocks[0].operations)


def _groups(op: Any) -> list[list[Any]]:
    ends = itertools.accumulate(op.attributes["operandSegmentSizes"], initial=0)
    return [list(op.operands)[start:end] for start, end in itertools.pairwise(ends)]


def _unhidden(view: Any) -> Any:
    """The value behind a barrier. State that is written in place is imported from behind a barrier."""
    return view.owner.operands[0] if getattr(view.owner, "name", None) == "util.optimization_barrier" else view


class _Reader:
    def __init__(self, symbols: Any, function: Any, early: Collection[str]):
        self._symbols, self._early, self._ops = symbols, early, list(_inside(function))
        if len(function.regions[0].blocks) > 1 or any(op.name.startswith("scf.") for op in self._ops):
            raise _NoPlan("it has a branch or a loop")
        if any(op.name == "stream.resource.load" for op in self._ops):
            raise _NoPlan("it reads a tensor's value on the host, as `.item()` does")
        self._arguments = [value for value in function.regions[0].blocks[0].arguments if "fence" not in str(value.type)]
        self._allocations = [op for op in self._ops if op.name in _ALLOCATIONS]
        self._code, self._scalars, self._captured = Code(), dict[Any, Scalar](), dict[Any, Any]()
        self._numbers: dict[str, int] = {}
        self._sizes: dict[tuple[int, int], None] = {}
        self._globals: dict[str, str] = {}  # their types

    def plan(self, count: int, donated: int) -> LaunchPlan:
        commands: list[Command] = []
        for op in self._ops[:-1]:
            if op.name == "stream.cmd.execute":
                self._captured |= dict(zip(op.regions[0].blocks[0].arguments, op.operands, strict=False))
                commands += self._commands(op)
            elif not op.name.startswith((*_HARMLESS, *_ALLOCATIONS)):
                raise _unknown(op.name)
        views = list(self._ops[-1].operands)[:count]
        results = tuple(map(self._result, views[: count - donated]))
        tensors = [value for value in self._arguments if str(value.type) == "!hal.buffer_view"]
        for view, given in zip(views[count - donated :], tensors[len(tensors) - donated :], strict=True):
            if view != given and self._place(view.owner.operands[0]) != Place(self._arguments.index(given)):
                raise _NoPlan("it does not update its KV cache in place")
        allocations = tuple(self._number(op.operands[0]) for op in self._allocations)
        return LaunchPlan(
            arguments=len(self._arguments),
            sizes=tuple(self._sizes),
            numbers_function=_NUMBERS,
            numbers=len(self._numbers),
            globals_function=_GLOBALS,
            globals=len(self._globals),
            allocations=allocations,
            commands=tuple(commands),
            results=results,
        )

    def functions(self) -> Iterator[str]:
        """The lines of the functions that the `plan` names. It has only those that give something."""
        if self._numbers:
            types = ", ".join(["i64"] * len(self._numbers))
            sizes = ", ".join(f"%size{n}_{axis}: index" for n, axis in self._sizes)
            yield f"util.func public @{_NUMBERS}({sizes}) -> ({types}) {{"
            yield from self._code.top.lines
            yield f"util.return {', '.join(self._numbers)} : {types} }}"
        if not self._globals:
            return
        types = ", ".join(["!hal.buffer_view"] * len(self._globals))
        yield from (f"util.global private {name} : {kind}" for name, kind in self._globals.items())
        yield f"util.func public @{_GLOBALS}() -> ({types}) {{\n%one = arith.constant 1 : index"
        for n, (name, kind) in enumerate(self._globals.items()):
            yield f"%g{n} = util.global.load immutable {name} : {kind}"
            yield f"%v{n} = stream.tensor.export %g{n} : tensor<1xi8> in {kind}{{%one}} -> !hal.buffer_view"
        yield f"util.return {', '.join(f'%v{n}' for n in range(len(self._globals)))} : {types} }}"

    def _commands(self, parent: Any) -> Iterator[Command]:
        for op in _inside(parent):
            operands = list(op.operands)
            if op.name in ("stream.cmd.concurrent", "stream.cmd.serial"):
                yield from self._commands(op)
            elif op.name == "stream.cmd.dispatch":
                yield self._dispatch(op)
            elif op.name == "stream.cmd.copy":
                source, _, start, target, _, end, length = operands
                yield Copy(self._place(source, start), self._place(target, end), self._number(length))
            elif op.name == "stream.cmd.fill":
                target, _, start, length, value = operands
                yield Fill(self._place(target, start), self._number(length), self._pattern(value))
            elif op.name != "stream.yield":
                raise _unknown(op.name)

    def _dispatch(self, op: Any) -> Launch:
        workload, constants, resources, _, offsets, _ = _groups(op)
        executable, _, name = op.attributes["entry_points"][0].value
        (variant,) = (part for part in _inside(self._symbols[executable].operation) if part.name.endswith("variant"))
        (export,) = (part for part in _inside(variant) if part.name.endswith("export"))
        if not export.regions[0].blocks or not all(
            part.name.startswith((*_ARITHMETIC, *_SAME, "hal.return")) for part in _inside(export)
        ):
            raise _NoPlan(f"no kernel of ours took one of its products, and IREE chooses the grid for that ({name})")
        known = dict(zip(list(export.regions[0].blocks[0].arguments)[1:], map(self._scalar, workload), strict=True))
        x, y, z = (self._position(self._scalar(value, known)) for value in list(_inside(export))[-1].operands)
        return Launch(
            kernel=re.sub(r"\W", "_", name),  # as IREE names it in the image
            grid=(x, y, z),
            buffers=tuple(map(self._place, resources, offsets)),
            constants=tuple(map(self._number, constants)),
            early=name in self._early,
        )

    def _result(self, view: Any) -> Result:
        if (view := _unhidden(view)) in self._arguments:
            return Result(Place(self._arguments.index(view)), None)
        if (export := view.owner).name != "stream.tensor.export":
            raise _unknown(export.name)
        kind, (resource, *dynamic, _) = export.attributes["source_encoding"].value, export.operands
        shape = [self._scalar(dynamic.pop(0)) if size < 0 else self._code.index(size) for size in kind.shape]
        return Result(self._place(resource), tuple(map(self._position, shape)))

    def _place(self, resource: Any, *offsets: Any) -> Place:
        op = (resource := self._captured.get(resource, resource)).owner
        name = getattr(op, "name", "an argument")
        if name == "stream.resource.subview":
            return self._place(op.operands[0], op.operands[2], *offsets)
        if name in _SAME:
            return self._place(op.operands[resource.result_number], *offsets)
        if name == "stream.tensor.import" and (view := _unhidden(op.operands[0])) in self._arguments:
            buffer = self._arguments.index(view)
        elif name in _ALLOCATIONS:
            buffer = len(self._arguments) + self._allocations.index(op.operation)
        elif name == "util.global.load" and "is_immutable" in op.attributes:
            self._globals[symbol := str(op.attributes["global"])] = str(resource.type)
            buffer = len(self._arguments) + len(self._allocations) + list(self._globals).index(symbol)
        else:
            raise _unknown(name)
        return Place(buffer, tuple(map(self._number, offsets)))

    def _pattern(self, value: Any) -> int:
        repeats = {"i8": 0x01010101, "i16": 0x00010001, "i32": 1}.get(kind := str(value.type))
        if repeats is None:
            raise _unknown(f"a fill with {kind}")
        wide = self._code.op("arith.extui", "i64", self._scalar(value))
        return self._position(self._code.op("arith.muli", "i64", wide, self._code.constant(repeats, "i64")))

    def _number(self, value: Any) -> int:
        return self._position(self._scalar(value))

    def _position(self, scalar: Scalar) -> int:
        if scalar.type != "i64":
            scalar = self._code.op("arith.index_cast" if scalar.type == "index" else "arith.extui", "i64", scalar)
        return self._numbers.setdefault(scalar.name, len(self._numbers))

    def _scalar(self, value: Any, known: dict[Any, Scalar] | None = None) -> Scalar:
        """The same arithmetic in the new function."""
        known = self._scalars if known is None else known
        if value not in known:
            op = value.owner
            name = getattr(op, "name", "an argument")
            if name == "hal.buffer_view.dim" and op.operands[0] in self._arguments:
                self._sizes[size := (self._arguments.index(op.operands[0]), op.attributes["index"].value)] = None
                known[value] = Scalar("%size{}_{}".format(*size), "index", self._code.top)
            elif name in _SAME:
                known[value] = self._scalar(op.operands[value.result_number], known)
            elif name.startswith(_ARITHMETIC) and name != "util.global.load" and len(op.results) == 1:
                attributes = ", ".join(f"{key} = {op.attributes[key]}" for key in op.attributes)
                operands = [self._scalar(operand, known) for operand in op.operands]
                known[value] = self._code.op(name, str(value.type), *operands, attributes=f"{{{attributes}}}")
            else:
                raise _unknown(name)
        return known[value]

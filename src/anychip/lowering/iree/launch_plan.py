"""Write down the `Schedule` of a module that is at IREE's stream level.

Only a straight line of commands has one. A program that reads a value back, or has IREE choose a grid, has not.
"""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any

from iree.compiler import ir

from anychip.artifact.schedule import COPY, FILL, GLOBALS, KEY, NUMBERS, Place, Result, Schedule, Step
from anychip.lowering.codegen.code import Code, Scalar, Unsupported
from anychip.support import codec
from anychip.support.progress import log

_ARITHMETIC = ("arith.", "affine.", "math.", "util.align", "util.global.load")
_SAME = ("util.assume.int", "util.optimization_barrier", "stream.timepoint.await", "stream.resource.dealloca")
# A call is replayed only after IREE has made it once, so its assertions hold.
_CHECKS = ("hal.buffer_view.", "hal.buffer.length", "hal.element_type", "hal.encoding_type", "cf.assert")
_HARMLESS = (*_ARITHMETIC, *_SAME, *_CHECKS, "stream.timepoint.", "stream.tensor.", "stream.resource.subview")
_ALLOCATIONS = ("stream.resource.alloca", "stream.resource.alloc")


def add_schedule(module: Any, results: int, donated: int, waiting: Collection[str]) -> None:
    """`results` is how many the runtime reads, and `donated` is as in the signature.

    `waiting` names the kernels that wait for the previous one.
    """
    symbols = ir.SymbolTable(module.operation)
    try:
        text = _Reader(symbols, symbols["main$async"].operation, waiting).functions(results, donated)
    except Unsupported as reason:
        log.debug("No schedule, because of %s", reason)
        return
    holder = ir.Module.parse(text)
    for op in list(holder.body.operations):
        if op.operation.name == "util.func":
            module.body.append(op)


def _inside(op: Any) -> Iterator[Any]:
    return (child.operation for child in op.regions[0].blocks[0].operations)


def _groups(op: Any) -> list[list[Any]]:
    ends = itertools.accumulate(op.attributes["operandSegmentSizes"], initial=0)
    return [list(op.operands)[start:end] for start, end in itertools.pairwise(ends)]


class _Reader:
    def __init__(self, symbols: Any, function: Any, waiting: Collection[str]):
        if len(function.regions[0].blocks) > 1:
            raise Unsupported("branches")
        self._symbols, self._waiting, self._ops = symbols, waiting, list(_inside(function))
        self._arguments = [value for value in function.regions[0].blocks[0].arguments if "fence" not in str(value.type)]
        self._allocations = [op for op in self._ops if op.name in _ALLOCATIONS]
        self._code, self._scalars, self._captured = Code(), dict[Any, Scalar](), dict[Any, Any]()
        self._numbers: dict[str, int] = {}
        self._sizes: dict[tuple[int, int], None] = {}
        self._globals: dict[str, str] = {}  # their types

    def functions(self, count: int, donated: int) -> str:
        steps: list[Step] = []
        for op in self._ops[:-1]:
            if op.name == "stream.cmd.execute":
                self._captured |= dict(zip(op.regions[0].blocks[0].arguments, op.operands, strict=False))
                steps += self._commands(op)
            elif not op.name.startswith((*_HARMLESS, *_ALLOCATIONS)):
                raise Unsupported(op.name)
        views = list(self._ops[-1].operands)[:count]
        results, tensors = tuple(map(self._result, views[: count - donated])), self._arguments[:-1]
        for view, given in zip(views[count - donated :], tensors[len(tensors) - donated :], strict=True):
            if view != given and self._place(view.owner.operands[0]) != Place(self._arguments.index(given), ()):
                raise Unsupported("an update that is not in place")
        allocations = tuple(self._number(op.operands[0]) for op in self._allocations)
        schedule = Schedule(len(self._arguments), tuple(self._sizes), allocations, tuple(steps), results)
        types = ", ".join(["i64"] * len(self._numbers))
        reflection = f'iree.reflection = {{"{KEY}" = {ir.StringAttr.get(codec.encode(schedule))}}}'
        return "\n".join([
            f"util.func public @{NUMBERS}({', '.join(f'%size{n}_{axis}: index' for n, axis in self._sizes)})",
            f"-> ({types}) attributes {{{reflection}}} {{",
            *self._code.top.lines,
            f"util.return {', '.join(self._numbers)} : {types} }}",
            *self._views_of_globals(),
        ])  # fmt: skip

    def _views_of_globals(self) -> Iterator[str]:
        if not self._globals:
            return
        types = ", ".join(["!hal.buffer_view"] * len(self._globals))
        yield from (f"util.global private {name} : {kind}" for name, kind in self._globals.items())
        yield f"util.func public @{GLOBALS}() -> ({types}) {{\n%one = arith.constant 1 : index"
        for n, (name, kind) in enumerate(self._globals.items()):
            yield f"%g{n} = util.global.load immutable {name} : {kind}"
            yield f"%v{n} = stream.tensor.export %g{n} : tensor<1xi8> in {kind}{{%one}} -> !hal.buffer_view"
        yield f"util.return {', '.join(f'%v{n}' for n in range(len(self._globals)))} : {types} }}"

    def _commands(self, parent: Any) -> Iterator[Step]:
        for op in _inside(parent):
            operands = list(op.operands)
            if op.name in ("stream.cmd.concurrent", "stream.cmd.serial"):
                yield from self._commands(op)
            elif op.name == "stream.cmd.dispatch":
                yield self._dispatch(op)
            elif op.name == "stream.cmd.copy":
                source, _, start, target, _, end, length = operands
                yield Step(COPY, (self._place(source, start), self._place(target, end)), (self._number(length),))
            elif op.name == "stream.cmd.fill":
                target, _, start, length, value = operands
                yield Step(FILL, (self._place(target, start),), (self._number(length), self._pattern(value)))
            elif op.name != "stream.yield":
                raise Unsupported(op.name)

    def _dispatch(self, op: Any) -> Step:
        workload, constants, resources, _, offsets, _ = _groups(op)
        executable, _, name = op.attributes["entry_points"][0].value
        (variant,) = (part for part in _inside(self._symbols[executable].operation) if part.name.endswith("variant"))
        (export,) = (part for part in _inside(variant) if part.name.endswith("export"))
        given = zip(list(export.regions[0].blocks[0].arguments)[1:], map(self._scalar, workload), strict=True)
        known = dict(given)
        grid = [self._scalar(value, known) for value in list(_inside(export))[-1].operands]
        return Step(
            re.sub(r"\W", "_", name),  # as IREE names it in PTX
            tuple(map(self._place, resources, offsets)),
            tuple(map(self._number, constants)),
            tuple(map(self._position, grid)),
            name in self._waiting,
        )

    def _result(self, view: Any) -> Result:
        export = getattr(view.owner, "name", None) == "stream.tensor.export" and view.owner
        if not export:
            raise Unsupported("a result that is an argument")
        kind, (resource, *dynamic, _) = export.attributes["source_encoding"].value, export.operands
        shape = [self._scalar(dynamic.pop(0)) if size < 0 else self._code.index(size) for size in kind.shape]
        place = self._place(resource)
        if not 0 <= place.buffer - len(self._arguments) < len(self._allocations):
            raise Unsupported("a result that is not new")
        return Result(place, tuple(map(self._position, shape)))

    def _place(self, resource: Any, *offsets: Any) -> Place:
        op = (resource := self._captured.get(resource, resource)).owner
        name = getattr(op, "name", "an argument")
        if name == "stream.resource.subview":
            return self._place(op.operands[0], op.operands[2], *offsets)
        if name in _SAME:
            return self._place(op.operands[resource.result_number], *offsets)
        if name == "stream.tensor.import" and op.operands[0] in self._arguments:
            buffer = self._arguments.index(op.operands[0])
        elif name in _ALLOCATIONS:
            buffer = len(self._arguments) + self._allocations.index(op.operation)
        elif name == "util.global.load" and "is_immutable" in op.attributes:
            self._globals[symbol := str(op.attributes["global"])] = str(resource.type)
            buffer = len(self._arguments) + len(self._allocations) + list(self._globals).index(symbol)
        else:
            raise Unsupported(name)
        return Place(buffer, tuple(map(self._number, offsets)))

    def _pattern(self, value: Any) -> int:
        repeats = {"i8": 0x01010101, "i16": 0x00010001, "i32": 1}.get(kind := str(value.type))
        if repeats is None:
            raise Unsupported(f"a fill with {kind}")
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
                raise Unsupported(name)
        return known[value]

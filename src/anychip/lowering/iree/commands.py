"""Read the commands of a function at IREE's stream level, and copy its arithmetic on sizes into a new function."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any

from iree.compiler import ir

from anychip.artifact.iree_module import kernel_name
from anychip.artifact.launch_plan import Command, Copy, Fill, Launch, Place
from anychip.lowering.codegen.code import Code, Scalar

ALLOCATIONS = ("stream.resource.alloca", "stream.resource.alloc")
_ARITHMETIC = ("arith.", "affine.", "math.", "util.align", "util.global.load")
_SAME = ("util.assume.int", "util.optimization_barrier", "stream.timepoint.await", "stream.resource.dealloca")
_VIEWS = ("hal.buffer_view.", "hal.buffer.length", "hal.element_type", "hal.encoding_type", "stream.tensor.")
WITHOUT_EFFECT = (*_ARITHMETIC, *_SAME, *_VIEWS, "stream.timepoint.", "stream.resource.subview", "stream.resource.size")


class NoPlan(Exception):
    """The module can have no launch plan. Its text is the reason, for users."""


def unknown(op: str) -> NoPlan:
    return NoPlan(f"it uses {op}, which a plan cannot hold")


def inside(op: Any) -> Iterator[Any]:
    return (child.operation for child in op.regions[0].blocks[0].operations)


def groups(op: Any) -> list[list[Any]]:
    ends = itertools.accumulate(op.attributes["operandSegmentSizes"], initial=0)
    return [list(op.operands)[start:end] for start, end in itertools.pairwise(ends)]


class CommandReader(ABC):
    """The reader of one straight line of commands. A subclass numbers the buffers.

    `early` names the kernels that wait for the previous one themselves. With `checks`, the new function also makes the
    assertions. Otherwise a call is replayed only after IREE has made it once, and so they hold.
    """

    def __init__(self, symbols: Any, early: Collection[str], checks: bool):
        self._symbols, self._early, self._checks = symbols, early, checks
        self._code, self._scalars, self._captured = Code(), dict[Any, Scalar](), dict[Any, Any]()
        self.numbers: dict[str, int] = {}
        self.sizes: dict[tuple[int, int], None] = {}  # the axes of arguments that the new function takes
        self.values: dict[int, None] = {}  # and the variables

    @abstractmethod
    def _origin(self, resource: Any) -> Place:
        """The place of a resource that is no view of another."""

    def _variable(self, value: Any) -> Scalar:
        """A scalar that no arithmetic gives."""
        raise unknown(getattr(value.owner, "name", "an argument"))

    def function(self, name: str) -> str:
        """The new function, which gives the numbers."""
        types = ", ".join(["i64"] * len(self.numbers))
        sizes = [f"%size{n}_{axis}: index" for n, axis in self.sizes]
        taken = ", ".join([*sizes, *(f"%value{n}: i64" for n in self.values)])
        returned = f"util.return {', '.join(self.numbers)} : {types}" if types else "util.return"
        return "\n".join([f"util.func public @{name}({taken}) -> ({types}) {{", *self._code.top.lines, returned, "}"])

    def _read(self, op: Any) -> Iterator[Command]:
        """The commands of one of the function's own ops."""
        if op.name == "stream.cmd.execute":
            self._captured |= dict(zip(op.regions[0].blocks[0].arguments, op.operands, strict=False))
            yield from self._commands(op)
        elif op.name == "cf.assert":
            if self._checks:
                self._code.top.lines.append(f"cf.assert {self._scalar(op.operands[0]).name}, {op.attributes['msg']}")
        elif op.name == "util.call" and self._checks and not op.results:
            operands = [self._scalar(operand) for operand in op.operands]
            names, types = ", ".join(x.name for x in operands), ", ".join(x.type for x in operands)
            self._code.top.lines.append(f"util.call {op.attributes['callee']}({names}) : ({types}) -> ()")
        elif not op.name.startswith((*WITHOUT_EFFECT, *ALLOCATIONS)):
            raise unknown(op.name)

    def _commands(self, parent: Any) -> Iterator[Command]:
        for op in inside(parent):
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
            elif op.name not in ("stream.yield", "stream.cmd.flush"):
                raise unknown(op.name)

    def _dispatch(self, op: Any) -> Launch:
        workload, constants, resources, _, offsets, _ = groups(op)
        executable, _, name = op.attributes["entry_points"][0].value
        (variant,) = (part for part in inside(self._symbols[executable].operation) if part.name.endswith("variant"))
        (export,) = (part for part in inside(variant) if part.name.endswith("export"))
        if not export.regions[0].blocks or not all(
            part.name.startswith((*_ARITHMETIC, *_SAME, "hal.return")) for part in inside(export)
        ):
            raise NoPlan(f"no kernel of ours took one of its products, and IREE chooses the grid for that ({name})")
        known = dict(zip(list(export.regions[0].blocks[0].arguments)[1:], map(self._scalar, workload), strict=True))
        x, y, z = (self._position(self._scalar(value, known)) for value in list(inside(export))[-1].operands)
        return Launch(
            kernel=kernel_name(name),
            grid=(x, y, z),
            buffers=tuple(map(self._place, resources, offsets)),
            constants=tuple(map(self._number, constants)),
            early=name in self._early,
        )

    def _place(self, resource: Any, *offsets: Any) -> Place:
        op = (resource := self._captured.get(resource, resource)).owner
        name = getattr(op, "name", "an argument")
        if name == "stream.resource.subview":
            return self._place(op.operands[0], op.operands[2], *offsets)
        if name in _SAME:
            return self._place(op.operands[resource.result_number], *offsets)
        origin = self._origin(resource)
        return Place(origin.buffer, (*origin.offsets, *map(self._number, offsets)))

    def _pattern(self, value: Any) -> int:
        repeats = {"i8": 0x01010101, "i16": 0x00010001, "i32": 1}.get(kind := str(value.type))
        if repeats is None:
            raise unknown(f"a fill with {kind}")
        wide = self._code.op("arith.extui", "i64", self._scalar(value))
        return self._position(self._code.op("arith.muli", "i64", wide, self._code.constant(repeats, "i64")))

    def _number(self, value: Any) -> int:
        return self._position(self._scalar(value))

    def _position(self, scalar: Scalar) -> int:
        if scalar.type.startswith("f"):
            scalar = self._code.op("arith.bitcast", f"i{scalar.type[1:]}", scalar)
        if scalar.type != "i64":
            scalar = self._code.op("arith.index_cast" if scalar.type == "index" else "arith.extui", "i64", scalar)
        return self.numbers.setdefault(scalar.name, len(self.numbers))

    def _scalar(self, value: Any, known: dict[Any, Scalar] | None = None) -> Scalar:
        """The same arithmetic in the new function."""
        known = self._scalars if known is None else known
        if value not in known:
            op = value.owner
            name = getattr(op, "name", "an argument")
            if name == "hal.buffer_view.dim" and isinstance(view := op.operands[0], ir.BlockArgument):
                self.sizes[size := (view.arg_number, op.attributes["index"].value)] = None
                known[value] = Scalar("%size{}_{}".format(*size), "index", self._code.top)
            elif name in _SAME:
                known[value] = self._scalar(op.operands[value.result_number], known)
            elif name.startswith(_ARITHMETIC) and name != "util.global.load" and len(op.results) == 1:
                attributes = ", ".join(f"{key} = {op.attributes[key]}" for key in op.attributes)
                operands = [self._scalar(operand, known) for operand in op.operands]
                known[value] = self._code.op(name, str(value.type), *operands, attributes=f"{{{attributes}}}")
            else:
                known[value] = self._variable(value)
        return known[value]

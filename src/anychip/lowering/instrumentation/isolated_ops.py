"""A program of a model's distinct heavy ops, each on inputs of its own, so that no op passes its rounding to the next.

Each op keeps its types, its symbolic sizes and the views that it reads through, so it gets the model's own kernels.
A user's op that has kernels is among them, with the ops of its definition.
"""

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from anychip.artifact.manifest import any_layer
from anychip.core.program import Derivation, Parameter, Program, Signature, Source, Symbol, TensorSpec, Tree
from anychip.core.records import replace
from anychip.core.shapes import Product, TensorType, parts, value_of
from anychip.lowering.ir import rewriter, strides, tensors
from anychip.lowering.ir.graph import Module, Op, Value
from anychip.lowering.ir.rewriter import Builder
from anychip.ops.base.registry import heavy_ops, operators
from anychip.ops.custom import CUSTOM, CustomCall
from anychip.ops.dequantize import DEQUANTIZE, PARTS, QuantizedWeight
from anychip.ops.grouped_linear import GROUPED_LINEAR
from anychip.ops.round import ROUND
from anychip.ops.route import ROUTE
from anychip.weights import seeded


@dataclass(frozen=True)
class IsolatedOps:
    """A program of isolated ops, with the cost of each."""

    program: Program
    costs: Sequence[tuple[TensorType, Product | int]]  # each result, and the operations for one of its elements
    ops: Sequence[int]  # the numbers of its ops among the model's distinct ones
    of_users: Collection[str]  # the outputs of users' ops

    def work(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """The operations of a call, and the elements of its largest result."""
        elements = [math.prod(value_of(dim, sizes) for dim in kind.shape) for kind, _ in self.costs]
        each = [value_of(cost, sizes) for _, cost in self.costs]
        return sum(a * b for a, b in zip(elements, each, strict=True)), max(elements)


class _NotIsolable(Exception):
    """An operand has a size that only running the model tells, or holds integers, which cannot be made up."""


def isolate(program: Program, known: Collection[str], only: Collection[int] | None = None) -> IsolatedOps | None:
    """The program of a model's distinct heavy ops.

    `known` names the dynamic sizes that the caller has values for. `None` if there is no heavy op.

    `only` has numbers from the `ops` of an earlier result.
    """
    module = Module(program.mlir, program.weights)
    distinct: dict[Hashable, Op] = {}
    for op in module.ops():
        if op.name in heavy_ops() or op.name == CUSTOM.name:
            try:
                distinct.setdefault(_structure(op, known), op)
            except _NotIsolable:
                continue
    chosen = {n: op for n, op in enumerate(distinct.values(), 1) if only is None or n in only}
    if not chosen:
        return None
    copier = _Copier(module)
    with rewriter.editing(module):
        results, costs, of_users = {}, [], []
        for n, op in chosen.items():
            label = CustomCall.of(op).name if op.name == CUSTOM.name else op.name.partition(".")[2]
            for position, value in enumerate(copier.copy(op)):
                place = f"{label} in {any_layer(op.origin.module)}, {n}"
                results[name := f"{place}, result {position + 1}" if position else place] = value
                of_users += [name] * (op.name == CUSTOM.name)
                costs.append((value.type, 1 if position else operators()[op.name].cost(op)))
        inputs = tuple(_spec(name, value) for name, value in copier.inputs.items())
        outputs = tuple(_spec(name, value) for name, value in results.items())
        rewriter.set_interface(module, list(copier.inputs.values()), [*results.values(), *copier.inputs.values()])
    signature = Signature(
        tuple(Parameter(spec.name, Tree("tensor", n)) for n, spec in enumerate(inputs)),
        Tree("tuple", None, tuple(Tree("tensor", n) for n in range(len(outputs)))),
        inputs,
        outputs,
        tuple(Symbol(name) for name in copier.sizes),
    )
    made = Program(module.text(), signature, copier.weights, copier.sources)
    return IsolatedOps(
        replace(made, precision=program.precision, rounds=program.rounds), costs, tuple(chosen), of_users
    )


def _spec(name: str, value: Value) -> TensorSpec:
    return TensorSpec(name, value.dtype, tuple(dim if isinstance(dim, int) else str(dim) for dim in value.shape))


def _inner(value: Value, heavy: Op) -> Op | None:
    """The op that made `value`, if a kernel for the heavy op does its work too."""
    op = value.op
    if op is None or value.weight:
        return None
    if heavy.name == CUSTOM.name:
        return None if value in heavy.args[-2] else op
    reader, maker = operators()[heavy.name], operators().get(op.name)
    if not value.is_tensor or (maker and maker.fused_into_reader) or (reader.strided and op.name in strides.VIEWS):
        return op
    return op if value in reader.absorbs(heavy) else None


def _is_chosen(value: Value, user: Op) -> bool:
    """Whether it numbers experts. Those are the only integers that can be made up."""
    return user.name == GROUPED_LINEAR.name and value == user.operands[3]


def _also_written(heavy: Op) -> list[Value]:
    """The values that its kernel computes on the way and later ops read, such as the sum before a norm."""
    return [value for value in operators()[heavy.name].absorbs(heavy) if len(value.uses) > 1]


def _behind(values: Sequence[Value], ends: Collection[Value] = ()) -> Iterator[Value]:
    """`values` and those that they are computed from, as far as `ends`. A size is computed from nothing."""
    seen, pending = set[Value](), list(values)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            yield value
            if value.op and value not in ends and value.op.name != "aten.size.int":
                pending += value.op.operands


def _check_definition(custom: Op, known: Collection[str]) -> None:
    """A pass may have made the definition read around the op's tensors, which then cannot be replaced."""
    given = set(custom.args[-2])
    read = set(_behind(custom.operands[:-2], given))
    if not given <= read or not all(any(x.op is None or x.weight for x in _behind([each])) for each in given):
        raise _NotIsolable
    for value in read - given:
        if (op := value.op) is None or value.weight or op.has_blocks or op.callee or len(op.results) > 1:
            raise _NotIsolable
        shapes = (x.shape for x in (value, *op.operands) if x.is_tensor)
        if not {name for shape in shapes for dim in shape for name in parts(dim)[1]} <= {*known}:
            raise _NotIsolable


def _structure(heavy: Op, known: Collection[str]) -> Hashable:
    def of_op(op: Op) -> Hashable:
        if op.name == "aten.size.int":
            return of_type(op.operands[0].type.shaped(op.operands[0].shape[op.args[1]]).of("f32"))
        if op.has_blocks or op.callee or (not op.result.is_tensor and any(x.is_tensor for x in op.operands)):
            raise _NotIsolable
        attributes = tuple((name, str(op.raw.attributes[name])) for name in op.raw.attributes)
        return op.name, attributes, tuple(of_value(operand, op) for operand in op.operands)

    def of_value(value: Value, user: Op) -> Hashable:
        if op := _inner(value, heavy):
            return of_op(op)
        if not value.is_tensor:  # such as a loop's counter
            raise _NotIsolable
        if _is_chosen(value, user):
            return of_type(value.type.of("f32"))
        return (value.type if user.name == DEQUANTIZE.name else of_type(value.type)), bool(value.weight)

    def of_type(kind: TensorType) -> Hashable:
        names = {name for dim in kind.shape for name in parts(dim)[1]}
        if not names <= {*known} or 0 in kind.shape or kind.dtype not in ("f32", "f16", "bf16", "bool"):
            raise _NotIsolable
        return kind

    types = tuple(
        of_type(result.type.of("f32") if heavy.name == ROUTE.name else result.type) for result in heavy.results
    )
    if heavy.name == CUSTOM.name:
        _check_definition(heavy, known)
        given = heavy.args[-2]
        return heavy.args[-1], types, tuple((of_value(x, heavy), given.index(x)) for x in given)
    return of_op(heavy), types, operators()[heavy.name].layout(heavy), len(_also_written(heavy))


class _Copier:
    """Adds copies of heavy ops to the end of the function, with new arguments and new weights."""

    def __init__(self, module: Module):
        self._module = module
        self.inputs: dict[str, Value] = {}
        self.sizes: dict[str, Value] = {}
        self.weights: dict[str, Derivation] = {}
        self.sources: dict[str, Source] = {}

    def copy(self, heavy: Op) -> list[Value]:
        """Copy a heavy op, and give its results as its kernel writes them."""
        self._heavy, self._copies = heavy, dict[Value, Value]()
        self._b = b = Builder(self._module.main.terminator)
        for result in heavy.results:
            self._declare_sizes(result.type)
        twin = self._op(heavy).op
        assert twin is not None
        first = tensors.permute(b, twin.result, *operators()[heavy.name].layout(heavy))
        return [first, *twin.results[1:], *(self._copies[value] for value in _also_written(heavy))]

    def _op(self, op: Op) -> Value:
        if op.name == "aten.size.int":
            dim = op.operands[0].shape[op.args[1]]
            self._declare_sizes(TensorType((dim,), "i8"))
            if isinstance(dim, int):
                return self._b.operand(dim)
            size = self._b.operand(dim.factor)
            for name in dim.names:
                named = self._b.aten("size.int", self.sizes[name], 0, result="!torch.int")
                size = self._b.aten("mul.int", size, named, result="!torch.int")
            return size
        if op.name == DEQUANTIZE.name:
            return self._b.copy(op, self._quantized(op))
        return self._b.copy(op, [self._value(operand, op) for operand in op.operands])

    def _value(self, value: Value, user: Op) -> Value:
        if value not in self._copies:
            if op := _inner(value, self._heavy):
                self._copies[value] = self._op(op)
            elif user.name == ROUND.name and value == user.operands[1]:
                self._copies[value] = self._input(value.type, "multipliers")
            elif _is_chosen(value, user):
                self._copies[value] = self._input(value.type, f"{seeded.EXPERTS}{user.args[5]}")
            elif value.weight:
                name = (
                    f"{len(self.weights)}.{'bias' if value.rank == 1 and value not in user.operands[1:2] else 'weight'}"
                )
                self._copies[value] = self._weight(name, Derivation.of(self._source(name, value.type)))
            else:
                self._copies[value] = self._activation(value, user)
        return self._copies[value]

    def _activation(self, value: Value, user: Op) -> Value:
        role = "" if user.name != ROUND.name else "images" if user.attribute("over") == "image" else "rows"
        if operators()[self._heavy.name].channels_last and value.rank == 4 and value != self._heavy.operands[1]:
            batch, channels, *image = value.shape  # as it passes from one kernel to the next
            return tensors.channels_first(self._b, self._input(value.type.shaped(batch, *image, channels), role))
        return self._input(value.type, role)

    def _input(self, kind: TensorType, role: str) -> Value:
        self._declare_sizes(kind)
        self.inputs[f"{len(self.inputs)}:{role}"] = value = rewriter.add_argument(self._module, kind)
        return value

    def _declare_sizes(self, kind: TensorType) -> None:
        """Add the inputs that carry dynamic sizes.

        Each dynamic size is the length of an input of its own, since it may otherwise occur only in products.
        """
        for name in (name for dim in kind.shape for name in parts(dim)[1] if name not in self.sizes):
            carrier = TensorType((Product(1, (name,)),), "f32")
            self.sizes[name] = self.inputs[f"{len(self.inputs)}:"] = rewriter.add_argument(self._module, carrier)

    def _source(self, name: str, kind: TensorType) -> Source:
        self.sources[name] = Source((name,), kind.dtype, tuple(int(str(size)) for size in kind.shape))
        return self.sources[name]

    def _weight(self, name: str, derivation: Derivation) -> Value:
        self.weights[name] = derivation
        return self._b.anychip("weight", result=TensorType(derivation.shape, derivation.dtype), key=name)

    def _quantized(self, op: Op) -> list[Value]:
        weight, name = QuantizedWeight.of(op.result), f"{len(self.weights)}.weight"
        assert weight is not None
        matrix = Derivation.of(self._source(name, op.result.type.of("f32")))
        packing = replace(weight.packing, rounds="sums" in weight.parts)
        made = {
            part: self._weight(
                f"{name}:{part}",
                Derivation("quantize", *kind, (matrix,), {"part": part, **msgspec.to_builtins(packing)}),
            )
            for part, kind in packing.parts(matrix.shape).items()
        }
        return [self._b.operand(made.get(part)) for part in PARTS]

"""A program of a model's distinct heavy ops, each on inputs of its own, so that no op passes its rounding to the next.

Each op keeps its types, its symbolic sizes and the views that it reads through, so it gets the model's own kernels.
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from anychip.artifact.manifest import any_layer
from anychip.core.program import Derivation, Parameter, Program, Signature, Source, Symbol, TensorSpec, Tree
from anychip.core.records import replace
from anychip.core.shapes import Product, TensorType, parts
from anychip.lowering.ir import rewriter, strides, tensors
from anychip.lowering.ir.graph import Module, Op, Value
from anychip.lowering.ir.matching import untransposed
from anychip.lowering.ir.rewriter import Builder
from anychip.lowering.ir.sliding import POOLINGS
from anychip.lowering.quantized import DEQUANTIZE, PARTS, ROUND, Quantized
from anychip.lowering.requests import REQUESTS

_STRIDED = ("anychip.attention", "anychip.rotary", "aten.matmul", "aten.bmm", "aten.mm")
_ON_IMAGES = ("anychip.convolution", *POOLINGS)


@dataclass(frozen=True)
class Isolated:
    program: Program
    costs: Sequence[tuple[TensorType, Product | int]]  # each op's result, and the operations for one of its elements

    def work(self, sizes: Mapping[str, int]) -> tuple[int, int]:
        """The operations of a call, and the elements of its largest result."""
        elements = [math.prod(_evaluated(dim, sizes) for dim in kind.shape) for kind, _ in self.costs]
        each = [_evaluated(cost, sizes) for _, cost in self.costs]
        return sum(a * b for a, b in zip(elements, each, strict=True)), max(elements)


def _evaluated(dim: Product | int, sizes: Mapping[str, int]) -> int:
    factor, names = parts(dim)
    return factor * math.prod(sizes[name] for name in names)


class _NotIsolable(Exception):
    """An operand has a size that only running the model tells, or holds integers, which cannot be made up."""


def isolate(program: Program, known: Collection[str]) -> Isolated | None:
    """`known` names the dynamic sizes that the caller has values for. `None` if there is no heavy op."""
    module = Module(program.mlir, program.weights)
    distinct: dict[Hashable, Op] = {}
    for op in module.ops():
        if op.name in REQUESTS:
            try:
                distinct.setdefault(_structure(op, known), op)
            except _NotIsolable:
                continue
    if not distinct:
        return None
    copier = _Copier(module)
    with rewriter.editing(module):
        results = {
            f"{op.name.partition('.')[2]} in {_place(op)}, {n}": copier.copy(op)
            for n, op in enumerate(distinct.values(), 1)
        }
        costs = [(op.result.type, _cost(op)) for op in distinct.values()]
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
    return Isolated(replace(made, precision=program.precision, rounds=program.rounds), costs)


def _place(op: Op) -> str:
    return any_layer(op.origin.module)


def _spec(name: str, value: Value) -> TensorSpec:
    return TensorSpec(name, value.dtype, tuple(dim if isinstance(dim, int) else str(dim) for dim in value.shape))


def _cost(op: Op) -> Product | int:
    if op.name == "anychip.attention":
        return 4 * op.operands[1].shape[2]
    if op.name in _STRIDED[2:]:
        return 2 * op.operands[0].shape[-1]
    if op.name in ("anychip.linear", "anychip.convolution", "aten.convolution"):
        return math.prod(op.operands[1].shape[1:], start=2)
    return 10


def _inner(value: Value, user: Op, strided: bool) -> Op | None:
    """The op that made `value`, if a kernel for the heavy op does its work too."""
    op = value.op
    if op is None or op.name == "anychip.weight":
        return None
    if not value.is_tensor or op.name in (DEQUANTIZE, ROUND) or (strided and op.name in strides.VIEWS):
        return op
    if user.name == "anychip.linear" and value == user.operands[1] and untransposed(value):
        return op
    adds = user.name == "anychip.norm" and value == user.operands[0] and op.name == "aten.add.Tensor"
    return op if adds and all(side.is_tensor and side.type == value.type for side in op.operands[:2]) else None


def _moved(op: Op) -> bool:
    """Whether an attention kernel writes its heads inside its rows."""
    users = op.result.users
    return op.name == "anychip.attention" and all(u.name == "aten.permute" and u.args[1] == [0, 2, 1, 3] for u in users)


def _kept_sum(op: Op) -> Value | None:
    """What a norm's kernel adds up and also writes, since later ops read it."""
    x = op.operands[0]
    return x if op.name == "anychip.norm" and _inner(x, op, False) and len(x.uses) > 1 else None


def _structure(heavy: Op, known: Collection[str]) -> Hashable:
    def of_op(op: Op) -> Hashable:
        if op.name == "aten.size.int":
            return of_type(op.operands[0].type.shaped(op.operands[0].shape[op.args[1]]).of("f32"))
        if op.has_blocks or op.callee or (not op.result.is_tensor and any(x.is_tensor for x in op.operands)):
            raise _NotIsolable
        attributes = tuple((name, str(op.raw.attributes[name])) for name in op.raw.attributes)
        return op.name, attributes, tuple(of_value(operand, op) for operand in op.operands)

    def of_value(value: Value, user: Op) -> Hashable:
        if op := _inner(value, user, heavy.name in _STRIDED):
            return of_op(op)
        if not value.is_tensor:  # such as a loop's counter
            raise _NotIsolable
        return (value.type if user.name == DEQUANTIZE else of_type(value.type)), bool(value.weight)

    def of_type(kind: TensorType) -> Hashable:
        names = {name for dim in kind.shape for name in parts(dim)[1]}
        if not names <= {*known} or 0 in kind.shape or kind.dtype not in ("f32", "f16", "bf16", "bool"):
            raise _NotIsolable
        return kind

    return of_op(heavy), of_type(heavy.result.type), _moved(heavy), bool(_kept_sum(heavy))


class _Copier:
    """Adds copies of heavy ops to the end of the function, with new arguments and new weights."""

    def __init__(self, module: Module):
        self._module = module
        self.inputs: dict[str, Value] = {}
        self.sizes: dict[str, Value] = {}
        self.weights: dict[str, Derivation] = {}
        self.sources: dict[str, Source] = {}

    def copy(self, heavy: Op) -> Value:
        self._heavy, self._copies = heavy, dict[Value, Value]()
        self._b = b = Builder(self._module.main.terminator)
        self._declare_sizes(heavy.result.type)
        result = self._op(heavy)
        if total := _kept_sum(heavy):
            return tensors.add(b, tensors.cast(b, result, "f32"), tensors.cast(b, self._copies[total], "f32"))
        if _moved(heavy):
            return tensors.permute(b, result, 0, 2, 1, 3)
        return tensors.channels_last(b, result) if heavy.name in _ON_IMAGES else result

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
        if op.name == DEQUANTIZE:
            return self._b.copy(op, self._quantized(op))
        return self._b.copy(op, [self._value(operand, op) for operand in op.operands])

    def _value(self, value: Value, user: Op) -> Value:
        if value not in self._copies:
            if op := _inner(value, user, self._heavy.name in _STRIDED):
                self._copies[value] = self._op(op)
            elif user.name == ROUND and value == user.operands[1]:
                self._copies[value] = self._input(value.type, "multipliers")
            elif value.weight:
                name = f"{len(self.weights)}.{'bias' if value.rank == 1 and value != user.operands[1] else 'weight'}"
                self._copies[value] = self._weight(name, Derivation.of(self._source(name, value.type)))
            else:
                self._copies[value] = self._activation(value, user)
        return self._copies[value]

    def _activation(self, value: Value, user: Op) -> Value:
        role = "" if user.name != ROUND else "images" if user.attribute("over") == "image" else "rows"
        if self._heavy.name in _ON_IMAGES and value.rank == 4 and value != self._heavy.operands[1]:
            batch, channels, *image = value.shape  # as it passes from one kernel to the next
            return tensors.channels_first(self._b, self._input(value.type.shaped(batch, *image, channels), role))
        return self._input(value.type, role)

    def _input(self, kind: TensorType, role: str) -> Value:
        self._declare_sizes(kind)
        self.inputs[f"{len(self.inputs)}:{role}"] = value = rewriter.add_argument(self._module, kind)
        return value

    def _declare_sizes(self, kind: TensorType) -> None:
        """Each dynamic size is the length of an input of its own, since it may otherwise occur only in products."""
        for name in (name for dim in kind.shape for name in parts(dim)[1] if name not in self.sizes):
            carrier = TensorType((Product(1, (name,)),), "f32")
            self.sizes[name] = self.inputs[f"{len(self.inputs)}:"] = rewriter.add_argument(self._module, carrier)

    def _source(self, name: str, kind: TensorType) -> Source:
        self.sources[name] = Source((name,), kind.dtype, tuple(int(str(size)) for size in kind.shape))
        return self.sources[name]

    def _weight(self, name: str, recipe: Derivation) -> Value:
        self.weights[name] = recipe
        return self._b.anychip("weight", result=TensorType(recipe.shape, recipe.dtype), key=name)

    def _quantized(self, op: Op) -> list[Value]:
        weight, name = Quantized.of(op.result), f"{len(self.weights)}.weight"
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

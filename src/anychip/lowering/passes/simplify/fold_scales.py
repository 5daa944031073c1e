"""Scaling and shifting each output of a layer by weights, as a batch norm does, becomes part of the layer's own."""

from anychip.core.program import Derivation
from anychip.core.shapes import product
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import CASTS
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.weights.derivations import in_f32

_BINARY = {"aten.add.Tensor": "add", "aten.sub.Tensor": "subtract", "aten.mul.Tensor": "multiply"}
_UNCHANGED = ("aten.view", "aten.unsqueeze", "aten.clone", "aten.alias", *CASTS)
_FLOATS = ("f32", "f16", "bf16")


@rewrites("anychip.convolution", "anychip.linear")
def fold_scales(op: Op, b: Builder) -> Value | None:
    x, weight, bias, residual = op.args
    if not weight.weight or len(weight.users) > 1 or residual or op.attribute("activation") or x.dtype not in _FLOATS:
        return None
    if op.name == "anychip.linear" and x.dtype == "f16":  # a layer scale may be 1e-6, and the product would underflow
        return None
    if b.module.weights[weight.weight].source_names()[0] in b.module.frozen:
        return None
    steps, last = _chain(op)
    shift = bias and _vector(bias, weight.shape[0])
    if last is None or (bias and shift is None):
        return None
    matrix = in_f32(b.module.weights[weight.weight])
    for step, vector in steps:
        if step == "multiply":
            matrix = Derivation("scale_rows", "f32", matrix.shape, (matrix, vector))
        if shift:
            shift = _apply(step, shift, vector)
        elif step != "multiply":
            shift = vector if step == "add" else _apply("multiply", vector, number=-1.0)

    def stored(name: str, derivation: Derivation) -> Value:
        narrowed = derivation if x.dtype == "f32" else Derivation("cast", x.dtype, derivation.shape, (derivation,))
        return b.weight(f"{weight.weight}*{name}", narrowed)

    folded = b.amend(op, x, stored("scale", matrix), shift and stored("shift", shift), None)
    b.replace(last, folded)
    return folded


def _chain(op: Op) -> tuple[list[tuple[str, Derivation]], Op | None]:
    """The steps after `op`, and the op that ends them. `None` unless one of them scales."""
    axis = 1 if op.name == "anychip.convolution" else op.result.rank - 1
    outputs, value = op.result.shape[axis], op.result
    steps: list[tuple[str, Derivation]] = []
    found: tuple[list[tuple[str, Derivation]], Op | None] = [], None
    while len(value.users) == 1 and (user := value.users[0]).name in (*_BINARY, *CASTS):
        if user.result.shape != value.shape or user.result.dtype not in _FLOATS:
            break
        if user.name in _BINARY:
            first, second = user.operands[:2]
            other = second if first == value else first
            placed = other.rank >= value.rank - axis and other.shape[axis - value.rank] == outputs
            vector = _vector(other, outputs) if placed and user.args[2:] in ([], [1]) else None
            if vector is None or (first != value and "sub" in user.name):
                break
            steps.append((_BINARY[user.name], vector))
        elif user.result.dtype not in ("f32", op.result.dtype):
            break
        value = user.result
        if value.dtype == op.result.dtype and any(step == "multiply" for step, _ in steps):
            found = list(steps), user
    return found


def _vector(value: Value, size: object) -> Derivation | None:
    """How to make `value` from weights alone, flat and in f32, if it has `size` elements."""
    op = value.op
    if op is None or not value.is_tensor or value.dtype not in _FLOATS or product(value.shape) != size:
        return None
    if value.weight:
        derivation = in_f32(op.module.weights[value.weight])
        return derivation.reshaped(derivation.size)
    known = (*_UNCHANGED, *_BINARY, "aten.add.Scalar", "aten.rsqrt")
    if op.name not in known or (first := _vector(op.operands[0], size)) is None:
        return None
    if op.name in _UNCHANGED:
        return first
    if op.name == "aten.rsqrt":
        return _apply("rsqrt", first)
    if op.args[2:] not in ([], [1]):
        return None
    if op.name == "aten.add.Scalar":
        return _apply("add", first, number=op.args[1]) if isinstance(op.args[1], int | float) else None
    second = _vector(op.operands[1], size)
    return second and _apply(_BINARY[op.name], first, second)


def _apply(step: str, *inputs: Derivation, **options: float) -> Derivation:
    return Derivation(step, "f32", inputs[0].shape, inputs, options)

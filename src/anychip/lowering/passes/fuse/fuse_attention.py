"""SDPA, and `softmax(q @ k.T * scale + mask) @ v` written out, become `anychip.attention`."""

import math
from dataclasses import dataclass, field

from anychip.core.dtypes import FLOATS
from anychip.core.shapes import Dim, Shape, product
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import CASTS, is_last_axis, sole_producer, uniform
from anychip.lowering.ir.rewriter import Builder, rewrites

_MATMULS = ("aten.matmul", "aten.bmm", "aten.mm")


@dataclass
class _Scores:
    q: Value
    k_transposed: Value
    scale: float = 1.0
    masks: list[Op] = field(default_factory=list)  # `add` and `where` ops, innermost first
    chain: list[Value] = field(default_factory=list)  # the operand of each that holds the scores


@rewrites("aten.scaled_dot_product_attention", *_MATMULS)
def fuse_attention(op: Op, b: Builder) -> Value | None:
    if op.result.dtype not in FLOATS:
        return None
    return _from_matmuls(op, b) if op.name in _MATMULS else _from_sdpa(op, b)


def _from_sdpa(op: Op, b: Builder) -> Value | None:
    q, k, v, mask, _, causal, scale, grouped = op.args
    if scale is None and isinstance(q.shape[-1], int):
        scale = 1 / math.sqrt(q.shape[-1] or 1)
    elif not isinstance(scale, float):  # known only at run time, so it goes into `q`
        size = b.operand(q.shape[-1])
        root = b.aten("sqrt.int", size, result="!torch.float") if scale is None else None
        q = tensors.elementwise(b, "div.Scalar" if root else "mul.Scalar", q, root or scale)
        scale = 1.0
    return _attention(b, op.result.shape, q, k, v, mask, grouped, scale=scale, causal=causal, empty_rows="zero")


def _from_matmuls(op: Op, b: Builder) -> Value | None:
    weights, v = op.operands
    while cast := sole_producer(weights, *CASTS):
        weights = cast.operands[0]
    guarded = _guarded_softmax(weights)
    softmax, readers = guarded or (sole_producer(weights, "aten._softmax"), 1)
    if softmax is None or not is_last_axis(softmax.args[1], weights.rank) or min(weights.rank, v.rank) < 2:
        return None
    scores = _match_scores(softmax.operands[0], readers)
    if scores is None or scores.q.dtype != v.dtype or min(scores.q.rank, scores.k_transposed.rank) < 2:
        return None
    if weights.shape[-2:] != (scores.q.shape[-2], scores.k_transposed.shape[-1]):
        return None
    k = tensors.transposed(b, scores.k_transposed)
    mask, fill = _combine_masks(b, scores)
    attributes = {"scale": scores.scale, "causal": False, "empty_rows": "zero" if guarded else "nan"}
    result = _attention(b, op.result.shape, scores.q, k, v, mask, False, fill=fill, **attributes)
    return _without_nan_weights(b, result, v) if guarded and readers == 1 else result


def _without_nan_weights(b: Builder, result: Value, v: Value) -> Value:
    """`result` as if its NaN weights had been zero. A softmax with one NaN is NaN all along its row."""
    zeros = tensors.elementwise(b, "sub.Tensor", v, v, 1)  # or NaN, where zero times the value is
    kind = v.type.shaped(*v.shape[:-2], 1, v.shape[-1])
    unweighted = b.aten("sum.dim_IntList", zeros, [v.rank - 2], True, None, result=kind)
    is_nan = tensors.elementwise(b, "ne.Tensor", result, result, dtype="bool")
    return tensors.where(b, is_nan, unweighted, result, result.dtype)


def _guarded_softmax(weights: Value) -> tuple[Op, int] | None:
    """A softmax whose empty rows are made zero, as exporters write SDPA out, and how many ops read its scores.

    ONNX's form, whose scores one op reads, makes every NaN zero, and not only those of an empty row.
    """
    choice = sole_producer(weights, "aten.where.self")
    softmax = choice and uniform(choice.args[1]) == 0 and choice.operands[2].made_by("aten._softmax")
    if not choice or not softmax or softmax.result.type != weights.type:
        return None
    test, result = choice.operands[0], softmax.result
    if (unequal := sole_producer(test, "aten.ne.Tensor")) and unequal.operands == [result, result]:
        return (softmax, 1) if len(result.users) == 3 else None
    steps: list[list[object]] = []
    for name in ("logical_not", "ne.Scalar", "amax", "_to_copy", "logical_not", "eq.Scalar"):
        if (step := sole_producer(test, f"aten.{name}")) is None:
            return None
        test, steps = step.operands[0], [*steps, step.args]
    by_row = steps[1][1] == 0 and is_last_axis(steps[2][1], result.rank) and steps[2][2]
    return (softmax, 2) if by_row and steps[5] == [softmax.operands[0], -math.inf] and len(result.users) == 1 else None


def _match_scores(value: Value, readers: int = 1) -> _Scores | None:
    op = value.op
    if op is None or len(value.users) != readers or value.dtype not in FLOATS:
        return None
    if op.name in _MATMULS:
        return _Scores(op.operands[0], op.operands[1])
    args = op.args
    if op.name in CASTS:
        return _match_scores(args[0])
    if op.name in ("aten.mul.Scalar", "aten.div.Scalar", "aten.mul.Tensor", "aten.div.Tensor"):
        divides = "div" in op.name
        for x, factor in [args] if divides else [args, args[::-1]]:
            number = uniform(factor)
            if number and isinstance(x, Value) and x.is_tensor and x.shape == value.shape:
                scores = _match_scores(x)
                if scores and not scores.masks:
                    scores.scale *= 1 / number if divides else number
                    return scores
    sides = []
    if op.name == "aten.add.Tensor" and args[2] == 1:
        sides = args[:2]
    if op.name == "aten.where.self":
        sides = [x for x, fill in (args[1:], args[:0:-1]) if (number := uniform(fill)) and number < 0]
    for x in sides:
        scores = _match_scores(x)
        # A finite fill replaces what was added before it, and is changed by what is added after it.
        if scores and not (scores.masks and any(_finite_fill(mask) for mask in [*scores.masks, op])):
            scores.masks.append(op)
            scores.chain.append(x)
            return scores
    return None


def _finite_fill(op: Op) -> bool:
    return op.name == "aten.where.self" and -math.inf not in map(uniform, op.args[1:])


def _combine_masks(b: Builder, scores: _Scores) -> tuple[Value | None, float | None]:
    """The mask and its fill. One mask that hides by -inf needs none, since it will become a bool one."""
    combined, fill = None, None
    for op, x in zip(scores.masks, scores.chain, strict=True):
        if op.name == "aten.add.Tensor":
            mask = op.operands[1] if op.operands[0] == x else op.operands[0]
            if len(scores.masks) > 1 or mask.dtype not in FLOATS:
                mask = tensors.cast(b, mask, "f32")
            combined = mask if combined is None else tensors.add(b, combined, mask)
            continue
        kept_first = op.operands[1] == x
        keep = op.operands[0] if kept_first else tensors.elementwise(b, "logical_not", op.operands[0])
        if _finite_fill(op):
            return keep, float(uniform(op.args[2 if kept_first else 1]) or 0)
        combined = tensors.where(b, keep, 0.0 if combined is None else combined, -math.inf, "f32")
        fill = -math.inf if len(scores.masks) > 1 else None
    return combined, fill


def _attention(
    b: Builder, shape: Shape, q: Value, k: Value, v: Value, mask: Value | None, grouped: bool, **attributes: object
) -> Value:
    leading = shape[:-2]
    # With one leading axis, it is the batch unless heads are grouped along it.
    batch, heads = (leading[:-1], leading[-1]) if len(leading) > 1 or (leading and grouped) else (leading, 1)
    has_heads = len(batch) < len(leading)

    def four_axes(x: Value, its_heads: Dim | None = None, whole_batch: bool = True) -> Value:
        x = tensors.with_rank(b, x, len(shape))
        x = x if has_heads else tensors.unsqueeze(b, x, x.rank - 2)
        tail = (x.shape[-3] if its_heads is None else its_heads, *x.shape[-2:])
        its_batch = batch if whole_batch or any(size != 1 for size in x.shape[:-3]) else x.shape[:-3]
        return tensors.view(b, tensors.expand(b, x, *its_batch, *tail), product(its_batch), *tail)

    k, v = four_axes(k), four_axes(v)
    if k.shape[1] != v.shape[1]:
        k, v = (tensors.repeat_heads(b, x, heads) for x in (k, v))
    mask = None if mask is None else four_axes(mask, whole_batch=False)
    q = four_axes(q, heads)
    result = b.anychip("attention", q, k, v, mask, result=q.type.shaped(*q.shape[:3], v.shape[3]), **attributes)
    return tensors.view(b, result, *shape)

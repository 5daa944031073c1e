"""SDPA, and `softmax(q @ k.T * scale + mask) @ v` written out, become `anychip.attention`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from anychip.core.dtypes import FLOATS
from anychip.core.shapes import Dim, Shape, product
from anychip.kernels.sites import fill_marker
from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import CASTS, is_last_axis, sole_producer, uniform
from anychip.lowering.ir.rewriter import Builder, rewrites

_MATMULS = ("aten.matmul", "aten.bmm", "aten.mm")
_SCALINGS = ("aten.mul.Scalar", "aten.div.Scalar", "aten.mul.Tensor", "aten.div.Tensor")
_MOVES = ("aten.permute", "aten.view", "aten.expand")


@dataclass(frozen=True)
class _Step:
    """An op on the way from the product to the weights: a scaling, an `add`, a `where`, or a view of the batch."""

    op: Op
    scores: Value  # its operand that holds them
    factor: float = 1.0

    @property
    def fill(self) -> float | None:
        is_choice = self.op.name == "aten.where.self"
        return float(uniform(self.op.args[2 if self.op.operands[1] == self.scores else 1]) or 0) if is_choice else None

    @property
    def masks(self) -> bool:
        return self.op.name in ("aten.add.Tensor", "aten.where.self")


@dataclass
class _Scores:
    q: Value
    k_transposed: Value
    steps: list[_Step] = field(default_factory=list)  # innermost first

    def then(self, step: _Step) -> "_Scores | None":
        """With one more step, if one mask with one fill can still say it all."""
        fills = {each.fill for each in self.steps} - {None}
        if step.masks and fills and (fills | {step.fill}) - {None, -math.inf}:
            return None
        if step.factor != 1 and (fills or (step.factor < 0 and any(each.masks for each in self.steps))):
            return None
        self.steps.append(step)
        return self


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
    (weights, v), views = op.operands, list[_Step]()
    while (move := sole_producer(weights, *CASTS, "aten.view")) and weights.dtype in FLOATS:
        if move.name not in CASTS and not any(_steps(move)):
            return None
        weights, views = move.operands[0], [*_steps(move), *views]
    guarded = _guarded_softmax(weights)
    softmax, readers = guarded or (sole_producer(weights, "aten._softmax"), 1)
    if softmax is None or not is_last_axis(softmax.args[1], weights.rank) or min(weights.rank, v.rank) < 2:
        return None
    scores = _match_scores(softmax.operands[0], readers)
    if scores is None or min(scores.q.rank, scores.k_transposed.rank) < 2:
        return None
    q, k = (_unwidened(b, x, v.dtype) for x in (scores.q, scores.k_transposed))
    if q is None or k is None or weights.shape[-2:] != (q.shape[-2], k.shape[-1]):
        return None
    k, steps = tensors.transposed(b, k), [*scores.steps, *views]
    for step in steps:
        q, k = (_regrouped(b, x, step) for x in (q, k))
    mask, fill = _combine_masks(b, steps)
    scale = math.prod(step.factor for step in steps)
    attributes = {"scale": float(scale), "causal": False, "empty_rows": "zero" if guarded else "nan"}
    result = _attention(b, op.result.shape, q, k, v, mask, False, fill=fill, **attributes)
    return _without_nan_weights(b, result, v) if guarded and readers == 1 else result


def _regrouped(b: Builder, x: Value, step: _Step) -> Value:
    """`x`, whose leading axes broadcast to those of the scores, as it must be after a step."""
    if step.op.name != "aten.view":
        return x
    x = tensors.with_rank(b, x, 2)
    if all(size == 1 for size in x.shape[:-2]):
        return tensors.view(b, x, *x.shape[-2:])
    whole = tensors.expand(b, x, *step.scores.shape[:-2], *x.shape[-2:])
    return tensors.view(b, whole, *step.op.result.shape[:-2], *x.shape[-2:])


def _unwidened(b: Builder, x: Value, dtype: str) -> Value | None:
    """`x` before it was widened from `dtype`. The kernels sum their products in f32 anyway."""
    if x.dtype == dtype:
        return x
    op = x.made_by(*CASTS, *_MOVES)
    narrow = op and x.dtype == "f32" and _unwidened(b, op.operands[0], dtype)
    if not op or not narrow:
        return None
    return narrow if op.name in CASTS else b.aten(op.name[5:], narrow, *op.operands[1:], result=x.type.of(dtype))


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
    for names in ("logical_not", "ne.Scalar", "amax sum.dim_IntList", "_to_copy", "logical_not", "eq.Scalar"):
        if (step := sole_producer(test, *(f"aten.{name}" for name in names.split()))) is None:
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
    if op.name in CASTS:
        return _match_scores(op.operands[0])
    found = ((scores := _match_scores(step.scores)) and scores.then(step) for step in _steps(op))
    return next(filter(None, found), None)


def _steps(op: Op) -> Iterator[_Step]:
    """The ways in which `op` could be a step."""
    args = op.args
    if op.name in _SCALINGS:
        divides = "div" in op.name
        for x, factor in [args] if divides else [args, args[::-1]]:
            number = uniform(factor)
            if number and math.isfinite(number) and isinstance(x, Value) and x.is_tensor and x.shape == op.result.shape:
                yield _Step(op, x, 1 / number if divides else number)
    elif op.name == "aten.add.Tensor" and args[2] == 1:
        yield from (_Step(op, x) for x in args[:2])
    elif op.name == "aten.where.self":
        yield from (_Step(op, x) for x, fill in (args[1:], args[:0:-1]) if (number := uniform(fill)) and number < 0)
    elif op.name == "aten.view" and op.result.rank >= 2 and args[0].shape[-2:] == op.result.shape[-2:]:
        yield _Step(op, args[0])


def _combine_masks(b: Builder, steps: Sequence[_Step]) -> tuple[Value | None, float | None]:
    """The mask and its fill. One mask that hides by -inf needs none, since it will become a bool one."""
    combined, fill, count = None, None, sum(step.masks for step in steps)
    for step in steps:
        op, wide = step.op, "f64" if step.op.result.dtype == "f64" else "f32"
        if op.name == "aten.add.Tensor":
            mask = op.operands[1] if op.operands[0] == step.scores else op.operands[0]
            if combined is not None:
                mask = tensors.add(b, *(tensors.cast(b, x, wide) for x in (combined, mask)))
            combined = mask if mask.dtype in FLOATS else tensors.cast(b, mask, "f32")
        elif step.fill is not None:
            keep = op.operands[0]
            keep = keep if op.operands[1] == step.scores else tensors.elementwise(b, "logical_not", keep)
            combined = _hidden(b, combined, keep, step.fill)
            fill = step.fill if count > 1 or step.fill > -math.inf else None
        elif combined is not None and step.factor != 1:
            combined = tensors.elementwise(b, "mul.Scalar", tensors.cast(b, combined, wide), float(step.factor))
        elif combined is not None:
            combined = _regrouped(b, combined, step)
    return combined, fill


def _hidden(b: Builder, bias: Value | None, keep: Value, fill: float) -> Value:
    """The mask that adds `bias` where `keep` holds, and marks the other scores for the fill."""
    if bias is None:
        return tensors.where(b, keep, 0.0, fill, "f32") if fill == -math.inf else keep
    if (marker := fill_marker(fill)) > 0:  # a bias of +inf makes its row NaN, and so does a bias of NaN
        bias = tensors.where(
            b, tensors.elementwise(b, "eq.Scalar", bias, marker, dtype="bool"), math.nan, bias, bias.dtype
        )
    return tensors.where(b, keep, bias, marker, bias.dtype)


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

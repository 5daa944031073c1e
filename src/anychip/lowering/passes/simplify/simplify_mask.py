"""Find the structure in an attention mask.

Models build one dense [batch, 1, queries, keys] mask from a causal triangle, the padding, and terms that are always
true. The triangle becomes the `causal` attribute, so that kernels skip half the work, and what remains is left
unexpanded, so that its memory is linear in the length.
"""

import functools
import math
from collections import Counter

from anychip.lowering.ir import tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import uniform
from anychip.lowering.ir.rewriter import Builder, rewrites

# An integer tensor as a linear function of the position: a coefficient for each axis, counted from the last as -1,
# and the constant term under 0.
_Linear = Counter[int]
_CAUSAL = {-2: 1, -1: -1}  # query - key >= 0
_AT_LEAST_ZERO = {"ge": (1, 0), "gt": (1, -1), "le": (-1, 0), "lt": (-1, -1)}  # sign and shift of `x - y`


@rewrites("anychip.attention")
def simplify_mask(op: Op, b: Builder) -> Value | None:
    q, k, v, mask = op.args
    if mask is None:
        return None
    core = _unexpanded(mask)
    choice = core.made_by("aten.where.self")
    fills = [uniform(side) for side in choice.args[1:]] if choice else []
    if choice and fills in ([0, -math.inf], [-math.inf, 0]):
        terms = conjunction(choice.operands[0], fills[0] == 0)
    elif mask.dtype == "bool":
        terms = conjunction(core, True)
    elif choice and (lean := _without_idle_terms(b, choice, fills)):
        return b.amend(op, q, k, v, lean)
    else:
        return None if _same_elements(core, mask) else b.amend(op, q, k, v, tensors.with_rank(b, core, 4))

    def is_causal(term: tuple[Value, bool]) -> bool:
        return term[0].shape[-2:] == (q.shape[2], k.shape[2]) and inequality(*term) == _CAUSAL

    causal = [term for term in terms if is_causal(term) and hides(op)]
    rest = [term for term in terms if term not in causal and not _always_holds(*term)]
    if mask.dtype == "bool" and len(rest) == len(terms) and _same_elements(core, mask):
        return None
    return b.amend(op, q, k, v, joined(b, rest), causal=bool(causal) or op.attribute("causal"))


def hides(attention: Op) -> bool:
    """Whether the keys that its mask leaves out have no weight at all."""
    return attention.attribute("fill") in (None, -math.inf)


def _without_idle_terms(b: Builder, choice: Op, fills: list[bool | int | float | None]) -> Value | None:
    """Drop the terms of a mask that always hold.

    A finite fill is not a bool mask, since a row of it averages. Its condition may still lose an axis.
    """
    terms = conjunction(choice.operands[0], True)
    rest = [term for term in terms if not _always_holds(*term)]
    kept, hidden = fills
    if kept is None or hidden is None or len(rest) == len(terms) or (condition := joined(b, rest)) is None:
        return None
    return tensors.where(b, condition, float(kept), float(hidden), choice.result.dtype)


def joined(b: Builder, terms: list[tuple[Value, bool]]) -> Value | None:
    """The mask that `conjunction` would give these terms for."""
    kept = [value if wanted else tensors.elementwise(b, "logical_not", value) for value, wanted in terms]
    if not kept:
        return None
    return tensors.with_rank(b, functools.reduce(lambda x, y: tensors.elementwise(b, "logical_and", x, y), kept), 4)


def _same_elements(core: Value, mask: Value) -> bool:
    return (1,) * (4 - core.rank) + core.shape == mask.shape


def _unexpanded(value: Value) -> Value:
    """Skips the ops that only broadcast."""
    while op := value.made_by("aten.expand", "aten.unsqueeze", "aten.view"):
        source = op.operands[0]
        if op.name != "aten.expand" and (1,) * (value.rank - source.rank) + source.shape != value.shape:
            break
        value = source
    return value


def conjunction(value: Value, wanted: bool) -> list[tuple[Value, bool]]:
    """Bool tensors, each with the value it must have for `value` to equal `wanted`."""
    value = _unexpanded(value)
    op = value.op
    if op is not None and all(x.is_tensor and x.dtype == "bool" for x in op.operands):
        joins = (
            ("aten.bitwise_and.Tensor", "aten.logical_and") if wanted else ("aten.bitwise_or.Tensor", "aten.logical_or")
        )
        if op.name in joins:
            return [term for operand in op.operands for term in conjunction(operand, wanted)]
        if op.name in ("aten.logical_not", "aten.bitwise_not"):
            return conjunction(op.operands[0], not wanted)
        if op.name == "aten.where.self" and [uniform(side) for side in op.args[1:]] == [1, 0]:
            return conjunction(op.operands[0], wanted)
    return [(value, wanted)]


def _always_holds(value: Value, wanted: bool) -> bool:
    if (number := uniform(value)) is not None:
        return bool(number) == wanted
    form = inequality(value, wanted)
    return form is not None and all(coefficient >= 0 for coefficient in form.values())


def inequality(value: Value, wanted: bool) -> dict[int, int] | None:
    """The linear function that is at least zero exactly where `value` equals `wanted`."""
    op = value.op
    kind = op.name.split(".")[1] if op else ""
    if op is None or kind not in _AT_LEAST_ZERO or (form := _sum(op.args[0], op.args[1], -1)) is None:
        return None
    sign, shift = _AT_LEAST_ZERO[kind]
    if not wanted:
        sign, shift = -sign, -shift - 1
    form = Counter({axis: sign * coefficient for axis, coefficient in form.items()})
    form[0] += shift
    return {axis: coefficient for axis, coefficient in form.items() if coefficient}


def _sum(x: object, y: object, sign: int) -> _Linear | None:
    first, second = _linear(x), _linear(y)
    if first is None or second is None:
        return None
    first.update({axis: sign * coefficient for axis, coefficient in second.items()})
    return first


def _linear(value: object) -> _Linear | None:
    if type(value) is int:
        return Counter({0: value})
    if not isinstance(value, Value) or not value.is_tensor or value.dtype != "i64" or (op := value.op) is None:
        return None
    args = op.args
    if op.name == "aten.arange.start_step" and type(args[0]) is int and type(args[2]) is int:
        return Counter({0: args[0], -1: args[2] if value.shape != (1,) else 0})
    if op.name in ("aten.add.Scalar", "aten.add.Tensor", "aten.sub.Scalar", "aten.sub.Tensor") and args[2] == 1:
        return _sum(args[0], args[1], 1 if "add" in op.name else -1)
    if op.name not in ("aten.expand", "aten.unsqueeze", "aten.view") or (inner := _linear(args[0])) is None:
        return None
    if op.name == "aten.expand":
        return inner
    old, new = ([axis - x.rank for axis, size in enumerate(x.shape) if size != 1] for x in (args[0], value))
    if [args[0].shape[axis] for axis in old] != [value.shape[axis] for axis in new]:
        return None
    return Counter({0: inner[0]} | {to: inner[axis] for axis, to in zip(old, new, strict=True)})

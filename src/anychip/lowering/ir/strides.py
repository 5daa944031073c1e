"""See a value as a strided window on an earlier one, so that a kernel can read it without a copy."""

from dataclasses import dataclass

from anychip.core.dtypes import NUMPY
from anychip.core.records import replace
from anychip.core.shapes import Dim, Shape, dense_strides, parts, quotient, total
from anychip.lowering.ir.graph import Op, Value


@dataclass(frozen=True)
class Window:
    """A strided view of a dense tensor."""

    base: Value
    offset: Dim
    strides: Shape


def dense(value: Value) -> Window:
    return Window(value, 0, dense_strides(value.shape))


def window(value: Value) -> Window:
    op = value.made_by(*_STEPS)
    return (op and _STEPS[op.name](op, window(op.operands[0]))) or dense(value)


def _permute(op: Op, inner: Window) -> Window:
    return replace(inner, strides=tuple(inner.strides[axis] for axis in op.args[1]))


def _expand(op: Op, inner: Window) -> Window:
    old = op.operands[0].shape
    kept = (0 if size == 1 else stride for size, stride in zip(old, inner.strides, strict=True))
    return replace(inner, strides=(0,) * (op.result.rank - len(old)) + tuple(kept))


def _slice(op: Op, inner: Window) -> Window | None:
    _, axis, start, *rest = op.args
    start, step = start or 0, rest[1] if rest else 1
    if not isinstance(start, int) or start < 0 or not isinstance(step, int):
        return None
    offset, strides = total(inner.offset, inner.strides[axis] * start), list(inner.strides)
    if rest:
        strides[axis] *= step
    else:
        del strides[axis]
    return None if offset is None else Window(inner.base, offset, tuple(strides))


def _reshape(op: Op, inner: Window) -> Window | None:
    """A reshaped window, if no new axis spans two old ones that are not adjacent in memory."""
    runs: list[tuple[Dim, Dim]] = []  # sizes and strides, innermost first
    for size, stride in zip(op.operands[0].shape[::-1], inner.strides[::-1], strict=True):
        if runs and size != 1 and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * size, runs[-1][1])
        elif size != 1:
            runs.append((size, stride))
    strides: list[Dim] = []
    for size in op.result.shape[::-1]:
        if size == 1:
            strides.append(0 if strides else 1)
            continue
        if not runs or (left := quotient(runs[0][0], size)) is None:
            return None
        strides.append(runs[0][1])
        runs[:1] = [] if left == 1 else [(left, runs[0][1] * size)]
    return replace(inner, strides=tuple(strides[::-1]))


_STEPS = {
    "aten.permute": _permute,
    "aten.expand": _expand,
    **dict.fromkeys(("aten.slice.Tensor", "aten.select.int"), _slice),
    **dict.fromkeys(("aten.view", "aten.unsqueeze", "aten.squeeze.dims", "aten.squeeze.dim"), _reshape),
}
VIEWS = frozenset(_STEPS)
_SLICES = ("aten.slice.Tensor", "aten.select.int")


def may_be_misaligned(value: Value, alignment: int) -> bool:
    """Whether a value may start at an unaligned address.

    IREE gives a kernel a slice that is dense as an address inside its source, whatever the offset.
    """
    values = [value]
    for value in values:
        while op := value.made_by(*_STEPS, "aten.clone", "aten.alias", "aten.view.dtype"):
            value = op.operands[0]
            if op.name in _SLICES and op.args[2] not in (0, None):
                stride, start = dense_strides(value.shape)[op.args[1]], op.args[2]
                step = stride * start if isinstance(start, int) and start > 0 else stride
                if parts(step)[0] * NUMPY[value.dtype].itemsize % alignment:
                    return True
        values += [each for each in value.incoming if each not in values]  # an address passes through branches too
    return False

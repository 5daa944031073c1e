"""The greatest value or the mean of each window of an image.

These are PyTorch's own ops, which the frontend keeps whole for small windows. A mean must also round sizes down and
count the padding. They are defined by shifted slices, since torch-mlir's own lowering drops NaNs.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from anychip.core.records import replace
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, torch
from anychip.ops.base.request import Operand, Request
from anychip.ops.convolution import SlidingWindow, padded

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op

_Numbers = Sequence[int]  # one for both axes, or one for each


def max_pool(
    x: Tensor, taps: _Numbers, stride: _Numbers, padding: _Numbers, dilation: _Numbers, ceil_mode: bool = False
) -> Tensor:
    sliding = _sliding(taps, stride, padding, dilation)
    return functools.reduce(torch.maximum, _shifted(x, _rounding_up(sliding, x) if ceil_mode else sliding, -math.inf))


def mean_pool(x: Tensor, taps: _Numbers, stride: _Numbers, padding: _Numbers, *_: Any) -> Tensor:
    sliding = _sliding(taps, stride, padding)
    total: Tensor = functools.reduce(operator.add, _shifted(x, sliding, 0.0))
    return total / float(math.prod(sliding.taps))


def _sliding(taps: _Numbers, stride: _Numbers, padding: _Numbers, dilation: _Numbers = (1,)) -> SlidingWindow:
    return SlidingWindow(*((each[0], each[-1]) for each in (taps, stride or taps, dilation, padding, padding)))


def _rounding_up(sliding: SlidingWindow, x: Tensor) -> SlidingWindow:
    """With padding for one more window, where the last leaves some of the image out and another would start in it."""
    after = list(sliding.after)
    for axis, size in enumerate(x.shape[2:]):
        step, span = sliding.stride[axis], (sliding.taps[axis] - 1) * sliding.dilation[axis] + 1
        missing = (span - size - 2 * sliding.before[axis]) % step
        after[axis] += missing if sliding.places(axis, size) * step < size + sliding.before[axis] else 0
    return replace(sliding, after=(after[0], after[1]))


def _shifted(x: Tensor, sliding: SlidingWindow, fill: float) -> Iterator[Tensor]:
    """For each tap, the element under it in every window."""
    x = padded(x, sliding.before, sliding.after, fill)
    axes = [
        [slice(tap * dilation, (tap + 1 - taps) * dilation or None, stride) for tap in range(taps)]
        for taps, stride, dilation in zip(sliding.taps, sliding.stride, sliding.dilation, strict=True)
    ]
    return (x[:, :, down, across] for down, across in itertools.product(*axes))


class Pooling(Operator):
    """The operator for max or average pooling."""

    label, widens, channels_last = "pooling", True, True

    def requests(self, op: "Op", x: Operand, *settings: Any) -> Iterator[Request | Declined]:
        if not isinstance(channels := x.shape[1], int):
            yield Declined("the number of channels is dynamic")
            return
        kind: Literal["max", "mean"] = "max" if self.fallback is max_pool else "mean"
        sliding = _sliding(*settings[: 4 if kind == "max" else 3])
        down, across = sliding.slides
        yield sliding.request(op, lambda sizes: sites.Pooling(x.dtype, sizes, channels, down, across, kind), x)


MAX_POOL, MEAN_POOL = Pooling("aten.max_pool2d", max_pool), Pooling("aten.avg_pool2d", mean_pool)

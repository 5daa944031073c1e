"""ONNX's convolutions and pooling."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.core.records import replace
from anychip.models.onnx.registry import Context, op, require


@dataclass
class _Window:
    size: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[Any]
    after: list[Any]

    @staticmethod
    def of(
        x: Tensor, size: Sequence[int], *,
        strides: Any = None, dilations: Any = None, pads: Any = None, auto_pad: str = "", kernel_shape: Any = None,
    ) -> "_Window":  # fmt: skip
        ones, pads = [1] * len(size), pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * len(size)
        window = _Window(list(size), strides or ones, dilations or ones, pads[: len(size)], pads[len(size) :])
        if auto_pad.startswith("SAME"):
            axes = zip(x.shape[2:], window.spans, window.strides, strict=True)
            margins = [_same_margins(*axis, upper=auto_pad == "SAME_UPPER") for axis in axes]
            window.before, window.after = map(list, zip(*margins, strict=True))
        return window

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilations, strict=True)]

    def share(self, totals: Sequence[int], auto_pad: str) -> None:
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        self.before, self.after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        widths = [width for pair in zip(self.before[::-1], self.after[::-1], strict=True) for width in pair]
        return functional.pad(x, widths, value=value)

    def taps(self, padded: Tensor) -> list[Tensor]:
        """For each place in the window, the element that every window has there."""
        axes = [
            [slice(n * gap, n * gap + length - span + 1, step) for n in range(size)]
            for size, gap, step, span, length in zip(
                self.size, self.dilations, self.strides, self.spans, padded.shape[2:], strict=True
            )
        ]
        return [padded[:, :, *cuts] for cuts in itertools.product(*axes)]

    def mean(self, padded: Tensor) -> Tensor:
        if max(self.dilations) > 1:
            return torch.stack(self.taps(padded)).mean(0)
        mean: Tensor = getattr(functional, f"avg_pool{len(self.size)}d")(padded, self.size, self.strides)
        return mean

    @property
    def is_even(self) -> bool:
        """Whether both ends of each axis have the same padding, at every size."""
        return all(isinstance(margin, int) for margin in self.before) and self.before == self.after

    @property
    def is_usual(self) -> bool:
        """Whether PyTorch's pooling takes its padding."""
        return self.is_even and all(2 * p <= n for p, n in zip(self.before, self.size, strict=True))

    def rounding_up(self) -> "_Window":
        """The window with the padding that `ceil_mode` adds. No window starts in the padding after the input."""
        axes = zip(self.spans, self.strides, self.after, strict=True)
        return replace(self, after=[max(min(end + step - 1, span - 1), end) for span, step, end in axes])

    @property
    def may_drop_last(self) -> bool:
        """Whether `ceil_mode` drops the last window at some sizes. PyTorch's pooling takes only the example's kind."""
        return any(end + step > span for span, step, end in zip(self.spans, self.strides, self.after, strict=True))


def _same_margins(size: Any, span: int, step: int, upper: bool) -> tuple[Any, Any]:
    """The padding before and after an axis that gives `ceil(size / step)` windows."""

    def margins(left_over: Any) -> tuple[Any, Any]:
        total = torch.sym_max(span - 1 - left_over, 0)
        before = total // 2 if upper else (total + 1) // 2
        return before, total - before

    if isinstance(size, int) or step == 1 or span == 1:
        return margins((size - 1) % step if isinstance(size, int) else 0)
    fixed = margins(0)[0] == margins(step - 1)[0]
    before, _ = margins(0 if fixed else (size - 1) % step)
    return before, span - 1 - before  # no window reaches what is too much, and the padded size stays simple


@op("Conv")
def _convolution(x: Tensor, weight: Tensor, bias: Any = None, *, group: int = 1, **geometry: Any) -> Any:
    w, run = _Window.of(x, weight.shape[2:], **geometry), getattr(functional, f"conv{x.ndim - 2}d")
    x, padding = (x, w.before) if w.is_even else (w.pad(x), 0)
    return run(x, weight, bias, w.strides, padding, w.dilations, group)


@op("ConvTranspose")
def _transposed(
    x: Tensor, weight: Tensor, bias: Any = None, *,
    group: int = 1, output_padding: Any = None, output_shape: Any = None, auto_pad: str = "NOTSET", **geometry: Any,
) -> Any:  # fmt: skip
    w, run = _Window.of(x, weight.shape[2:], **geometry), getattr(functional, f"conv_transpose{x.ndim - 2}d")
    extra = output_padding or [0] * len(w.size)
    if output_shape or auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], w.spans, w.strides, extra, strict=True)
        whole = [(n * step, (n - 1) * step + span + more) for n, span, step, more in axes]
        wanted = output_shape[-len(whole) :] if output_shape else [same for same, _ in whole]
        totals = [int(length - size) for (_, length), size in zip(whole, wanted, strict=True)]
        w.share([max(total, 0) for total in totals], auto_pad)
        w.after = [after + min(total, 0) for after, total in zip(w.after, totals, strict=True)]
    if w.before == w.after and all(more < step for more, step in zip(extra, w.strides, strict=True)):
        return run(x, weight, bias, w.strides, w.before, extra, group, w.dilations)
    w.before, w.after = [-n for n in w.before], [more - n for n, more in zip(w.after, extra, strict=True)]
    result = w.pad(run(x, weight, None, w.strides, 0, 0, group, w.dilations))
    return result if bias is None else result + bias.reshape(-1, *[1] * len(w.size))


def _rounds_up(ceil_mode: int, geometry: dict[str, Any]) -> bool:
    """Whether `ceil_mode` applies. SAME padding decides the number of windows by itself."""
    return bool(ceil_mode) and not geometry.get("auto_pad", "").startswith("SAME")


@op("MaxPool")
def _max_pool(
    x: Tensor, *, context: Context, kernel_shape: Any, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> Any:
    w, run = _Window.of(x, kernel_shape, **geometry), getattr(functional, f"max_pool{x.ndim - 2}d")
    ceil_mode = _rounds_up(ceil_mode, geometry)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    if any(context.outputs[1:]):
        return _max_with_indices(x, w.rounding_up() if ceil_mode else w, lowest, storage_order)
    if w.is_usual and not (ceil_mode and w.may_drop_last):
        return run(x, w.size, w.strides, w.before, w.dilations, ceil_mode=ceil_mode)
    return run((w.rounding_up() if ceil_mode else w).pad(x, lowest), w.size, w.strides, 0, w.dilations)


def _max_with_indices(x: Tensor, w: _Window, lowest: float, storage_order: int) -> tuple[Tensor, Tensor]:
    """The indices count through all of `x`. With `storage_order`, its first spatial axis is the fastest."""
    axes = [0, 1, *(range(x.ndim - 1, 1, -1) if storage_order else range(2, x.ndim))]
    numbers = torch.arange(x.numel()).reshape([x.shape[axis] for axis in axes]).permute(axes)
    values, indices = torch.stack(w.taps(w.pad(x, lowest))), torch.stack(w.taps(w.pad(numbers, -1)))
    best = values.amax(0)
    first = (((values == best) | values.isnan()) & (indices >= 0)).int().argmax(0, keepdim=True)
    return best, indices.gather(0, first)[0]


@op("AveragePool")
def _mean_pool(x: Tensor, *, kernel_shape: Any, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any) -> Any:
    w, run = _Window.of(x, kernel_shape, **geometry), getattr(functional, f"avg_pool{x.ndim - 2}d")
    ceil_mode = _rounds_up(ceil_mode, geometry)
    require(
        max(w.dilations) == 1 or not (ceil_mode and count_include_pad), "dilation with ceil_mode and count_include_pad"
    )
    if w.is_usual and max(w.dilations) == 1 and not (ceil_mode and w.may_drop_last):
        return run(x, w.size, w.strides, w.before, ceil_mode, bool(count_include_pad))
    wide, counted = w.rounding_up() if ceil_mode else w, w.pad(torch.ones_like(x[:1, :1]), count_include_pad)
    beyond = _Window(w.size, [], [], [0] * len(w.size), [a - b for a, b in zip(wide.after, w.after, strict=True)])
    return w.mean(wide.pad(x)) / w.mean(beyond.pad(counted))


@op("LpPool")
def _norm_pool(x: Tensor, *, kernel_shape: Any, ceil_mode: int = 0, p: int = 2, **geometry: Any) -> Tensor:
    w = _Window.of(x, kernel_shape, **geometry)
    powers = (x.float() if x.itemsize == 2 else x).abs().pow(p)
    sums = w.mean((w.rounding_up() if _rounds_up(ceil_mode, geometry) else w).pad(powers)) * math.prod(w.size)
    return sums.pow(1 / p).to(x.dtype)


op("GlobalAveragePool")(lambda x: x.mean(list(range(2, x.ndim)), keepdim=True))
op("GlobalMaxPool")(lambda x: x.amax(list(range(2, x.ndim)), keepdim=True))
op("GlobalLpPool")(lambda x, *, p=2: torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True))

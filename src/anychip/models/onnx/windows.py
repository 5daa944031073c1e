"""ONNX's convolutions, pooling and resizing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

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
            window.share(
                [max(span - 1 - (int((n - 1) % step) if step > 1 else 0), 0) for n, span, step in axes], auto_pad
            )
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

    @property
    def is_usual(self) -> bool:
        """Whether PyTorch's pooling takes its padding."""
        return self.before == self.after and all(2 * p <= n for p, n in zip(self.before, self.size, strict=True))

    def rounding_up(self, x: Tensor) -> "_Window":
        """With the padding that `ceil_mode` adds. No window starts in the padding after the input."""
        after = []
        for n, span, step, before, end in zip(
            x.shape[2:], self.spans, self.strides, self.before, self.after, strict=True
        ):
            last = -(-(n + before + end - span) // step) * step
            after.append(max(last - (step if last >= n + before else 0) + span - n - before, end))
        return _Window(self.size, self.strides, self.dilations, self.before, after)


@op("Conv")
def _convolution(x: Tensor, weight: Tensor, bias: Any = None, *, group: int = 1, **geometry: Any) -> Any:
    w, run = _Window.of(x, weight.shape[2:], **geometry), getattr(functional, f"conv{x.ndim - 2}d")
    x, padding = (x, w.before) if w.before == w.after else (w.pad(x), 0)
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


@op("MaxPool")
def _max_pool(x: Tensor, *, kernel_shape: Any, ceil_mode: int = 0, storage_order: int = 0, **geometry: Any) -> Any:
    w, run = _Window.of(x, kernel_shape, **geometry), getattr(functional, f"max_pool{x.ndim - 2}d")
    if w.is_usual:
        return run(x, w.size, w.strides, w.before, w.dilations, ceil_mode=bool(ceil_mode))
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return run((w.rounding_up(x) if ceil_mode else w).pad(x, lowest), w.size, w.strides, 0, w.dilations)


@op("AveragePool")
def _mean_pool(x: Tensor, *, kernel_shape: Any, ceil_mode: int = 0, count_include_pad: int = 0, **geometry: Any) -> Any:
    w, run = _Window.of(x, kernel_shape, **geometry), getattr(functional, f"avg_pool{x.ndim - 2}d")
    require(max(w.dilations) == 1, "dilation")
    if w.is_usual:
        return run(x, w.size, w.strides, w.before, bool(ceil_mode), bool(count_include_pad))
    wide, counted = w.rounding_up(x) if ceil_mode else w, w.pad(torch.ones_like(x[:1, :1]), count_include_pad)
    beyond = _Window(w.size, [], [], [0] * len(w.size), [a - b for a, b in zip(wide.after, w.after, strict=True)])
    return run(wide.pad(x), w.size, w.strides) / run(beyond.pad(counted), w.size, w.strides)


op("GlobalAveragePool")(lambda x: x.mean(list(range(2, x.ndim)), keepdim=True))
op("GlobalMaxPool")(lambda x: x.amax(list(range(2, x.ndim)), keepdim=True))


@op("Upsample", known=("scales",))
def _upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    return _resized(x, scales, None, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@op("Resize", known=("roi", "scales", "sizes"))
def _resize(x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, *, context: Context, **more: Any) -> Any:
    return _upsample(x, roi, **more) if context.opset < 11 else _resized(x, scales, sizes, **more)


def _resized(
    x: Tensor, scales: Any, sizes: Any, *, mode: str = "nearest", coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor", cubic_coeff_a: float = -0.75, axes: Any = None, antialias: int = 0,
    exclude_outside: int = 0, extrapolation_value: float = 0, keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:  # fmt: skip
    require(not antialias and not exclude_outside, "antialias or exclude_outside")
    require(keep_aspect_ratio_policy == "stretch", keep_aspect_ratio_policy)
    for n, axis in enumerate(axes or range(x.ndim)):
        old = x.shape[axis]
        if sizes:
            new = sizes[n]
        else:
            new = old * int(scales[n]) if float(scales[n]).is_integer() else math.floor(old * scales[n])
        if statically_known_true(new == old) and (sizes or scales[n] == 1):
            continue
        scale = torch.scalar_tensor(new) / old if sizes else torch.scalar_tensor(scales[n])
        x = _sampled(
            x, axis, _sources(coordinate_transformation_mode, old, new, scale), mode, nearest_mode, cubic_coeff_a
        )
    return x


def _sources(transformation: str, old: Any, new: Any, scale: Tensor) -> Tensor:
    """Where in the input each position of the result lies."""
    positions = torch.arange(new, dtype=torch.float32)
    if transformation == "asymmetric":
        return positions / scale
    if transformation == "align_corners":
        return torch.div(positions * (old - 1), torch.sym_max(new - 1, 1))
    require(transformation in ("half_pixel", "pytorch_half_pixel"), transformation)
    centres = (positions + 0.5) / scale - 0.5
    return centres if transformation == "half_pixel" else centres * (torch.scalar_tensor(new) > 1)


def _sampled(x: Tensor, axis: int, at: Tensor, mode: str, rounding: str, a: float) -> Tensor:
    def read(positions: Tensor) -> Tensor:
        return x.index_select(axis, positions.long().clamp(0, x.shape[axis] - 1))

    if mode == "nearest":
        nearest = {"round_prefer_floor": (at - 0.5).ceil(), "round_prefer_ceil": (at + 0.5).floor()}
        return read((nearest | {"floor": at.floor(), "ceil": at.ceil()})[rounding])
    require(x.is_floating_point(), "interpolating integers")
    terms: list[Tensor] = []
    for offset in range(-1, 3) if mode == "cubic" else range(2):
        d = (at - at.floor() - offset).abs()
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
        weight = 1 - d if mode != "cubic" else near if offset in (0, 1) else far
        terms.append(read(at.floor() + offset) * weight.to(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)))
    return sum(terms[1:], terms[0])

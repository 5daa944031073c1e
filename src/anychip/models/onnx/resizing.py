"""ONNX's Resize and Upsample.

ONNX Runtime finds sizes and positions in f32, and its rounding decides how many pixels there are and which is nearest.
Compiled code may divide less exactly, so whatever decides is rounded to f32 here in integers.
"""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from anychip.models.onnx.registry import Context, op, require

_BITS = 24  # of an f32's significand
_MAX_LENGTH = 18  # bits of the lengths whose scaling is exactly f32's. A longer one may differ by a pixel.
_TIE = 1e-6  # a position that is so near the middle of two pixels is in the middle, as in ONNX Runtime
_Ratio = tuple[Any, Any]  # a whole numerator and denominator


@op("Upsample", known=("scales",))
def _upsample(x: Tensor, scales: Any, *, mode: str = "nearest") -> Tensor:
    return _resized(x, scales, None, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@op("Resize", known=("roi", "scales", "sizes"))
def _resize(x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, *, context: Context, **more: Any) -> Any:
    return _upsample(x, roi, **more) if context.opset < 11 else _resized(x, scales, sizes, roi, **more)


def _resized(
    x: Tensor, scales: Any, sizes: Any, roi: Any = None, *,
    mode: str = "nearest", coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor", cubic_coeff_a: float = -0.75, axes: Any = None, antialias: int = 0,
    exclude_outside: int = 0, extrapolation_value: float = 0, keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:  # fmt: skip
    axes, crops = axes or range(x.ndim), coordinate_transformation_mode == "tf_crop_and_resize"
    require(not (antialias and (crops or mode == "nearest")), "antialias with cropping or with the mode nearest")
    olds = [x.shape[axis] for axis in axes]
    news = sizes or [_scaled(old, scale) for old, scale in zip(olds, scales, strict=True)]
    if sizes and keep_aspect_ratio_policy != "stretch":
        (news, scales), sizes = _in_proportion(olds, sizes, keep_aspect_ratio_policy), None
    # ONNX Runtime and PyTorch copy an input that is too small for the scales to add a pixel to.
    may_copy = not sizes and not crops and all(isinstance(scale, float) and 1 <= scale < 2 for scale in scales)
    inside = torch.ones((), dtype=torch.bool)
    for n, (axis, old, new) in enumerate(zip(axes, olds, news, strict=True)):
        region = roi[n :: len(olds)] if crops else [0, 1]
        if statically_known_true(new == old) and (sizes or scales[n] == 1) and region == [0, 1]:
            continue
        scale = (new, old) if sizes else _as_ratio(scales[n])
        if crops:
            at = _cropped(old, new, *region)
            inside = inside & _along((at >= 0) & (at <= old - 1), axis, x)
        else:
            at = _sources(coordinate_transformation_mode, old, new, scale, exact=mode == "nearest")
        if may_copy:
            at = torch.where(_whole(sum(news) - sum(olds)) == 0, torch.arange(new).float(), at)
        if mode == "nearest":
            x = _read(x, axis, _nearest(at, nearest_mode))
            continue
        require(not antialias or all(isinstance(part, int) for part in scale), "antialias at a dynamic scale")
        stretch = max(scale[1] / scale[0], 1) if antialias else 1
        x = _interpolated(x, axis, at, mode, cubic_coeff_a, stretch, bool(exclude_outside))
    return x.masked_fill(~inside, extrapolation_value) if crops else x


def _in_proportion(olds: list[Any], sizes: list[Any], policy: str) -> tuple[list[int], list[float]]:
    """The lengths that one scale for all the axes gives, and that scale for each."""
    require(policy in ("not_larger", "not_smaller"), f"the keep_aspect_ratio_policy {policy}")
    require(all(isinstance(n, int) for n in (*olds, *sizes)), "keep_aspect_ratio_policy with dynamic sizes")
    ratios = np.array(sizes, np.float32) / np.array(olds, np.float32)
    scale = ratios.min() if policy == "not_larger" else ratios.max()
    return [math.floor(float(scale * np.float32(old)) + 0.5) for old in olds], [float(scale)] * len(olds)


def _cropped(old: Any, new: Any, start: float, end: float) -> Tensor:
    """Positions that are evenly spread over a part of the input. Its ends are fractions of the length."""
    require(isinstance(old, int) and isinstance(new, int), "tf_crop_and_resize with dynamic sizes")
    first, last, steps = np.float32(start), np.float32(end), np.arange(new, dtype=np.float32)
    at = (
        first * (old - 1) + steps * (last - first) * (old - 1) / (new - 1)
        if new > 1
        else (first + last) / 2 * (old - 1)
    )
    return torch.tensor(np.ravel(at).tolist(), dtype=torch.float32)


def _scaled(length: Any, scale: Any) -> Any:
    """The whole part of their product in f32, where ten times 0.7 is seven."""
    if isinstance(scale, torch.SymFloat):
        return math.floor(length * scale)
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    lengths = np.arange(1, 1 << _MAX_LENGTH)
    simple = Fraction(scale).limit_denominator(1000)
    wanted = (lengths.astype(np.float32) * np.float32(scale)).astype(np.int64)
    if np.array_equal(lengths * simple.numerator // simple.denominator, wanted):
        return length * simple.numerator // simple.denominator
    # Rounding adds half of the last place, which doubles each time that the product reaches a power of two.
    numerator, denominator = scale.as_integer_ratio()
    powers = [1 << bits for bits in range(_BITS, numerator.bit_length() + _MAX_LENGTH)]
    place = 1 + sum((power >> _BITS) * torch.sym_min(length // -(-power // numerator), 1) for power in powers)
    return (2 * numerator * length + place) // (2 * denominator)


def _as_ratio(scale: Any) -> _Ratio:
    if isinstance(scale, torch.SymFloat):
        return (torch.scalar_tensor(scale) * 2**32).long(), 2**32  # type: ignore[arg-type]
    return float(scale).as_integer_ratio()


def _sources(transformation: str, old: Any, new: Any, scale: _Ratio, exact: bool) -> Tensor:
    """Where in the input each position of the result lies. Unless it is `exact`, the last bit may differ."""
    if transformation == "align_corners":
        return _divided(torch.arange(new) * (old - 1), torch.sym_max(new - 1, 1), exact)
    if transformation == "half_pixel_symmetric":
        require(all(isinstance(n, int) for n in (old, new, *scale)), "half_pixel_symmetric with dynamic sizes")
        shift: float = old / 2 - new * scale[1] / (2 * scale[0])
        return _sources("half_pixel", old, new, scale, exact) + shift
    require(transformation in ("asymmetric", "half_pixel", "pytorch_half_pixel"), transformation)
    halves = 2 * torch.arange(new) + int(transformation != "asymmetric")
    if all(isinstance(part, int) for part in scale) and (not exact or math.frexp(scale[0] / scale[1])[0] == 0.5):
        at = halves.float() / (2 * scale[0] / scale[1])  # every device divides exactly by a power of two
    elif exact:
        significand, power = _rounded(*scale)
        at = _divided(halves * power, 2 * significand, exact)
    else:
        at = halves.float() / (2 * _divided(*scale, exact))
    centred: Tensor = at if transformation == "asymmetric" else at - 0.5
    return centred if transformation in ("asymmetric", "half_pixel") else centred * (torch.scalar_tensor(new) > 1)


def _divided(a: Any, b: Any, exact: bool) -> Tensor:
    a, b = _rounded(a, b) if exact else (_whole(a), _whole(b))
    return torch.div(a.float(), b.float())


def _rounded(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    """The f32 nearest to `a / b`, as its significand over a power of two."""
    a, b = _whole(a), _whole(b)
    powers = torch.tensor([1 << bits for bits in range(2 * _BITS)])
    room = (b * 2**_BITS - 1) // a.clamp(min=1)
    power = torch.where(powers <= room[..., None], powers, 1).amax(-1)
    return (2 * a * power + b) // (2 * b), power


def _whole(number: Any) -> Tensor:
    return number if isinstance(number, Tensor) else torch.scalar_tensor(number, dtype=torch.int64)


def _nearest(at: Tensor, rounding: str) -> Tensor:
    if rounding in ("floor", "ceil"):
        return at.floor() if rounding == "floor" else at.ceil()
    require(rounding in ("round_prefer_floor", "round_prefer_ceil"), rounding)
    past_middle = at - at.floor() - 0.5
    return at.floor() + (past_middle > _TIE if rounding == "round_prefer_floor" else past_middle >= -_TIE)


def _read(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    return x.index_select(axis, positions.long().clamp(0, x.shape[axis] - 1))


def _along(vector: Tensor, axis: int, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


def _interpolated(x: Tensor, axis: int, at: Tensor, mode: str, a: float, stretch: float, only_inside: bool) -> Tensor:
    """The filter is `stretch` times as wide as usual, against aliasing."""
    require(mode in ("linear", "bilinear", "cubic"), f"the mode {mode}")
    require(x.is_floating_point(), "interpolating integers")
    reach, weights = math.ceil(stretch * (2 if mode == "cubic" else 1)), {}
    for offset in range(1 - reach, reach + 1):
        d = (at - at.floor() - offset).abs()
        d = d if stretch == 1 else (d / stretch).clamp(max=2 if mode == "cubic" else 1)
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
        weights[offset] = torch.where(d <= 1, near, far) if mode == "cubic" else 1 - d
        if only_inside:
            weights[offset] = weights[offset] * ((at.floor() + offset >= 0) & (at.floor() + offset < x.shape[axis]))
    if stretch != 1 or only_inside:
        total = sum(weights.values())
        weights = {offset: weight / total for offset, weight in weights.items()}
    terms = [_read(x, axis, at.floor() + n) * _along(weight.to(x.dtype), axis, x) for n, weight in weights.items()]
    return sum(terms[1:], terms[0])

"""Made-up inputs of the example's kind: a mask for a mask, sorted values for sorted ones, and numbers of its size.

They vary what an example of zeros or ones would not, and they let a file hold a reference without the user's data.
"""

import math

import numpy as np

from anychip.core.dtypes import Array, is_float

ATTEMPTS = 4  # each is more cautious than the last, for a model that refuses some values
_FEW = 16  # different integers, for an example that shows no range
_HIDDEN = -1e4  # or less, in a mask that is added to scores


class InputGenerator:
    """The generator of values for one input. `fill` is the value that stands for leaving it out, if it is optional."""

    def __init__(self, name: str, example: Array, fill: int | None = None):
        self._dtype, self._integers = example.dtype, example.dtype.kind in "biu"
        values = np.atleast_1d(example.real if example.size else 0).astype(np.float64)
        finite = values[np.isfinite(values)]
        self._min, self._max = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        self._spread = float(np.sqrt(np.mean(finite**2))) if finite.size else 0.0
        self._constant, self._whole = self._min == self._max, bool((finite == finite.round()).all())
        self._levels = self._mask_levels(name, values, fill)
        with np.errstate(invalid="ignore"):
            varied = values.shape[-1] > (1 if self._integers else 3) and not self._constant
            self._sorted = varied and bool((np.diff(values) >= 0).all())
            self._distinct = varied and self._integers and bool(np.diff(np.sort(values)).all())
            self._shares = varied and self._min >= 0 and bool(np.allclose(values.sum(-1), 1, atol=1e-2))

    @property
    def structured(self) -> bool:
        """Whether repeating its first elements would make another kind of input."""
        return self._levels is not None or self._sorted or self._shares

    def _mask_levels(self, name: str, values: Array, fill: int | None) -> tuple[float, float] | None:
        """The value that most rows start with, and the other one."""
        binary = bool(((values == 0) | (values == 1)).all())
        if binary and fill is not None:
            return fill, 1 - fill
        named = "mask" in name.lower() and (self._integers or self._max == 1)
        if binary and (self._dtype == np.bool_ or named or not self._constant):
            first = round(float(values[..., 0].mean()))
            return first, 1 - first
        hidden = values <= _HIDDEN
        if is_float(self._dtype) and hidden.any() and (hidden | (values == 0)).all():
            return 0, float(values.min())
        return None

    def __call__(self, shape: tuple[int, ...], random: np.random.Generator, attempt: int) -> Array:
        full = shape or (1,)
        if not math.prod(shape):
            return np.zeros(shape, self._dtype)
        if self._levels is not None:
            values = self._mask(self._levels, full, random, attempt)
        elif self._integers:
            values = self._ordered(self._integer(full, random, attempt))
        elif self._dtype.kind == "c":
            values = self._real(full, random, attempt) + 1j * self._real(full, random, attempt)
        else:
            values = self._ordered(self._real(full, random, attempt))
        return values.astype(self._dtype).reshape(shape)

    def _ordered(self, values: Array) -> Array:
        values = np.sort(values) if self._sorted else values
        if self._sorted and self._integers and self._min == 0:  # such as offsets, which must start there
            values[..., 0] = 0
        return values / values.sum(-1, keepdims=True) if self._shares and not self._integers else values

    def _mask(
        self, levels: tuple[float, float], shape: tuple[int, ...], random: np.random.Generator, attempt: int
    ) -> Array:
        """A mask that is padded on the right, as a batch of texts is. The first of several rows is not padded."""
        rows, length = math.prod(shape[:-1]), shape[-1]
        if self._constant and attempt:
            return np.full(shape, self._max)
        lengths = random.integers((length + 1) // 2, max(length, 2), rows)
        lengths[: rows > 1] = length
        return np.where(np.arange(length) < lengths[:, None], *levels).reshape(shape)

    def _integer(self, shape: tuple[int, ...], random: np.random.Generator, attempt: int) -> Array:
        low, high = -int(_round_down(-self._min)), max(int(_round_down(self._max + 1)), 1)
        if attempt == 0 and self._constant:
            high = max(high, _FEW)
        elif attempt == 1:
            high = max(high, 2)
        elif attempt == 2 or self._constant:
            low, high = max(low, min(int(self._min), 1)), max(high, int(self._min > 0) + 1)
            low = max(low, 0) if self._max >= 0 else low  # a negative one may be a mark, as -100 is among labels
        elif attempt == 3:
            low, high = int(self._min), int(self._max) + 1
        high, length = min(high, 2**62), shape[-1]
        if self._distinct and (attempt == 0 or high - low >= length):
            rising = np.sort(random.integers(0, max(high - low - length, 0) + 1, shape)) + np.arange(length)
            return np.asarray(random.permuted(rising, axis=-1) + low)
        return random.integers(min(low, high - 1), high, shape)

    def _real(self, shape: tuple[int, ...], random: np.random.Generator, attempt: int) -> Array:
        if self._min < 0 and not self._constant and attempt == 0:
            return random.standard_normal(shape, np.float32) * np.float32(_round_down(1.5 * self._spread, 0))
        unit = random.random(shape, np.float32) * np.float32(0.9) + np.float32(0.05)
        if self._constant or attempt == 2:
            return unit + np.float32(math.copysign(_round_down(abs(self._max)), self._max) * (attempt == 0))
        if attempt == 3:
            return (self._min + unit * (self._max - self._min)).astype(np.float32)
        values = unit * np.float32(_round_down(1.5 * self._max if attempt == 0 else max(self._max, -self._min), 0))
        return np.floor(values) if self._whole else -values if self._max <= 0 else values


def _round_down(number: float, minimum: float = 1) -> float:
    """Round down to a power of two, which tells next to nothing of the example.

    It is 0 for a number below `minimum`.
    """
    return math.ldexp(0.5, math.frexp(number)[1]) if number >= minimum and number > 0 else 0.0

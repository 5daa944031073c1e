"""How far one result is from another, and how far it may be."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from anychip.core.dtypes import Array, is_float

# Relative error allowed for a whole model, by the narrowest float type that it computes in.
TOLERANCES = {"f64": 1e-6, "f32": 1e-4, "tf32": 1e-2, "f16": 1e-2, "bf16": 4e-2}
# And for one op alone, by that type or the one that it rounds its inputs to.
OP_TOLERANCES = {"f64": 1e-4, "f32": 1e-4, "int8": 1e-4, "tf32": 2e-3, "f16": 2e-3, "fp8": 5e-3, "bf16": 1e-2}
SIXTEEN_BITS = ("f16", "bf16")
MAX_TOLERANCE = 0.6  # for any call. Unrelated values are off by 1 or more.
_ROUNDING_NOISE = {"int8": 5e-2, "fp8": 1e-1}
# One element may be off by this many tolerances of the largest expected value. A norm alone hides a few wrong ones.
_OUTLIER = 10
# Values beyond this share of their type's range stand for "masked". They must match, but must not set the scale.
_HUGE = 0.25


@dataclass(frozen=True)
class Difference:
    """The measures of how far one tensor is from another.

    For integers and bools, `relative` is the share of elements that differ.
    """

    largest: float
    relative: float
    cosine: float = 1.0
    scale: float = 0.0  # the largest expected magnitude; 0 for integers
    nans: int = 0
    infinities: int = 0
    misplaced: int = 0  # NaNs, infinities and masked values that only one side has
    top1: float | None = None  # the share of rows whose largest value is in the same place

    def within(self, tolerance: float) -> bool:
        outlier = self.scale > 0 and self.largest > _OUTLIER * tolerance * self.scale
        return not self.misplaced and not outlier and self.relative <= tolerance

    def __str__(self) -> str:
        misplaced = f", {self.misplaced} misplaced NaN or infinite values" if self.misplaced else ""
        return f"relative error {self.relative:.2g}, largest {self.largest:.2g}{misplaced}"


def tolerance_for(dtype: np.dtype[np.generic], precision: str, noise: float = 0.0, typical: bool = True) -> float:
    """The relative error that an output may have.

    `noise` is PyTorch's own rounding error on the same output, where it was measured.

    Much noise on a `typical` call means that the type is too narrow. An odd call can have it in a sound model: a
    language model's logits for a lone token move by a fifth in bf16.

    In 16 bits the error comes from storing each result, so it is much the same for PyTorch and for us. In f32 it comes
    from the order of sums, and a model that amplifies it can be ten times as far off in one order as in another.
    """
    if not (is_float(dtype) or dtype.kind == "c") and precision in ("f32", "f64"):
        return 0.0
    if precision not in SIXTEEN_BITS:
        return max(TOLERANCES[precision], min(16 * noise, 1e-2 + 3 * noise, MAX_TOLERANCE))
    return max(
        TOLERANCES[precision], min(2 * noise, 4 * TOLERANCES[precision]) if typical else min(3 * noise, MAX_TOLERANCE)
    )


def is_wide(tolerance: float, precision: str) -> bool:
    """Whether a whole model with a wrong kernel might stay within `tolerance`."""
    return tolerance > min(1e-2, 10 * TOLERANCES[precision])


def rounding_noise(rounds: Iterable[str]) -> float:
    """The extra tolerance for layers that round their inputs to these types, where the compile did not measure it."""
    return max((_ROUNDING_NOISE[element] for element in rounds), default=0.0)


def difference(actual: Array, expected: Array) -> Difference:
    if actual.shape != expected.shape:
        return Difference(math.inf, math.inf, 0.0)
    if not expected.size:
        return Difference(0.0, 0.0)
    if expected.dtype.kind in "biu":
        unequal = actual != expected
        gap = np.abs(actual[unequal].astype(np.float64) - expected[unequal].astype(np.float64))
        return Difference(float(gap.max(initial=0)), float(unequal.mean()))
    ours, theirs = _reals(actual), _reals(expected)
    our_kinds, their_kinds = _kinds(ours, theirs, actual), _kinds(theirs, ours, actual)
    ordinary = (our_kinds == 0) & (their_kinds == 0)
    a, b = ours[ordinary], theirs[ordinary]
    error, a_norm, b_norm = (float(np.linalg.norm(values)) for values in (a - b, a, b))
    return Difference(
        largest=float(np.abs(a - b).max(initial=0)),
        relative=error / b_norm if b_norm else error,
        cosine=float(a @ b) / (a_norm * b_norm) if a_norm and b_norm else float(a_norm == b_norm),
        scale=float(np.abs(b).max(initial=0)),
        nans=int(np.isnan(ours).sum()),
        infinities=int(np.isinf(ours).sum()),
        misplaced=int((our_kinds != their_kinds).sum()),
        top1=float((ours.argmax(-1) == theirs.argmax(-1)).mean()) if ours.ndim > 1 and ours.shape[-1] > 1 else None,
    )


def without_worst(actual: Array, expected: Array, share: float) -> Array:
    """`actual`, with that share of its elements put right where they are furthest off."""
    ours, theirs = (each.ravel().astype(np.complex128) for each in (actual, expected))
    with np.errstate(invalid="ignore"):
        gaps = np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, np.abs(ours - theirs))
    worst = np.argsort(gaps)[gaps.size - int(share * gaps.size) :]  # a NaN sorts last
    mended = actual.ravel().copy()
    mended[worst] = expected.ravel()[worst]
    return mended.reshape(actual.shape)


def _reals(values: Array) -> Array:
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    return np.atleast_1d(values).astype(np.float64)


def _kinds(values: Array, others: Array, actual: Array) -> Array:
    """0 for an ordinary number, ±1 for one that is huge on both sides, ±2 for an infinity, 3 for NaN."""
    limit = _HUGE * float(np.finfo(np.float16 if actual.dtype == np.float16 else np.float32).max)
    with np.errstate(invalid="ignore"):
        # A narrower type has its own lowest value, so on the negative side being huge is enough.
        alike = (np.abs(values - others) <= 1e-2 * np.abs(values)) | (np.maximum(values, others) < -limit)
    huge = (np.minimum(np.abs(values), np.abs(others)) > limit) & alike
    return np.where(np.isnan(values), 3, np.sign(values) * np.where(np.isinf(values), 2, huge))

"""Small stand-ins for tensors, which can be compared on another machine. Their fields are part of the result format."""

import math

import numpy as np
from msgspec import Struct, field

from anychip.artifact.reference import sample_positions
from anychip.core.dtypes import NUMPY, Array, as_bytes, short_name
from anychip.core.records import replace
from anychip.core.tolerances import Difference, difference
from anychip.support.checksums import checksum

_BUCKETS = 127  # a prime, so that a column of a matrix is spread over all of them
_CHUNK = _BUCKETS << 13
_MAX_ROWS = 4096


class Sketch(Struct, frozen=True):
    """Every element, under a fixed pseudo-random sign, added into one of a few sums.

    The distance between two sketches estimates that between their tensors. Unlike a sample, it misses no element.
    """

    shape: tuple[int, ...] = field(name="shape")
    sums: bytes = field(name="sums")
    # A checksum of where the NaNs, infinities and masked values are, which the sums leave out.
    marks: str = field(name="marks")

    def __post_init__(self) -> None:
        if len(self.sums) != 8 * _BUCKETS:
            raise ValueError("a sketch has the wrong size")

    @staticmethod
    def of(tensor: Array) -> "Sketch":
        flat = np.ascontiguousarray(tensor).reshape(-1)
        flat = flat.view(np.float32) if flat.dtype.kind == "c" else flat
        sums, marks = np.zeros(_BUCKETS, "<f8"), []
        for start in range(0, flat.size, _CHUNK):
            values = flat[start : start + _CHUNK].astype(np.float64)
            kinds = (np.isnan(values) + 2 * (values == np.inf) + 3 * (values < -_huge(flat))).astype(np.uint8)
            if kinds.any():
                marks.append(f"{start}:{checksum(kinds)}")
                values[kinds > 0] = 0
            values *= _signs(start, values.size)
            sums += np.pad(values, (0, -values.size % _BUCKETS)).reshape(-1, _BUCKETS).sum(0)
        return Sketch(tensor.shape, sums.tobytes(), checksum(",".join(marks).encode()) if marks else "")

    def error(self, expected: "Sketch") -> float:
        """The relative error, to within about 10% of its value."""
        if (self.shape, self.marks) != (expected.shape, expected.marks):
            return math.inf
        ours, theirs = np.frombuffer(self.sums, "<f8"), np.frombuffer(expected.sums, "<f8")
        return math.hypot(*(ours - theirs)) / (math.hypot(*theirs) or 1.0)

    def lone_error(self, expected: "Sketch") -> float:
        """The error of a few elements that are far off, as one sum shows it above the rounding in all the sums."""
        gaps = np.abs(np.frombuffer(self.sums, "<f8") - np.frombuffer(expected.sums, "<f8"))
        return max(float(gaps.max() - 10 * np.median(gaps)), 0.0)


def _huge(tensor: Array) -> float:
    """The threshold for masked values. Values below the negative of this stand for "masked"."""
    return float(np.finfo(np.float16 if tensor.dtype == np.float16 else np.float32).max) / 4


def _signs(start: int, count: int) -> Array:
    """Pseudo-random signs. They come from a hash of our own, since NumPy's generators may change between releases."""
    bits = np.arange(start, start + count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
    signs: Array = 1.0 - 2.0 * (bits >> np.uint64(63))
    return signs


class Output(Struct, frozen=True):
    """A result: whole, or the elements at `sample_positions`. The other fields always describe all of it."""

    dtype: str = field(name="dtype")
    values: bytes = field(name="values")
    sketch: Sketch = field(name="sketch")
    scale: float = field(name="scale")  # the largest ordinary magnitude
    nans: int = field(name="nans")
    infinities: int = field(name="infinities")
    peaks: bytes = field(name="peaks")  # where the largest value is, in a sample of the rows

    def __post_init__(self) -> None:
        if self.dtype not in NUMPY or len(self.values) % NUMPY[self.dtype].itemsize or len(self.peaks) % 8:
            raise ValueError("an output has the wrong size or type")

    @staticmethod
    def of(tensor: Array) -> "Output":
        real, peaks = tensor.dtype.kind not in "biuc", b""
        if real and tensor.size and tensor.ndim > 1 and tensor.shape[-1] > 1:
            places = tensor.argmax(-1).reshape(-1)
            peaks = places[sample_positions(places.size, min(places.size, _MAX_ROWS))].astype("<i8").tobytes()
        sizes = np.abs(tensor if tensor.dtype in (np.float64, np.complex64) else tensor.astype(np.float32))
        scale = float(np.max(sizes, where=sizes < _huge(tensor), initial=0))
        facts = scale, int(np.isnan(sizes).sum()), int(np.isinf(sizes).sum())
        return Output(str(short_name(tensor.dtype)), as_bytes(tensor).tobytes(), Sketch.of(tensor), *facts, peaks)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sketch.shape

    @property
    def count(self) -> int:
        return len(self.values) // NUMPY[self.dtype].itemsize

    @property
    def is_whole(self) -> bool:
        return self.count == math.prod(self.shape)

    def sample(self, count: int) -> Array | None:
        """`count` elements, in the tensor's own shape if that is all of them, or `None` if they were not kept."""
        flat = np.frombuffer(self.values, NUMPY[self.dtype])
        if count == self.count:
            return flat.reshape(self.shape) if self.is_whole else flat
        return flat[sample_positions(flat.size, count)] if self.is_whole else None

    def shrunk(self, count: int) -> "Output":
        kept = self.sample(count) if count < self.count else None
        return self if kept is None else replace(self, values=as_bytes(kept).tobytes())

    def against_answer(self, shape: tuple[int, ...], values: Array) -> Difference:
        """The difference from PyTorch's answer. `values` is whole, or a sample of a tensor of `shape`."""
        ours = self.sample(values.size) if shape == self.shape else None
        found = Difference(math.inf, math.inf, 0.0) if ours is None else difference(ours, values)
        return replace(found, nans=self.nans, infinities=self.infinities)

    def against(self, expected: "Output") -> Difference:
        count = min(self.count, expected.count)
        theirs = expected.sample(count)
        found = self.against_answer(expected.shape, np.zeros(0) if theirs is None else theirs)
        if self.shape != expected.shape or (self.is_whole and expected.is_whole):
            return found
        if self.peaks and len(self.peaks) == len(expected.peaks):
            same = np.frombuffer(self.peaks, "<i8") == np.frombuffer(expected.peaks, "<i8")
            found = replace(found, top1=float(same.mean()))
        # The sketches cover what the sample leaves out.
        if self.sketch.marks != expected.sketch.marks:
            return replace(found, misplaced=max(found.misplaced, 1))
        error = self.sketch.error(expected.sketch)
        if NUMPY[self.dtype].kind in "biu":  # measured as a share of the elements, of which at least one differs
            return replace(found, relative=max(found.relative, bool(error) / math.prod(self.shape)))
        largest = max(found.largest, self.sketch.lone_error(expected.sketch))
        return replace(found, largest=largest, relative=max(found.relative, error), scale=expected.scale)

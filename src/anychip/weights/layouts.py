"""How a weight's elements are ordered in memory. Changing a layout loses nothing."""

import math

import numpy as np
from msgspec import Struct, field

from anychip.core.dtypes import Array
from anychip.core.sizes import ceil_div
from anychip.support.threads import map_in_threads, threads_for

ALIGNMENT = 64
_PIECE = 1 << 21  # the bytes that a thread copies at a time


class Layout(Struct, frozen=True):
    """A weight's order in memory, which is row-major when `panel` is 0.

    Otherwise a matrix [rows, columns] becomes [ceil(rows / panel), columns, panel], padded with zeros, so that one
    vector load brings the same column of neighbouring rows. With `group` above 1, that many neighbouring columns stay
    together, as dot-product instructions read them: [ceil(rows / panel), columns / group, panel * group].

    A convolution's [outputs, channels, height, width] is the matrix whose columns run over height, width and channels.
    """

    panel: int = field(name="panel", default=0)
    group: int = field(name="group", default=1)

    def shape(self, plain: tuple[int, ...]) -> tuple[int, ...]:
        if not self.panel:
            return plain
        return ceil_div(plain[0], self.panel), math.prod(plain[1:]) // self.group, self.panel * self.group

    def pack(self, plain: Array) -> Array:
        """A new, aligned array in this layout."""
        packed = aligned_empty(self.shape(plain.shape), plain)
        if not self.panel:
            _copy(packed, plain)
            return packed
        whole, tail = divmod(len(plain), self.panel)
        by_row = self._by_row(packed)
        rows = np.moveaxis(plain, 1, -1).reshape(len(plain), *by_row.shape[2:])
        _copy(by_row[:whole], rows[: whole * self.panel].reshape(by_row[:whole].shape))
        if tail:
            by_row[whole, :tail] = rows[-tail:]
            by_row[whole, tail:] = 0
        return packed

    def unpack(self, packed: Array, plain: tuple[int, ...]) -> Array:
        if not self.panel:
            return packed
        rows = self._by_row(packed).reshape(len(packed) * self.panel, *plain[2:], plain[1])
        return np.moveaxis(rows[: plain[0]], -1, 1)

    def _by_row(self, packed: Array) -> Array:
        return packed.reshape(*packed.shape[:2], self.panel, self.group).transpose(0, 2, 1, 3)


PLAIN = Layout()
PANELS = Layout(panel=16)
PAIRED_PANELS = Layout(panel=16, group=2)


def _copy(target: Array, source: Array) -> None:
    if target.nbytes < 2 * _PIECE:
        target[...] = source
        return
    step = ceil_div(len(target) * _PIECE, target.nbytes)
    pieces = [slice(top, top + step) for top in range(0, len(target), step)]
    map_in_threads(lambda rows: np.copyto(target[rows], source[rows]), pieces, threads_for(len(pieces)))


def aligned_empty(shape: tuple[int, ...], like: Array) -> Array:
    """An uninitialised, aligned array.

    IREE uses a buffer in place only if it is aligned to 64 bytes; NumPy promises 16.
    """
    size = int(np.prod(shape, dtype=np.int64)) * like.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(like.dtype).reshape(shape)

"""How a weight's elements are ordered in memory. Changing a layout loses nothing."""

from dataclasses import dataclass

import numpy as np

from anychip.dtypes import Array

ALIGNMENT = 64


@dataclass(frozen=True)
class Layout:
    """Row-major when `panel` is 0.

    Otherwise a matrix [rows, columns] becomes [ceil(rows / panel), columns, panel], padded with zeros, so that one
    vector load brings the same column of neighbouring rows.
    """

    panel: int = 0

    def shape(self, plain: tuple[int, ...]) -> tuple[int, ...]:
        if not self.panel:
            return plain
        rows, columns = plain
        return -(-rows // self.panel), columns, self.panel

    def pack(self, plain: Array) -> Array:
        """A new, aligned array in this layout."""
        packed = aligned_empty(self.shape(plain.shape), plain)
        if not self.panel:
            packed[...] = plain
            return packed
        whole, tail = divmod(len(plain), self.panel)
        by_row = packed.transpose(0, 2, 1)
        by_row[:whole] = plain[: whole * self.panel].reshape(whole, self.panel, plain.shape[1])
        if tail:
            by_row[whole, :tail] = plain[-tail:]
            by_row[whole, tail:] = 0
        return packed

    def unpack(self, packed: Array, plain: tuple[int, ...]) -> Array:
        if not self.panel:
            return packed
        return packed.transpose(0, 2, 1).reshape(-1, plain[1])[: plain[0]]


PLAIN = Layout()
PANELS = Layout(panel=16)


def aligned_empty(shape: tuple[int, ...], like: Array) -> Array:
    """IREE uses a buffer in place only if it is aligned to 64 bytes; NumPy promises 16."""
    size = int(np.prod(shape, dtype=np.int64)) * like.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(like.dtype).reshape(shape)

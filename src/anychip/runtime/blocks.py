"""Memory on a CUDA card that graphs use again and again."""

from anychip.runtime import cuda
from anychip.runtime.buffers import Buffers
from anychip.runtime.workspace import is_oversized, with_room


class Block:
    """It grows to what is asked of it, and if it `shrinks`, also follows a need that has become far smaller."""

    def __init__(self, buffers: Buffers, shrinks: bool = False):
        self._buffers, self._shrinks = buffers, shrinks
        self._buffer, self.size, self._address = None, 0, 0

    def address(self, size: int = 0) -> int:
        if size > self.size or not self.size or (self._shrinks and is_oversized(self.size, size)):
            cuda.synchronize(self._buffers.device.ordinal)  # a graph may be using the old memory
            self._buffer, self.size = None, 0
            self._buffer = self._buffers.allocate(room := with_room(size))
            self.size, self._address = room, self._buffers.address(self._buffer)
        return self._address

"""Memory on a CUDA card that graphs use again and again."""

from anychip.runtime.iree.api import HalBuffer
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.workspace import is_oversized, with_room
from anychip.targets.cuda import driver as cuda


class Block:
    """It grows to what is asked of it, and if it `shrinks`, also follows a need that has become far smaller."""

    def __init__(self, memory: IreeMemory, shrinks: bool = False):
        self._memory, self._shrinks = memory, shrinks
        self._buffer: HalBuffer | None = None
        self.size, self._address = 0, 0

    def address(self, size: int = 0) -> int:
        if size > self.size or not self.size or (self._shrinks and is_oversized(self.size, size)):
            cuda.synchronize(self._memory.device.ordinal)  # a graph may be using the old memory
            self._buffer, self.size = None, 0
            self._buffer = self._memory.allocate(room := with_room(size))
            self.size, self._address = room, self._memory.address(self._buffer)
        return self._address

"""Device memory for the parts of a split call."""

import bisect
from collections.abc import Collection
from typing import Any, NamedTuple

from anychip.runtime import buffer_growth
from anychip.runtime.replay.recorder import Recorder


class _Allocation(NamedTuple):
    size: int
    address: int
    buffer: Any


class Pool:
    """Buffers that parts use in turn. All parts run on one stream, so a buffer is free once no variable names it.

    Equal calls get equal addresses, which lets them use the same graphs.
    """

    def __init__(self, recorder: Recorder):
        self._recorder = recorder
        self._allocations: list[_Allocation] = []  # the smallest first
        self._used: set[int] = set()

    @property
    def size(self) -> int:
        return sum(each.size for each in self._allocations)

    def take(self, size: int, busy: Collection[int]) -> int:
        """The address of at least `size` bytes, which is none of the `busy` ones."""
        start = bisect.bisect_left(self._allocations, (size,))
        found = next((each for each in self._allocations[start:] if each.address not in busy), None)
        if found is None or buffer_growth.is_oversized(found.size, size):
            self._keep_only(busy)
            room = max(size, min(buffer_growth.with_room(size), self._recorder.max_buffer_bytes))
            buffer = self._recorder.allocate([room], "u8")
            bisect.insort(self._allocations, found := _Allocation(room, self._recorder.address(buffer), buffer))
        self._used.add(found.address)
        return found.address

    def begin_call(self) -> None:
        self._keep_only(self._used)
        self._used = set()

    def release(self) -> None:
        self._keep_only(())

    def _keep_only(self, addresses: Collection[int]) -> None:
        """Free all the others, if they are worth it."""
        if sum(each.size for each in self._allocations if each.address not in addresses) > buffer_growth.KEPT:
            self._recorder.synchronize()  # a graph may be using them
            self._allocations = [each for each in self._allocations if each.address in addresses]

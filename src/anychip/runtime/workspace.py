"""The memory for a call's intermediate values. It is kept between calls, so that a call allocates only its results."""

from collections.abc import Sequence
from typing import Any

import iree.runtime as rt

from anychip.runtime import exits
from anychip.runtime.buffers import Buffers

KEPT = 1 << 28  # bytes. A larger workspace is given up once a call needs much less.
_REMEMBERED = 1024  # sets of shapes


def with_room(need: int) -> int:
    """So that sizes that creep up do not each cost an allocation."""
    return need + min(need // 4, KEPT) + 64


def is_oversized(size: int, need: int) -> bool:
    return size > KEPT and size > 4 * need


class Workspace:
    def __init__(self, buffers: Buffers, context: Any, program: Any):
        self._buffers, self._context = buffers, context
        self._query = program.lookup_function("main$async_transients_size")
        self._needs: dict[object, int] = {}
        self.size, self._buffer = 0, buffers.allocate(64)
        self._address = 0
        exits.empty_first(self, buffers.device.backend)

    def for_call(self, views: Sequence[Any], shapes: object) -> Any:
        """`shapes` is equal for calls whose `views` have equal shapes."""
        need = self._needs.get(shapes)
        if need is None:
            if len(self._needs) >= _REMEMBERED:
                self._needs.clear()
            need = self._needs[shapes] = self.ask(views)
        self._resize(need)
        return self._buffer

    def address_for(self, shapes: object) -> int | None:
        """`None` unless `for_call` has had these shapes."""
        if (need := self._needs.get(shapes)) is None:
            return None
        self._resize(need)
        self._address = self._address or self._buffers.address(self._buffer)
        return self._address

    def _resize(self, need: int) -> None:
        if need > self.size or is_oversized(self.size, need):
            self._buffers.device.check_size(need, "The intermediate values")
            self._address = 0
            self.size, self._buffer = 0, self._buffers.allocate(64)  # so that the old and the new never coexist
            self._buffers.trim()
            size = min(with_room(need), self._buffers.device.largest_buffer())
            self.size, self._buffer = size, self._buffers.allocate_lasting(size)

    def ask(self, views: Sequence[Any]) -> int:
        if self._query is None:  # the module has no intermediate values
            return 0
        arguments, returned = rt.VmVariantList(len(views) + 3), rt.VmVariantList(1)
        for reference in (*views, self._buffer, rt.HalFence(0), rt.HalFence(0)):
            arguments.push_ref(reference)
        self._context.invoke(self._query, arguments, returned)
        return int(returned.get_variant(0))

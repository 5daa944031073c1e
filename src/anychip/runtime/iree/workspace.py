"""The memory for a call's intermediate values. It is kept between calls, so that a call allocates only its results."""

from collections.abc import Sequence

from anychip.runtime.iree.api import HalBuffer, HalBufferView, new_fence
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.session import Session

KEPT = 1 << 28  # bytes. A larger workspace is given up once a call needs much less.
_REMEMBERED = 1024  # sets of shapes


def with_room(need: int) -> int:
    """So that sizes that creep up do not each cost an allocation."""
    return need + min(need // 4, KEPT) + 64


def is_oversized(size: int, need: int) -> bool:
    return size > KEPT and size > 4 * need


class Workspace:
    def __init__(self, memory: IreeMemory, session: Session):
        self._memory, self._session = memory, session
        self._query = session.program.lookup_function("main$async_transients_size")
        self._needs: dict[object, int] = {}
        self.size, self._buffer = 0, memory.allocate(64)
        self._address = 0
        memory.device.track(self)

    def for_call(self, views: Sequence[HalBufferView], shapes: object) -> HalBuffer:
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
        self._address = self._address or self._memory.address(self._buffer)
        return self._address

    def _resize(self, need: int) -> None:
        if need > self.size or is_oversized(self.size, need):
            self._memory.device.check_size(need, "The intermediate values")
            self._address = 0
            self.size, self._buffer = 0, self._memory.allocate(64)  # so that the old and the new never coexist
            self._memory.trim()
            size = min(with_room(need), self._memory.device.max_buffer_bytes())
            self.size, self._buffer = size, self._memory.allocate_lasting(size)

    def ask(self, views: Sequence[HalBufferView]) -> int:
        if self._query is None:  # the module has no intermediate values
            return 0
        return self._session.query(self._query, [*views, self._buffer, new_fence(0), new_fence(0)]).get_variant(0)

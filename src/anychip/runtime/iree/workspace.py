"""The memory for a call's intermediate values. It is kept between calls, so that a call allocates only its results."""

from collections.abc import Sequence

from anychip.runtime.buffer_growth import is_oversized, with_room
from anychip.runtime.iree.api import ELEMENT_TYPES, HalBuffer, HalBufferView, new_fence, new_view
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.session import Session

_REMEMBERED = 1024  # sets of shapes


class Workspace:
    """One module's buffer for intermediate values."""

    def __init__(self, memory: IreeMemory, session: Session):
        self._memory, self._session = memory, session
        self._query = session.program.lookup_function("main$async_transients_size")
        self.needs: dict[object, int] = {}  # in bytes, by the `shapes` of earlier calls
        self.size, self._buffer = 0, memory.allocate(64)
        self.address = 0  # once `find_address` has found it
        memory.device.track(self)

    def for_call(self, views: Sequence[HalBufferView], shapes: object) -> HalBuffer:
        """A buffer that is large enough for this call. `shapes` is equal for calls whose `views` have equal shapes."""
        need = self.needs.get(shapes)
        if need is None:
            if len(self.needs) >= _REMEMBERED:
                self.needs.clear()
            need = self.needs[shapes] = self.ask(views)
        if not self.suits(need):
            self.resize(need)
        return self._buffer

    def suits(self, need: int, shrinks: bool = True) -> bool:
        return need <= self.size and not (shrinks and is_oversized(self.size, need))

    def resize(self, need: int) -> None:
        self._memory.device.check_size(need, "The intermediate values")
        self.address = 0
        self.size, self._buffer = 0, self._memory.allocate(64)  # so that the old and the new never coexist
        self._memory.trim()
        size = min(with_room(need), self._memory.device.max_buffer_bytes())
        self.size, self._buffer = size, self._memory.allocate_lasting(size)

    def find_address(self) -> int:
        self.address = self._memory.address(new_view(self._buffer, [1], ELEMENT_TYPES["i8"]))
        return self.address

    def ask(self, views: Sequence[HalBufferView]) -> int:
        if self._query is None:  # the module has no intermediate values
            return 0
        return self._session.query(self._query, [*views, self._buffer, new_fence(0), new_fence(0)]).get_variant(0)

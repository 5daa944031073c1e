"""A module's bytecode, started on one of IREE's devices."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from anychip.core.dtypes import Array
from anychip.runtime.iree import api, waiting
from anychip.runtime.iree.api import HalBufferView, Reference, VmFunction, VmVariantList, new_list, new_view
from anychip.runtime.iree.opening import OpenDevice
from anychip.runtime.iree.staging import Timeline
from anychip.runtime.iree.weights import started

T = TypeVar("T")


class Session:
    """IREE's context for one module. It is not safe to share between threads."""

    def __init__(self, opened: OpenDevice, code: Array | bytes, weights: Mapping[str, Array], uploads: bool = False):
        """`uploads` says that the device has to copy the weights. It then shares them with other sessions."""
        self.opened, instance = opened, api.instance()
        self.program = api.bytecode_module(instance, code)
        self.context, self._residents = started(instance, opened, self.program, weights, uploads)
        self._timeline, self._queued = Timeline(opened.hal), opened.driver.queued
        main, async_main = map(self.program.lookup_function, ("main", "main$async"))
        if main is None:
            raise ValueError("the module has no function to call")
        self._main, self._async_main = main, async_main
        polite = waiting.politely if opened.driver.has_workers else lambda wait: wait
        self._invoke, self._wait = polite(self.context.invoke), polite(self._timeline.wait)
        self._nothing = api.new_fence(0)  # to wait for
        opened.device.track(self)

    def call(
        self, operands: Sequence[Reference], count: int, meanwhile: Callable[[list[HalBufferView]], T]
    ) -> tuple[list[HalBufferView], T]:
        """The first `count` results, and what `meanwhile` made of them while a GPU was still working."""
        if not self._queued:
            results = _invoked(self._invoke, self._main, operands, count)
            return results, meanwhile(results)
        results = self.launch(operands, count)
        try:
            return results, meanwhile(results)
        finally:
            self.wait()

    def launch(self, operands: Sequence[Reference], count: int) -> list[HalBufferView]:
        """Queue a call. Its results' elements are there after `wait`, which must come before the next call."""
        assert self._async_main is not None
        self._done = self._timeline.next()
        if waiter := self.opened.waiter:
            waiter.gather()
        fences = self._nothing, api.fence_at(*self._done)
        results = _invoked(self.context.invoke, self._async_main, [*operands, *fences], count)
        if waiter:
            waiter.give_way()
        return results

    def wait(self) -> None:
        if waiter := self.opened.waiter:
            waiter.spin(*self._done)
        self._wait()

    def query(self, function: VmFunction, arguments: Sequence[Reference | int] = ()) -> VmVariantList:
        """The results of one of the module's other functions, which runs on the host."""
        self.context.invoke(function, api.list_of(arguments), returned := new_list(1))
        return returned


def _invoked(
    invoke: Callable[..., None], function: VmFunction, operands: Sequence[Reference], count: int
) -> list[HalBufferView]:
    arguments, returned = new_list(len(operands)), new_list(2 * len(operands) + count)
    for operand in operands:
        arguments.push_ref(operand)
    invoke(function, arguments, returned)
    return [returned.get_as_object(position, new_view) for position in range(count)]

"""A module's bytecode, started on one of IREE's devices."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from anychip.core.dtypes import Array, as_bytes
from anychip.runtime.iree import api, waiting
from anychip.runtime.iree.api import HalBufferView, Reference, VmFunction, VmVariantList, new_list, new_view
from anychip.runtime.iree.opening import Opened
from anychip.runtime.iree.staging import Timeline

T = TypeVar("T")
_instance = functools.cache(api.new_instance)


def parameter_index(weights: Mapping[str, Array]) -> api.ParameterIndex:
    index = api.new_index()
    for key, weight in weights.items():
        index.add_buffer(key, as_bytes(weight))
    return index


class Session:
    """IREE's context for one module. It is not safe to share between threads."""

    def __init__(self, opened: Opened, code: Array | bytes, weights: Mapping[str, Array]):
        self.opened, instance = opened, _instance()
        self.program = api.bytecode_module(instance, code)
        provider = api.parameters_module(instance, parameter_index(weights).create_provider(scope="model"))
        self.context = api.new_context(instance, [provider, api.hal_module(instance, opened.hal), self.program])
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
        given, returned = new_list(len(arguments)), new_list(1)
        for argument in arguments:
            if isinstance(argument, int):
                given.push_int(argument)
            else:
                given.push_ref(argument)
        self.context.invoke(function, given, returned)
        return returned


def _invoked(
    invoke: Callable[..., None], function: VmFunction, operands: Sequence[Reference], count: int
) -> list[HalBufferView]:
    arguments, returned = new_list(len(operands)), new_list(2 * len(operands) + count)
    for operand in operands:
        arguments.push_ref(operand)
    invoke(function, arguments, returned)
    return [returned.get_as_object(position, new_view) for position in range(count)]

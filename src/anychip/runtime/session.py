"""A module's code, started on one of IREE's devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import iree.runtime as rt

from anychip.core.program import STEPS_FUNCTION
from anychip.errors import DeviceError
from anychip.runtime import exits, waiting
from anychip.runtime.devices import Device
from anychip.runtime.opening import open_device
from anychip.runtime.staging import Timeline

_instance = functools.cache(rt.VmInstance)


class Session:
    """Not safe to share between threads."""

    def __init__(self, device: Device, threads: int | None, code: Any, weights: Any):
        """`weights` is IREE's `ParameterIndex`."""
        self._device, self.opened, instance = device, open_device(device, threads), _instance()
        self.program = rt.VmModule.copy_buffer(instance, code)
        provider = rt.create_io_parameters_module(instance, weights.create_provider(scope="model"))
        self.context = rt.VmContext(instance, [provider, rt.create_hal_module(instance, self.opened.hal), self.program])
        self._timeline, self._queued = Timeline(self.opened.hal), device.backend in ("cuda", "vulkan")
        self._main, self._async_main = map(self.program.lookup_function, ("main", "main$async"))
        self._steps = self.program.lookup_function(STEPS_FUNCTION) if device.most_steps else None
        polite = waiting.politely if self.opened.has_workers else lambda wait: wait
        self._invoke, self._wait = polite(self.context.invoke), polite(self._timeline.wait)
        self._nothing = rt.HalFence(0)  # to wait for
        exits.empty_first(self, device.backend)
        self._check_steps()

    def call(self, operands: Sequence[Any], count: int, meanwhile: Callable[[list[Any]], Any]) -> tuple[list[Any], Any]:
        """The first `count` results, and what `meanwhile` made of them while a GPU was still working."""
        if not self._queued:
            results = _invoked(self._invoke, self._main, operands, count)
            return results, meanwhile(results)
        results = self.begin(operands, count)
        try:
            return results, meanwhile(results)
        finally:
            self.finish()

    def begin(self, operands: Sequence[Any], count: int) -> list[Any]:
        """Queue a call. Its results' elements are there after `finish`, which must come before the next call."""
        self._done = self._timeline.next()
        if waiter := self.opened.waiter:
            waiter.gather()
        fences = self._nothing, rt.HalFence.create_at(*self._done)
        results = _invoked(self.context.invoke, self._async_main, [*operands, *fences], count)
        if waiter:
            waiter.give_way()
        return results

    def finish(self) -> None:
        if waiter := self.opened.waiter:
            waiter.spin(*self._done)
        self._wait()
        self._check_steps()

    def _check_steps(self) -> None:
        """Of the code that has run since the last check."""
        if self._steps is not None:
            returned, most = rt.VmVariantList(1), self._device.most_steps
            self.context.invoke(self._steps, rt.VmVariantList(0), returned)
            if (steps := returned.get_variant(0)) > most:
                raise DeviceError(
                    f"{self._device} ends a thread's loops after {most:,} steps, and this model needs {steps:,} at"
                    " these sizes. Use smaller inputs, or another device."
                )


def _invoked(invoke: Callable[..., None], function: Any, operands: Sequence[Any], count: int) -> list[Any]:
    arguments, returned = rt.VmVariantList(len(operands)), rt.VmVariantList(2 * len(operands) + count)
    for operand in operands:
        arguments.push_ref(operand)
    invoke(function, arguments, returned)
    return [returned.get_as_object(position, rt.HalBufferView) for position in range(count)]

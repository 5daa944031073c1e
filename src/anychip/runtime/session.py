"""A module's code, started on one of IREE's devices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import iree.runtime as rt

from anychip.errors import DeviceError
from anychip.program import STEPS_FUNCTION
from anychip.runtime import waiting
from anychip.runtime.devices import Device, open_device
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
        self._timeline = Timeline(self.opened.hal) if device.backend in ("cuda", "vulkan") else None
        self._function = self.program.lookup_function("main$async" if self._timeline else "main")
        self._steps = self.program.lookup_function(STEPS_FUNCTION) if device.most_steps else None
        self._invoke = waiting.politely(self.context.invoke) if self.opened.has_workers else self.context.invoke
        self._nothing = rt.HalFence(0)  # to wait for
        self._check_steps()

    def call(self, operands: Sequence[Any], count: int, meanwhile: Callable[[list[Any]], Any]) -> tuple[list[Any], Any]:
        """The first `count` results, and what `meanwhile` made of them while a GPU was still working."""
        arguments, returned = rt.VmVariantList(len(operands) + 2), rt.VmVariantList(2 * len(operands) + count)
        for operand in operands:
            arguments.push_ref(operand)
        if self._timeline:
            done = self._timeline.next()
            arguments.push_ref(self._nothing)
            arguments.push_ref(rt.HalFence.create_at(*done))
        if waiter := self.opened.waiter:
            waiter.gather()
        self._invoke(self._function, arguments, returned)
        try:
            if waiter:
                waiter.give_way()
            results = [returned.get_as_object(position, rt.HalBufferView) for position in range(count)]
            made = meanwhile(results)
        finally:
            if waiter:
                waiter.spin(*done)
            if self._timeline:
                self._timeline.wait()
        self._check_steps()
        return results, made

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

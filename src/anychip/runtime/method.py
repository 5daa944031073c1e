"""One method of a loaded model."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from anychip.core import sizes
from anychip.core.dtypes import NUMPY, short_name, to_numpy
from anychip.errors import AnychipError, DeviceError, InputError
from anychip.runtime.device import Limits, Timings
from anychip.runtime.executor import Executor
from anychip.runtime.interop import arguments, write_back
from anychip.runtime.interop.device_array import DeviceArray
from anychip.runtime.interop.exchange import Exchange, exchange_for


class Method:
    """A compiled method, which is called like the module's method.

    NumPy in gives NumPy out; torch in gives torch out, on the same device.
    """

    def __init__(self, executor: Executor, status: str = "unchecked"):
        self.entry, self.signature = executor.entry, executor.signature
        self.device, self.target = executor.device.name, executor.module.target
        self.status = status  # how this device was checked
        self._executor: Executor | None = executor
        self._arguments = arguments.Arguments(self.signature)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs, values = self._run(self._arguments.flatten(args, kwargs))
        return arguments.rebuild(self.signature.result, outputs, values)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A call with the flat names of `signature.inputs` and `signature.outputs`, as in .npz files."""
        outputs, _ = self._run(self._arguments.by_name(inputs))
        return {spec.name: output for spec, output in zip(self.signature.outputs, outputs, strict=True)}

    def to_device(self, value: Any) -> DeviceArray:
        """A copy of an array or a tensor on this method's device. A call that is given one leaves its results there."""
        executor, array = self._open(), to_numpy(value)
        if (dtype := short_name(array.dtype)) is None:
            raise InputError(f"A device cannot hold an array of {array.dtype}.")
        with executor.guard:
            buffer = executor.memory.upload(np.asarray(array, NUMPY[dtype], order="C"), dtype)
        return DeviceArray(executor.device, executor.memory, buffer, dtype)

    def __repr__(self) -> str:
        return f"<anychip method {self.entry.name}{self._arguments} on {self.device}, {self.status}>"

    def _open(self) -> Executor:
        if (executor := self._executor) is None:
            raise AnychipError("This model is closed. Load it again.")
        if executor.inherited:
            executor.adopt()
        return executor

    def _close(self) -> None:
        if guard := self._executor and self._executor.guard:
            with suppress(DeviceError), guard:
                self._executor = None
        self._executor = None  # also where the device cannot be reached, as after a fork

    def _conform(self, exchange: Exchange, given: list[Any]) -> tuple[list[Any], object, Mapping[str, int]]:
        specs = self.signature.inputs
        inputs = [None if x is None else exchange.conform(x, spec) for x, spec in zip(given, specs, strict=True)]
        shapes = tuple([None if x is None else x.shape for x in inputs])
        values = self._arguments.sizes(shapes)
        for position, fill in self._arguments.fills.items():
            if inputs[position] is None:
                shape = [sizes.evaluate(size, values) for size in specs[position].shape]
                inputs[position] = exchange.filled(shape, fill, specs[position].dtype)
        return inputs, shapes, values

    def _run(self, given: list[Any]) -> tuple[list[Any], Mapping[str, int]]:
        executor, signature = self._open(), self.signature
        if executor.replays and not signature.mutated_inputs and (repeated := executor.repeat(given)):
            return repeated[0], self._arguments.sizes(repeated[1])
        exchange, specs = exchange_for(executor.device, executor.memory, given), signature.inputs
        inputs, shapes, values = self._conform(exchange, given)
        if signature.mutated_inputs:
            self._arguments.check_apart(given)
            write_back.check(signature, given)
        with executor.guard:
            replays = executor.replays and exchange.can_replay
            results = executor.replay(inputs, shapes, given if exchange.on_device else None) if replays else None
            if results is not None:
                results = exchange.replayed(results)
            else:
                views, wrap = exchange.send(inputs, specs), partial(exchange.wrap, executor.dtypes)
                if not signature.state:
                    results = exchange.receive(executor.invoke(views, shapes, wrap), executor.dtypes, False)
                else:  # the new state may be an input's own buffer, and a result the state's, which a call changes
                    views = exchange.owned(views, specs)
                    with executor.lock:
                        results = exchange.receive(executor.invoke(views, shapes, wrap), executor.dtypes, True)
                del views  # while the guard holds
        if signature.mutated_inputs:
            results, updates = results[: len(signature.outputs)], results[len(signature.outputs) :]
            write_back.apply(signature, given, updates)
        return results, values


def sizes_of(method: Method, inputs: Mapping[str, Any]) -> Mapping[str, int]:
    """The values that `inputs` give the dynamic sizes."""
    return method._conform(Exchange(method._open().memory), method._arguments.by_name(inputs))[2]


def limits_of(method: Method) -> Limits | None:
    executor = method._open()
    with executor.guard:
        return executor.device.limits(executor.threads)


def time_kernels(method: Method, inputs: Mapping[str, Any], seconds: float) -> list[Timings]:
    """The kernels' times in several calls of `method` with `inputs`, which take about `seconds`."""
    method.run(inputs)
    executor = method._open()
    operands, shapes, _ = method._conform(Exchange(executor.memory), method._arguments.by_name(inputs))
    return executor.profile(operands, shapes, seconds)

"""The model that `load` returns."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Self

from anychip.artifact import Artifact
from anychip.core import sizes
from anychip.errors import AnychipError, DeviceError
from anychip.runtime import arguments, write_back
from anychip.runtime.device import Timings
from anychip.runtime.exchange import Exchange, exchange_for
from anychip.runtime.executor import Executor


class Model:
    """Called like the PyTorch module. NumPy in gives NumPy out; torch in gives torch out, on the same device.

    It may be called from several threads, whose calls take turns.
    """

    def __init__(self, artifact: Artifact, executor: Executor, status: str):
        self.artifact = artifact
        self.signature = executor.signature
        self.device = executor.device.name
        self.target = executor.module.target
        self.status = status  # how this device was checked, or "unchecked"
        self._executor: Executor | None = executor
        self._arguments = arguments.Arguments(self.signature)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs, values = self._run(self._arguments.flatten(args, kwargs))
        return arguments.rebuild(self.signature.result, outputs, values)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A call with the flat names of `signature.inputs` and `signature.outputs`, as in .npz files."""
        outputs, _ = self._run(self._arguments.by_name(inputs))
        return {spec.name: output for spec, output in zip(self.signature.outputs, outputs, strict=True)}

    def reset(self) -> None:
        """Put the buffers that the model mutates back to their first values."""
        self._open().reset()

    def close(self) -> None:
        """Release the weights. Results stay valid."""
        with suppress(DeviceError), self._executor.guard if self._executor else nullcontext():
            self._executor = None
        self._executor = None  # also where the device cannot be reached, as after a fork

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<anychip.Model {self.artifact.manifest.name}{self._arguments} on {self.device}, {self.status}>"

    def _open(self) -> Executor:
        if (executor := self._executor) is None:
            raise AnychipError("This model is closed. Load it again.")
        if executor.inherited:
            executor.adopt()
        return executor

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
        exchange, specs = exchange_for(executor.memory, given), signature.inputs
        inputs, shapes, values = self._conform(exchange, given)
        if signature.mutated_inputs:
            self._arguments.check_apart(given)
            write_back.check(signature, given)
        with executor.guard:
            replays = executor.replays and exchange.can_replay
            if replays and (results := executor.replay(inputs, shapes, given if exchange.on_device else None)):
                results = exchange.replayed(results)
            else:
                # The new state may be an input's own buffer, and a result may be the state's, which a call changes.
                views, copy = exchange.send(inputs, specs), bool(signature.state)
                views = exchange.owned(views, specs) if copy else views
                pending = executor.invoke(views, shapes, partial(exchange.wrap, executor.dtypes))
                results = exchange.receive(pending, executor.dtypes, copy)
                del views, pending  # while the guard holds
        if signature.mutated_inputs:
            results, updates = results[: len(signature.outputs)], results[len(signature.outputs) :]
            write_back.apply(signature, given, updates)
        return results, values


def time_kernels(model: Model, inputs: Mapping[str, Any], seconds: float) -> list[Timings]:
    """The kernels' times in several calls of `model` with `inputs`, which take about `seconds`."""
    model.run(inputs)
    executor = model._open()
    operands, shapes, _ = model._conform(Exchange(executor.memory), model._arguments.by_name(inputs))
    return executor.profile(operands, shapes, seconds)

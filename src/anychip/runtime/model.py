"""`load`, and the model that it returns."""

import os
import sys
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from anychip import sizes
from anychip.artifact import Artifact
from anychip.dtypes import FLOATS, NUMPY, Array, is_torch, short_name, to_torch
from anychip.errors import AnychipError, DeviceError, MismatchError
from anychip.program import TensorSpec
from anychip.progress import log
from anychip.runtime import arguments, devices, verification
from anychip.runtime.buffers import unshared
from anychip.runtime.executor import Executor
from anychip.runtime.parameters import Parameters
from anychip.weights.checkpoints import Checkpoint


def load(
    source: str | os.PathLike[str] | Artifact,
    device: str = "auto",
    weights: Checkpoint | None = None,
    threads: int | None = None,
    *,
    check: bool = True,
    verify_weights: bool = True,
) -> "Model":
    """Load a compiled model on `device`: "auto", "cpu", "cuda", "cuda:1", "rocm", "vulkan" or "metal".

    `weights` replaces the file's own: a safetensors file, a model folder, or a mapping such as a `state_dict()`.
    `check=False` skips the replay of the reference on a device that has not been checked yet, and
    `verify_weights=False` skips the weights' checksums.
    """
    if threads is not None and (not isinstance(threads, int) or not 1 <= threads <= 64):
        raise DeviceError(f"threads must be a whole number from 1 to 64, not {threads!r}.")
    artifact = Artifact.open(source)
    *others, last = options = devices.candidates(artifact, device)
    parameters = Parameters(artifact, weights, verify_weights)

    def start(chosen: devices.Device, module: Any) -> Model:
        executor = Executor(artifact, chosen, module, parameters, threads)
        status = verification.verify(artifact, executor, parameters) if check else "unchecked"
        log.info("Using %s with the code for %s: %s", chosen, module.target, status)
        return Model(artifact, executor, status)

    if str(device).strip().lower() != "auto":
        return start(*options[0])
    for option in others:
        try:
            return start(*option)
        except (DeviceError, MismatchError) as error:
            log.warning("Passing over %s. %s", option[0].name, error)
    return start(*last)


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
        self._executor = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<anychip.Model {self.artifact.manifest.name}{self._arguments} on {self.device}, {self.status}>"

    def _open(self) -> Executor:
        if self._executor is None:
            raise AnychipError("This model is closed. Load it again.")
        return self._executor

    def _run(self, given: list[Any]) -> tuple[list[Any], Mapping[str, int]]:
        executor, specs = self._open(), self.signature.inputs
        buffers = executor.buffers
        tensors = [value for value in given if is_torch(value)]
        lead = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0] if tensors else None)
        shared = lead is not None and buffers.shares_memory_with(lead)
        inputs = [
            None if value is None else _conform(value, spec, lead if shared else None)
            for value, spec in zip(given, specs, strict=True)
        ]
        values = self._arguments.sizes(tuple(None if value is None else tuple(value.shape) for value in inputs))
        for position, fill in self._arguments.fills.items():
            if inputs[position] is None:
                inputs[position] = _filled(specs[position], values, fill, lead if shared else None)
        with executor.failures():
            views = [
                buffers.borrow(x) if is_torch(x) else buffers.upload(x, spec.dtype)
                for x, spec in zip(inputs, specs, strict=True)
            ]
            if shared:  # IREE has a stream of its own, which does not wait for torch's
                sys.modules["torch"].cuda.current_stream(lead.device).synchronize()
            fetch = buffers.lend if shared else buffers.download
            results = [fetch(view, dtype) for view, dtype in zip(executor.invoke(views), executor.dtypes, strict=True)]
        # IREE returns one buffer for results that are equal, and an input or the state itself where it can.
        results = unshared(results, [x for x in inputs if is_torch(x)], everything=bool(self.signature.state))
        count = len(self.signature.outputs)
        for position, update in zip(self.signature.mutated_inputs, results[count:], strict=True):
            _write_back(given[position], update)
        if lead is None or shared:
            return results[:count], values
        return [to_torch(result).to(lead.device) for result in results[:count]], values


def _conform(value: Any, spec: TensorSpec, gpu: Any) -> Any:
    """A torch tensor if it can stay on the GPU that `gpu` is on, and otherwise an array."""
    if gpu is not None and is_torch(value) and value.device == gpu.device and value.numel():
        dtype = short_name(value.dtype)
        if dtype == spec.dtype:
            return value
        if {dtype, spec.dtype} <= FLOATS or (spec.dtype == "i64" and dtype in ("bool", "i32")):
            return value.to(getattr(sys.modules["torch"], NUMPY[spec.dtype].name))
    return arguments.on_host(value, spec)


def _filled(spec: TensorSpec, values: Mapping[str, int], fill: int, gpu: Any) -> Any:
    shape = [sizes.evaluate(size, values) for size in spec.shape]
    if gpu is None:
        return np.full(shape, fill, NUMPY[spec.dtype])
    return gpu.new_full(shape, fill, dtype=getattr(sys.modules["torch"], NUMPY[spec.dtype].name))


def _write_back(target: Any, update: Array | Any) -> None:
    """The module changes this input in place, so we do too."""
    if is_torch(target):
        target.detach().copy_(update if is_torch(update) else to_torch(update))
    elif isinstance(target, np.ndarray) and target.flags.writeable:
        target[...] = update.cpu() if is_torch(update) else update

"""One module, loaded on one device with its weights and its state."""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import iree.runtime as rt
from iree.runtime import version

from anychip.artifact import Artifact
from anychip.artifact.artifact import MODULE
from anychip.artifact.manifest import Module
from anychip.dtypes import Array
from anychip.errors import ArtifactError, DeviceError, InputError
from anychip.program import STEPS_FUNCTION
from anychip.runtime.buffers import Buffers
from anychip.runtime.devices import Device, brief, forget, open_device
from anychip.runtime.parameters import Parameters
from anychip.runtime.workspace import Workspace

_IREE = version.VERSION.partition("rc")[0]  # a release keeps the name of the candidate that it was
_instance = functools.cache(rt.VmInstance)


class _Lost(DeviceError):
    pass


class _Failures:
    """Turns IREE's exceptions into ours. A class, since `contextmanager` would add a microsecond to every call."""

    def __init__(self, target: str, device: Device):
        self._where, self._device = f"{target} failed on {device}", device

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuntimeError | ValueError | IndexError | MemoryError):
            advice = " Use smaller inputs, or free memory there." if re.search("EXHAUSTED|OUT_OF_", str(error)) else ""
            if "DEVICE_LOST" in str(error):
                forget(self._device)
                raise _Lost(f"{self._where}: {brief(error)}. Load the model again.") from error
            raise DeviceError(f"{self._where}: {brief(error)}.{advice}") from error


class Executor:
    def __init__(self, artifact: Artifact, device: Device, module: Module, parameters: Parameters, threads: int | None):
        if module.iree != _IREE:
            raise ArtifactError(
                f"{artifact} was built with IREE {module.iree}, and {_IREE} is installed. Rebuild it with"
                f" `anychip compile {artifact.path or 'FILE'} -o FILE`; the original model is not needed."
            )
        self.device, self.module = device, module
        self.signature = signature = artifact.manifest.program.signature
        weights = artifact.manifest.program.weights
        self._first_state = [(parameters.get(name), weights[name].dtype) for name in signature.state]
        self.dtypes = [
            spec.dtype for spec in (*signature.outputs, *(signature.inputs[n] for n in signature.mutated_inputs))
        ]
        self._results = len(signature.result_names) + bool(signature.faults)
        self.failures = _Failures(module.target, device)
        self._lock = threading.Lock()  # a context is not safe to share
        self._nothing = rt.HalFence(0)  # to wait for
        code, index = artifact.read(MODULE + module.target), parameters.index(module)
        try:
            self._start(code, index, threads)
        except _Lost:  # IREE 3.14 can lose a Vulkan device in a race between its uploads
            self._start(code, index, threads)

    def _start(self, code: Any, index: Any, threads: int | None) -> None:
        device, module = self.device, self.module
        with self.failures:
            self._opened = open_device(device, threads)
            hal, instance = self._opened.hal, _instance()
            self.buffers = Buffers(device, hal)
            program = rt.VmModule.copy_buffer(instance, code)
            provider = rt.create_io_parameters_module(instance, index.create_provider(scope="model"))
            self._context = rt.VmContext(instance, [provider, rt.create_hal_module(instance, hal), program])
            self._function = program.lookup_function("main$async" if self._opened.waiter else "main")
            self.workspace = Workspace(self.buffers, self._context, program) if module.workspace else None
            self._steps = program.lookup_function(STEPS_FUNCTION) if device.most_steps else None
            self.reset()
        self._check_steps()

    def _check_steps(self) -> None:
        """Of the code that has run since the last check."""
        if self._steps is not None:
            returned = rt.VmVariantList(1)
            self._context.invoke(self._steps, rt.VmVariantList(0), returned)
            if (steps := returned.get_variant(0)) > self.device.most_steps:
                raise DeviceError(
                    f"{self.device} ends a thread's loops after {self.device.most_steps:,} steps, and this model needs"
                    f" {steps:,} at these sizes. Use smaller inputs, or another device."
                )

    def reset(self) -> None:
        with self._lock:
            self._state = [self.buffers.upload(value, dtype) for value, dtype in self._first_state]

    def invoke(self, views: Sequence[Any], shapes: object, wrap: Callable[[list[Any]], list[Any]] = list) -> list[Any]:
        """The outputs and then the mutated inputs. `shapes` is equal for calls whose `views` have equal shapes.

        `wrap` gets them while a GPU is still working, so it must not touch their elements.
        """
        with self._lock:
            views, waiter, count = [*views, *self._state], self._opened.waiter, len(self.dtypes)
            arguments, returned = rt.VmVariantList(len(views) + 3), rt.VmVariantList(2 * len(views) + self._results)
            for view in views:
                arguments.push_ref(view)
            if self.workspace:
                arguments.push_ref(self.workspace.for_call(views, shapes))
            if waiter:
                done = self._opened.hal.create_semaphore(0)
                arguments.push_ref(self._nothing)
                arguments.push_ref(rt.HalFence.create_at(done, 1))
                waiter.gather()
            self._context.invoke(self._function, arguments, returned)
            try:
                if waiter:
                    waiter.give_way()
                results = [returned.get_as_object(position, rt.HalBufferView) for position in range(self._results)]
                outputs = wrap(results[:count])
            finally:
                if waiter:
                    waiter.wait(done, 1)
            self._check_steps()
            if self.signature.faults:
                flags = self.buffers.download(results.pop(), "i32")
                if flags.any():
                    raise InputError(f"{self.signature.faults[flags.argmax()]}.")
            self._state = results[count:]
        return outputs

    def trial(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, the mutated inputs and the state after one call, which is then forgotten."""
        with self.failures:
            views = [self.buffers.upload(x, spec.dtype) for x, spec in zip(inputs, self.signature.inputs, strict=True)]
            try:
                results = [*self.invoke(views, tuple(x.shape for x in inputs)), *self._state]
                dtypes = [*self.dtypes, *(dtype for _, dtype in self._first_state)]
                return [self.buffers.download(view, dtype) for view, dtype in zip(results, dtypes, strict=True)]
            finally:
                self.reset()

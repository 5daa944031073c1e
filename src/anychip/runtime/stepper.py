"""Run the steps of generation on one device, which holds their caches. A step runs while its caller goes on."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry, Module
from anychip.core import paging
from anychip.core.dtypes import NUMPY, Array
from anychip.core.paging import Batch
from anychip.errors import DeviceError
from anychip.runtime import exits, sampling
from anychip.runtime.devices import Device
from anychip.runtime.executor import Executor
from anychip.runtime.parameters import Weights
from anychip.runtime.step_graphs import StepGraphs

Ticket = Callable[[], Array]  # waits for a step, and gives its choices. It is good until the step after next starts.


class Stepper:
    """Not safe to share between threads."""

    def __init__(
        self, artifact: Artifact, step: Entry, device: Device, module: Module, parameters: Weights, threads: int | None
    ):
        self._executor = executor = Executor(artifact, step, device, module, parameters, threads)
        self.device, self.module, signature = device, module, executor.signature
        self._specs = signature.inputs[len(signature.inputs) - signature.donated :]
        self.vocabulary = int(signature.outputs[0].shape[1])
        self.layer_bytes = [math.prod(map(int, spec.shape[1:])) * NUMPY[spec.dtype].itemsize for spec in self._specs]
        plain = {site.op for site in module.sites if site.kernel is None}
        self._on_host, self._reads_unwritten = "sampling" in plain, "attention" in plain
        with executor.guard:
            self._graphs = StepGraphs(executor) if executor.replayer and not plain & {"sampling", "attention"} else None
        self._caches: list[Any] = []
        self._last: Ticket = _no_choices
        self._logits: Any = None
        exits.empty_first(self, device.backend)

    @property
    def inherited(self) -> bool:
        """Whether it was made before this process forked."""
        return self._executor.inherited

    def allocate(self, pages: int) -> None:
        """New caches. Page 0 is for padding, so there is one more."""
        self.settle()
        with self._executor.guard:
            buffers, self._caches = self._executor.buffers, []
            if self._graphs:
                self._graphs.use([])
            buffers.trim()
            for spec in self._specs if pages else ():
                shape = [pages + 1, *map(int, spec.shape[1:])]
                # On a CPU, writing to the memory claims it now, and not under load.
                self._caches.append(buffers.lasting(shape, spec.dtype, self._reads_unwritten or buffers.on_host))
            if self._graphs:
                self._graphs.use(self._caches)

    def start(self, batch: Batch) -> Ticket:
        guard = self._executor.guard
        with guard:
            wait = self._graphs.start(batch) if self._graphs else self._invoke(batch, self._last())

        def ticket() -> Array:
            with guard:
                return wait()

        self._last = functools.cache(ticket)
        return self._last

    def settle(self) -> None:
        """Wait for the last step, and forget it, even if it failed."""
        last, self._last = self._last, _no_choices
        with suppress(DeviceError):
            last()

    def logits(self) -> Array:
        """Of the last step."""
        rows, executor = len(self._last()), self._executor
        with executor.guard:
            logits = (
                self._graphs.logits() if self._graphs else executor.buffers.download(self._logits, executor.dtypes[0])
            )
        return logits[:rows]

    def _invoke(self, batch: Batch, previous: Array) -> Ticket:
        executor, buffers = self._executor, self._executor.buffers
        operands = [*(buffers.upload(array, "i32") for array in (*batch, previous)), *self._caches]
        if executor.workspace:
            operands.append(executor.workspace.for_call(operands, tuple(map(len, (*batch, previous)))))
        session, dtype, on_host = executor.session, executor.dtypes[0], self._on_host
        logits, choices, *self._caches = session.begin(operands, 2 + len(self._caches))
        self._logits = logits

        def wait() -> Array:
            session.finish()
            if on_host:
                return sampling.choose(buffers.download(logits, dtype), batch.settings, batch.edits)
            return buffers.download(choices, "i32").copy()  # on a CPU it shares its memory with the logits

        return wait


def _no_choices() -> Array:
    return np.zeros((1, paging.CHOICE), np.int32)

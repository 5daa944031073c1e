"""Run the steps of generation on one device, which holds their KV caches. A step runs while its caller goes on."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry, Module
from anychip.core import paging, sampling
from anychip.core.dtypes import NUMPY, Array
from anychip.core.paging import Batch
from anychip.errors import ArtifactError, DeviceError
from anychip.runtime.device import Buffer, Device, Timings
from anychip.runtime.executor import Executor
from anychip.runtime.replay.steps import StepReplayer
from anychip.runtime.weight_store import Weights

Ticket = Callable[[], Array]  # waits for a step, and gives its choices. It is good until the step after next starts.


class Stepper:
    """The runner of a file's generation step, and the owner of its KV cache. Not safe to share between threads."""

    def __init__(
        self, artifact: Artifact, step: Entry, device: Device, module: Module, parameters: Weights, threads: int | None
    ):
        signature = step.signature
        self._specs = [spec for spec in signature.inputs if spec.name.startswith(f"{paging.CACHES}.")]
        self._inputs, caches = [spec.name for spec in signature.inputs], [spec.name for spec in self._specs]
        self._results = {spec.name: position for position, spec in enumerate(signature.outputs)}
        unknown = [name for name in self._inputs if name not in (*paging.INPUTS, *caches)]
        if odd := unknown + [name for name in (paging.LOGITS, paging.CHOICES, *caches) if name not in self._results]:
            raise ArtifactError(f"The generation step of {artifact} differs in {odd[0]}, so it needs a newer anychip.")
        self._executor = executor = Executor(artifact, step, device, module, parameters, threads)
        self.device, self.module, logits = device, module, signature.outputs[self._results[paging.LOGITS]]
        self.vocabulary, self._dtype = int(logits.shape[1]), logits.dtype
        self.layer_bytes = [math.prod(map(int, spec.shape[1:])) * NUMPY[spec.dtype].itemsize for spec in self._specs]
        needs = {need for site in module.sites for need in site.needs}
        self._on_host, self._reads_unwritten = paging.HOST_SAMPLING in needs, paging.ZEROED_CACHE in needs
        with executor.guard:
            runner = None if step.probes else executor.runner
            self._replayer = StepReplayer(runner) if runner else None
        self._caches: list[Buffer] = []
        self._last: Ticket = _no_choices
        self._logits: Any = None
        self._probes: list[Buffer] = []
        self._pages = 0
        device.track(self)

    @property
    def inherited(self) -> bool:
        """Whether it was made before this process forked."""
        return self._executor.inherited

    def allocate(self, pages: int) -> None:
        """Allocate a new KV cache. Page 0 is for padding, so there is one more."""
        self.settle()
        with self._executor.guard:
            memory, self._caches, self._pages = self._executor.memory, [], pages
            if self._replayer:
                self._replayer.use({})
            memory.trim()
            for spec in self._specs if pages else ():
                shape = [pages + 1, *map(int, spec.shape[1:])]
                # On a CPU, writing to the memory claims it now, and not under load.
                self._caches.append(memory.lasting(shape, spec.dtype, self._reads_unwritten or memory.mapped))
            if self._replayer:
                self._replayer.use({spec.name: each for spec, each in zip(self._specs, self._caches, strict=False)})

    def start(self, batch: Batch) -> Ticket:
        guard = self._executor.guard
        with guard:
            wait = self._replayer.start(batch) if self._replayer else self._invoke(batch, self._last())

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
        """The last step's logits."""
        rows, executor = len(self._last()), self._executor
        with executor.guard:
            logits = self._replayer.logits() if self._replayer else executor.memory.download(self._logits, self._dtype)
        return logits[:rows]

    def probes(self) -> list[Array]:
        """The last step's probes, if this is traced code."""
        self._last()
        executor = self._executor
        with executor.guard:
            pairs = zip(self._probes, executor.entry.probes, strict=True)
            return [executor.memory.download(buffer, probe.dtype).copy() for buffer, probe in pairs]

    def profile(self, batch: Batch, seconds: float) -> list[Timings]:
        """The kernels' times in several steps like `batch`, which take about `seconds`."""
        self.settle()
        if self._replayer:
            with self._executor.guard:
                return self._replayer.profile(batch, seconds)
        self.start(batch)()
        arrays = {**batch._asdict(), "previous": _no_choices()}
        shapes = tuple(map(len, arrays.values()))
        for spec in self._specs:
            arrays[spec.name] = np.zeros([self._pages + 1, *map(int, spec.shape[1:])], NUMPY[spec.dtype])
        return self._executor.profile([arrays[name] for name in self._inputs], shapes, seconds)

    def _invoke(self, batch: Batch, previous: Array) -> Ticket:
        executor, memory = self._executor, self._executor.memory
        arrays = {**batch._asdict(), "previous": previous}
        caches = {spec.name: cache for spec, cache in zip(self._specs, self._caches, strict=True)}
        operands = [caches[name] if name in caches else memory.upload(arrays[name], "i32") for name in self._inputs]
        executable, dtype, on_host, at = executor.executable, self._dtype, self._on_host, self._results
        results = executable.launch(operands, tuple(map(len, arrays.values())))
        logits, choices = results[at[paging.LOGITS]], results[at[paging.CHOICES]]
        self._logits, self._caches = logits, [results[at[name]] for name in caches]
        self._probes = [results[at[probe.id]] for probe in executor.entry.probes]

        def wait() -> Array:
            executable.wait()
            if on_host:
                return sampling.sample_tokens(memory.download(logits, dtype), batch.settings, batch.edits)
            return memory.download(choices, "i32").copy()  # on a CPU it shares its memory with the logits

        return wait


def _no_choices() -> Array:
    return np.zeros((1, paging.CHOICE), np.int32)

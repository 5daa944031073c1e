"""Run the steps of generation on one device, which holds their KV caches. A step runs while its caller goes on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry, Module
from anychip.core import fp8_cache, lora, paging, sampling
from anychip.core.dtypes import NUMPY, Array
from anychip.core.paging import Batch
from anychip.errors import DeviceError, InputError
from anychip.runtime.device import Buffer, Device, Timings
from anychip.runtime.executor import Executor
from anychip.runtime.method import Method
from anychip.runtime.replay.steps import StepReplayer
from anychip.runtime.step_layout import StepLayout
from anychip.runtime.weight_store import Weights

Ticket = Callable[[], Array]  # waits for a step, and gives its choices. It is good until the step after next starts.


class Stepper:
    """The runner of a file's generation step, and the owner of its KV cache. Not safe to share between threads."""

    def __init__(
        self, artifact: Artifact, step: Entry, device: Device, module: Module, parameters: Weights, threads: int | None
    ):
        self._layout_for = functools.partial(StepLayout, artifact, step)
        self.layout = layout = self._layout_for()
        self._executor = executor = Executor(artifact, step, device, module, parameters, threads)
        self.device, self.module, logits = device, module, step.signature.outputs[layout.results[paging.LOGITS]]
        self.vocabulary, self._dtype = int(logits.shape[1]), logits.dtype
        self.encoder = _encoder(artifact, device, module, parameters, threads)
        needs = {need for site in module.sites for need in site.needs}
        self._on_host, self._reads_unwritten = paging.HOST_SAMPLING in needs, paging.ZEROED_CACHE in needs
        with executor.guard:
            runner = None if step.probes else executor.runner
            self._replayer = StepReplayer(runner, layout) if runner else None
        self._caches: dict[str, Buffer] = {}
        self._last: Ticket = _no_choices
        self._logits: Any = None
        self._probes: list[Buffer] = []
        self._pools: dict[str, Buffer] = {}
        self._rows = lora.rows_of([])
        device.track(self)
        if layout.room:
            self.use_adapters([])

    @property
    def inherited(self) -> bool:
        """Whether it was made before this process forked."""
        return self._executor.inherited

    def allocate(self, pages: list[int]) -> None:
        """Allocate a new KV cache, with so many pages in each group. An empty list only frees the old one."""
        self.settle()
        with self._executor.guard:
            memory, self._caches = self._executor.memory, {}
            if self._replayer:
                self._replayer.use({}, self.layout)
            memory.trim()
            shapes = self.layout.cache_shapes(pages) if pages else {}
            for spec in self.layout.caches if pages else ():
                # On a CPU, writing to the memory claims it now, and not under load.
                zeros = self._reads_unwritten or memory.mapped
                self._caches[spec.name] = memory.lasting(shapes[spec.name], spec.dtype, zeros)
            if self._replayer:
                self._replayer.use(self._caches | self._pools, self.layout)

    def use_fp8(self, fp8: bool) -> None:
        """Free the KV cache, and store the keys and values of later ones in fp8, or in the model's type."""
        self.layout = self._layout_for(fp8)
        self.allocate([])

    def use_adapters(self, adapters: Sequence[lora.Adapter]) -> None:
        """Free the KV cache, and load these adapters in place of any others. Chunks number them from 1."""
        self._pools, self._rows = {}, lora.rows_of(adapters)
        self.allocate([])
        with self._executor.guard:
            for name, layer in self.layout.pools.items():
                pool = lora.pool(layer, adapters, self._rows)
                self.device.check_size(pool.nbytes, f"The adapters' term for {layer.weight}")
                self._pools[name] = self._executor.memory.upload(pool, layer.dtype)

    def _indexed(self, batch: Batch) -> Batch:
        """The batch with the lists that kernels read, if it has adapters."""
        if (numbers := batch.extras.get(paging.ADAPTERS)) is None:
            return batch
        if not 0 <= numbers.min() <= numbers.max() < len(self._rows):
            raise InputError(f"A step asks for an adapter other than the {len(self._rows) - 1} that are loaded.")
        return batch._replace(extras={**batch.extras, **lora.index(numbers, self._rows)})

    def read_kv_caches(self) -> dict[str, Array]:
        """Copies of those that are not recurrent, by name."""
        self.settle()
        layout, executor = self.layout, self._executor
        specs = [layout.caches[n] for group in layout.groups if group.kind != "recurrent" for n in group.caches]
        with executor.guard:
            return {x.name: executor.memory.download(self._caches[x.name], x.dtype).copy() for x in specs}

    def plant_kv_caches(self, pages: Mapping[str, Array]) -> None:
        """Fill these caches of floats. Until `use_fp8`, steps store each token one page further on than they read."""
        self.layout.cache_form = fp8_cache.STORED_AHEAD
        with self._executor.guard, np.errstate(all="ignore"):  # unwritten rows hold anything
            for spec in (spec for spec in self.layout.caches if spec.name in pages):
                given = pages[spec.name][: self._caches[spec.name].shape[0]].astype(NUMPY[spec.dtype])
                self._caches[spec.name] = self._executor.memory.upload(given, spec.dtype)
            if self._replayer:
                self._replayer.use(self._caches | self._pools, self.layout)

    @property
    def overlaps(self) -> bool:
        """Whether a step is queued on the device while the last one runs."""
        return self._replayer is not None

    def embed(self, inputs: Mapping[str, Array]) -> Array:
        """The embeddings that the encoder or the vision tower makes of one input: [rows, width]."""
        assert self.encoder is not None
        (embeddings,) = self.encoder.run(inputs).values()
        return np.array(embeddings).reshape(-1, embeddings.shape[-1])

    def start(self, batch: Batch) -> Ticket:
        if paging.MASKS in batch.extras:
            return self.begin(batch)(batch.extras[paging.MASKS])
        batch = self._indexed(batch)
        with self._executor.guard:
            return self._ticket(self._replayer.start(batch) if self._replayer else self._invoke(batch, self._last()))

    def begin(self, batch: Batch) -> Callable[[Array], Ticket]:
        """Start a step that has `mask_numbers`, before its masks are known. The function takes those.

        A device that `overlaps` runs the layers meanwhile. The last step's ticket stays good, but not its logits.
        """
        guard, batch = self._executor.guard, self._indexed(batch)
        with guard:
            rest = self._replayer.begin(batch, paging.mask_words(self.vocabulary)) if self._replayer else None

        def finish(masks: Array) -> Ticket:
            with guard:
                if rest:
                    return self._ticket(rest(masks))
                whole = batch._replace(extras={**batch.extras, paging.MASKS: masks.ravel()})
                return self._ticket(self._invoke(whole, self._last()))

        return finish

    def _ticket(self, wait: Callable[[], Array]) -> Ticket:
        guard = self._executor.guard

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
        batch = self._indexed(batch)
        if self._replayer:
            with self._executor.guard:
                return self._replayer.profile(batch, seconds)
        self.start(batch)()
        arrays = self.layout.complete(batch) | {"previous": _no_choices()}
        shapes, lasting = self._shapes(arrays), self._caches | self._pools
        for spec in (spec for spec in self._executor.signature.inputs if spec.name in lasting):
            arrays[spec.name] = np.zeros(lasting[spec.name].shape, NUMPY[spec.dtype])
        return self._executor.profile([arrays[name] for name in self.layout.names], shapes, seconds)

    def _shapes(self, arrays: Mapping[str, Array]) -> tuple[int, ...]:
        return *[len(arrays[name]) for name in self.layout.arrays], *[x.shape[0] for x in self._pools.values()]

    def _invoke(self, batch: Batch, previous: Array) -> Ticket:
        executor, memory, layout, caches = self._executor, self._executor.memory, self.layout, self._caches
        arrays, lasting = layout.complete(batch) | {"previous": previous}, caches | self._pools
        operands = [
            lasting[name] if name in lasting else memory.upload(arrays[name], layout.arrays[name].dtype)
            for name in layout.names
        ]
        executable, dtype, on_host, at = executor.executable, self._dtype, self._on_host, layout.results
        results = executable.launch(operands, self._shapes(arrays))
        logits, choices = results[at[paging.LOGITS]], results[at[paging.CHOICES]]
        self._logits, self._caches = logits, {name: results[at[name]] for name in caches}
        self._probes = [results[at[probe.id]] for probe in executor.entry.probes]

        def wait() -> Array:
            executable.wait()
            if on_host:
                return sampling.sample_step(memory.download(logits, dtype), batch, previous)
            return memory.download(choices, "i32").copy()  # on a CPU it shares its memory with the logits

        return wait


def _encoder(artifact: Artifact, device: Device, step: Module, weights: Weights, threads: int | None) -> Method | None:
    settings = artifact.manifest.generation
    if settings is None or settings.encoder is None:
        return None
    entry, module = encoder_code(artifact, device, step)
    return Method(Executor(artifact, entry, device, module, weights, threads), "checked with its step")


def encoder_code(artifact: Artifact, device: Device, step: Module) -> tuple[Entry, Module]:
    """The method that makes a step's embeddings, and its code for the step's device."""
    assert artifact.manifest.generation is not None
    entry = artifact.entries[artifact.manifest.generation.encoder or ""]
    module = entry.module(step.target) if step.target in entry.targets else device.best_module(entry)
    if module is None:
        raise DeviceError(f"{artifact} has no code for {entry.name} that {device} can run.")
    return entry, module


def _no_choices() -> Array:
    return np.zeros((1, paging.CHOICE), np.int32)

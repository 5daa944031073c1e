"""Replay the steps of generation. A step is queued while the last one runs, and gets its tokens on the device.

A step's masks depend on those tokens too, but only the host can compute them. So such a step is queued in two pieces:
its layers at once, and its sampling when the masks are there.
"""

import math
from collections.abc import Callable, Mapping
from itertools import accumulate

import numpy as np

from anychip.core import lora, paging
from anychip.core.dtypes import NUMPY, Array
from anychip.core.paging import Batch
from anychip.core.sizes import round_up
from anychip.runtime.device import Buffer, Timings
from anychip.runtime.replay.recorder import Recorder
from anychip.runtime.replay.runner import Phase, Recording, Runner, repeatedly
from anychip.runtime.step_layout import StepLayout

_WORDS = 64  # that each array starts on a multiple of
_SIZES = ("tokens", "spans", "rows", paging.EMBEDDINGS, "entries", lora.TILES, "ranks")  # that tell recordings apart
_UNPADDED = ("edits", "table", "previous", paging.MASKS)


def _rounded(count: int, steps: int) -> int:
    """To one of so many `steps` between two powers of two."""
    return round_up(count, max((1 << count.bit_length()) // (2 * steps), 1))


def _rows(count: int, steps: int) -> int:
    """The same for the rows of a product. Many rows take time in proportion, so those get finer steps."""
    return min(_rounded(count, steps), round_up(_rounded(count, 4 * steps), 64))


def padded_sizes(batch: Batch) -> tuple[int, int, int]:
    """Tokens, spans and rows, rounded up so that few recordings serve all steps."""
    if len(batch.tokens) == len(batch.spans):
        return (_rows(len(batch.tokens), 2),) * 3
    spans, rows = (min(_rounded(max(len(each), 8), 1), round_up(len(each), 128)) for each in (batch.spans, batch.rows))
    # Kernels know that some span is long by there being more tokens.
    return _rows(max(len(batch.tokens), spans + 1, 16), 4), spans, rows


class _Pinned:
    """Pinned memory of the host, which grows as needed."""

    def __init__(self, recorder: Recorder):
        self._recorder, self._array = recorder, np.empty(0, np.int32)

    def words(self, count: int) -> Array:
        if count > len(self._array):
            self._array = self._recorder.pinned(8 * count).view(np.int32)
        return self._array[:count]


class _Turn:
    """The buffers that one of the two steps in flight has to itself."""

    def __init__(self, recorder: Recorder):
        self.inputs, self.edits, self.masks, self.choices = (_Pinned(recorder) for _ in range(4))
        self.done = recorder.event()


class StepReplayer:
    """The replayer of the generation step's launch plan. Its use belongs inside the device's guard."""

    def __init__(self, runner: Runner, layout: StepLayout):
        self._runner, self._recorder = runner, (recorder := runner.recorder)
        self._names = layout.names
        self._logits_at, self._choices_at = layout.results[paging.LOGITS], layout.results[paging.CHOICES]
        self._starts: dict[object, dict[str, int]] = {}  # of the arrays, in words, by a recording's sizes
        self._inputs, self._edits, self._masks, self._results = (runner.block() for _ in range(4))
        self._previous = recorder.allocate(shape := [paging.MAX_ROWS, paging.CHOICE], "i32")
        self._previous_address = recorder.address(self._previous)
        recorder.upload(self._previous_address, np.zeros(shape, np.int32), recorder.stream)
        self._turns = [_Turn(recorder) for _ in range(2)]
        self.use({}, layout)

    def use(self, caches: Mapping[str, Buffer], layout: StepLayout) -> None:
        """Take these buffers as the KV caches and the adapters' pools, by the names of those inputs."""
        self._recorder.synchronize()
        self._runner.clear()
        self._caches, self._layout = dict(caches), layout
        self._ranks = sum(caches[name].shape[0] for name in layout.pools if name in caches)
        self._lasting = {name: self._recorder.address(each) for name, each in caches.items()}
        self._lasting["previous"] = self._previous_address

    def start(self, batch: Batch, phase: Phase = "call") -> Callable[[], Array]:
        """Queue a step. The function waits for it, and gives its choices."""
        return self._end(batch, *self._prepare(batch), phase)

    def begin(self, batch: Batch, words: int) -> Callable[[Array], Callable[[], Array]]:
        """Queue all of a step that needs no masks. The function takes those, and queues the rest.

        Each mask has so many `words`.
        """
        count, stream = int(batch.extras[paging.MASK_NUMBERS].max()), self._recorder.stream
        address = self._masks.address(4 * count * words)  # growing it waits for the device, so that comes first
        recording, addresses, turn = self._prepare(batch)
        staged = turn.masks.words(count * words).reshape(count, words)
        if "head" not in recording.graphs:
            recording.split_at(self._names.index(paging.MASKS))
        self._runner.launch(recording, addresses, stream, "head")
        turn.done.record(stream)  # which makes Vulkan submit it

        def finish(masks: Array) -> Callable[[], Array]:
            staged[:] = masks.reshape(count, words)
            self._recorder.upload(address, staged, stream)
            return self._end(batch, recording, addresses, turn, "tail")

        return finish

    def _prepare(self, batch: Batch) -> tuple[Recording, list[int], _Turn]:
        """Queue the upload of a step's inputs. Gives its recording, the addresses of its buffers, and its turn."""
        runner, recorder = self._runner, self._recorder
        self._turns.reverse()
        turn = self._turns[0]
        turn.done.wait()
        entries = round_up(len(batch.table), _WORDS) if recorder.limits_loops else 1  # which bound attention's loops
        counts = self._layout.sizes(batch)
        embeddings, tiles = _rounded(counts[paging.EMBEDDINGS], 2), _rounded(counts[lora.TILES], 1)
        sizes = *padded_sizes(batch), embeddings, entries, tiles, self._ranks
        if (recording := runner.find(sizes)) is None:
            recording = self._record(sizes)
        operands = list(map((self._lasting | self._send(batch, self._starts[sizes], turn)).__getitem__, self._names))
        results = self._results.address(recording.call.results_size)
        return recording, runner.addresses(recording, operands, results), turn

    def _end(
        self, batch: Batch, recording: Recording, addresses: list[int], turn: _Turn, phase: Phase
    ) -> Callable[[], Array]:
        """Queue a step's last phase, and the copies of its choices."""
        recorder, stream, results = self._recorder, self._recorder.stream, addresses[-1]
        self._graph = self._runner.launch(recording, addresses, stream, phase)
        logits, chosen = recording.call.outputs[self._logits_at], recording.call.outputs[self._choices_at]
        self._logits = results + logits.offset, logits
        choices = turn.choices.words(len(batch.rows) * paging.CHOICE).reshape(-1, paging.CHOICE)
        recorder.copy(self._previous_address, results + chosen.offset, choices.nbytes, stream)
        recorder.download(choices, results + chosen.offset, stream)
        turn.done.record(stream)

        def wait() -> Array:
            turn.done.wait()
            return choices.copy()

        return wait

    def logits(self) -> Array:
        """The logits of the last step, which has ended."""
        address, output = self._logits
        self._recorder.download(array := np.empty(output.shape, NUMPY[output.dtype]), address, self._recorder.stream)
        self._recorder.synchronize(self._recorder.stream)
        return array

    def profile(self, batch: Batch, seconds: float) -> list[Timings]:
        """The kernels' times in several steps of one batch, which take about `seconds`."""

        def timed_step() -> Timings:
            self.start(batch, "timed call")()
            return self._graph.timings()

        return repeatedly(timed_step, seconds)

    def _record(self, sizes: tuple[int, ...]) -> Recording:
        """No launch depends on the number of edits or of masks, or on the table's length."""
        layout, named = self._layout, dict(zip(_SIZES, sizes, strict=True))
        named |= {"edits": 1, paging.MASKS: 1, "previous": paging.MAX_ROWS, paging.FP8: layout.cache_form}
        shapes = {name: layout.shape(name, named) for name in layout.arrays}
        padded = [spec for name, spec in layout.arrays.items() if name not in _UNPADDED]
        words = (round_up(math.prod(shapes[x.name]) * NUMPY[x.dtype].itemsize, 4 * _WORDS) // 4 for x in padded)
        self._starts[sizes] = dict(zip([*(x.name for x in padded), "table"], accumulate(words, initial=0), strict=True))
        caches = {self._names.index(name): cache for name, cache in self._caches.items()}
        return self._runner.add(sizes, [shapes.get(name) or self._caches[name].shape for name in self._names], caches)

    def _send(self, batch: Batch, starts: dict[str, int], turn: _Turn) -> dict[str, int]:
        """The arrays' addresses, by name. Zeros pad them: a token in page 0, an empty span, or a plain choice."""
        recorder, words = self._recorder, turn.inputs.words(starts["table"] + len(batch.table))
        words[: starts["table"]] = 0
        for name, array in (given := self._layout.given(batch)).items():
            if name in starts:
                np.frombuffer(words.data, array.dtype, array.size, 4 * starts[name])[:] = array.ravel()
        recorder.upload(address := self._inputs.address(words.nbytes), words, recorder.stream)
        if batch.settings[:, paging.EDITS].any():
            edits = turn.edits.words(batch.edits.size)
            edits[:] = given["edits"].ravel()
            recorder.upload(self._edits.address(edits.nbytes), edits, recorder.stream)
        addresses = {name: address + 4 * start for name, start in starts.items()}
        return addresses | {"edits": self._edits.address(), paging.MASKS: self._masks.address()}

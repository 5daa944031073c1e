"""Replay the steps of generation. A step is queued while the last one runs, and gets its tokens on the device."""

import math
from collections.abc import Callable, Mapping
from itertools import accumulate

import numpy as np

from anychip.core import paging
from anychip.core.dtypes import NUMPY, Array
from anychip.core.paging import Batch
from anychip.core.sizes import round_up
from anychip.runtime.device import Buffer, Timings
from anychip.runtime.replay.recorder import Recorder
from anychip.runtime.replay.runner import Phase, Runner, repeatedly

_WORDS = 64  # that each array starts on a multiple of
_PADDED = ("tokens", "positions", "starts", "spans", "rows", "settings")


def padded_sizes(batch: Batch) -> tuple[int, int, int]:
    """Tokens, spans and rows, rounded up so that few recordings serve all steps."""

    def rounded(count: int, steps: int) -> int:
        """To one of so many `steps` between two powers of two."""
        step = max((1 << count.bit_length()) // (2 * steps), 1)
        return round_up(count, step)

    if len(batch.tokens) == len(batch.spans):
        return (rounded(len(batch.tokens), 2),) * 3
    spans = rounded(max(len(batch.spans), 8), 1)  # kernels know that some span is long by there being more tokens
    return rounded(max(len(batch.tokens), spans + 1, 16), 4), spans, rounded(max(len(batch.rows), 8), 1)


def _shapes(tokens: int, spans: int, rows: int, entries: int) -> dict[str, list[int]]:
    """The inputs' shapes, by name. No launch depends on the number of edits, or on the table's length."""
    first = {
        "tokens": tokens,
        "spans": spans,
        "rows": rows,
        "edits": 1,
        "entries": entries,
        "previous": paging.MAX_ROWS,
    }
    return {name: [first[size], *others] for name, (size, others) in paging.INPUTS.items()}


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
        self.inputs, self.edits, self.choices = (_Pinned(recorder) for _ in range(3))
        self.done = recorder.event()


class StepReplayer:
    """The replayer of the generation step's launch plan. Its use belongs inside the device's guard."""

    def __init__(self, runner: Runner):
        self._runner, self._recorder = runner, (recorder := runner.recorder)
        signature = runner.entry.signature
        self._names = [spec.name for spec in signature.inputs]
        outputs = [spec.name for spec in signature.outputs]
        self._logits_at, self._choices_at = outputs.index(paging.LOGITS), outputs.index(paging.CHOICES)
        self._inputs, self._edits, self._results = (runner.block() for _ in range(3))
        self._previous = recorder.allocate(shape := [paging.MAX_ROWS, paging.CHOICE], "i32")
        self._previous_address = recorder.address(self._previous)
        recorder.upload(self._previous_address, np.zeros(shape, np.int32), recorder.stream)
        self._turns = [_Turn(recorder) for _ in range(2)]
        self.use({})

    def use(self, caches: Mapping[str, Buffer]) -> None:
        """Take these buffers as the KV caches, by the names of those inputs."""
        self._recorder.synchronize()
        self._runner.clear()
        self._caches = dict(caches)
        self._lasting = {name: self._recorder.address(each) for name, each in caches.items()}
        self._lasting["previous"] = self._previous_address

    def start(self, batch: Batch, phase: Phase = "call") -> Callable[[], Array]:
        """Queue a step. The function waits for it, and gives its choices."""
        runner, recorder, stream = self._runner, self._recorder, self._recorder.stream
        self._turns.reverse()
        turn = self._turns[0]
        turn.done.wait()
        entries = round_up(len(batch.table), _WORDS) if recorder.limits_loops else 1  # which bound attention's loops
        shapes = _shapes(*(sizes := (*padded_sizes(batch), entries)))
        if (recording := runner.find(sizes)) is None:
            caches = {self._names.index(name): cache for name, cache in self._caches.items()}
            inputs = [shapes.get(name) or self._caches[name].shape for name in self._names]
            recording = runner.add(sizes, inputs, caches)
        operands = list(map((self._lasting | self._send(batch, shapes, turn)).__getitem__, self._names))
        results = self._results.address(recording.call.results_size)
        self._graph = runner.launch(recording, runner.addresses(recording, operands, results), stream, phase)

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

    def _send(self, batch: Batch, shapes: dict[str, list[int]], turn: _Turn) -> dict[str, int]:
        """The arrays' addresses, by name. Zeros pad them: a token in page 0, an empty span, or a plain choice."""
        recorder, lengths = self._recorder, (round_up(math.prod(shapes[name]), _WORDS) for name in _PADDED)
        starts = dict(zip([*_PADDED, "table"], accumulate(lengths, initial=0), strict=True))
        words = turn.inputs.words(starts["table"] + len(batch.table))
        words[: starts["table"]] = 0
        for name, start in starts.items():
            array = getattr(batch, name)
            words[start : start + array.size] = array.ravel()
        recorder.upload(address := self._inputs.address(words.nbytes), words, recorder.stream)
        if batch.settings[:, paging.EDITS].any():
            edits = turn.edits.words(batch.edits.size)
            edits[:] = batch.edits.ravel()
            recorder.upload(self._edits.address(edits.nbytes), edits, recorder.stream)
        addresses = {name: address + 4 * start for name, start in starts.items()}
        return addresses | {"edits": self._edits.address()}

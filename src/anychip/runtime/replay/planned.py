"""An executable whose every call is a replay of its launch plan.

A graph is recorded for certain addresses. So a call's inputs are copied into blocks that stay where they are, and its
outputs out of one. State and KV caches stay where they are anyway, and are used in place.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anychip.core.dtypes import NUMPY, Array
from anychip.runtime.device import Executable, Memory, Timings
from anychip.runtime.replay.recorder import Graph
from anychip.runtime.replay.runner import Recording, Runner, repeatedly


class PlannedExecutable(Executable[Any]):
    """The base of a backend's executable that has only a `recorder`. `start` comes before the first call."""

    records = True

    def __init__(self, memory: Memory[Any]):
        self._memory = memory

    def start(self, runner: Runner) -> None:
        self._runner, self._recorder, self._signature = runner, runner.recorder, runner.entry.signature
        signature, weights = self._signature, runner.entry.program.weights
        self._dtypes = [*(spec.dtype for spec in signature.inputs), *(weights[name].dtype for name in signature.state)]
        self._inputs = [runner.block() for _ in range(len(signature.inputs) - signature.donated)]
        self._results, self._done = runner.block(), runner.recorder.event()
        self._commit: tuple[Array, Recording, list[int]] | None = None

    def launch(self, operands: Sequence[Any], shapes: object) -> list[Any]:
        recorder, stream = self._recorder, self._recorder.stream
        recording, addresses, *_ = self._queue(operands, timed=False)
        outputs, faults, count = [], [], len(recording.call.outputs) - bool(self._signature.faults)
        for output in recording.call.outputs[:count]:
            outputs.append(buffer := recorder.allocate([*output.shape], output.dtype))
            if output.size:
                recorder.copy(recorder.address(buffer), addresses[-1] + output.offset, output.size, stream)
        for output in recording.call.outputs[count:]:
            faults.append(flags := np.empty(output.shape, np.int32))
            recorder.download(flags, addresses[-1] + output.offset, stream)
            self._commit = (flags, recording, addresses) if recording.call.commit else None
        self._done.record(stream)
        return [*outputs, *operands[len(self._inputs) :], *faults]

    def wait(self) -> None:
        commit, self._commit = self._commit, None
        self._done.wait()
        if commit and not commit[0].any():
            self._runner.launch(commit[1], commit[2], self._recorder.stream, "commit")

    def profile(self, operands: Sequence[Array], shapes: object, seconds: float) -> list[Timings]:
        buffers = list(map(self._memory.upload, operands, self._dtypes))

        def timed_call() -> Timings:
            *_, graph, earlier = self._queue(buffers, timed=True)
            self._recorder.synchronize(self._recorder.stream)
            return earlier + graph.timings()

        return repeatedly(timed_call, seconds)

    def _queue(self, operands: Sequence[Any], timed: bool) -> tuple[Recording, list[int], Graph, Timings]:
        runner, recorder, shapes = self._runner, self._recorder, tuple([tuple(x.shape) for x in operands])
        addresses = list(map(recorder.address, operands))
        for n, block in enumerate(self._inputs):
            source, size = addresses[n], math.prod(shapes[n]) * NUMPY[self._dtypes[n]].itemsize
            addresses[n] = block.address(size)
            if size:
                recorder.copy(addresses[n], source, size, recorder.stream)
        recording, addresses, timings = runner.decide(shapes, addresses, recorder.stream, timed)
        addresses = runner.addresses(recording, addresses, self._results.address(recording.call.results_size))
        graph = runner.launch(recording, addresses, recorder.stream, "timed call" if timed else "call")
        return recording, addresses, graph, timings

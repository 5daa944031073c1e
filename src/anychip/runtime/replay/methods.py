"""Replay a method's calls.

An ordinary call records its commands anew each time, and for a small model that is most of its time. But a graph costs
as much to record as several calls save. So the first call of each shape is an ordinary one, which also checks it.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from anychip.core.dtypes import Array
from anychip.runtime import buffer_growth
from anychip.runtime.device import Guard, Timings
from anychip.runtime.replay.runner import Block, Recording, Runner
from anychip.runtime.replay.transfers import TorchTransfer, Transfer
from anychip.runtime.state_store import StateStore
from anychip.runtime.stops import raise_stop

_MAX_COUNTED = 4096  # sets of shapes whose ordinary calls are counted
_TO_REPLACE = 16  # ordinary calls that a shape needs once the runner is full


class MethodReplayer:
    """The replayer of one method's launch plan.

    A replay gives the outputs, the mutated inputs' new values and, if the signature lists faults, their flags.

    It changes the state unless there is a fault. It is used under the state's lock, and `shapes` is as in `Executable`.
    """

    def __init__(self, runner: Runner, state: StateStore, guard: Guard):
        self._runner, self._state, self._guard = runner, state, guard
        self._signature = signature = runner.entry.signature
        self._count = len(signature.outputs) + len(signature.mutated_inputs)
        self._has_state, self._has_faults = bool(signature.state), bool(signature.faults)
        self._calls: Counter[object] = Counter()
        self._blocks = defaultdict[int, Block](runner.block)  # for NumPy's inputs and results
        self._last: tuple[object, Recording | None, TorchTransfer] | None = None

    def make_room(self) -> None:
        """Free the replays' memory. Call this before an ordinary call, which allocates its own inputs and results."""
        self._last, blocks = None, [*self._blocks.values(), self._runner.scratch]
        if self._runner.parts:
            self._runner.parts.pool.release()
        if sum(block.size for block in blocks) > buffer_growth.KEPT:
            for block in blocks:
                block.release()

    def count(self, shapes: object) -> None:
        """Count a call of these shapes. Call this after an ordinary call."""
        if len(self._calls) >= _MAX_COUNTED:
            self._calls.clear()
        self._calls[shapes] += 1

    def replay(self, inputs: Sequence[Any], shapes: object, given: Sequence[Any] | None = None) -> list[Any] | None:
        """A call from arrays to arrays, inside the guard, or `None` if it has to be an ordinary one.

        With `given`, the caller's own arguments, the inputs and the outputs are torch tensors on the device.
        """
        if self._runner.parts:  # which recording ends such a call is known only then
            if not self._calls[shapes]:
                return None
            recording = None
        elif (recording := self._runner.find(shapes)) is None:
            if self._calls[shapes] < (_TO_REPLACE if self._runner.is_full else 1):
                return None
            del self._calls[shapes]
            recording = self._runner.add(shapes, [x.shape for x in inputs], {})
        self._last = None
        if given is None:
            return self._run(recording, Transfer(self._runner.recorder, inputs, self._free_blocks()))
        results = self._run(recording, transfer := TorchTransfer(self._runner.recorder, inputs, given))
        self._last = shapes, recording, transfer
        return results

    def repeat(self, given: Sequence[Any]) -> tuple[list[Any], object] | None:
        """The last replay again, with its `shapes`, if these unchecked tensors are like its. It needs no guard."""
        if (last := self._last) is None or not last[2].serves(given):
            return None
        self._last = None  # if the call fails
        with self._guard:
            results = self._run(last[1], last[2])
        self._last = last
        return results, last[0]

    def time_kernels(self, operands: Sequence[Array], shapes: object) -> Timings:
        """The times in one call, inside the guard. `operands` are the inputs and a state, which is not the model's."""
        runner, self._last = self._runner, None
        transfer = Transfer(runner.recorder, operands, self._free_blocks())
        try:
            if runner.parts:
                recording, addresses, timings = runner.decide(transfer.shapes, transfer.send(), transfer.stream, True)
            else:
                recording = runner.find(shapes) or runner.add(shapes, transfer.shapes, {})
                addresses, timings = transfer.send(), []
            addresses = runner.addresses(recording, addresses, transfer.results(recording.call.results_size))
            graph = runner.launch(recording, addresses, transfer.stream, "timed call")
        finally:
            runner.recorder.synchronize(transfer.stream)
        return timings + graph.timings()

    def _free_blocks(self) -> Iterator[Block]:
        return map(self._blocks.__getitem__, itertools.count())

    def _state_addresses(self) -> list[int]:
        return self._state.addresses(self._signature, self._runner.recorder.address) if self._has_state else []

    def _run(self, recording: Recording | None, transfer: Transfer) -> list[Any]:
        runner, stream = self._runner, transfer.stream
        try:
            inputs = transfer.send()
            if splits := recording is None:
                recording, inputs, _ = runner.decide(transfer.shapes, inputs + self._state_addresses(), stream)
            assert recording is not None
            call = recording.call
            addresses = runner.addresses(recording, inputs, address := transfer.results(call.results_size))
            if self._has_state and not splits:  # last, so that a lack of memory leaves no doubt about the state
                addresses[len(inputs) : len(inputs)] = self._state_addresses()
            graph = runner.launch(recording, addresses, stream)
            results = transfer.receive(call.outputs[: self._count], address)
            if not splits and transfer.expects_another(call.results_size):
                graph.bind([*addresses[:-1], transfer.results(call.results_size)])
            if self._has_faults:
                results.append(faults := transfer.download(call.outputs[-1], address))
                if call.commit:
                    runner.recorder.synchronize(stream)
                    if not faults.any():
                        runner.launch(recording, addresses, stream, "commit")
        except (RuntimeError, ValueError) as error:
            raise_stop(error, self._signature)
            raise
        finally:
            runner.recorder.synchronize(stream)
            transfer.finish()
        if self._has_state:
            self._state.keep(self._signature)
        return results

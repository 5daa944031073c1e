"""Steps on CUDA, each as one graph. A step is queued while the last one runs, and gets its tokens on the card."""

import ctypes
from collections import OrderedDict
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from anychip.core import paging
from anychip.core.dtypes import NUMPY, Array
from anychip.core.paging import Batch
from anychip.core.sizes import round_up
from anychip.runtime.iree.api import HalBufferView
from anychip.runtime.iree.memory import IreeMemory
from anychip.runtime.iree.workspace import Workspace
from anychip.targets.cuda import driver as cuda
from anychip.targets.cuda.blocks import Block
from anychip.targets.cuda.driver import PER_THREAD_STREAM, call
from anychip.targets.cuda.recording import Recording
from anychip.targets.cuda.replay import Replay, Replayer

_KEPT = 256  # graphs
_WORDS = 64  # that each array starts on a multiple of


def padded_sizes(batch: Batch) -> tuple[int, int, int]:
    """Tokens, spans and rows, rounded up so that few graphs serve all steps."""

    def rounded(count: int, steps: int) -> int:
        """To one of so many `steps` between two powers of two."""
        step = max((1 << count.bit_length()) // (2 * steps), 1)
        return round_up(count, step)

    if len(batch.tokens) == len(batch.spans):
        return (rounded(len(batch.tokens), 2),) * 3
    spans = rounded(max(len(batch.spans), 8), 1)  # kernels know that some span is long by there being more tokens
    return rounded(max(len(batch.tokens), spans + 1, 16), 4), spans, rounded(max(len(batch.rows), 8), 1)


class _Pinned:
    """Memory of the host that the card copies from or to while the host goes on."""

    def __init__(self, ordinal: int):
        self._ordinal, self._array = ordinal, np.empty(0, np.int32)

    def words(self, count: int) -> Array:
        if count > len(self._array):
            call("cuMemHostAlloc", byref(address := c_void_p()), c_size_t(8 * count), 0)
            memory = (ctypes.c_int32 * (2 * count)).from_address(address.value or 0)
            cuda.release_with(memory, self._ordinal, "cuMemFreeHost", address)
            self._array = np.frombuffer(memoryview(memory), np.int32)
        return self._array[:count]


class _Turn:
    """What one of the two steps in flight has to itself."""

    def __init__(self, ordinal: int):
        self.inputs, self.edits, self.choices = (_Pinned(ordinal) for _ in range(3))
        call("cuEventCreate", byref(done := c_void_p()), 2)  # which keeps no time
        cuda.release_with(self, ordinal, "cuEventDestroy_v2", done)
        self.done = done


@dataclass
class _Shape:
    recording: Recording
    workspace: list[int]  # its bytes, if the module has one
    replay: Replay | None = None


class StepGraphs:
    """Its use belongs inside the executor's `guard`."""

    def __init__(self, replayer: Replayer, memory: IreeMemory, workspace: Workspace | None, dtype: str):
        """`dtype` is the logits'."""
        self._replayer, self._memory, self._sizer, self._dtype = replayer, memory, workspace, dtype
        self._ordinal = memory.device.ordinal
        self._inputs, self._edits, self._workspace = (Block(self._memory) for _ in range(3))
        self._results: list[Block] = []
        self._previous = self._memory.lasting([paging.MOST_ROWS, paging.CHOICE], "i32", zeros=True)
        self._shapes: OrderedDict[tuple[int, ...], _Shape] = OrderedDict()
        self._turns = [_Turn(self._ordinal) for _ in range(2)]

    def use(self, caches: list[HalBufferView]) -> None:
        cuda.synchronize(self._ordinal)
        self._shapes.clear()
        self._lasting = [self._previous, *caches]
        self._addresses = [self._memory.view_address(view) for view in self._lasting]

    def start(self, batch: Batch) -> Callable[[], Array]:
        self._turns.reverse()
        turn = self._turns[0]
        call("cuEventSynchronize", turn.done)
        shape = self._shape(sizes := padded_sizes(batch))
        *arrays, table = self._send(batch, sizes, turn)
        edits = turn.edits.words(batch.edits.size)
        if batch.settings[:, paging.EDITS].any():
            edits[:] = batch.edits.ravel()
            _upload(self._edits.address(edits.nbytes), edits)
        workspace = [self._workspace.address(size) for size in shape.workspace]
        results = [block.address(size) for block, size in zip(self._results, shape.recording.allocations, strict=True)]
        addresses = [*arrays, self._edits.address(), table, *self._addresses, *workspace, *results]
        shape.replay = shape.replay or self._replayer.build(shape.recording, addresses)
        shape.replay.aim(addresses)
        shape.replay.graph.launch(PER_THREAD_STREAM)

        logits, chosen = (c_uint64(results[each.allocation] + each.offset) for each in shape.recording.outputs)
        self._logits = logits.value, shape.recording.outputs[0].shape
        choices = turn.choices.words(len(batch.rows) * paging.CHOICE).reshape(-1, paging.CHOICE)
        size = c_size_t(choices.nbytes)
        call("cuMemcpyDtoDAsync_v2", c_uint64(self._addresses[0]), chosen, size, PER_THREAD_STREAM)
        call("cuMemcpyDtoHAsync_v2", c_void_p(choices.ctypes.data), chosen, size, PER_THREAD_STREAM)
        call("cuEventRecord", turn.done, PER_THREAD_STREAM)

        def wait() -> Array:
            call("cuEventSynchronize", turn.done)
            return choices.copy()

        return wait

    def logits(self) -> Array:
        address, shape = self._logits
        cuda.read(self._ordinal, address, array := np.empty(shape, NUMPY[self._dtype]))
        return array

    def _send(self, batch: Batch, sizes: tuple[int, ...], turn: _Turn) -> list[int]:
        """All but the edits, in one copy. Zeros pad them: a token in page 0, an empty span, or a plain choice."""
        arrays = [*batch[:-2], batch.table]
        lengths = [round_up(int(np.prod(shape)), _WORDS) for shape in _shapes(*sizes)[:-2]]
        starts = [0, *accumulate(lengths)]
        words = turn.inputs.words(starts[-1] + len(batch.table))
        words[: starts[-1]] = 0
        for start, array in zip(starts, arrays, strict=True):
            words[start : start + array.size] = array.ravel()
        _upload(address := self._inputs.address(words.nbytes), words)
        return [address + 4 * start for start in starts]

    def _shape(self, sizes: tuple[int, ...]) -> _Shape:
        if found := self._shapes.get(sizes):
            self._shapes.move_to_end(sizes)
            return found
        if len(self._shapes) == _KEPT:
            self._shapes.popitem(last=False)
        views = [*(self._memory.blank(shape, "i32") for shape in _shapes(*sizes)), *self._lasting]
        recording = self._replayer.record([view.shape for view in views])
        self._results = self._results or [Block(self._memory) for _ in recording.allocations]
        self._shapes[sizes] = _Shape(recording, [self._sizer.ask(views)] if self._sizer else [])
        return self._shapes[sizes]


def _shapes(tokens: int, spans: int, rows: int) -> list[list[int]]:
    """Of a batch's arrays. No launch depends on the lengths of the last two."""
    return [[tokens], [tokens], [tokens], [spans, 2], [rows], [rows, paging.SETTINGS], [1, 3], [1]]


def _upload(address: int, words: Array) -> None:
    source, size = c_void_p(words.ctypes.data), c_size_t(words.nbytes)
    call("cuMemcpyHtoDAsync_v2", c_uint64(address), source, size, PER_THREAD_STREAM)

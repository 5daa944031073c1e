"""How the tensors of a replayed call reach the card and come back. They go by address, not through IREE."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from anychip.core.dtypes import NUMPY, Array, torch_dtype
from anychip.runtime.dlpack import is_usable
from anychip.targets.cuda import driver as cuda
from anychip.targets.cuda.blocks import Block
from anychip.targets.cuda.recording import Output

_MOST_SPARE = 1 << 26  # bytes


class Transfer:
    """From and to NumPy arrays."""

    def __init__(self, inputs: Sequence[Any]):
        self._inputs = inputs
        self._staged: list[tuple[Any, int]] = []
        self._blocks: list[tuple[Any, int]] = []  # the call's allocations, and their addresses
        self.stream = cuda.PER_THREAD_STREAM

    def send(self, room: Iterator[Block]) -> list[int]:
        """`room` is the call's until it ends."""
        self._room = room
        return [self._upload(x) if isinstance(x, np.ndarray) else x.data_ptr() for x in self._inputs]

    def allocate(self, sizes: Sequence[int]) -> list[int]:
        self._blocks = self._blocks or [self._allocate(size) for size in sizes]
        return [address for _, address in self._blocks]

    def receive(
        self, outputs: Sequence[Output], dtypes: Sequence[str], ahead: Callable[[list[int]], None]
    ) -> list[Any]:
        """While the card works. `ahead` is told the addresses of the next call's allocations, if those are made."""
        return [self._download(self._blocks, output, dtype) for output, dtype in zip(outputs, dtypes, strict=True)]

    def _allocate(self, size: int) -> tuple[Any, int]:
        block = next(self._room)
        return block, block.address(size)

    def _upload(self, array: Array) -> int:
        self._staged.append(self._allocate(array.nbytes))
        dense, address = np.ascontiguousarray(array), self._staged[-1][1]
        host, size = ctypes.c_void_p(dense.ctypes.data), ctypes.c_size_t(dense.nbytes)
        cuda.call("cuMemcpyHtoDAsync_v2", ctypes.c_uint64(address), host, size, self.stream)
        return address

    def _download(self, blocks: Sequence[tuple[Any, int]], output: Output, dtype: str) -> Array:
        array = np.empty(output.shape, NUMPY[dtype])
        source = ctypes.c_uint64(blocks[output.allocation][1] + output.offset)
        host, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(output.size)
        cuda.call("cuMemcpyDtoHAsync_v2", host, source, size, self.stream)
        return array


class TorchTransfer(Transfer):
    """On torch's current stream, with torch's memory. The first `count` results stay on the card.

    It can serve the next call too, if that is like this one, and then has little left to do before the launch.
    """

    def __init__(self, ordinal: int, given: Sequence[Any], inputs: Sequence[Any], count: int):
        """`inputs` are what became of the `given` ones, among which `None` is an optional one that was left out."""
        super().__init__(inputs)
        self._torch, self._ordinal, self._count = sys.modules["torch"], ordinal, count
        self._device = self._torch.device("cuda", self._ordinal)
        self._current_stream = self._torch._C._cuda_getCurrentRawStream
        self._setting = self._current_stream(self._ordinal), self._torch.is_inference_mode_enabled()
        self.stream = ctypes.c_void_p(self._setting[0])
        self._fills = [made if x is None else None for x, made in zip(given, inputs, strict=True)]
        self._kinds = [(type(x), x.dtype, x.shape) for x in inputs]
        self._repeated = False

    def serves(self, given: Sequence[Any]) -> bool:
        inputs = []
        for x, fill, (kind, dtype, shape) in zip(given, self._fills, self._kinds, strict=True):
            if (x := fill if x is None else x) is None or type(x) is not kind or kind is np.ndarray:
                return False
            if x.dtype is not dtype or x.shape != shape or x.device != self._device or not is_usable(x):
                return False
            inputs.append(x)
        if (self._current_stream(self._ordinal), self._torch.is_inference_mode_enabled()) != self._setting:
            return False
        self._inputs, self._repeated = inputs, True
        return True

    def receive(
        self, outputs: Sequence[Output], dtypes: Sequence[str], ahead: Callable[[list[int]], None]
    ) -> list[Any]:
        blocks, results = self._blocks, []
        self._blocks, self._inputs, self._staged = [], (), []  # torch frees in the order of the stream
        for output, dtype in zip(outputs[: self._count], dtypes, strict=False):
            part = blocks[output.allocation][0][output.offset : output.offset + output.size]
            tensor = part.view(torch_dtype(dtype)).view(output.shape)
            # Through DLPack each gets a storage of its own, as tensors that are saved together must.
            results.append(self._torch.from_dlpack(self._torch.to_dlpack(tensor)) if self._count > 1 else tensor)
        if self._repeated and sum(sizes := [block.nbytes for block, _ in blocks]) <= _MOST_SPARE:
            ahead(self.allocate(sizes))
        rest = zip(outputs[self._count :], dtypes[self._count :], strict=True)
        return results + [self._download(blocks, output, dtype) for output, dtype in rest]

    def _allocate(self, size: int) -> tuple[Any, int]:
        block = self._torch.empty(size, dtype=self._torch.uint8, device=self._device)
        return block, block.data_ptr()

"""How the tensors of a replayed call reach the card and come back. They go by address, not through IREE."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from anychip.dtypes import NUMPY, Array, torch_dtype
from anychip.runtime import cuda
from anychip.runtime.buffers import Buffers
from anychip.runtime.recording import Output

_PER_THREAD_STREAM = 2


class Transfer:
    """From and to NumPy arrays."""

    def __init__(self, buffers: Buffers, inputs: Sequence[Any]):
        self._buffers, self._inputs = buffers, inputs
        self._held: list[Any] = []
        self._addresses: list[int] = []  # of the allocations
        self.stream = ctypes.c_void_p(_PER_THREAD_STREAM)

    def send(self) -> list[int]:
        return [self._upload(x) if isinstance(x, np.ndarray) else x.data_ptr() for x in self._inputs]

    def allocate(self, sizes: Sequence[int]) -> list[int]:
        self._addresses = [self._allocate(size) for size in sizes]
        return self._addresses

    def receive(self, outputs: Sequence[Output], dtypes: Sequence[str]) -> list[Any]:
        return [self._download(output, dtype) for output, dtype in zip(outputs, dtypes, strict=True)]

    def _allocate(self, size: int) -> int:
        self._held.append(buffer := self._buffers.allocate(max(size, 1)))
        return self._buffers.address(buffer)

    def _upload(self, array: Array) -> int:
        dense, address = np.ascontiguousarray(array), self._allocate(array.nbytes)
        host, size = ctypes.c_void_p(dense.ctypes.data), ctypes.c_size_t(dense.nbytes)
        cuda.call("cuMemcpyHtoDAsync_v2", ctypes.c_uint64(address), host, size, self.stream)
        return address

    def _download(self, output: Output, dtype: str) -> Array:
        array = np.empty(output.shape, NUMPY[dtype])
        source = ctypes.c_uint64(self._addresses[output.allocation] + output.offset)
        host, size = ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(output.size)
        cuda.call("cuMemcpyDtoHAsync_v2", host, source, size, self.stream)
        return array


class TorchTransfer(Transfer):
    """On torch's current stream, with torch's memory. The first `count` results stay on the card."""

    def __init__(self, buffers: Buffers, inputs: Sequence[Any], lead: Any, count: int):
        super().__init__(buffers, inputs)
        self._torch, self._lead, self._count = sys.modules["torch"], lead, count
        self.stream = ctypes.c_void_p(self._torch._C._cuda_getCurrentRawStream(buffers.device.ordinal))

    def _allocate(self, size: int) -> int:
        self._held.append(block := self._lead.new_empty(size, dtype=self._torch.uint8))
        return int(block.data_ptr())

    def receive(self, outputs: Sequence[Output], dtypes: Sequence[str]) -> list[Any]:
        blocks, results = self._held[len(self._held) - len(self._addresses) :], []
        for output, dtype in zip(outputs[: self._count], dtypes, strict=False):
            part = blocks[output.allocation][output.offset : output.offset + output.size]
            # Through DLPack each gets a storage of its own, as tensors that are saved together must.
            tensor = part.view(torch_dtype(dtype)).view(output.shape)
            results.append(self._torch.from_dlpack(self._torch.to_dlpack(tensor)) if self._count > 1 else tensor)
        return results + super().receive(outputs[self._count :], dtypes[self._count :])

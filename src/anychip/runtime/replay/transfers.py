"""How the tensors of a method's replayed call reach the device and come back. They go by address."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from anychip.core.dtypes import NUMPY, Array, torch_dtype
from anychip.runtime.interop.dlpack import is_usable
from anychip.runtime.replay.recorder import Recorder
from anychip.runtime.replay.resolve import Output
from anychip.runtime.replay.runner import Block

_MAX_SPARE = 1 << 26  # bytes


class Transfer:
    """A call's copies from and to NumPy arrays."""

    def __init__(self, recorder: Recorder, inputs: Sequence[Any], blocks: Iterator[Block]):
        """`blocks` are the call's until it ends."""
        self._recorder, self._inputs, self._blocks = recorder, inputs, blocks
        self._staged: list[Any] = []
        self._results: tuple[Any, int] | None = None  # the results buffer, and its address
        self.stream = recorder.stream

    @property
    def shapes(self) -> list[Sequence[int]]:
        return [x.shape for x in self._inputs]

    def send(self) -> list[int]:
        """The inputs' addresses."""
        return [self._upload(x) if isinstance(x, np.ndarray) else x.data_ptr() for x in self._inputs]

    def results(self, size: int) -> int:
        """The address of the results buffer."""
        self._results = self._results or self._allocate(size)
        return self._results[1]

    def receive(self, outputs: Sequence[Output], address: int) -> list[Any]:
        """The outputs in the results buffer at `address`. They have their values once the stream has ended."""
        return [self.download(output, address) for output in outputs]

    def download(self, output: Output, address: int) -> Array:
        array = np.empty(output.shape, NUMPY[output.dtype])
        if output.size:
            self._recorder.download(array, address + output.offset, self.stream)
        return array

    def expects_another(self, size: int) -> bool:
        """Whether to allocate the next call's results buffer, of that size, while the device works on this call."""
        return False

    def finish(self) -> None:
        """Let go of the call's tensors, once its stream has ended."""
        self._inputs, self._staged = (), []

    def _allocate(self, size: int) -> tuple[Any, int]:
        block = next(self._blocks)
        return block, block.address(size)

    def _upload(self, array: Array) -> int:
        memory, address = self._allocate(array.nbytes)
        self._staged.append(memory)
        if array.nbytes:
            self._recorder.upload(address, np.ascontiguousarray(array), self.stream)
        return address


class TorchTransfer(Transfer):
    """A call's transfers on torch's current stream, with torch's memory. The outputs stay on the device.

    It can serve the next call too, if that is like this one, and then has little left to do before the launch.
    """

    def __init__(self, recorder: Recorder, inputs: Sequence[Any], given: Sequence[Any]):
        """`inputs` are what became of the `given` ones, among which `None` is an optional one that was left out."""
        super().__init__(recorder, inputs, iter(()))
        self._torch = sys.modules["torch"]
        self._device = next(x.device for x in given if isinstance(x, self._torch.Tensor) and not x.is_cpu)
        self.stream, self._inference = recorder.torch_stream(), self._torch.is_inference_mode_enabled()
        self._fills = [made if x is None else None for x, made in zip(given, inputs, strict=True)]
        self._kinds = [(type(x), x.dtype, x.shape) for x in inputs]
        self._repeated = False

    def serves(self, given: Sequence[Any]) -> bool:
        """Whether these unchecked arguments are like the last ones. If so, they become its inputs."""
        inputs = []
        for x, fill, (kind, dtype, shape) in zip(given, self._fills, self._kinds, strict=True):
            if (x := fill if x is None else x) is None or type(x) is not kind or kind is np.ndarray:
                return False
            if x.dtype is not dtype or x.shape != shape or x.device != self._device or not is_usable(x):
                return False
            inputs.append(x)
        if self._recorder.torch_stream() != self.stream or self._torch.is_inference_mode_enabled() != self._inference:
            return False
        self._inputs, self._repeated = inputs, True
        return True

    def expects_another(self, size: int) -> bool:
        return self._repeated and size <= _MAX_SPARE

    def receive(self, outputs: Sequence[Output], address: int) -> list[Any]:
        assert self._results is not None
        memory, tensors = self._results[0], []
        self._results = None
        self._staged.append(memory)  # the faults are in it too
        for output in outputs:
            part = memory[output.offset : output.offset + output.size]
            tensor = part.view(torch_dtype(output.dtype)).view(output.shape)
            # Through DLPack each gets a storage of its own, as tensors that are saved together must.
            tensors.append(self._torch.from_dlpack(self._torch.to_dlpack(tensor)) if len(outputs) > 1 else tensor)
        return tensors

    def _allocate(self, size: int) -> tuple[Any, int]:
        memory = self._torch.empty(size, dtype=self._torch.uint8, device=self._device)
        return memory, memory.data_ptr()

"""How one call's tensors reach the device and come back, which depends on whose they are and where they live."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from anychip.core.dtypes import FLOATS, NUMPY, is_torch, to_torch, torch_dtype
from anychip.core.program import TensorSpec
from anychip.errors import InputError
from anychip.runtime.device import Buffer, Device, Memory
from anychip.runtime.interop.arguments import is_mask, on_host, overflow
from anychip.runtime.interop.conversion import UnrepresentableError, convert_on_device
from anychip.runtime.interop.device_array import DeviceArray
from anychip.runtime.interop.dlpack import Capsule, is_usable
from anychip.weights.layouts import ALIGNMENT

_WORTH_SHARING = 1 << 15  # bytes; fewer are copied sooner


class Exchange:
    """The exchange for NumPy arrays, and anything else that has to pass through the host."""

    can_replay = True
    on_device = False  # a replay's inputs and results are torch tensors on the device

    def __init__(self, memory: Memory[Buffer], lead: Any = None):
        self._memory, self._lead = memory, lead
        self._taken: list[tuple[int, int]] = []  # memory that a result must not share
        self._lent: list[Buffer] = []  # views of the caller's own memory

    def conform(self, value: Any, spec: TensorSpec) -> Any:
        """The checked argument: something with a `shape`, for `send`."""
        return on_host(value, spec)

    def filled(self, shape: list[int], fill: int, dtype: str) -> Any:
        return _full(tuple(shape), fill, dtype)

    def send(self, inputs: Sequence[Any], specs: Sequence[TensorSpec]) -> list[Buffer]:
        return [self._send(array, spec.dtype) for array, spec in zip(inputs, specs, strict=True)]

    def replayed(self, results: list[Any]) -> list[Any]:
        return results if self._lead is None else [to_torch(array).to(self._lead.device) for array in results]

    def _send(self, array: Any, dtype: str) -> Buffer:
        if array.nbytes >= _WORTH_SHARING and self._memory.mapped and array.flags.writeable:
            start = _address(array)
            if start % ALIGNMENT == 0:
                self._taken.append((start, start + array.nbytes))
                return self._lend(self._memory.share(array, dtype))
        return self._memory.upload(array, dtype)

    def _lend(self, view: Buffer) -> Buffer:
        self._lent.append(view)
        return view

    def owned(self, views: list[Buffer], specs: Sequence[TensorSpec]) -> list[Buffer]:
        """The buffers, with copies of those that are the caller's memory."""
        return [
            self._memory.duplicate(view, spec.dtype) if any(view is lent for lent in self._lent) else view
            for view, spec in zip(views, specs, strict=True)
        ]

    def wrap(self, dtypes: Sequence[str], views: list[Buffer]) -> list[Any]:
        """Do the part of `receive` that can be done before the results have their values."""
        return views

    def receive(self, pending: list[Any], dtypes: Sequence[str], copy: bool) -> list[Any]:
        return [self._receive(view, dtype, copy) for view, dtype in zip(pending, dtypes, strict=True)]

    def _receive(self, view: Buffer, dtype: str, copy: bool) -> Any:
        array = self._memory.download(view, dtype)
        if self._memory.mapped and ((array.size and self._is_shared(_address(array), array.nbytes)) or copy):
            array = array.copy()
        return array if self._lead is None else to_torch(array).to(self._lead.device)

    def _is_shared(self, start: int, size: int) -> bool:
        """Whether a result overlaps another tensor of the call.

        IREE returns one buffer for results that are equal, and an input's own where it can.
        """
        for other, end in self._taken:
            if start < end and other < start + size:
                return True
        self._taken.append((start, start + size))
        return False


def _address(array: Any) -> int:
    """The address of a writable array. NumPy's own ways to tell take several times as long."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array)) if array.dtype.kind != "V" else array.ctypes.data


@functools.lru_cache(16)
def _full(shape: tuple[int, ...], fill: int, dtype: str) -> Any:
    array = np.full(shape, fill, NUMPY[dtype])
    array.flags.writeable = False  # so it is copied, and no result shares it
    return array


class _TorchOnDevice(Exchange):
    on_device = True

    def conform(self, value: Any, spec: TensorSpec) -> Any:
        if not is_torch(value) or value.get_device() != self._lead.get_device() or not value.numel():
            return on_host(value, spec)
        wanted = torch_dtype(spec.dtype)
        if value.dtype is not wanted:
            widens = spec.dtype == "i64" and not value.is_floating_point() and not value.is_complex()
            if not widens and not (spec.dtype in FLOATS and value.is_floating_point()):
                return on_host(value, spec)  # which says why not, or checks the values
            try:
                value = value.to(wanted) if widens else convert_on_device(value, wanted, is_mask(spec))
            except UnrepresentableError as error:
                raise overflow(spec, error) from None
        if not is_usable(value):
            value = value.clone(memory_format=sys.modules["torch"].contiguous_format)
        return value

    def filled(self, shape: list[int], fill: int, dtype: str) -> Any:
        return self._lead.new_full(shape, fill, dtype=torch_dtype(dtype))

    def send(self, inputs: Sequence[Any], specs: Sequence[TensorSpec]) -> list[Buffer]:
        torch, views = sys.modules["torch"], []
        self._borrowed: list[Any] = []
        for value, spec in zip(inputs, specs, strict=True):
            if isinstance(value, np.ndarray):
                views.append(self._memory.upload(value, spec.dtype))
                continue
            self._borrowed.append(value)
            views.append(self._lend(self._memory.borrow(torch.utils.dlpack.to_dlpack(value))))
        # IREE has a stream of its own, which does not wait for torch's.
        torch.accelerator.current_stream(self._lead.get_device()).synchronize()
        return views

    def replayed(self, results: list[Any]) -> list[Any]:
        return results

    def wrap(self, dtypes: Sequence[str], views: list[Buffer]) -> list[Any]:
        self._taken += [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in self._borrowed]
        tensors = [self._as_tensor(view, dtype) for view, dtype in zip(views, dtypes, strict=True)]
        return [(tensor, self._is_shared(tensor.data_ptr(), tensor.nbytes)) for tensor in tensors]

    def _as_tensor(self, view: Buffer, dtype: str) -> Any:
        if 0 in view.shape:
            return self._lead.new_empty(view.shape, dtype=torch_dtype(dtype))
        return sys.modules["torch"].from_dlpack(self._memory.lend(view, dtype))

    def receive(self, pending: list[Any], dtypes: Sequence[str], copy: bool) -> list[Any]:
        return [tensor.clone() if shared or copy else tensor for tensor, shared in pending]


class _OtherOnDevice(Exchange):
    """The exchange for CuPy, JAX and the like. Their memory is used as it is, since only its owner could convert it."""

    can_replay = False

    def conform(self, value: Any, spec: TensorSpec) -> Any:
        if not self._memory.holds(value):
            return on_host(value, spec)
        tensor = Capsule(value.__dlpack__())
        if tensor.dtype != spec.dtype:
            raise InputError(f"{spec.name}: compiled for {spec}, called with {tensor.dtype}. Convert it first.")
        if not tensor.is_dense or tensor.address % ALIGNMENT:
            raise InputError(f"{spec.name} is not dense and aligned to {ALIGNMENT} bytes. Pass a contiguous copy.")
        return tensor

    def send(self, inputs: Sequence[Any], specs: Sequence[TensorSpec]) -> list[Buffer]:
        self._memory.synchronize()  # a DLPack producer does not say which stream it used
        self._taken += [(x.address, x.address + x.nbytes) for x in inputs if isinstance(x, Capsule)]
        return [
            self._lend(self._memory.borrow(x.capsule)) if isinstance(x, Capsule) else self._memory.upload(x, spec.dtype)
            for x, spec in zip(inputs, specs, strict=True)
        ]

    def _receive(self, view: Buffer, dtype: str, copy: bool) -> Any:
        tensor = Capsule(self._memory.lend(view, dtype))
        if self._is_shared(tensor.address, tensor.nbytes) or copy:
            tensor = Capsule(self._memory.lend(self._memory.duplicate(view, dtype), dtype))
        return tensor.like(self._lead)


class _DeviceArrays(Exchange):
    """The exchange for our own arrays. One of another type, or on another device, passes through the host."""

    can_replay = False

    def conform(self, value: Any, spec: TensorSpec) -> Any:
        in_place = isinstance(value, DeviceArray) and value.buffer_in(self._memory, spec.dtype) is not None
        return value if in_place else on_host(value, spec)

    def _send(self, array: Any, dtype: str) -> Buffer:
        if isinstance(array, DeviceArray) and (buffer := array.buffer_in(self._memory, dtype)) is not None:
            return self._lend(buffer)
        return self._memory.upload(array, dtype)

    def _receive(self, view: Buffer, dtype: str, copy: bool) -> Any:
        return DeviceArray(self._lead, self._memory, self._memory.duplicate(view, dtype) if copy else view, dtype)


def exchange_for(device: Device, memory: Memory[Buffer], given: Sequence[Any]) -> Exchange:
    """The exchange for these arguments.

    Results go where the first input on a device came from, or else to torch if any input is torch's.
    """
    lead = None
    for value in given:
        if is_torch(value):
            if not value.is_cpu:
                return _TorchOnDevice(memory, value) if memory.holds(value) else Exchange(memory, value)
            lead = value
        elif type(value) is DeviceArray:
            return _DeviceArrays(memory, device)
        elif not memory.mapped and memory.holds(value):
            return _OtherOnDevice(memory, value)
    return Exchange(memory, lead)

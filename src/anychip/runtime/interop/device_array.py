"""An array that stays in a device's memory between calls."""

from typing import Any

import numpy as np

from anychip.core.dtypes import NUMPY, Array
from anychip.errors import DeviceError
from anychip.runtime.device import Buffer, Device, Memory
from anychip.support import forks


class DeviceArray:
    """An immutable array on a model's device, from `Model.to_device`, or from a call that was given one.

    `numpy()`, `numpy.asarray`, `==` and a test of its truth copy it to the host.
    """

    def __init__(self, device: Device, memory: Memory[Any], buffer: Buffer, dtype: str):
        self.device, self.shape, self.dtype = device.name, tuple(buffer.shape), NUMPY[dtype]
        self._device, self._memory, self._buffer, self._dtype = device, memory, buffer, dtype
        self._inherited = False
        forks.watch(self)
        device.track(self)

    def numpy(self) -> Array:
        if self._inherited and not self._device.survives_forks:
            raise DeviceError(f"This array was made on {self.device} before the process forked.")
        with self._device.guard("A copy"):
            array = self._memory.download(self._buffer, self._dtype)
        return array.copy() if self._memory.mapped else array

    def buffer_in(self, memory: Memory[Any], dtype: str) -> Buffer | None:
        """Its buffer, if code that runs in `memory` can take that as `dtype`."""
        usable = dtype == self._dtype and not self._inherited and memory.shares_buffers_with(self._memory)
        return self._buffer if usable else None

    def forked(self) -> None:
        forks.leak(self._buffer)
        self._inherited = True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"An array on {self.device} reaches the host only as a copy.")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __eq__(self, other: object) -> Any:
        return self.numpy() == other

    def __ne__(self, other: object) -> Any:
        return self.numpy() != other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<anychip.DeviceArray {self._dtype}{list(self.shape)} on {self.device}>"

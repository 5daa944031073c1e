"""GPU tensors of any library, through DLPack and without copies."""

import ctypes
import sys
from typing import Any

from anychip.weights.layouts import ALIGNMENT

CUDA, ROCM = 2, 10  # of `DLDeviceType`
_KINDS = {0: "i", 1: "u", 2: "f", 4: "bf", 5: "c", 6: "bool"}


class _Header(ctypes.Structure):
    """DLPack's `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Capsule:
    """A tensor that can be handed over once."""

    def __init__(self, capsule: Any):
        self.capsule = capsule
        header = _Header.from_address(_pointer(capsule, b"dltensor"))
        self.address: int = header.data + header.byte_offset
        self.shape: tuple[int, ...] = tuple(header.shape[: header.rank])
        name = f"{_KINDS.get(header.kind, f'DLPack type {header.kind}/')}{header.bits}".replace("bool8", "bool")
        self.dtype = name if header.lanes == 1 else f"{name}x{header.lanes}"
        self._device = tuple(header.device)
        self.nbytes: int = header.bits // 8
        self.is_dense = not header.byte_offset
        for axis in reversed(range(header.rank)):
            if header.strides and self.shape[axis] > 1 and header.strides[axis] * header.bits // 8 != self.nbytes:
                self.is_dense = False
            self.nbytes *= self.shape[axis]

    def __dlpack__(self, *, copy: bool | None = None, dl_device: Any = None, **_: Any) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self._device):
            raise BufferError("This tensor can only be handed over as it is, on its own device.")
        return self.capsule  # the call that made it has finished, so no stream has to wait

    def __dlpack_device__(self) -> tuple[int, ...]:
        return self._device

    def __repr__(self) -> str:
        return f"<DLPack tensor {self.dtype}{list(self.shape)}>"

    def like(self, example: Any) -> Any:
        """As a tensor of `example`'s library, if that has `from_dlpack`."""
        library = sys.modules.get(type(example).__module__.partition(".")[0])
        if not hasattr(library, "from_dlpack") and hasattr(example, "__array_namespace__"):
            library = example.__array_namespace__()
        return library.from_dlpack(self) if library is not None and hasattr(library, "from_dlpack") else self


def is_usable(tensor: Any) -> bool:
    """Whether kernels can read a torch tensor's memory as it is."""
    return tensor.is_contiguous() and not (tensor.data_ptr() % ALIGNMENT or tensor.is_conj() or tensor.is_neg())

"""The element types, under the short names that the whole package and the file format use."""

import functools
import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

NUMPY: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(np.bool_),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "u8": np.dtype(np.uint8),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "c64": np.dtype(np.complex64),
}
FLOATS = frozenset({"f16", "bf16", "f32", "f64"})

_BY_LONG_NAME = {dtype.name: name for name, dtype in NUMPY.items()}


def short_name(dtype: object) -> str | None:
    """The name of a NumPy or torch dtype, or `None` if anychip has no such type."""
    return _BY_LONG_NAME.get(dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch."))


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or dtype == NUMPY["bf16"]


def is_torch(value: object) -> bool:
    """Whether `value` is a torch tensor. Never imports torch: whoever has a tensor has imported it."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Any) -> Array:
    """Any array-like as a NumPy array on the host, sharing its memory where it can."""
    if not is_torch(value):
        dlpack_alone = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        return np.from_dlpack(value) if dlpack_alone else np.asarray(value)
    torch = sys.modules["torch"]
    if value.dtype == torch.bfloat16:
        value = value.detach().view(torch.int16).numpy(force=True).view(NUMPY["bf16"])
        return np.asarray(value)
    return np.asarray(value.numpy(force=True))


def to_torch(array: Array) -> Any:
    """A torch tensor that shares `array`'s memory. The caller has imported torch."""
    torch = sys.modules["torch"]
    if array.dtype == NUMPY["bf16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@functools.cache
def torch_dtype(dtype: str) -> Any:
    return getattr(sys.modules["torch"], NUMPY[dtype].name)


def as_bytes(array: Array) -> Array:
    """A flat byte view, or a copy if `array` is strided. Python's buffer protocol has no code for bf16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)

"""The `Listing`: a program as plain values. It is a module's code, so these classes are part of a file's schema."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from anychip.extend import RefusalError

Array = NDArray[Any]
Shape = tuple[int, ...]

# The element types that a program may have.
NUMPY: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(np.bool_),
    "u8": np.dtype(np.uint8),
    "i8": np.dtype(np.int8),
    "i16": np.dtype(np.int16),
    "i32": np.dtype(np.int32),
    "i64": np.dtype(np.int64),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
}
FLOATS = ("f16", "f32")


class Type(Struct, frozen=True):
    """A tensor's type, as the program declares it."""

    dtype: str
    shape: Shape


class Instruction(Struct, frozen=True):
    """One op. Among its `args`, `{"register": n}` stands for a tensor."""

    op: str
    args: list[Any]
    attributes: dict[str, Any]
    register: int  # that gets its result
    result: Type
    origin: str  # as in "in encoder.layer.0 (model.py:12)"


class Listing(Struct, frozen=True):
    """A function of tensors with fixed shapes. Its inputs are in the first registers."""

    inputs: list[Type]
    weights: dict[int, str]  # their names, by register
    instructions: list[Instruction]
    results: list[int]


def refusal(what: str, target: str, why: str, advice: str = "Leave that target out") -> RefusalError:
    return RefusalError(f"Cannot compile {what} for {target}: {why}.\n{advice}.")

"""Conversions between element types."""

import math
from typing import Any

import numpy as np
from msgspec import structs
from onnx import helper

from anychip_hexagon.graph import LARGEST, Graph, Tensor, UnsupportedError, constant, held_as
from anychip_hexagon.listing import FLOATS, NUMPY, Type
from anychip_hexagon.rules.registry import rule

_EXACT = 2048  # f16 has every integer up to this


def cast(g: Graph, x: Tensor | float, dtype: str) -> Tensor:
    """A tensor or a number, in `dtype`."""
    if not isinstance(x, Tensor):
        return constant(x, "f32" if dtype in FLOATS else dtype).declared(dtype)
    if x.dtype == dtype:
        return x
    if x.value is not None:
        return constant(x.value, dtype)
    if (x.dtype, dtype) == ("f16", "f32"):
        return structs.replace(x, dtype=dtype, exact=True)
    if (x.dtype, dtype) == ("f32", "f16"):
        return structs.replace(x, dtype=dtype, masks=frozenset(number * math.inf for number in x.masks))
    if dtype == "bool":  # QNN 2.51's own cast makes -1 false
        return g.pointwise("Not", g.pointwise("Equal", x, cast(g, 0, x.dtype), dtype="bool"))
    if x.is_float:
        require_f16(x)
    elif dtype in FLOATS and x.dtype not in ("bool", "u8", "i8"):
        limit = _EXACT if dtype == "f32" else LARGEST
        g.require(x, -limit, limit, f"f16 cannot stand for {dtype} with integers beyond {limit:.0f}")
    result = x.declared(dtype)
    if held_as(x.dtype) != held_as(dtype):
        result = g.pointwise("Cast", x, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(held_as(dtype)))
    narrows = dtype in ("u8", "i8", "i16") and not np.can_cast(NUMPY[x.dtype], NUMPY[dtype])
    return g.in_range(result) if narrows else result


def require_f16(x: Tensor) -> None:
    """Refuse an op that has steps, if its operand was computed in f32. In f16 it could land on another step."""
    if x.dtype == "f32" and not x.exact:
        raise UnsupportedError("it needs its operand in f32, and the NPU has only f16")


@rule("aten._to_copy", "aten.to.dtype", "aten.clone", "aten.alias", "tensor_static_info_cast")
def _convert(g: Graph, kind: Type, x: Tensor, *_: Any) -> Tensor:
    return cast(g, x, kind.dtype)

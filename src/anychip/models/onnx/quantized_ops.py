"""ONNX's ops between floats and codes, and its exact products of integers.

Codes of a type that PyTorch lacks are held in a wider one: see `narrow_types.py`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper
from torch import Tensor

from anychip.core.dtypes import NUMPY, is_float, short_name, torch_dtype
from anychip.models.onnx.narrow_types import CODE_TYPES, carrier, limits
from anychip.models.onnx.registry import OPS, Context, Value, op, require

ROUNDING_OPS = ("QuantizeLinear", "DynamicQuantizeLinear")
_NUDGE = ContextVar("nudge", default=0.0)


@contextmanager
def nudged(steps: float) -> Iterator[None]:
    """Move each value by a part of a step before it is rounded to a code, as another order of arithmetic might."""
    token = _NUDGE.set(steps)
    try:
        yield
    finally:
        _NUDGE.reset(token)


def _wide(value: Value, context: Context) -> Tensor:
    """In f32 at least. A constant is not narrowed on the way, since a small scale would not survive that."""
    x = Context(context.opset, context.outputs, {}).tensor(value)
    return x if x.dtype == torch.float64 else x.float()


def _spread(part: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, in a shape that broadcasts to `x`."""
    if part.numel() == 1:
        return part.reshape(())
    if block_size:
        return part.index_select(axis, torch.arange(x.shape[axis]) // block_size)
    return part.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if part.ndim == 1 else part


def _is_zero(zero: Value | None) -> bool:
    return zero is None or (not isinstance(zero, Tensor) and not zero.any())


@op("DequantizeLinear", raw=True)
def _dequantize(
    codes: Value, scale: Value, zero: Any = None, *,
    context: Context, axis: int = 1, block_size: int = 0, output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    x = _wide(codes, context)
    if not _is_zero(zero):
        x = x - _spread(_wide(zero, context), x, axis, block_size)
    own = scale.dtype if isinstance(scale, Tensor) else context.dtype(str(short_name(scale.dtype)))
    dtype = context.dtype_for(output_dtype) if output_dtype else own
    return (x * _spread(_wide(scale, context), x, axis, block_size)).to(dtype)


@op("QuantizeLinear", raw=True)
def _quantize(
    values: Value, scale: Value, zero: Any = None, *,
    context: Context, axis: int = 1, block_size: int = 0, output_dtype: int = 0, precision: int = 0, saturate: int = 1,
) -> Tensor:  # fmt: skip
    own = NUMPY["u8" if zero is None else str(short_name(zero.dtype))]
    code = output_dtype or helper.np_dtype_to_tensor_dtype(own)
    require(code in CODE_TYPES, f"the output_dtype {TensorProto.DataType.Name(code)}")
    x, span = _wide(values, context), limits(code)
    levels = x / _spread(_wide(scale, context), x, axis, block_size)
    if precision not in (0, TensorProto.FLOAT, TensorProto.DOUBLE):
        levels = levels.to(context.dtype_for(precision)).to(x.dtype)
    offset = 0 if _is_zero(zero) else _spread(_wide(zero, context), x, axis, block_size)
    if is_float(carrier(code)):
        require(saturate, "saturate=0")
        return _to_small_float(levels + offset, span)
    return (_round(levels) + offset).clamp(span.min, span.max).to(torch_dtype(str(short_name(carrier(code)))))


def _round(levels: Tensor) -> Tensor:
    return (levels + nudge if (nudge := _NUDGE.get()) else levels).round()


def _to_small_float(x: Tensor, span: Any) -> Tensor:
    """The nearest number of an 8-bit or a 4-bit float type, found without logarithms, which are not exact."""
    x = x.clamp(float(span.min), float(span.max))
    step = torch.full_like(x, 2.0 ** (span.minexp - span.nmant))
    for exponent in range(span.minexp + 1, span.maxexp):
        step = torch.where(x.abs() >= 2.0**exponent, 2.0 ** (exponent - span.nmant), step)
    return (_round(x / step) * step).clamp(float(span.min), float(span.max))


@op("DynamicQuantizeLinear")
def _quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    wide = x.float() if x.itemsize == 2 else x
    low, high = wide.amin().clamp(max=0), wide.amax().clamp(min=0)
    scale = torch.where(high == low, 1, (high - low) / torch.full((), 255.0))
    zero = _round(-low / scale).clamp(0, 255)
    return (_round(wide / scale) + zero).clamp(0, 255).to(torch.uint8), scale.to(x.dtype), zero.to(torch.uint8)


def _centred(codes: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    return codes.int() if zero is None else codes.int() - _spread(zero.int(), codes, axis, 0)


op("MatMulInteger")(lambda a, b, a_zero=None, b_zero=None: _centred(a, a_zero, -2) @ _centred(b, b_zero, -1))


@op("ConvInteger")
def _integer_convolution(
    x: Tensor, weight: Tensor, x_zero: Any = None, weight_zero: Any = None, *, context: Context, **geometry: Any
) -> Any:
    return OPS["Conv"](
        [_centred(x, x_zero, 1).long(), _centred(weight, weight_zero, 0).long()], geometry, context
    ).int()


@op("anychip.Unpack", raw=True)
def _unpack(octets: Value, *, context: Context, element: int, shape: list[int], row: int = 0) -> Value:
    """The codes of type `element` in some bytes. With `row`, each row has that many, of which the last are padding."""
    dtype, count = helper.tensor_dtype_to_np_dtype(element), int(np.prod(shape))
    if element == TensorProto.UINT16:
        return octets.int() & 0xFFFF if isinstance(octets, Tensor) else octets.view(dtype).astype(np.int32)
    bits = limits(element).bits
    fields = np.arange(256, dtype=np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & ((1 << bits) - 1)
    table = fields.view(dtype).astype(carrier(element))
    codes: Any
    if isinstance(octets, Tensor) or count > 1:
        index = context.tensor(octets).flatten().int()
        codes = Context(context.opset, (), {}).tensor(table).index_select(0, index)
    else:
        codes = table[octets]
    return (codes.reshape(-1, row)[:, : shape[-1]] if row else codes.reshape(-1)[:count]).reshape(shape)  # type: ignore[no-any-return]

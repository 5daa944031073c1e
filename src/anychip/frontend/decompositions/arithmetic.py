"""Division, powers, shifts and extrema, with PyTorch's signs and its handling of NaN. Operands have one type here."""

import math
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import as_tensor, wide
from anychip.frontend.decompositions.registry import aten, family, rule

_SAME_WIDTH = {torch.float32: torch.int32, torch.float64: torch.int64}
_DIGITS = 39  # that an i64 has room for, beside the mantissa of an f32


def bits(x: Tensor) -> Tensor:
    """The bit pattern of a float, once it is widened."""
    x = wide(x)
    return x.view(_SAME_WIDTH[x.dtype])


def _both(x: Any, y: Any) -> tuple[Tensor, Tensor, torch.dtype]:
    dtype = (x if isinstance(x, Tensor) else y).dtype
    return wide(as_tensor(x, dtype)), wide(as_tensor(y, dtype)), dtype


@rule(aten.signbit)
def signbit(x: Tensor) -> Tensor:
    return (bits(x) if x.is_floating_point() else x) < 0


@rule(aten.copysign)
def copysign(x: Any, y: Any) -> Tensor:
    x, y, dtype = _both(x, y)
    return torch.where(y.signbit(), -x.abs(), x.abs()).to(dtype)


def _truncated(x: Tensor, y: Tensor) -> Tensor:
    """Integer division. The processor traps on the least integer divided by -1."""
    return torch.where(y == -1, 0 - x, aten.div.Tensor_mode(x, torch.where(y == -1, 1, y), rounding_mode="trunc"))


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(x: Any, y: Any, *, rounding_mode: str | None) -> Any:
    """Division. torch-mlir 20261001 floors an integer quotient by way of floats, and a float one after rounding it."""
    if rounding_mode is None:
        return x / y
    if rounding_mode == "trunc" and not x.is_floating_point() and isinstance(y, Tensor):
        return NotImplemented
    x, y, dtype = _both(x, y)
    if not dtype.is_floating_point:
        quotient = _truncated(x, y)
        return quotient if rounding_mode == "trunc" else quotient - _crosses_zero(x - quotient * y, y).to(dtype)
    if rounding_mode == "trunc":
        return (x / y).to(dtype).trunc()
    rest = torch.fmod(x, y)
    quotient = ((x - rest) / y - _crosses_zero(rest, y).to(x.dtype)).round()
    return torch.where(y == 0, x / y, quotient).to(dtype)


def _crosses_zero(rest: Tensor, y: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) ^ (y < 0))


@rule(aten.fmod)
def fmod(x: Any, y: Any) -> Any:
    """The remainder with the dividend's sign.

    torch-mlir 20261001 and GPUs subtract a rounded product, which loses every digit when the quotient is large.
    """
    x, y, dtype = _both(x, y)
    if not dtype.is_floating_point:
        return x - _truncated(x, y) * y
    rest = (torch.remainder if x.dtype == torch.float64 else _exact_remainder)(x.abs(), y.abs())
    return torch.where(x < 0, -rest, rest).to(dtype)


def _exact_remainder(x: Tensor, y: Tensor) -> Tensor:
    """Long division of the mantissas, for f32 values that are not negative."""
    (rest, high), (divisor, low) = _mantissa_and_exponent(x), _mantissa_and_exponent(y)
    for done in range(0, 254, _DIGITS):
        rest = torch.fmod(rest << (high - low - done).clamp(0, _DIGITS), divisor.clamp(min=1))
    result = rest.float() * 2.0**-23 * (low.int() << 23).view(torch.float32)
    return torch.where((high == 255) | (divisor == 0) | y.isnan(), math.nan, torch.where(x < y, x, result))


def _mantissa_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    pattern = bits(x).long() & 0x7FFFFFFF
    exponent = (pattern >> 23).clamp(min=1)
    return pattern - ((exponent - 1) << 23), exponent


@rule(aten.remainder)
def remainder(x: Any, y: Any) -> Any:
    if isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype == torch.float64:
        return NotImplemented
    x, y, dtype = _both(x, y)
    if dtype == torch.float64:
        return aten.remainder.Tensor(x, y)
    rest = torch.fmod(x, y)
    return torch.where(_crosses_zero(rest, y), rest + y, rest).to(dtype)


@rule(aten.pow)
def power(x: Any, y: Any) -> Any:
    """`x ** y`. IREE 3.14 computes exp(y * log(x)), which is NaN for a negative base and for 0 ** 0."""
    if isinstance(y, int | float) and x.is_floating_point():
        if y == 2:
            return NotImplemented  # the form that a written-out RMS norm has
        if y in (0.5, -0.5):
            return x.sqrt() if y > 0 else x.rsqrt()
    if isinstance(y, int | float) and math.isfinite(y) and y == int(y) and abs(y) <= 16:
        product = _repeated_product(wide(x), abs(int(y)))
        return (product if y >= 0 else product.reciprocal()).to(x.dtype)
    x, y, dtype = _both(x, y)
    if not dtype.is_floating_point:
        return _integer_power(x, y)
    size, whole = x.abs(), y == y.floor()
    result = (y * size.log2()).exp2()
    result = torch.where(whole & (y >= 0) & (size == size.floor()), result.round(), result)
    result = torch.where((size == 0) | (size == math.inf), torch.where(y > 0, size, 1 / size), result)
    result = torch.where(x.signbit() & whole & (y / 2 != (y / 2).floor()), -result, result)
    result = torch.where(((x < 0) & (x > -math.inf) & ~whole) | y.isnan(), math.nan, result)
    return torch.where((y == 0) | (x == 1) | ((x == -1) & y.isinf()), 1.0, result).to(dtype)


def _repeated_product(x: Tensor, count: int) -> Tensor:
    if count < 2:
        return x if count else torch.ones_like(x)
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    result, square = torch.where(y & 1 == 1, x, 1), x
    inverse = torch.where(x.abs() == 1, result, 0)
    for bit in range(1, torch.iinfo(y.dtype).bits - 1):
        square = square * square
        result = torch.where(y & (1 << bit) != 0, result * square, result)
    return torch.where(y < 0, inverse, result)


@family(aten.bitwise_left_shift, aten.bitwise_right_shift, aten.__lshift__, aten.__rshift__)
def shift(op: Any, x: Any, count: Any) -> Any:
    """A bit shift. A count that is negative or too large is undefined in MLIR. In PyTorch it shifts every bit out."""
    left = "left" in op.name() or "lshift" in op.name()
    primitive = aten.bitwise_left_shift.Tensor if left else aten.bitwise_right_shift.Tensor
    last = torch.iinfo((x if isinstance(x, Tensor) else count).dtype).bits - 1
    if isinstance(count, int) and 0 <= count <= last:
        return (aten.__lshift__ if left else aten.__rshift__).Scalar(x, count)
    x, count, _ = _both(x, count)
    if op is not primitive:
        return primitive(x, count)
    valid = (count >= 0) & (count <= last)
    result = primitive(x, torch.where(valid, count, last))
    return torch.where(valid, result, 0) if left else result


@family(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor)
def bitwise(op: Any, x: Any, y: Any) -> Any:
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        return NotImplemented
    return op.overloadpacket.Tensor(*_both(x, y)[:2])


@family(aten.maximum, aten.minimum, aten.fmax, aten.fmin)
def extremum(op: Any, x: Tensor, y: Tensor) -> Tensor:
    """The elementwise maximum or minimum. torch-mlir 20261001 drops a NaN in the second operand."""
    first = x > y if "max" in op.name() else x < y
    if x.is_floating_point():
        first = first | (y if "::f" in op.name() else x).isnan()
    return torch.where(first, x, y)


@rule(aten.clamp)
def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    x = x if min is None else torch.maximum(x, as_tensor(min, x.dtype))
    return x if max is None else torch.minimum(x, as_tensor(max, x.dtype))


@rule(aten.hardtanh)
def hardtanh(x: Tensor, minimum: float = -1, maximum: float = 1) -> Any:
    """A clamp. ReLU6 is kept for the pass that fuses activations, and so is `hardswish`."""
    return NotImplemented if x.is_floating_point() and (minimum, maximum) == (0, 6) else clamp(x, minimum, maximum)


rule(aten.hardswish.default)(lambda x: NotImplemented)


@rule(aten.relu)
def relu(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x.clamp(min=0)


@rule(aten.sign)
def sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@rule(aten.neg)
def negate(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else torch.zeros((), dtype=x.dtype) - x


@rule(aten.floor, aten.ceil, aten.round.default)
def whole(x: Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x


@rule(aten.round.decimals)
def round_to(x: Tensor, *, decimals: int) -> Tensor:
    unit = 10.0 ** abs(decimals)
    return (wide(x) * unit).round() / unit if decimals >= 0 else (wide(x) / unit).round() * unit


@rule(aten.trunc)
def trunc(x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor())


@rule(aten.eq.Tensor)
def equal(x: Tensor, y: Any) -> Any:
    """`x == y`. torch-mlir 20261001 takes `x == x` for true, and with it a NaN for finite."""
    may_be_one = isinstance(y, Tensor) and x.is_floating_point() and x.ndim == y.ndim
    return ~(x != y) if may_be_one else NotImplemented


@rule(aten.isnan)
def isnan(x: Tensor) -> Tensor:
    return x != x


@rule(aten.isinf)
def isinf(x: Tensor) -> Tensor:
    return x.abs() == math.inf if x.is_floating_point() else torch.zeros_like(x, dtype=torch.bool)

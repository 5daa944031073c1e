"""The elementwise ops of a loop nest, on vectors."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from anychip.core.dtypes import FLOATS
from anychip.kernels.dsl import elementary
from anychip.kernels.dsl.buffers import bf16_bits
from anychip.kernels.dsl.values import Value, apply, copysign, intrinsic, sqrt, where
from anychip.kernels.loops.nest import COMPARISONS, Apply, Constant

_MIN_NORMAL, _WHOLE = 2.0**-126, 2.0**23


def held_as(dtype: str) -> str:
    """The type of a register's lanes."""
    return "f32" if dtype in FLOATS else {"bool": "i1", "u8": "i8"}.get(dtype, dtype)


def signed(constant: Constant) -> float:
    return constant.value - 256 if constant.dtype == "u8" and constant.value > 127 else constant.value


def _exp(x: Value) -> Value:
    """The argument is moved into range where the result is subnormal."""
    low = x < -80
    return elementary.exp(where(low, x + 32, x)) * where(low, x.code.constant(math.exp(-32), x.type), 1.0)


def _log(name: str, unit: float, x: Value) -> Value:
    low = x < _MIN_NORMAL
    value = intrinsic(name, where(low, x * 2.0**32, x))
    return where(low, value - 32 * unit, value)


def _nearest(x: Value) -> Value:
    return where(abs(x) < _WHOLE, copysign(abs(x) + _WHOLE - _WHOLE, x), x)


def _extremum(greatest: bool, x: Value, y: Value) -> Value:
    chosen = where(x > y if greatest else x < y, x, y)
    return where(x.equals(x), chosen, x) if x.type.is_float else chosen


def _compare(op: str, x: Value, y: Value) -> Value:
    if x.type.is_float:
        predicate = f"cmpf {'u' if op == 'ne' else 'o'}{op}"
    else:
        predicate = f"cmpi {'' if op in ('eq', 'ne') else 's'}{op}"
    return x.code.emit(f"arith.{predicate}, {x}, {y} : {x.type}", x.type.of("i1"))


OPS: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    **{name: partial(_compare, name) for name in COMPARISONS},
    **{name: partial(intrinsic, name) for name in ("floor", "ceil")},
    **{name: elementary.ACTIVATIONS[name] for name in ("relu", "gelu", "silu", "tanh")},
    "and": operator.and_,
    "or": operator.or_,
    "div": operator.truediv,
    "quotient": partial(apply, "arith.divsi"),
    "left": partial(apply, "arith.shli"),
    "right": partial(apply, "arith.shrsi"),
    "abs": lambda x: abs(x) if x.type.is_float else where(x < 0, 0 - x, x),
    "maximum": partial(_extremum, True),
    "minimum": partial(_extremum, False),
    "where": where,
    "nearest": _nearest,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "exp": _exp,
    "log": partial(_log, "log", math.log(2)),
    "log2": partial(_log, "log2", 1.0),
    "erf": elementary.erf,
    "sigmoid": lambda x: 1 / (1 + elementary.exp(-x)),
}


def compute(expr: Apply, arguments: Sequence[Value]) -> Value:
    x, wanted = arguments[0], held_as(expr.dtype)
    if expr.op == "bitcast":
        return x.cast("bitcast", wanted)
    if expr.op == "round" and expr.dtype == "f16":
        return x.cast("truncf", "f16").cast("extf", "f32")
    if expr.op == "round":
        return (bf16_bits(x) << 16).cast("bitcast", "f32")
    if expr.op != "convert":
        return OPS[expr.op](*arguments)
    sign = "u" if expr.arguments[0].dtype in ("bool", "u8") else "s"
    if wanted == x.type.element:
        return x
    if x.type.is_float or wanted == "f32":
        return x.cast("fptosi" if x.type.is_float else f"{sign}itofp", wanted)
    return x.cast(f"ext{sign}i" if int(wanted[1:]) > int(x.type.element[1:]) else "trunci", wanted)

"""ONNX's ops on each element."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.models.onnx.registry import Context, Value, number, op, require

_AS_IN_TORCH = (
    "Abs Neg Exp Log Sqrt Reciprocal Floor Ceil Round Sign Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
    " Erf Sigmoid Relu IsNaN Log1p Expm1"
)
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _AS_IN_TORCH.split()},
    **{name: getattr(functional, name.lower()) for name in ("Softplus", "Softsign", "HardSwish", "Mish")},
    **{"Not": torch.logical_not, "BitwiseNot": torch.bitwise_not, "Identity": lambda x: x},
}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    **{"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Equal": operator.eq},
    **{"Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt, "GreaterOrEqual": operator.ge},
    **dict.fromkeys(("And", "BitwiseAnd"), operator.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), operator.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), operator.xor),
}


def _operands(a: Value, b: Value, context: Context) -> tuple[Any, Any]:
    """The operands of a binary op. A lone constant becomes a Python number, which the passes can read."""

    def beside(x: Value, other: Value) -> Any:
        lone = not isinstance(x, Tensor) and x.size == 1 and x.dtype != bool and x.ndim <= other.ndim
        return number(x, other.dtype) if lone and isinstance(other, Tensor) else context.tensor(x)  # type: ignore[arg-type]

    return beside(a, b), beside(b, a)


def _register(name: str) -> None:
    if name in _UNARY:
        op(name)(lambda x: _UNARY[name](x))
    else:
        op(name, raw=True)(lambda a, b, *, context: _BINARY[name](*_operands(a, b, context)))


for _name in (*_UNARY, *_BINARY):
    _register(_name)


@op("Div", raw=True)
def _divide(a: Value, b: Value, *, context: Context) -> Tensor:
    x = context.tensor(a)
    return torch.div(*_operands(x, b, context), rounding_mode=None if x.is_floating_point() else "trunc")


@op("Pow", raw=True)
def _power(a: Value, b: Value, *, context: Context) -> Tensor:
    x = context.tensor(a)
    return torch.pow(*_operands(x, b, context)).to(x.dtype)


@op("Mod", raw=True)
def _modulo(a: Value, b: Value, *, context: Context, fmod: int = 0) -> Tensor:
    return (torch.fmod if fmod else torch.remainder)(*_operands(context.tensor(a), b, context))


@op("Clip", raw=True)
def _clip(x: Value, min: Any = None, max: Any = None, *, context: Context) -> Tensor:
    result = context.tensor(x)
    bounds = [b if b is None or isinstance(b, float) else _operands(result, b, context)[1] for b in (min, max)]
    if not any(isinstance(bound, Tensor) for bound in bounds):
        return result if bounds == [None, None] else result.clamp(*bounds)
    result = result if min is None else result.clamp(min=bounds[0])
    return result if max is None else result.clamp(max=bounds[1])


@op("Dropout", known=("training_mode",))
def _dropout(x: Tensor, ratio: Any = None, training_mode: bool = False, *, seed: int = 0) -> tuple[Tensor, Tensor]:
    require(not training_mode, "training")
    return x, torch.ones_like(x, dtype=torch.bool)


@op("IsInf")
def _is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return ((x == -torch.inf) & bool(detect_negative)) | ((x == torch.inf) & bool(detect_positive))


op("Min")(lambda *xs: functools.reduce(torch.minimum, xs))
op("Max")(lambda *xs: functools.reduce(torch.maximum, xs))
op("Sum")(lambda *xs: functools.reduce(torch.add, xs))
op("Mean")(lambda *xs: functools.reduce(torch.add, xs) / len(xs))
op("Where")(lambda test, a, b: torch.where(test, a, b))
op("Cast")(lambda x, *, to, context, saturate=1, round_mode="": x.to(context.dtype_for(to)))
op("CastLike")(lambda x, like, *, saturate=1, round_mode="": x.to(like.dtype))
op("Elu")(lambda x, *, alpha=1.0: functional.elu(x, alpha))
op("Celu")(lambda x, *, alpha=1.0: functional.celu(x, alpha))
op("Selu")(lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * functional.elu(x, alpha))
op("LeakyRelu")(lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha))
op("PRelu")(lambda x, slope: torch.where(x < 0, x * slope, x))
op("ThresholdedRelu")(lambda x, *, alpha=1.0: torch.where(x > alpha, x, 0))
op("HardSigmoid")(lambda x, *, alpha=0.2, beta=0.5: (x * alpha + beta).clamp(0, 1))
op("Gelu")(lambda x, *, approximate="none": functional.gelu(x, approximate=approximate))
op("Swish")(lambda x, *, alpha=1.0: x * torch.sigmoid(x * alpha))

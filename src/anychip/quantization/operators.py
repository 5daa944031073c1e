"""What each op of an optimised program computes, in PyTorch. 16-bit floats are computed in f32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.core.dtypes import NUMPY
from anychip.errors import CompileError
from anychip.lowering.ir.graph import Op
from anychip.lowering.ir.tensors import SCALAR_TYPES

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    **{name: getattr(functional, name) for name in ("relu", "gelu", "silu", "relu6", "hardswish")},
    "tanh": torch.tanh,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_WIDENED = {SCALAR_TYPES[narrow]: SCALAR_TYPES["f32"] for narrow in ("f16", "bf16")}


def function_of(op: Op) -> Callable[..., Any]:
    """It takes the op's operands. For a layer, it takes the product in place of the first two."""
    name = op.name
    if name.startswith("anychip."):
        own = {key: op.attribute(key) for key in op.raw.attributes if key not in ("name", "version") and "." not in key}
        return partial(_OWN[name.removeprefix("anychip.")], **own)
    if name == "aten.embedding":
        return lambda rows, *_: rows
    if name == "aten.view":
        return torch.reshape
    if name == "aten.view.dtype":
        old, new = _declared(op.operands[0].dtype), _declared(op.result.dtype)
        return lambda x, _: x.to(old).view(new).to(_wide(new))
    if name == "prim.ListConstruct":
        return lambda *items: list(items)
    if name in ("derefine", "tensor_static_info_cast", "prim.ListUnpack"):
        return lambda value: value
    if name == "vtensor.literal":
        literal = torch.full(
            [int(str(size)) for size in op.result.shape], op.literal() or 0, dtype=_wide(_declared(op.result.dtype))
        )
        return lambda: literal
    if name.startswith("constant."):
        value = torch.device("cpu") if name == "constant.device" else op.attribute("value")
        return lambda: value
    space, packet, overload, *_ = *name.split("."), "default"
    try:
        return partial(_call, getattr(getattr(getattr(torch.ops, space), packet), overload))
    except AttributeError:
        raise CompileError(f"Cannot quantize a model with {name} {op.origin}. Write it with other ops.") from None


def _declared(dtype: str) -> torch.dtype:
    return getattr(torch, NUMPY[dtype].name)  # type: ignore[no-any-return]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _call(overload: Any, *operands: Any) -> Any:
    args, kwargs = [], {}
    for argument, value in zip(overload._schema.arguments, operands, strict=True):
        value = _WIDENED.get(value, value) if argument.name == "dtype" else value
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return overload(*args, **kwargs)


def _linear(
    y: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None = None,
    gated: bool = False,
    residual_first: bool = False,
    **_: Any,
) -> Tensor:
    y = y if bias is None else y + bias
    if gated:
        first, second = y.chunk(2, -1)
        return _ACTIVATIONS[activation](first) * second
    if residual is None:
        return _ACTIVATIONS[activation](y)
    return _ACTIVATIONS[activation](y + residual) if residual_first else _ACTIVATIONS[activation](y) + residual


def _convolution(y: Tensor, bias: Tensor | None, residual: Tensor | None, **options: Any) -> Tensor:
    return _linear(y, None if bias is None else bias[:, None, None], residual, **options)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool = False,
    empty_rows: str = "zero",
    fill: float | None = None,
) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(q.dtype)
    if mask is not None and fill is not None:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = (q @ k.mT * scale + mask).masked_fill(mask == -math.inf, fill)
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1) & causal
        scores = scores.masked_fill(hidden, -math.inf)
        empty = (scores == -math.inf).all(-1, keepdim=True)
        return (scores.softmax(-1) @ v).masked_fill(empty, 0 if empty_rows == "zero" else math.nan)
    if mask is not None and causal:
        mask, causal = mask + torch.full((q.shape[2], k.shape[2]), -math.inf).triu(1), False
    result = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
    if mask is None or empty_rows == "zero":
        return result
    return result.masked_fill((mask == -math.inf).all(-1, keepdim=True), math.nan)


def _norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, centered: bool) -> Tensor:
    if centered:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, epsilon)
    y = functional.rms_norm(x, x.shape[-1:], weight, epsilon)
    return y if bias is None else y + bias


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


_OWN: dict[str, Callable[..., Tensor]] = {
    "linear": _linear,
    "convolution": _convolution,
    "attention": _attention,
    "norm": _norm,
    "rotary": _rotary,
    "quick_gelu": _ACTIVATIONS["quick_gelu"],
    "custom": lambda fallback, *_: fallback,
}

"""ONNX Runtime's fused activations, products and norms, written as the ops that our own passes fuse."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.models.onnx.registry import OPS, Context, op, require

_ORT = "com.microsoft."
_ACTIVATIONS = {  # and the attributes that their parameters stand for
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    **{"HardSigmoid": ("alpha", "beta"), "Selu": ("alpha", "gamma"), "Clip": ("min", "max")},
}


def _plus(x: Tensor, *terms: Tensor | None) -> Tensor:
    return sum((term for term in terms if term is not None), x)


op(f"{_ORT}Gelu")(lambda x: functional.gelu(x))
op(f"{_ORT}BiasGelu")(lambda x, bias: functional.gelu(x + bias))
op(f"{_ORT}FastGelu")(lambda x, bias=None: functional.gelu(_plus(x, bias), approximate="tanh"))
op(f"{_ORT}QuickGelu")(lambda x, *, alpha=1.702: functional.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha))
op(f"{_ORT}BiasAdd")(lambda x, bias, skip: x + bias + skip)
op(f"{_ORT}GemmFastGelu")(lambda x, weight, bias=None: functional.gelu(_plus(x @ weight, bias), approximate="tanh"))


@op(f"{_ORT}BiasSplitGelu")
def _gated_gelu(x: Tensor, bias: Tensor) -> Tensor:
    values, gates = (x + bias).chunk(2, -1)
    return values * functional.gelu(gates)


@op(f"{_ORT}FusedMatMul", f"{_ORT}TransposeMatMul")
def _matmul(
    a: Tensor, b: Tensor, *,
    alpha: float = 1, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0,
) -> Tensor:  # fmt: skip
    a, b = (x.movedim(0, -2) if moved else x for x, moved in ((a, transBatchA), (b, transBatchB)))
    a, b = (x.mT if turned and x.ndim > 1 else x for x, turned in ((a, transA), (b, transB)))
    return a @ b if alpha == 1 else a @ b * alpha


def _activated(x: Tensor, activation: str, parameters: dict[str, float], context: Context) -> Any:
    require(not activation or activation in _ACTIVATIONS, f"the activation {activation}")
    return OPS[activation]([x], parameters, context) if activation else x


@op(f"{_ORT}FusedConv")
def _convolution(
    x: Tensor, weight: Tensor, bias: Any = None, residual: Any = None, *,
    context: Context, activation: str = "", activation_params: Any = (), **geometry: Any,
) -> Any:  # fmt: skip
    names = _ACTIVATIONS.get(activation, ())
    require(len(activation_params) == len(names), f"the activation {activation} with these activation_params")
    result = _plus(OPS["Conv"]([x, weight, bias], geometry, context), residual)
    return _activated(result, activation, dict(zip(names, activation_params, strict=True)), context)


@op(f"{_ORT}NhwcConv")
def _channels_last(x: Tensor, weight: Tensor, bias: Any = None, *, context: Context, **geometry: Any) -> Any:
    return OPS["Conv"]([x.movedim(-1, 1), weight.movedim(-1, 1), bias], geometry, context).movedim(1, -1)


@op(f"{_ORT}FusedGemm")
def _gemm(*given: Tensor, context: Context, activation: str = "", **attributes: Any) -> Any:
    own = {name: attributes.pop(name) for name in list(attributes) if name.startswith("activation_")}
    parameters = {name.removeprefix("activation_"): value for name, value in own.items()}
    return _activated(OPS["Gemm"](given, attributes, context), activation, parameters, context)


def _no_statistics(context: Context) -> None:
    require(not any(context.outputs[1:3]), "the output mean or inv_std_var")


@op(f"{_ORT}SkipLayerNormalization")
def _skip_layer_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Any = None, bias: Any = None, *,
    context: Context, epsilon: float = 1e-12,
) -> list[Any]:  # fmt: skip
    _no_statistics(context)
    total = _plus(x, bias, skip)
    return [functional.layer_norm(total, gamma.shape, gamma, beta, epsilon), None, None, total]


@op(f"{_ORT}SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Any = None, *, context: Context, epsilon: float = 1e-12
) -> list[Any]:
    _no_statistics(context)
    total = _plus(x, bias, skip)
    return [functional.rms_norm(total, list(gamma.shape), gamma, epsilon), None, None, total]


@op("SimplifiedLayerNormalization", f"{_ORT}SimplifiedLayerNormalization")
def _rms_norm(x: Tensor, scale: Tensor, *, context: Context, **attributes: Any) -> Any:
    _no_statistics(context)
    return OPS["RMSNormalization"]([x, scale], attributes, context).to(scale.dtype)


@op(f"{_ORT}EmbedLayerNormalization")
def _embed(
    ids: Tensor, segment_ids: Any, words: Tensor, positions: Tensor, segments: Any, gamma: Tensor, beta: Tensor,
    mask: Any = None, position_ids: Any = None, *, context: Context, epsilon: float = 1e-12, mask_index_type: int = 1,
) -> list[Tensor]:  # fmt: skip
    require(mask_index_type == 1 or not any(context.outputs[1:2]) or mask is None, f"mask_index_type={mask_index_type}")
    position_ids = torch.arange(ids.shape[1]) if position_ids is None else position_ids
    total = functional.embedding(ids, words) + functional.embedding(position_ids, positions)
    total = total if segment_ids is None else total + functional.embedding(segment_ids, segments)
    lengths = torch.zeros_like(ids[:, 0]) if mask is None else (mask == 1).sum(1)
    return [functional.layer_norm(total, gamma.shape, gamma, beta, epsilon), lengths.int(), total]


@op(f"{_ORT}GroupNorm")
def _group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    require(activation in (0, 1), f"activation={activation}")
    y = functional.group_norm(
        x.movedim(-1, 1) if channels_last else x, groups, gamma.to(x.dtype), beta.to(x.dtype), epsilon
    )
    y = functional.silu(y) if activation else y
    return y.movedim(1, -1) if channels_last else y

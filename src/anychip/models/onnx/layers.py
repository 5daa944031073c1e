"""ONNX's products, norms and attention."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.models.onnx.functions import by_definition
from anychip.models.onnx.registry import Context, op, require

_ATTENTION_PLAIN = {"is_causal", "q_num_heads", "kv_num_heads", "scale", "qk_matmul_output_mode", "softmax_precision"}
_ATTENTION_OFF = {"softcap": 0, "left_window_size": -1, "right_window_size": -1}

op("MatMul")(lambda a, b: a @ b)
op("Det")(lambda x: torch.linalg.det(x))
op("Einsum")(lambda *xs, equation: torch.einsum(equation.replace(" ", ""), *xs))


@op("Gemm")
def _gemm(
    a: Tensor, b: Tensor, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    require(b.ndim == 2, "a batch of second matrices")
    a = a.mT if transA and a.ndim > 1 else a
    if (alpha, beta) == (1, 1) and c is not None and c.shape == b.shape[1 - transB : 2 - transB]:
        return torch.addmm(c, a, b) if a.ndim == 2 and not transB else functional.linear(a, b if transB else b.T, c)
    product = functional.linear(a, b) if transB else a @ b
    product = product if alpha == 1 else product * alpha
    return product if c is None or beta == 0 else product + c * beta


@op("BatchNormalization")
def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *,
    epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0, spatial: int = 1,
) -> Any:  # fmt: skip
    require(spatial, "spatial=0")
    if not training_mode:
        return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    own_variance, own_mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    running = (old * momentum + new * (1 - momentum) for old, new in ((mean, own_mean), (variance, own_variance)))
    return [functional.batch_norm(x, own_mean, own_variance, scale, bias, eps=epsilon), *running]


op("InstanceNormalization")(lambda x, a, b, *, epsilon=1e-5: functional.group_norm(x, x.shape[1], a, b, epsilon))
op("LRN")(lambda x, *, size, alpha=1e-4, beta=0.75, bias=1.0: _response_norm(x, size, alpha, beta, bias))


def _response_norm(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    squares = functional.pad(
        (x.float() if x.itemsize == 2 else x).square().movedim(1, -1), ((size - 1) // 2, size // 2)
    )
    return (x / (bias + alpha / size * squares.unfold(-1, size, 1).sum(-1).movedim(-1, 1)).pow(beta)).to(x.dtype)


@op("GroupNormalization")
def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    scale, bias = (part.repeat_interleave(x.shape[1] // len(part)) for part in (scale, bias))  # by group, in opset 18
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


@op("LayerNormalization")
def _layer_norm(
    x: Tensor, scale: Tensor, bias: Any = None, *,
    context: Context, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1,
) -> list[Tensor]:  # fmt: skip
    shape, axes = x.shape[axis:], list(range(axis % x.ndim, x.ndim))
    if scale.shape == shape and (bias is None or bias.shape == shape):
        result = functional.layer_norm(x, shape, scale, bias, epsilon)
    else:
        result = functional.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias)
    if not any(context.outputs[1:]):
        return [result]
    variance, mean = torch.var_mean(x.float(), axes, correction=0, keepdim=True)
    return [result, mean, (variance + epsilon).rsqrt()]


@op("RMSNormalization")
def _rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    shape = list(x.shape[axis:])
    if list(scale.shape) == shape:
        return functional.rms_norm(x, shape, scale, epsilon)
    return functional.rms_norm(x, shape, eps=epsilon) * scale


@op("LpNormalization")
def _unit_length(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return torch.where(length == 0, 0, x / length)


@op("Attention")
def _any_attention(*given: Any, context: Context, **attributes: Any) -> Any:
    """PyTorch's attention where that can say it, and otherwise the standard's definition."""
    k, (mask, past_k, _, lengths) = given[1], [*given[3:], *[None] * 4][:4]
    keys = k.shape[-2] + (0 if past_k is None else past_k.shape[2])
    unusual = {name for name, value in attributes.items() if value != _ATTENTION_OFF.get(name)} - _ATTENTION_PLAIN
    if unusual or lengths is not None or any(context.outputs[3:]) or (mask is not None and mask.shape[-1] != keys):
        return by_definition("Attention", given, attributes, context)
    return _attention(*given[:6], **{name: attributes[name] for name in attributes.keys() & _ATTENTION_PLAIN})


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, past_k: Any = None, past_v: Any = None, *,
    is_causal: int = 0, q_num_heads: int = 0, kv_num_heads: int = 0, scale: float | None = None,
    qk_matmul_output_mode: int = 0, softmax_precision: int = 0,
) -> list[Tensor]:  # fmt: skip
    if joined := q.ndim == 3:
        heads = q_num_heads, kv_num_heads, kv_num_heads
        q, k, v = (x.unflatten(2, (count, -1)).transpose(1, 2) for x, count in zip((q, k, v), heads, strict=True))
    if past_k is not None:
        k, v = torch.cat([past_k, k], 2), torch.cat([past_v, v], 2)
    if is_causal and (mask is not None or past_k is not None):
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(0 if past_k is None else past_k.shape[2])
        mask = seen if mask is None else mask & seen if mask.dtype == torch.bool else mask.where(seen, -math.inf)
    causal, grouped = bool(is_causal) and mask is None, bool(q.shape[1] != k.shape[1])
    result = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    return [result.transpose(1, 2).flatten(2) if joined else result, k, v]


@op("preview.FlexAttention")
def _flex_attention(
    q: Tensor, k: Tensor, v: Tensor, *, context: Context,
    scale: float | None = None, softmax_precision: int = 0, score_mod: Any = None, prob_mod: Any = None,
) -> Tensor:  # fmt: skip
    def modified(x: Tensor, graph: Any) -> Tensor:
        return x if graph is None else context.tensor(graph.run(graph.outside, [x])[0])

    wide = context.dtype_for(softmax_precision) if softmax_precision else torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).to(wide) for x in (k, v))
    scores = q.to(wide) @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    return (modified(modified(scores, score_mod).softmax(-1), prob_mod) @ v).to(q.dtype)


@op("RotaryEmbedding")
def _rotary(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Any = None, *,
    interleaved: int = 0, rotary_embedding_dim: int = 0, num_heads: int = 0,
) -> Tensor:  # fmt: skip
    heads = x.transpose(1, 2) if x.ndim == 4 else x.unflatten(2, (num_heads, -1))
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((table if positions is None else table[positions])[:, :, None, : width // 2] for table in (cos, sin))
    a, b = (heads[..., :width:2], heads[..., 1:width:2]) if interleaved else heads[..., :width].chunk(2, -1)
    turned = torch.stack([cos * a - sin * b, sin * a + cos * b], -1 if interleaved else -2).flatten(-2)
    whole = torch.cat([turned, heads[..., width:]], -1)
    return whole.transpose(1, 2) if x.ndim == 4 else whole.flatten(2)

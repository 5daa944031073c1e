"""ONNX Runtime's attention and rotary embedding, written as the ops that our own passes match."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from anychip.models.onnx.registry import Context, op, require

_ORT = "com.microsoft."


def _absent(**inputs: Any) -> None:
    for name, value in inputs.items():
        require(value is None, f"the input {name}")


def _off(**attributes: Any) -> None:
    for name, value in attributes.items():
        require(not value or value == "NONE", f"{name}={value}")


def _heads(x: Tensor, count: int) -> Tensor:
    return torch.unflatten(x, 2, (count, -1)).transpose(1, 2)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, is_causal: bool = False) -> Tensor:
    grouped = bool(q.shape[1] != k.shape[1])
    heads = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale or None, enable_gqa=grouped
    )
    return heads.transpose(1, 2).flatten(2)


def _kept(mask: Tensor, q: Tensor, keys: Any) -> Tensor:
    """Which keys a padding mask keeps, in a shape that broadcasts to the scores."""
    require(mask.ndim < 4, "a mask of four axes")
    if mask.ndim > 1:
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    batch, positions = q.shape[0], torch.arange(keys)
    if mask.shape[0] == batch:
        return positions < mask.reshape(-1, 1, 1, 1)
    require(mask.shape[0] == 2 * batch, "a mask of cumulative lengths")
    ends, starts = mask.reshape(2, -1, 1, 1, 1).unbind()
    return (positions < ends) & (positions >= starts)


def _masked(
    q: Tensor, k: Tensor, v: Tensor, padding: Any, bias: Any, *,
    unidirectional: int = 0, scale: float = 0, mask_filter_value: float = -10000,
) -> Tensor:  # fmt: skip
    """Attention with a padding mask, which adds `mask_filter_value`. Only the causal mask hides a key altogether."""
    queries, keys = q.shape[2], k.shape[2]
    if padding is not None:
        filler = max(mask_filter_value, torch.finfo(q.dtype).min)
        added = torch.where(_kept(padding, q, keys), 0, filler).to(q.dtype)
        bias = added if bias is None else bias + added
    if unidirectional and bias is None and statically_known_true(queries == keys):
        return _attend(q, k, v, None, scale, is_causal=True)
    if unidirectional:
        seen = torch.arange(keys) <= torch.arange(queries)[:, None] + (keys - queries)
        bias = seen if bias is None else bias.where(seen, -math.inf)
    return _attend(q, k, v, bias, scale)


@op(f"{_ORT}Attention")
def _self_attention(
    x: Tensor, weights: Tensor, bias: Any = None, mask_index: Any = None, past: Any = None, attention_bias: Any = None,
    past_sequence_length: Any = None, **attributes: Any,
) -> list[Tensor]:  # fmt: skip
    _absent(past_sequence_length=past_sequence_length)
    return _projected(functional.linear(x, weights.T, bias), mask_index, past, attention_bias, **attributes)


@op("anychip.ProjectedAttention")
def _projected(
    qkv: Tensor, mask_index: Any = None, past: Any = None, attention_bias: Any = None, *, num_heads: int,
    qkv_hidden_sizes: Any = None, do_rotary: int = 0, rotary_embedding_dim: int = 0, past_present_share_buffer: int = 0,
    **scoring: Any,
) -> list[Tensor]:  # fmt: skip
    _off(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    q, k, v = (_heads(x, num_heads) for x in torch.split(qkv, qkv_hidden_sizes or qkv.shape[-1] // 3, -1))
    if past is not None:
        k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
    result = _masked(q, k, v, mask_index, attention_bias, **scoring)
    return [result, torch.stack([k, v])] if k.shape[-1] == v.shape[-1] else [result]


@op(f"{_ORT}MultiHeadAttention")
def _multi_head(
    q: Tensor, k: Any = None, v: Any = None, bias: Any = None, key_padding_mask: Any = None, attention_bias: Any = None,
    past_key: Any = None, past_value: Any = None, past_sequence_length: Any = None, cache_indirection: Any = None, *,
    context: Context, num_heads: int, **scoring: Any,
) -> list[Tensor]:  # fmt: skip
    _absent(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    require(not any(context.outputs[3:]), "the output qk")
    require(v is not None, "packing the keys and the values into one input")
    if bias is not None:  # keys and values that come in heads have theirs already
        width = q.shape[-1]
        q = q + bias[:width]
        k, v = (k + bias[width : 2 * width], v + bias[2 * width :]) if k.ndim == 3 else (k, v)
    q, k, v = (_heads(x, num_heads) if x.ndim == 3 else x for x in (q, k, v))
    require(not scoring.get("unidirectional") or q.shape[2] == k.shape[2], "unidirectional in cross-attention")
    if past_key is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    return [_masked(q, k, v, key_padding_mask, attention_bias, **scoring), k, v]


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """`x` is [batch, heads, tokens, width]. The tables have a row for each position, and a column for each pair."""
    half = cos.shape[1]
    cos, sin = (functional.embedding(positions, table).unsqueeze(1) for table in (cos, sin))
    part = x if 2 * half == x.shape[-1] else x[..., : 2 * half]
    if interleaved:
        a, b = part[..., ::2], part[..., 1::2]
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    else:
        swapped = torch.cat([-part[..., half:], part[..., :half]], -1)
        turned = part * torch.cat([cos, cos], -1) + swapped * torch.cat([sin, sin], -1)
    return turned if part is x else torch.cat([turned, x[..., 2 * half :]], -1)


@op(f"{_ORT}RotaryEmbedding")
def _rotary(
    x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, *,
    interleaved: int = 0, num_heads: int = 0, rotary_embedding_dim: int = 0, is_packed_batching: int = 0,
    scale: float = 1,
) -> Tensor:  # fmt: skip
    _off(is_packed_batching=is_packed_batching)
    require(scale == 1, f"scale={scale}")
    if rotary_embedding_dim:
        cos, sin = cos[:, : rotary_embedding_dim // 2], sin[:, : rotary_embedding_dim // 2]
    heads = x if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.ndim < 2:  # the first token's
        positions = positions.reshape(1, 1) + torch.arange(heads.shape[2])
    turned = _rotated(heads, positions, cos, sin, interleaved)
    return turned if x.ndim == 4 else turned.transpose(1, 2).flatten(2)


@op(f"{_ORT}GroupQueryAttention")
def _group_query(
    q: Tensor, k: Any, v: Any, past_key: Any, past_value: Any, seqlens_k: Tensor, total_sequence_length: Tensor,
    cos: Any = None, sin: Any = None, position_ids: Any = None, attention_bias: Any = None, head_sink: Any = None,
    k_scale: Any = None, v_scale: Any = None, q_norm_weight: Any = None, k_norm_weight: Any = None,
    query_seqlens: Any = None, *, context: Context, num_heads: int, kv_num_heads: int, scale: float = 0,
    causal: int = 1, do_rotary: int = 0, rotary_interleaved: int = 0, local_window_size: int = -1, softcap: float = 0,
    smooth_softmax: int = 0, qk_output: int = 0, sliding_window_cache: int = 0, kv_cache_bit_width: int = 0,
    k_quant_type: str = "", v_quant_type: str = "", qk_norm_epsilon: float = 0,
) -> list[Tensor]:  # fmt: skip
    """The cache grows by the new tokens. A sequence's own go after its past ones, so padding stays at the end."""
    _absent(position_ids=position_ids, head_sink=head_sink, k_scale=k_scale, v_scale=v_scale)
    _absent(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight, query_seqlens=query_seqlens)
    _off(softcap=softcap, smooth_softmax=smooth_softmax == 1, qk_output=qk_output, k_quant_type=k_quant_type)
    _off(v_quant_type=v_quant_type, sliding_window_cache=sliding_window_cache, kv_cache_bit_width=kv_cache_bit_width)
    require(causal, "causal=0")
    if k is None:
        q, k, v = torch.split(_heads(q, num_heads + 2 * kv_num_heads), [num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        q, k, v = _heads(q, num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    new, old, lengths = q.shape[2], 0 if past_key is None else past_key.shape[2], seqlens_k.long().reshape(-1, 1) + 1
    torch._assert_async(
        (total_sequence_length == old + new).all() & (lengths <= old + new).all() & (lengths > 0).all(),
        "GroupQueryAttention's total_sequence_length must be the length of the past plus that of the new tokens, and"
        " seqlens_k must be below it. A cache of a fixed length is not supported",
    )
    starts, slots = (lengths - new).clamp(min=0), torch.arange(old + new)
    positions = starts + torch.arange(new)
    if do_rotary:
        q, k = (_rotated(x, positions, cos, sin, rotary_interleaved) for x in (q, k))
    if past_key is not None:
        sources = torch.where(slots < starts, slots, slots - starts + old)[:, None, :, None]
        k, v = (_cached(torch.cat(parts, 2), sources) for parts in ([past_key, k], [past_value, v]))
    seen = (slots <= positions.unsqueeze(2)) & (slots < lengths.unsqueeze(2))
    if local_window_size >= 0:
        seen = seen & (slots > positions.unsqueeze(2) - local_window_size)
    mask = seen.unsqueeze(1) if attention_bias is None else attention_bias.where(seen.unsqueeze(1), -math.inf)
    return [_attend(q, k, v, mask, scale), k, v]


def _cached(joined: Tensor, sources: Tensor) -> Tensor:
    """The tokens of `joined` that `sources` names, and zeros for those beyond its end."""
    picked = joined.gather(2, sources.clamp(max=joined.shape[2] - 1).expand(joined.shape))
    return picked.where(sources < joined.shape[2], 0)

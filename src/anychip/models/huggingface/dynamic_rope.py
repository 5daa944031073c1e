"""Rotary embeddings whose frequencies follow the length of the input: dynamic NTK scaling, and LongRoPE.

transformers branches on the greatest position, and leaves its choice in a buffer for later calls. Here no call leaves
anything behind, so each gives what a fresh model does. A traced call chooses the frequencies without a branch.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from transformers import modeling_rope_utils


def install(model: nn.Module) -> None:
    """Change the rotary embeddings of this private copy."""
    for part in model.modules():
        kind: Any = type(part)
        if (prefixes := _prefixes(part)) and _undecorated(kind.forward) and not hasattr(part, "is_stateless"):
            for prefix in prefixes:  # the user's model may have been called
                part._buffers[f"{prefix}inv_freq"] = getattr(part, f"{prefix}original_inv_freq").clone()
                vars(part).pop(f"{prefix}max_seq_len_cached", None)
            vars(part)["max_seq_len_cached"] = part.original_max_seq_len
            part.__class__ = _stateless(kind)


def _prefixes(rotary: Any) -> dict[str, str]:
    """The kinds of RoPE that follow the length, by the prefix of their buffers' names."""
    kinds = getattr(rotary, "rope_type", None)
    by_prefix = {f"{layers}_": kind for layers, kind in kinds.items()} if isinstance(kinds, dict) else {"": kinds}
    return {prefix: kind for prefix, kind in by_prefix.items() if kind in ("dynamic", "longrope")}


def _undecorated(forward: Any) -> Any:
    """The function inside `dynamic_rope_update`, if that is one of its decorators."""
    while (inner := getattr(forward, "__wrapped__", None)) is not None:
        if getattr(forward, "__globals__", None) is vars(modeling_rope_utils):
            return inner
        forward = inner
    return None


@functools.cache
def _stateless(kind: Any) -> Any:
    def forward(self: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        prefix, options = (f"{layer_type}_", {"layer_type": layer_type}) if layer_type else ("", {})
        if (rope_type := _prefixes(self).get(prefix)) is None:
            return kind.forward(self, x, position_ids, **options)
        twin, name = object.__new__(kind), f"{prefix}inv_freq"
        vars(twin).update(vars(self), _buffers=dict(self._buffers))
        if not is_fake(position_ids):
            twin._buffers[name] = self._buffers[name].clone()
            return kind.forward(twin, x, position_ids, **options)
        twin._buffers[name] = _frequencies(self, rope_type, position_ids.max() + 1, prefix, layer_type)
        return _undecorated(kind.forward)(twin, x, position_ids, **options)

    identity = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,), {"forward": forward, "is_stateless": True, **identity})


def _frequencies(rotary: Any, rope_type: str, length: Tensor, prefix: str, layer_type: str | None) -> Tensor:
    compute, config = modeling_rope_utils.ROPE_INIT_FUNCTIONS[rope_type], rotary.config
    original = getattr(rotary, f"{prefix}original_inv_freq")
    if rope_type == "dynamic":
        limit, (stretched, _) = rotary.original_max_seq_len, compute(config, seq_len=length, layer_type=layer_type)
        return torch.where(length > limit, stretched, original.float())
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    limit = parameters["original_max_position_embeddings"]
    stretched, _ = compute(config, seq_len=limit + 1, layer_type=layer_type)
    return torch.where(length > limit, stretched.to(original.dtype), original)

"""A mixture of experts with fixed shapes: every expert takes every token, and the router picks among the results."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

_NAME = "anychip"


def use_every_expert(model: Any) -> None:
    """Make the MoE layers dense.

    transformers' own ways sort tokens into groups of any size, or copy an expert's weights for each token.
    """
    ExpertsInterface.register(_NAME, _forward)
    for part in model.modules():
        if hasattr(part, "_apply_gate") and hasattr(part, "is_transposed"):
            part.config._experts_implementation_internal = _NAME


def _forward(experts: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Any:
    if type(x) is Tensor and not x.is_meta:  # it is not being traced, so let the check be against the model's own code
        return type(experts).forward.__wrapped__(experts, x, chosen, shares)

    def layer(rows: Tensor, name: str) -> Any:
        weights = getattr(experts, name)
        sums = rows @ (weights if experts.is_transposed else weights.mT)
        return sums + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else sums

    count, tokens = experts.down_proj.shape[0], x.shape[0]
    inner = layer(x, "gate_up_proj" if experts.has_gate else "up_proj").flatten(0, 1)
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    every = layer(inner.unflatten(0, (count, tokens)), "down_proj")
    picked = every[chosen, torch.arange(tokens)[:, None]]
    if getattr(experts, "has_post_expert_norm", False):
        picked = experts._apply_post_expert_norm(picked.flatten(0, 1), chosen.flatten()).view_as(picked)
    return (picked * shares[..., None]).sum(1).to(x.dtype)

"""transformers' mixtures of experts, with our op behind their interface."""

from typing import Any

from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from anychip.frontend.exporting.experts import checked, layer
from anychip.models.huggingface import expert_layers

_NAME = "anychip"


def use_grouped_products(model: nn.Module) -> None:
    """Change the configs of the experts in a private copy of a model."""
    for part in expert_layers(model):
        ExpertsInterface.register(_NAME, _forward)
        part.config._experts_implementation_internal = _NAME


def _forward(experts: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Any:
    if type(x) is Tensor and not x.is_meta:  # it is not being traced, so let the check be against the model's own code
        return type(experts).forward.__wrapped__(experts, x, chosen, shares)
    valid = checked(chosen, experts.down_proj.shape[0])

    def project(rows: Tensor, name: str, shares: Tensor | None = None) -> Tensor:
        weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias") if experts.has_bias else None
        return layer(rows, weight.mT if experts.is_transposed else weight, bias, valid, shares)

    inner = project(x[:, None], "gate_up_proj" if experts.has_gate else "up_proj").flatten(0, 1)
    inner = (experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)).unflatten(0, chosen.shape)
    if not getattr(experts, "has_post_expert_norm", False):
        return project(inner, "down_proj", shares).flatten(0, 1).to(x.dtype)
    each = experts._apply_post_expert_norm(project(inner, "down_proj").flatten(0, 1), chosen.flatten())
    return (each.unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)

"""transformers' mixtures of experts, with our op behind their interface, and as their checkpoints have them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from anychip.checkpoints.experts import pieces
from anychip.frontend.exporting.experts import checked, layer
from anychip.models.huggingface import expert_layers
from anychip.models.huggingface.quantized_checkpoints import refuse
from anychip.weights.packing import PackedWeight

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
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if not has_norm and shares.dtype != torch.float64:  # the op takes its shares in f32
        return project(inner, "down_proj", shares).flatten(0, 1).to(x.dtype)
    each = project(inner, "down_proj").flatten(0, 1)
    each = experts._apply_post_expert_norm(each, chosen.flatten()) if has_norm else each
    return (each.unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)


def names_in_pieces(model: Any) -> dict[str, str]:
    """For each tensor that transformers saves expert by expert, its name as `checkpoints.experts` describes it."""
    from transformers.core_model_loading import revert_weight_conversion

    layers, found = expert_layers(model), {}
    for prefix, part in model.named_modules():
        for name, tensor in part.named_parameters(prefix, recurse=False) if part in layers else ():
            if tensor.ndim != 3:
                continue
            probe = torch.arange(len(tensor) * 12, device="cpu").view(-1, 4, 3)
            saved = sorted(revert_weight_conversion(model, {name: probe}).items(), key=lambda each: int(each[1].min()))
            firsts = [re.fullmatch(r"(.*\.)0\.(\w+)(\.weight)", key) for key, _ in saved[: len(saved) // len(probe)]]
            if firsts and (first := firsts[0]) and all(firsts) and all(piece.shape[1:] == (3,) for _, piece in saved):
                pattern = f"{first[1]}*.{{{','.join(each[2] for each in firsts if each)}}}{first[3]}"
                in_order = pieces(pattern, len(probe), dict(saved)) == [key for key, _ in saved]
                if in_order and torch.cat([piece for _, piece in saved]).equal(probe.flatten(0, 1)):
                    found[name] = pattern
    return found


def stacked_codes(model: Any, aliases: Mapping[str, Sequence[str]]) -> dict[str, PackedWeight]:
    """The codes of a quantized checkpoint, with those of a layer's experts as one weight."""
    packed = dict(getattr(model, "packed_in_checkpoint", {}))
    for name, tensor in model.named_parameters():
        for alias in aliases[name] if tensor.ndim == 3 else ():
            if parts := [packed.pop(each) for each in pieces(alias, len(tensor), packed)]:
                if any(part.packing != parts[0].packing or part.order is not None for part in parts):
                    refuse("experts that differ in their format, or in the order of their inputs")
                packed[name] = PackedWeight.joined(parts)
    return packed

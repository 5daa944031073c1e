"""AWQ's scales for an activation. It multiplies the next layer's columns by them, so the activation is divided."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


class ScaledActivation(nn.Module):
    """An activation whose result is divided by AWQ's scales."""

    def __init__(self, activation: nn.Module, scales: Tensor):
        super().__init__()
        self.activation, self.scales = activation, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        scaled: Tensor = self.activation(x) / self.scales
        return scaled


def apply_activation_scales(model: Any, tensors: Mapping[str, Tensor]) -> set[str]:
    """Wrap the activations that have scales.

    Returns the names of the `tensors` that were such scales. They may have or lack the base model's prefix.
    """
    modules, prefix, applied = dict(model.named_modules()), f"{model.base_model_prefix}.", set()
    for name, scales in tensors.items():
        saved, _, part = name.rpartition(".")
        path = next((each for each in (saved, prefix + saved, saved.removeprefix(prefix)) if each in modules), None)
        if path and part == "scales" and scales.ndim == 1 and not modules[path].state_dict():
            model.set_submodule(path, ScaledActivation(modules[path], scales.to(model.dtype)))
            applied.add(name)
    return applied

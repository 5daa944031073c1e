"""Work on a copy of the user's module, so that nothing we do can change it."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, buffers and plain tensor attributes, under every name that each has."""
    for prefix, child in module.named_modules(remove_duplicate=False):
        for name, value in {**child._parameters, **child._buffers, **vars(child)}.items():
            if isinstance(value, Tensor):
                yield f"{prefix}.{name}" if prefix else name, value


def private_copy(module: nn.Module, convert: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor) -> nn.Module:
    """A copy in eval mode whose tensors are `convert` of the original's. Parameters share storage where they can."""
    memo: dict[int, Any] = {id(child): object.__new__(type(child)) for child in module.modules()}
    for name, tensor in named_tensors(module):
        if id(tensor) not in memo:
            converted = convert(name, tensor.detach())
            is_parameter = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(converted, requires_grad=False) if is_parameter else converted.clone()
    for child in module.modules():
        vars(memo[id(child)]).update({name: _copy(value, memo) for name, value in vars(child).items()})
    twin: nn.Module = memo[id(module)]
    for child in twin.modules():
        child.training = False  # not `eval()`: modules override it to merge adapters into their weights, or to raise
    return twin


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of its own deprecated types as they are copied
            return copy.deepcopy(value, memo)
    except Exception:  # a lock, an open file or a Python module: shared, since it cannot be copied
        return value


def on_cpu(tensor: Tensor) -> Tensor:
    """Export reads no values, so a meta tensor becomes memory that is never touched."""
    return torch.empty(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor.cpu()

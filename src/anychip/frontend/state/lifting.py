"""Lift into buffers the state that a model keeps in Python, so that export sees it."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.utils import _pytree as pytree

from anychip.errors import RefusalError
from anychip.frontend.module.copying import private_copy
from anychip.frontend.state.counters import as_number
from anychip.frontend.state.snapshot import Snapshot
from anychip.frontend.state.writes import fits


def as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)


def lifted(module: nn.Module, initial: Mapping[str, Any], symbolic: bool = False) -> nn.Module:
    """A copy of `module` with a buffer for each tensor and number in these slots, which start as in `initial`.

    Outside a trace the model still gets its numbers as numbers, unless it is to be `symbolic`.
    """
    twin, carrier = private_copy(module), _BufferHooks(symbolic)
    for name, value in initial.items():
        buffers = dict[str, bool]()
        for path, leaf in pytree.tree_leaves_with_path(value):
            buffer = re.sub(r"\W+", "_", f"{name}_state", flags=re.ASCII)
            while hasattr(twin, buffer):
                buffer += "_"
            twin.register_buffer(buffer, as_tensor(leaf), persistent=False)
            buffers[buffer] = not isinstance(leaf, Tensor)
            carrier.attributes[buffer] = name + pytree.keystr(path)
        carrier.slots[name] = pytree.tree_map(lambda _: 0, value), buffers
    twin.register_forward_pre_hook(carrier.enter, prepend=True)
    twin.register_forward_hook(carrier.leave)
    return twin


def attributes(module: nn.Module) -> dict[str, str]:
    """For each buffer that `lifted` added, what the model's code calls its value, such as `cell.hidden[0]`."""
    owners = (getattr(hook, "__self__", None) for hook in module._forward_hooks.values())
    return next((owner.attributes for owner in owners if isinstance(owner, _BufferHooks)), {})


class _BufferHooks:
    """Fills the slots from their buffers before a call, and the buffers from the slots after it."""

    def __init__(self, symbolic: bool):
        self.slots: dict[str, tuple[Any, dict[str, bool]]] = {}  # its nesting, and whether each buffer is a number
        self.attributes: dict[str, str] = {}
        self._symbolic = symbolic
        self._outside: dict[str, Any] = {}

    def enter(self, module: nn.Module, args: Any) -> None:
        slots = Snapshot(module).slots
        for name, (nesting, buffers) in self.slots.items():
            leaves = [self._leaf(module.get_buffer(buffer), is_number) for buffer, is_number in buffers.items()]
            self._outside[name] = slots[name]
            slots[name].set(pytree.tree_structure(nesting).unflatten(leaves))

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        slots = Snapshot(module).slots
        for name, (_, buffers) in self.slots.items():
            held = [module.get_buffer(buffer) for buffer in buffers]
            value = slots[name].value  # `None` stands for zeros, as it does at first
            leaves = [torch.zeros_like(buffer) for buffer in held] if value is None else pytree.tree_leaves(value)
            for buffer, leaf in zip(held, leaves, strict=True):
                new = leaf if isinstance(leaf, Tensor) else torch.scalar_tensor(leaf, dtype=buffer.dtype)
                if not fits(buffer, new):
                    raise RefusalError(
                        f"The model keeps state in {name}, whose shape or type changes with its inputs.\n"
                        "Make those sizes static, or pass the state as an input and return its new value."
                    )
                buffer.copy_(new)
            old = self._outside.pop(name)
            for slot in (slots[name], old):  # the holder may be a closure's, and so the user's own
                slot.set(old.value)

    def _leaf(self, buffer: Tensor, is_number: bool) -> Any:
        if not is_number:
            return buffer.clone()
        return as_number(buffer.clone()) if self._symbolic or isinstance(buffer, FakeTensor) else buffer.item()

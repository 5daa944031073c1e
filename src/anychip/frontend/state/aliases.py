"""Refuse a write in place that reaches a second tensor, since an earlier call has assigned one to the other.

A compiled model keeps each tensor apart. Comparing values would miss this where the write stores what was there.
"""

import operator
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from anychip.core.methods import alternations
from anychip.errors import RefusalError
from anychip.frontend.exporting.examples import Examples
from anychip.frontend.state.dry_run import dry_running
from anychip.frontend.state.snapshot import Snapshot
from anychip.frontend.state.taint import written_by

aten = torch.ops.aten

_COPIES = (aten.copy.default, aten.clone.default, aten._to_copy.default, operator.getitem)


def overlap(*pair: Tensor | None) -> bool:
    """Whether two tensors share memory."""
    spans = []
    for x in pair:
        if x is None or not x.numel() or x.layout != torch.strided:
            return False
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        spans.append((x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize))
    return max(start for start, _ in spans) < min(end for _, end in spans)


def viewed(node: fx.Node) -> fx.Node:
    """The node that `node` is a view or a copy of. A graph does not tell the two apart."""
    while node.target in _COPIES or getattr(node.target, "is_view", False):
        if not isinstance(source := node.args[node.target is aten.copy.default], fx.Node):
            break
        node = source
    return node


def refuse_aliased_writes(
    module: nn.Module, examples: Mapping[str, Examples], used: Collection[str], changed: Mapping[str, Collection[str]]
) -> None:
    """`used` names the tensors of all the methods' graphs, and `changed` those that each graph changes."""
    for names in alternations(list(examples)):
        with dry_running(module, examples[names[0]]) as dry:
            for method in names if len(names) > 1 else names * 2:
                dry.turn_to(method, examples[method])
                before, writes = _tensors(dry.module, used), _WriteLog()
                with suppress(Exception):  # the model may refuse a call, as when its cache is full
                    dry.call_within(writes)
                after = _tensors(dry.module, used)
                for name in (name for name in before if name not in changed[method]):
                    if not any(overlap(after.get(name), x) for x in writes.tensors):
                        continue
                    for other in changed[method]:
                        if overlap(before[name], before.get(other)):
                            raise RefusalError(
                                f"{method} changes {other} in place, and so also {name}: an earlier call has made"
                                " them share their memory.\nAssign a copy, with .clone()."
                            )


def _tensors(module: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    slots = [(name, slot.value) for name, slot in Snapshot(module).slots.items()]
    leaves = {
        name + pytree.keystr(path): leaf
        for name, value in slots
        if isinstance(value, Tensor | tuple)
        for path, leaf in pytree.tree_leaves_with_path(value)
    }
    return {name: leaf.detach() for name, leaf in leaves.items() if name in names and isinstance(leaf, Tensor)}


class _WriteLog(TorchDispatchMode):
    """Lists the tensors that ops write to."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tensors: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors += written_by(func, args, kwargs or {})
        return func(*args, **kwargs or {})

"""Let a call write into a large state buffer, such as a KV cache, where it changes only a part of it.

A call that raises a fault must leave the state as it was. So where there are faults, each such write stores the old
values if one has happened.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from anychip.frontend.fx.editing import Editor, ancestors, value_of
from anychip.frontend.precision.sensitivity import op_name, op_names

aten = torch.ops.aten

_WORTHWHILE = 1 << 14  # bytes. Fewer are copied in no time.
# For each write, the position of its values, and the op that reads their places from the other arguments.
_WRITES: dict[Any, tuple[int, Any]] = {
    aten.index_put.default: (2, aten.index.Tensor),
    aten.slice_scatter.default: (1, aten.slice.Tensor),
    aten.select_scatter.default: (1, aten.select.int),
}
_SAME = op_names("clone alias detach _to_copy view slice expand")  # if they keep the shape and the type
_NEW_MEMORY = op_names("linear matmul mm bmm addmm convolution scaled_dot_product_attention")


def unaliased(node: Any) -> Any:
    """The earliest node that has the same value."""
    while True:
        name = op_name(node)
        if name not in (*_SAME, "copy", "slice_scatter"):
            return node
        source = node.args[name not in _SAME]
        if not isinstance(source, fx.Node) or _type(source) != _type(node):
            return node
        node = source


def write_in_place(graph: fx.Graph, updates: Mapping[fx.Node, fx.Node], flags: fx.Node | None) -> list[fx.Node]:
    """The state whose memory a call may now write into. `updates` has the new value of each, and `flags` the faults."""
    deciding = ancestors([flags] if flags else [])
    chains = {old: writes for old, new in updates.items() if (writes := _writes(old, new))}
    chains = {old: writes for old, writes in chains.items() if deciding.isdisjoint(writes)}
    # IREE may give other state a buffer that it was computed from, which the next call would then change.
    while aliased := chains.keys() & ancestors((new for old, new in updates.items() if old not in chains), _may_alias):
        chains = {old: writes for old, writes in chains.items() if old not in aliased}
    if chains and flags:
        _undo_on_faults(graph, {write for writes in chains.values() for write in writes}, flags, deciding)
    return list(chains)


def _type(node: fx.Node) -> tuple[Any, str]:
    return value_of(node).dtype, str(list(value_of(node).shape))


def _writes(old: fx.Node, new: Any) -> list[fx.Node]:
    """The writes that make `new` of `old`, or none if anything else has a part in that."""
    found = []
    while (new := unaliased(new)).target in _WRITES:
        accumulates = new.target is aten.index_put.default and (any(new.args[3:]) or new.kwargs)
        if accumulates or value_of(new.args[_WRITES[new.target][0]]).dtype != value_of(old).dtype:
            return []
        found.append(new)
        new = new.args[0]
    return found if new is old and value_of(old).nbytes >= _WORTHWHILE else []


def _may_alias(node: fx.Node) -> bool:
    return op_name(node) not in _NEW_MEMORY


def _undo_on_faults(
    graph: fx.Graph, writes: Collection[fx.Node], flags: fx.Node, deciding: Collection[fx.Node]
) -> None:
    nodes = list(graph.nodes)
    first = min(writes)
    for node in nodes[nodes.index(first) :]:
        if node in deciding:
            first.prepend(node)
    edit = Editor(first)
    failed = edit(aten.ne.Scalar, edit(aten.amax.default, flags, [0]), 0)
    for write in sorted(writes):
        (position, read), edit = _WRITES[write.target], Editor(write)
        places = write.args[1:2] if write.target is aten.index_put.default else write.args[2:]
        old = edit(read, write.args[0], *places, **write.kwargs)
        write.update_arg(position, edit(aten.where.self, failed, old, write.args[position]))

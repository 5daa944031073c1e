"""`as_strided` reads memory, which compiled code lays out as it likes. So it becomes a gather from a dense tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from anychip.errors import CompileError
from anychip.frontend.decompositions.axes import along, take
from anychip.frontend.decompositions.registry import aten, rule
from anychip.frontend.fx import origins


def rebase(node: Any) -> None:
    """Make `node` read the tensor that owns the memory, with its axes in memory's order."""
    base = node.args[0]
    while getattr(base.target, "is_view", False) or base.name.startswith("getitem"):
        source = base.args[0].args[0] if base.name.startswith("getitem") else base.args[0]
        if source.meta["val"].untyped_storage() is not base.meta["val"].untyped_storage():
            break
        base = source
    value = base.meta["val"]
    order = list(value.dim_order())
    dense = value.permute(order)
    if not dense.is_contiguous() or value.dtype != node.meta["val"].dtype or value.storage_offset() != 0:
        raise CompileError(
            f"Cannot compile aten.as_strided {origins.of_node(node)}: its input has gaps in memory.\n"
            "Call .contiguous() first, or use unfold, slices or indexing."
        )
    offset = node.args[3] if len(node.args) > 3 and node.args[3] is not None else node.meta["val"].storage_offset()
    if isinstance(offset, torch.SymInt):
        raise CompileError(
            f"Cannot compile aten.as_strided {origins.of_node(node)}: its input starts at a dynamic offset.\n"
            "Pass storage_offset, or use unfold, slices or indexing."
        )
    with node.graph.inserting_before(node):
        permuted = node.graph.call_function(aten.permute.default, (base, order))
    permuted.meta = node.meta | {"val": dense, "tensor_meta": None}
    node.args = (permuted, *node.args[1:3], offset)


@rule(aten.as_strided.default)
def as_strided(x: Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Tensor:
    step, dense = 1, offset is None or statically_known_true(offset == 0)
    for size, stride in zip(sizes[::-1], strides[::-1], strict=True):
        dense = dense and (statically_known_true(size == 1) or statically_known_true(stride == step))
        step = step * size
    if dense and statically_known_true(step == x.numel()):
        return x.reshape(sizes)
    index = torch.full([1] * len(sizes), 0 if offset is None else offset, dtype=torch.int64)
    for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
        index = index + along(torch.arange(size) * stride, axis, len(sizes))
    return take(x.reshape(-1), 0, index)

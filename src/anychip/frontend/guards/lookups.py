"""An index or a slice's bound that Python took from a tensor becomes an index tensor again, which `bounds` guards.

Export assumes that such an index is in range, and that such a slice is as long as the ops after it need.
"""

from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from anychip.errors import CompileError
from anychip.frontend.decompositions.registry import at_export, core_decompositions
from anychip.frontend.fx import origins
from anychip.frontend.fx.editing import Editor, value_of
from anychip.frontend.fx.formulas import size_before
from anychip.frontend.guards.assertions import as_tensor, reads_values
from anychip.frontend.guards.faults import Faults

aten = torch.ops.aten


@at_export(aten.select_scatter.default)
def _select_scatter(x: Tensor, source: Tensor, axis: int, index: Any) -> Any:
    """`select_scatter` with a guarded index. PyTorch's decomposition writes nothing if the index is out of range."""
    if isinstance(index, torch.SymInt) and free_unbacked_symbols(index):
        torch._check(index < x.shape[axis])
        torch._check(index >= -x.shape[axis])
    return core_decompositions()[aten.select_scatter.default](x, source, axis, index)


def rewrite(graph: fx.Graph, faults: Faults) -> None:
    node: Any
    for node in list(graph.nodes):
        if node.target not in (aten.select.int, aten.slice.Tensor, aten.slice_scatter.default):
            continue
        x, *rest = node.args
        written = rest.pop(0) if node.target is aten.slice_scatter.default else None
        if not any(isinstance(each, fx.Node) and reads_values(each) for each in rest):
            continue
        edit, axis = Editor(node), rest[0] % value_of(x).ndim
        if node.target is aten.select.int:
            index = edit(aten.view.default, as_tensor(edit, rest[1]), [1])
        elif free_unbacked_symbols(length := value_of(written or node).shape[axis]):
            continue  # its length is found as it runs
        else:
            index = _window(node, _size(node, value_of(x).shape[axis]), _size(node, length), rest[1:], faults)
        indices = [*[None] * axis, index]
        new = edit(aten.index_put.default, x, indices, written) if written else edit(aten.index.Tensor, x, indices)
        node.replace_all_uses_with(edit(aten.squeeze.dims, new, [axis]) if node.target is aten.select.int else new)
        graph.erase_node(node)


def _window(node: fx.Node, whole: Any, length: Any, bounds: list[Any], faults: Faults) -> fx.Node:
    """The places that a slice takes, of which there must be `length`."""
    first, last, step = bounds + [None, None, 1][len(bounds) :]
    edit = Editor(node)
    limit, zero, step = (as_tensor(edit, number) for number in (whole, 0, step))

    def clipped(bound: Any) -> fx.Node:
        place = as_tensor(edit, bound)
        place = edit(aten.where.self, edit(aten.lt.Scalar, place, 0), edit(aten.add.Tensor, place, limit), place)
        return edit(aten.minimum.default, edit(aten.maximum.default, place, zero), limit)

    start, stop = clipped(0 if first is None else first), clipped(whole if last is None else last)
    steps = edit(aten.arange.start_step, 0, length, dtype=torch.int64)
    after = edit(aten.add.Tensor, start, edit(aten.mul.Tensor, as_tensor(edit, length), step))
    places = edit(aten.add.Tensor, edit(aten.mul.Tensor, steps, step), start)
    if node.target is aten.slice.Tensor and all(map(_broadcasts, node.users)):
        is_single = edit(aten.ge.Tensor, edit(aten.add.Tensor, start, step), stop)
        places = edit(aten.where.self, is_single, start, places)
    message = f"A slice by a tensor's values has another length than the model needs, {origins.of_node(node)}"
    faults.add(message, edit, edit(aten.ge.Tensor, places, stop))
    faults.add(message, edit, edit(aten.lt.Tensor, after, stop))
    return places


def _broadcasts(user: Any) -> bool:
    """Whether PyTorch would repeat an operand of length 1 for it. One that only reads a size does not mind."""
    tensors = [each for each in user.all_input_nodes if isinstance(value_of(each), Tensor)]
    is_pointwise = torch.Tag.pointwise in getattr(user.target, "tags", ())
    return isinstance(value_of(user), int | torch.SymInt) or (is_pointwise and len(tensors) > 1)


def _size(user: fx.Node, size: Any) -> Any:
    """A number, or a node before `user` that has this size as its value."""
    if (found := size_before(user, size)) is not None:
        return found
    raise CompileError(
        f"Cannot tell the length of a slice by a tensor's values {origins.of_node(user)}.\n"
        "Index with start + torch.arange(length)."
    )

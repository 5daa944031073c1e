"""In a graph with a mixture of experts, find the routers and the gates. Later, top-k and clamps are many ops each."""

import operator
from typing import Any

import torch
from torch import fx

from anychip.frontend.fx.editing import Editor, value_of
from anychip.ops.grouped_linear import GROUPED_LINEAR
from anychip.ops.route import ROUTE

aten = torch.ops.aten
_ROUTE, _GROUPED_LINEAR = ROUTE.torch_op, GROUPED_LINEAR.torch_op
_MAX_EXPERTS, _MAX_SLOTS = 1024, 32
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_QUICK_GELU = 1.702


def fuse(graph: fx.Graph) -> bool:
    """Returns whether the graph has experts. It may then have nodes that nothing reads."""
    if not (layers := _nodes(graph, _GROUPED_LINEAR)):
        return False
    for node in _nodes(graph, aten.topk.default):
        _fuse_router(node)
    for node in layers:
        _read_router_directly(node)
        _fuse_gate(node)
    return True


def _nodes(graph: fx.Graph, target: Any) -> list[Any]:
    return list(graph.find_nodes(op="call_function", target=target))


def _args(node: Any, *targets: Any) -> list[Any] | None:
    """All the arguments of a node that is one of `targets`, defaults included."""
    if not isinstance(node, fx.Node) or node.target not in targets:
        return None
    schema: Any = getattr(node.target, "_schema", None)
    later = schema.arguments[len(node.args) :] if schema else ()
    return [*node.args, *(node.kwargs.get(each.name, each.default_value) for each in later)]


def _is_last(axis: Any, node: fx.Node) -> bool:
    return axis in (-1, [-1], (last := value_of(node).ndim - 1), [last])


def _unwidened(node: Any) -> Any:
    cast = _args(node, aten._to_copy.default)
    return cast[0] if cast and value_of(node).dtype == torch.float32 and value_of(cast[0]).dtype in _FLOATS else node


def _fuse_router(topk: Any) -> None:
    scores, slots, axis, largest, _ = _args(topk, aten.topk.default) or []
    if not (largest and value_of(scores).ndim and value_of(scores).dtype in _FLOATS and _is_last(axis, scores)):
        return
    experts = value_of(scores).shape[-1]
    if not (
        isinstance(experts, int) and isinstance(slots, int) and experts <= _MAX_EXPERTS and 0 < slots <= _MAX_SLOTS
    ):
        return
    results, weighing = {user.args[1]: user for user in topk.users}, "scores"
    if len(results) < len(topk.users):
        return
    if (softmax := _args(scores, aten._softmax.default)) and _is_last(softmax[1], scores):
        scores, weighing = softmax[0], "softmax"
    if 0 in results and (shares := (_normalized if weighing == "softmax" else _softmax_of)(results[0])):
        results[0], weighing = shares, "top_softmax"
    edit = Editor(topk)
    routed = edit(_ROUTE, _unwidened(scores), slots, weighing)
    for position, old in results.items():
        new = edit(operator.getitem, routed, position)
        dtype = value_of(old).dtype
        old.replace_all_uses_with(
            new if value_of(new).dtype == dtype else edit(aten._to_copy.default, new, dtype=dtype)
        )


def _normalized(values: fx.Node) -> fx.Node | None:
    """The node `values / values.sum(-1, keepdim=True)`, if nothing else reads `values`."""
    for user in values.users if len(values.users) == 2 else ():
        if (quotient := _args(user, aten.div.Tensor)) and (total := _args(quotient[1], aten.sum.dim_IntList)):
            is_plain = quotient[0] is values is total[0] and len(quotient[1].users) == 1
            return user if is_plain and _is_last(list(total[1] or ()), values) and total[2:] == [True, None] else None
    return None


def _softmax_of(values: fx.Node) -> fx.Node | None:
    """The node `values.softmax(-1)`, if nothing else reads `values`."""
    if len(values.users) != 1:
        return None
    (user,) = values.users
    if _unwidened(user) is values:
        return _softmax_of(user)
    return user if (softmax := _args(user, aten._softmax.default)) and _is_last(softmax[1], values) else None


def _routed(node: Any) -> Any:
    """The result of a router that `node` is, but for casts."""
    while cast := _args(node, aten._to_copy.default):
        if value_of(node).dtype not in (*_FLOATS, torch.int64, torch.int32):
            return None
        if value_of(node).is_floating_point() != value_of(node := cast[0]).is_floating_point():
            return None
    return node if (item := _args(node, operator.getitem)) and item[0].target is _ROUTE else None


def _read_router_directly(layer: Any) -> None:
    """A router's experts need no bounds check, and its shares no rounding."""
    _, _, _, chosen, shares, experts, *_ = layer.args
    if (lookup := _args(chosen, aten.index.Tensor)) and (numbers := _args(lookup[0], aten.arange.start_step)):
        given = _routed(lookup[1][0])
        if given and numbers[:3] == [0, experts, 1] and value_of(given.args[0].args[0]).shape[-1] <= experts:
            layer.update_arg(3, given)
    if given := _routed(shares):
        layer.update_arg(4, given)


def _fuse_gate(layer: Any) -> None:
    """Match `activation(clamp(first)) * (clamp(second) + shift)`, on the sums as a matrix."""
    if (
        layer.args[4] is not None
        or len(layer.users) != 1
        or not _args(sums := next(iter(layer.users)), aten.view.default)
    ):
        return
    if value_of(sums).shape[-1] != value_of(layer).shape[-1]:
        return
    frontier, inside = [sums], set[fx.Node]()
    for node in frontier:
        if _args(node, aten.mul.Tensor) and (gate := _gate(sums, *node.args) or _gate(sums, *node.args[::-1])):
            inside = _between(node, sums)
            if all(user in inside for each in (sums, *inside) if each is not node for user in each.users):
                edit = Editor(node)
                fused = Editor(layer)(_GROUPED_LINEAR, *layer.args[:6], *gate)
                node.replace_all_uses_with(
                    edit(aten.view.default, fused, [*sums.args[1][:-1], value_of(node).shape[-1]])
                )
            return
        frontier += [user for user in node.users if len(frontier) < 24]


def _between(node: fx.Node, start: fx.Node) -> set[fx.Node]:
    return set() if node is start else {node}.union(*(_between(each, start) for each in node.all_input_nodes))


def _gate(sums: fx.Node, activated: Any, factor: Any) -> tuple[str, str, float, float] | None:
    """The last operands of the op."""
    activation, first = _activation(activated)
    shift, limit = 0.0, 0.0
    if (added := _args(factor, aten.add.Tensor)) and isinstance(added[1], int | float) and added[2] == 1:
        factor, shift = added[0], float(added[1])
    if (above := _args(first, aten.clamp.default)) and (both := _args(factor, aten.clamp.default)):
        limit = above[2]
        if above[1] is not None or not isinstance(limit, int | float) or not 0 < limit < 1e30:
            return None
        if both[1:] != [-limit, limit]:
            return None
        first, factor = above[0], both[0]
    width = value_of(sums).shape[-1]
    layouts = {
        "halves": (range(width // 2), range(width // 2, width)),
        "pairs": (range(0, width, 2), range(1, width, 2)),
    }
    found = [name for name, its in layouts.items() if its == (_columns(first, sums), _columns(factor, sums))]
    return (found[0], activation, float(limit), shift) if found and activation and not width % 2 else None


def _activation(node: Any) -> tuple[str | None, Any]:
    """Its name and its argument."""
    if args := _args(node, aten.silu.default, aten.relu.default):
        return node.target.overloadpacket.__name__, args[0]
    if args := _args(node, aten.gelu.default):
        return "gelu_tanh" if args[1] == "tanh" else "gelu", args[0]
    sigmoid = (args := _args(node, aten.mul.Tensor)) and _args(args[1], aten.sigmoid.default)
    if args and sigmoid and _args(sigmoid[0], aten.mul.Tensor) == [args[0], _QUICK_GELU]:
        return "quick_gelu", args[0]
    return None, None


def _columns(node: Any, sums: fx.Node) -> range | None:
    """The columns of `sums` that `node` is."""
    every = range(value_of(sums).shape[-1])
    if (part := _args(node, aten.slice.Tensor)) and part[0] is sums and _is_last(part[1], sums):
        return every[slice(*part[2:])] if not any(isinstance(bound, fx.Node) for bound in part[2:]) else None
    item = _args(node, operator.getitem)
    if (
        item
        and (split := _args(item[0], aten.split_with_sizes.default))
        and split[0] is sums
        and _is_last(split[2], sums)
    ):
        return every[sum(split[1][: item[1]]) : sum(split[1][: item[1] + 1])]
    return None

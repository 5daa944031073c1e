"""The order in memory of a stored node's axes: the one that a heavy op will ask for, or else that of its input."""

from collections.abc import Collection, Iterator, Sequence

from anychip.kernels.loops.indices import Index, Loop, flatten
from anychip.lowering.fusion.evaluation import offset, through_view
from anychip.lowering.fusion.nodes import Node, is_view

Order = tuple[int, ...]


def viewed(node: Node) -> Node:
    """The nearest node behind some views that is stored or that computes."""
    while is_view(node) and not node.stored:
        node = node.operands[0]
    return node


def order_for(view: Node, base: Node, order: Order | None = None) -> Order | None:
    """The order of `base` in which `view` is all of its memory, if there is one. Only `order` is tried, if given."""
    loops = [Loop((axis,), size) for axis, size in enumerate(view.shape)]
    at = [Index.of(0 if loop.extent == 1 else loop) for loop in loops]
    wanted, node = flatten(at, view.shape), view
    while node is not base:
        at, node = through_view(node, at), node.operands[0]
    at = [Index() if size == 1 else index for size, index in zip(base.shape, at, strict=True)]
    order = following(at, loops) if order is None else order
    return order if view.count == base.count and offset(at, base.shape, order) == wanted else None


def following(at: Sequence[Index], loops: Sequence[Loop]) -> Order:
    """The order of a node's axes in which `loops`, outermost first, run through it most nearly in sequence."""
    places = {axis: max(map(loops.index, index.loops)) for axis, index in enumerate(at) if index.loops}
    moved = iter(sorted(places, key=places.__getitem__))
    return tuple(next(moved) if axis in places else axis for axis in range(len(at)))


def demanded_views(node: Node, demanded: Collection[Node]) -> Iterator[Node]:
    if node in demanded:
        yield node
    for user in node.users:
        if is_view(user) and not user.stored:
            yield from demanded_views(user, demanded)

"""Split a long reduction in two: many partial results side by side, and then their combination."""

from collections.abc import Sequence

from anychip.core.shapes import Shape, product
from anychip.kernels.loops.indices import Index
from anychip.lowering.fusion.algebra import Algebra, with_size
from anychip.lowering.fusion.nodes import Node, Pointwise, Reduce, Slide
from anychip.lowering.fusion.sizes import Sizes


def split(a: Algebra, sizes: Sizes, node: Reduce, order: Sequence[int], length: int) -> None:
    """Give `node` a replacement, or settle it. `order` has its axes from the outermost in memory.

    Each partial result has about `length` terms.
    """
    (x,), inner, chunk = node.operands, list[int](), 0
    for axis in reversed(order):
        size, room = x.shape[axis], length // sizes.estimate(product(x.shape[each] for each in inner))
        if room < 2:
            break
        inner.insert(0, axis)
        if not isinstance(size, int) or size > 2 * room:
            chunk = 1 << (room.bit_length() - 1)
            break
    shape = tuple(1 if axis in inner else size for axis, size in enumerate(x.shape))
    shape = with_size(shape, inner[0], sizes.chunks(x.shape[inner[0]], chunk)) if chunk else shape
    if shape == node.shape:
        node.settled = True
        return
    first = Reduce(shape, x.dtype, (x,), node.combiner, tuple(inner), chunk, True)
    centred = _centred(node)
    partial = _squares(a, first, *centred) if centred else a.graph.add(first)
    node.replacement = a.reduce(node.combiner, partial, node.axes, of_parts=True)
    node.replacement.users.append(node)
    x.users.remove(node)


def _centred(node: Reduce) -> tuple[Node, Node] | None:
    """`x` and `centre`, if it is the sum of `(x - centre) ** 2` and the centre is the same for all its terms."""
    (square,) = node.operands
    if node.combiner != "sum" or node.dtype != "f32" or not _is(square, "mul") or len({*square.operands}) > 1:
        return None
    if not _is(difference := square.operands[0], "sub"):
        return None
    x, centre = difference.operands
    padded: Shape = (1,) * (len(x.shape) - len(centre.shape)) + centre.shape
    alike = x.shape == square.shape and x.dtype == centre.dtype == "f32"
    return (x, centre) if alike and all(padded[axis] == 1 for axis in node.axes) else None


def _is(node: Node, op: str) -> bool:
    return isinstance(node, Pointwise) and node.op == op and node.dtype == "f32"


def _squares(a: Algebra, model: Reduce, x: Node, centre: Node) -> Node:
    """Each part's squares are taken about its own mean, and moved to the centre afterwards, as in Chan's formula.

    So a variance needs no second pass over memory.
    """
    count, axis = a.number(Index.of(product(model.extents)), "i64"), model.axes[0]
    if model.chunk:
        left = a.apply("sub", Index.of(x.shape[axis]), a.apply("mul", a.iota(model.shape, axis), model.chunk))
        count = a.apply("mul", a.apply("minimum", left, model.chunk), Index.of(product(model.extents[1:])))
    count = a.cast(count, "f32")
    mean = a.apply("div", a.reduce_like(model, x), count)
    spread = a.along(mean, x.shape, {axis: Slide(axis, repeats=model.chunk or 1)})
    deviation, shift = a.apply("sub", x, spread), a.apply("sub", mean, centre)
    squares = a.reduce_like(model, a.apply("mul", deviation, deviation))
    return a.apply("add", squares, a.apply("mul", a.apply("mul", shift, shift), count))

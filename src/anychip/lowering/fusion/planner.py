"""Decide which nodes are stored, and group them into kernels.

A kernel is made when an op demands its result, and inlines all that it can. On the way it stores the values that later
kernels need, where reading those again is cheaper than computing them again.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from anychip.core.dtypes import NUMPY
from anychip.core.shapes import Dim, TensorType
from anychip.core.sizes import ceil_div
from anychip.kernels.loops import ordering
from anychip.kernels.loops.generators import Generator
from anychip.kernels.loops.indices import Index, Loop, is_dense
from anychip.kernels.loops.nest import LoopNest, Span, Store
from anychip.lowering.fusion import layouts, splitting
from anychip.lowering.fusion.algebra import Algebra
from anychip.lowering.fusion.evaluation import SMALL, Evaluation, LoopSplit, Visit, offset
from anychip.lowering.fusion.nodes import Buffer, Cone, Node, Pointwise, Reduce, Storage, is_view, reachable
from anychip.lowering.fusion.sizes import Sizes

MAX_BUFFERS = 16  # that IREE's GPU drivers bind to one dispatch
_MAX_RESULTS, _MAX_SIBLINGS = 4, 12


@dataclass(frozen=True)
class Kernel:
    """A loop nest with its buffers."""

    nest: LoopNest
    inputs: Sequence[Buffer]
    results: Sequence[Buffer]


class Planner:
    """The plan of one block. `demanded` has a node for each time that `memory_of` will be asked for it."""

    def __init__(self, algebra: Algebra, sizes: Sizes, generator: Generator, demanded: Iterable[Node]):
        self._algebra, self._sizes, self._generator, self._pending = algebra, sizes, generator, Counter(demanded)
        self._kernels: list[Kernel] = []

    def memory_of(self, node: Node) -> tuple[Buffer, list[Kernel]]:
        """A buffer that has the node's elements in row-major order, and the kernels that must run first."""
        base = layouts.viewed(node)
        if not base.stored and (order := layouts.order_for(node, base)) is not None:
            self._store(base, order)
        if base.stored and layouts.order_for(node, base, base.stored.order) is not None:
            buffer = base.stored.buffer
        else:
            copy = self._algebra.copy(node) if node.stored else node
            self._store(copy, tuple(range(len(node.shape))))
            assert copy.stored is not None
            buffer = copy.stored.buffer
        self._pending -= Counter([node])
        kernels, self._kernels = self._kernels, []
        return buffer, kernels

    def _store(self, top: Node, order: layouts.Order) -> None:
        stack = [[top]]
        while stack:
            if roots := [node for node in stack[-1] if not node.stored]:
                needs = self._attempt(roots, order if len(stack) == 1 or self._is_enlarged(roots, top) else None)
                stack += [[node] for node in needs] if {*roots} <= {*needs} else self._siblings(needs)
            else:
                stack.pop()

    def _is_enlarged(self, roots: Sequence[Node], top: Node) -> bool:
        """Whether `top` reads a gathered node so often that it should have `top`'s layout, and not its input's."""
        node, estimate = roots[0], self._sizes.estimate
        smaller = len(node.shape) == len(top.shape) and 4 * estimate(node.count) <= estimate(top.count)
        return smaller and len(roots) == 1 and not self._wanted_order(node) and Cone.of(node).gathers

    def _siblings(self, nodes: Sequence[Node]) -> list[list[Node]]:
        """Group nodes of one shape that share work. The latest come last, and so are made first."""
        groups: list[tuple[list[Node], set[object]]] = []
        for node in sorted(nodes, key=lambda node: node.number):
            own = self._shared_work(node)
            fits = (x for x in groups if x[0][0].shape == node.shape and x[1] & own and len(x[0]) < _MAX_SIBLINGS)
            if group := next(fits, None):
                groups.remove(group)
            groups.append(([node, *group[0]], own | group[1]) if group else ([node], own))
        return [members for members, _ in groups]

    def _shared_work(self, node: Node) -> set[object]:
        """Its reductions, and the memory that it reduces. For a small node, the launch is most of the work."""
        cone = Cone.of(node)
        reduced = [(each.operands[0].shape, each.axes) for each in cone.reductions if isinstance(each, Reduce)]
        largest = max(self._sizes.estimate(each.count) for each in (node, *cone.leaves))
        shared: set[object] = {*cone.reductions, *itertools.product(cone.leaves, reduced)}
        return shared | {frozenset(reduced)} if largest < SMALL else shared

    def _attempt(self, roots: Sequence[Node], order: layouts.Order | None) -> Sequence[Node]:
        """Add a kernel, or split its reductions, or else give the nodes that must be stored before it."""
        found = self._evaluate(roots)
        if found.needs:
            return list(found.needs)
        if len(found.buffers) + len(roots) > MAX_BUFFERS:
            return roots[: len(roots) // 2] if len(roots) > 1 else [_largest_part(found, roots[0])]
        rows = [loop for loop in found.loops if not found.reductions or loop in (found.rows or ())]
        spans = Span(tuple(rows)), Span(tuple(loop for loop in found.loops if loop not in rows))
        inputs = tuple(buffer.kind.dtype for buffer in found.buffers)

        def nest(stores: Iterable[Store]) -> LoopNest:
            return ordering.in_memory_order(LoopNest(inputs, *spans, tuple(stores), self._sizes.estimate))

        draft = nest(Store(root.dtype, Index(), x.value) for root, x in zip(roots, found.results, strict=True))
        if not all(node.settled for node in found.reductions) and (length := self._part_length(draft)):
            if draft.columns.loops:
                return found.row_values
            self._split(found, draft, length)
            return []
        loops = ordering.by_stride(found.loops, [load.index for load in draft.largest_loads], draft.estimate)
        orders = {root: order or self._wanted_order(root) or layouts.following(found.indices, loops) for root in roots}
        visits = dict(zip(roots, found.results, strict=True))
        first = offset(found.indices, roots[0].shape, orders[roots[0]])
        loops = ordering.by_stride(loops, [first], draft.estimate)
        if needs := self._add_by_products(found, visits, orders, loops):
            return needs
        stores = [Store(n.dtype, offset(x.indices, n.shape, orders[n]), x.value) for n, x in visits.items()]
        assert all(is_dense(x.index, n.count) for n, x in zip(visits, stores, strict=True)), "a store misses elements"
        for node, its_order in orders.items():
            kind = TensorType(tuple(node.shape[axis] for axis in its_order), node.dtype)
            node.stored = Storage(Buffer(kind), its_order)
        results = [node.stored.buffer for node in visits if node.stored]
        self._kernels.append(Kernel(ordering.simplified(nest(stores)), list(found.buffers), results))
        return []

    def _evaluate(self, roots: Sequence[Node]) -> Evaluation:
        splits: dict[Loop, Dim] = {}
        while True:
            try:
                return Evaluation(roots, splits, self._generator, self._sizes.estimate)
            except LoopSplit as split:
                splits[split.loop] = split.inner

    def _part_length(self, draft: LoopNest) -> int | None:
        """The terms for one task, if the rows are too few for the device, or too long to stay in its cache."""
        nest, generator = ordering.simplified(draft), self._generator
        lanes = min(generator.lanes, nest.visits(nest.rows.loops[-1:])) if nest.across else 1
        length = max(generator.task_elements // (lanes * min(len(nest.largest_loads) or 1, 16)), 64)
        longest = max(nest.estimate(span.count) if isinstance(span.count, int) else 8 * length for span in nest.spans)
        if ceil_div(nest.visits(nest.rows.loops), lanes) < generator.tasks:
            return length if longest > 2 * length else None
        return length if nest.across and longest >= 8 * length else None

    def _split(self, found: Evaluation, draft: LoopNest, length: int) -> None:
        due = {node: axes for node, axes in found.reductions.items() if not node.settled}
        for node, axes in due.items():
            (span,) = {each.span for each in draft.reductions if {*each.span.loops} == {*axes}}
            order = list(dict.fromkeys(axes[loop] for loop in span.loops[::-1]))[::-1]
            splitting.split(self._algebra, self._sizes, node, order, length)

    def _wanted_order(self, node: Node) -> layouts.Order | None:
        views = layouts.demanded_views(node, self._pending)
        return next(filter(None, (layouts.order_for(view, node) for view in views)), None)

    def _add_by_products(
        self, found: Evaluation, kept: dict[Node, Visit], orders: dict[Node, layouts.Order], loops: Sequence[Loop]
    ) -> list[Node]:
        """Add to `kept` what later kernels should read. Gives a node that has to be stored and cannot be from here."""
        for node in reversed(found.visits):
            if node in kept or not self._is_worth_storing(node, kept):
                continue
            visit = next((each for each in found.visits[node] if _reaches_all(node, each, found)), None)
            if visit and len(kept) < _MAX_RESULTS and len(found.buffers) + len(kept) < MAX_BUFFERS:
                order, natural = self._wanted_order(node), layouts.following(visit.indices, loops)
                innermost = [[axis for axis in each if node.shape[axis] != 1][-1:] for each in (order or (), natural)]
                kept[node], orders[node] = visit, order if order and innermost[0] == innermost[1] else natural
            elif (cone := Cone.of(node)).reductions or cone.work > 4 * self._generator.cheap:
                return [node]
        return []

    def _is_worth_storing(self, node: Node, kept: Iterable[Node]) -> bool:
        if is_view(node) or not node.operands or not self._is_needed_later(node, {*kept}):
            return False
        if self._wanted_order(node):
            return True
        if isinstance(node, Pointwise) and node.op == "widen":
            return False
        cone, size = Cone.of(node), self._sizes.estimate(node.count)
        read = sum(min(self._sizes.estimate(x.count), size) * NUMPY[x.dtype].itemsize for x in cone.leaves)
        return (
            bool(cone.reductions) or cone.work > self._generator.cheap or read >= 2 * size * NUMPY[node.dtype].itemsize
        )

    def _is_needed_later(self, node: Node, kept: set[Node]) -> bool:
        """Whether a pending demand would compute it again."""
        readers = reachable(node, lambda each: (user for user in each.users if user not in kept and not user.stored))
        return any(each in self._pending for each in readers)


def _reaches_all(node: Node, visit: Visit, found: Evaluation) -> bool:
    position = offset(visit.indices, node.shape, range(len(node.shape)))
    once = position.loops in ({*found.loops}, found.rows if found.reductions else None)
    return once and not visit.context.guards and is_dense(position, node.count)


def _largest_part(found: Evaluation, root: Node) -> Node:
    """The node that reads the most buffers, among those that one kernel can compute."""
    counts = {node: len(Cone.of(node).leaves) for node in found.visits if node is not root and not is_view(node)}
    return max(counts, key=lambda node: counts[node] if counts[node] < MAX_BUFFERS else 0)

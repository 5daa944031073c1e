"""An elementwise op that reads one reduction along two different axes gets a barrier before it.

IREE 3.14 fuses `n[:, None] * n[None, :]` with the sum that makes `n`, and then computes only the diagonal's blocks.
"""

from collections import defaultdict

from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import ELEMENTWISE, JOINING
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.iree.native import barrier

_RESHAPES = ("aten.view", "aten.unsqueeze")
_FREE = ("aten.arange", "aten.arange.start_step", "aten.full")  # computed again at each use

# For each axis of a value, the axis of the reader that runs along it, or `None` if its size is 1.
_Axes = tuple[int | None, ...]


@rewrites(*JOINING)
def separate_crossed_reads(op: Op, b: Builder) -> Value | None:
    if sum(size != 1 for size in op.result.shape) < 2:
        return None
    reads: dict[Value, set[_Axes]] = defaultdict(set)
    operands = op.operands
    for position, operand in enumerate(operands):
        own = _sources(operand) if operand.is_tensor else set()
        if any(reads[source] - {axes} for source, axes in own):
            operands[position] = barrier(b, operand)
            return b.aten(op.name.removeprefix("aten."), *operands, result=op.result.type)
        for source, axes in own:
            reads[source].add(axes)
    return None


def _sources(value: Value) -> set[tuple[Value, _Axes]]:
    """The results of other ops that `value` is an elementwise function of."""
    pending = [(value, _aligned(value, tuple(range(-value.rank, 0))))]
    seen, found = set(pending), set()
    while pending:
        value, axes = pending.pop()
        op = value.op
        if op is None or not op.name.startswith("aten."):  # IREE may fold a branch or a loop away
            steps: list[tuple[Value, _Axes]] | None = [(each, axes) for each in value.incoming]
        else:
            steps = [] if op.name in _FREE else _operands(op, axes)
        if steps is None:
            found.add((value, axes))
        pending += set(steps or ()) - seen
        seen.update(steps or ())
    return found


def _operands(op: Op, axes: _Axes) -> list[tuple[Value, _Axes]] | None:
    x = op.operands[0]
    if op.name in ELEMENTWISE or op.name.endswith((".Scalar", ".expand")):
        return [(operand, _aligned(operand, axes)) for operand in op.operands if operand.is_tensor]
    if op.name == "aten.permute":
        order = [axis % x.rank for axis in op.args[1]]
        return [(x, tuple(axes[order.index(axis)] for axis in range(x.rank)))]
    if op.name in _RESHAPES and [n for n in x.shape if n != 1] == [n for n in op.result.shape if n != 1]:
        used = (axis for axis in axes if axis is not None)
        return [(x, tuple(None if size == 1 else next(used, None) for size in x.shape))]
    return None


def _aligned(x: Value, axes: _Axes) -> _Axes:
    return tuple(None if size == 1 else axis for size, axis in zip(x.shape, axes[len(axes) - x.rank :], strict=True))

"""Find what one pass over a row computes and a later pass needs again, so that a CPU can keep it on the stack."""

from collections.abc import Collection, Iterable, Sequence

from anychip.core.dtypes import FLOATS
from anychip.kernels.loops.indices import ONE, Loop
from anychip.kernels.loops.nest import Expr, Load, LoopNest, Span, read_by, work_of

_CHEAP, _GATHER = 6, 16  # instructions


def reused(nest: LoopNest, longest: int) -> list[list[Expr]]:
    """For each reduction, the values to keep. Only a single loop of up to `longest` turns has any."""
    passes: list[tuple[Span, Sequence[Expr]]] = [(each.span, [each.value]) for each in nest.reductions]
    passes.append((nest.columns, [store.value for store in nest.stores]))
    found: list[list[Expr]] = []
    for number, (span, roots) in enumerate(passes[:-1]):
        loop, kept = span.loops[0], {expr for each in found for expr in each}
        fits = len(span.loops) == 1 and isinstance(loop.extent, int) and loop.extent <= longest
        computed = {*_reached(roots, loop, kept)} - kept if fits else set()
        later = [root for other, its_roots in passes[number + 1 :] if other == span for root in its_roots]
        again = (expr for expr in _reached(later, loop, computed | kept) if expr in computed)
        found.append([expr for expr in again if expr.dtype in FLOATS and _work(expr, loop, kept) > _CHEAP])
    return found


def _reached(roots: Iterable[Expr], loop: Loop, ends: Collection[Expr]) -> list[Expr]:
    """The expressions that vary with `loop`, down to `ends`."""
    found, pending = dict[Expr, None](), list(roots)
    while pending:
        if (expr := pending.pop()) not in found and loop in expr.loops:
            found[expr] = None
            pending += () if expr in ends else read_by(expr)
    return list(found)


def _work(root: Expr, loop: Loop, kept: Collection[Expr]) -> int:
    def own(expr: Expr) -> int:
        if isinstance(expr, Load):
            return 1 if expr.index.stride(loop) == ONE else _GATHER
        return work_of(expr)

    return sum(own(expr) for expr in _reached([root], loop, kept) if expr not in kept)

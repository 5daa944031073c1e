"""A loop nest as the source of a Triton function. A value is a scalar, a column, or a whole block."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from anychip.core.dtypes import FLOATS
from anychip.core.shapes import parts
from anychip.core.sizes import ceil_div
from anychip.kernels.loops.indices import Index, Loop
from anychip.kernels.loops.nest import (
    COMBINING,
    Choice,
    Constant,
    Expr,
    Guard,
    LoopNest,
    Reduction,
    Span,
    read_by,
)
from anychip.kernels.triton.nest_blocks import Blocks, seam_of
from anychip.kernels.triton.nest_values import Values, held_as

_CHAIN = 16  # additions between two carries


class Source(Values):
    """The text of one kernel."""

    def __init__(self, nest: LoopNest, blocks: Blocks, sizes: Mapping[str, str]):
        super().__init__(nest, sizes)
        self._blocks = blocks

    def text(self, name: str) -> str:
        nest, blocks = self._nest, self._blocks
        for size in self._sizes.values():
            self._line(f"{size} = {size}.to(tl.int64)")
        self._line(f"program = tl.program_id(0).to({self._integer})")
        count = self._size(blocks.across.count)
        self._line(f"tiles = ({count} + {blocks.width - 1}) // {blocks.width}")
        self._enter(blocks.down, f"program // tiles * {blocks.height}", 0)
        if not nest.reductions:
            self._line(f"left = program{' % tiles' * bool(blocks.down.loops)} * {blocks.width}")
            self._enter(blocks.across, "left", 1)
        for reduction in nest.reductions:
            self._known[reduction] = self._reduce(reduction)
        for store in nest.row_stores:
            self._store(store)
        if wide := nest.column_stores:
            with self._through(nest.columns, [store.value for store in wide]):
                for store in wide:
                    self._store(store)
        buffers = [*(f"in{n}" for n in range(len(nest.inputs))), *(f"out{n}" for n in range(len(nest.stores)))]
        return "\n".join([f"def {name}({', '.join([*buffers, *self._sizes.values()])}):", *self._lines, ""])

    def _end(self, span: Span) -> str:
        """How many turns its loops take together. A limit may differ among the rows."""
        if not span.limit:
            return self._size(span.count)
        return self._let(
            f"tl.minimum({self._index(span.limit * Span(span.loops[1:]).count)}, {self._size(span.count)})"
        )

    def _enter(self, span: Span, start: str, axis: int) -> None:
        """Give the span's loops their counters, for a block that begins at `start`."""
        if not span.loops:
            return
        length = (self._blocks.height, self._blocks.width)[axis]
        position = self._let(
            f"{start} + tl.arange(0, {length}).to({self._integer})[{('', 'None, ')[axis]}:{(', None', '')[axis]}]"
        )
        is_whole = parts(span.count)[0] % length == 0 and not span.limit
        self._masks |= dict.fromkeys(span.loops, None if is_whole else self._let(f"{position} < {self._end(span)}"))
        for loop in span.loops[:0:-1]:
            self._known[loop] = self._let(f"{position} % {self._size(loop.extent)}")
            position = self._let(f"{position} // {self._size(loop.extent)}")
        self._known[span.loops[0]] = position

    def _steps(self, span: Span) -> int | None:
        return ceil_div(span.count, self._blocks.width) if isinstance(span.count, int) else None

    @contextmanager
    def _through(self, span: Span, values: Sequence[Expr], carry: str | None = None) -> Iterator[None]:
        """The body, for each block of the span. A span of one block needs no loop, and keeps its values afterwards."""
        if self._steps(span) == 1:
            if span.loops[0] not in self._known:
                self._enter(span, "0", 1)
            yield
            return
        for value in values:
            self._hoist(value, span, set())
        known, masks, width = dict(self._known), dict(self._masks), self._blocks.width
        start, end = f"start{len(self._lines)}", self._size(span.count)
        self._line(f"for {start} in range(0, {end}, {width}):")
        self._indent += 1
        self._enter(span, start, 1)
        yield
        if carry:
            self._line(f"if {start} % {_CHAIN * width} == {(_CHAIN - 1) * width}:")
            self._line(f"    {carry}")
        self._indent -= 1
        self._known, self._masks = known, masks

    def _hoist(self, expr: Expr, span: Span, seen: set[Expr]) -> None:
        if expr.loops.isdisjoint(span.loops):
            self._value(expr)
        elif expr not in seen:
            seen.add(expr)
            for operand in read_by(expr):
                self._hoist(operand, span, seen)

    def _reduce(self, reduction: Reduction) -> str:
        span, held, op = reduction.span, held_as(reduction.dtype), COMBINING[reduction.combiner]
        neutral = self._value(Constant(reduction.dtype, reduction.neutral))
        total = self._let(f"tl.broadcast_to({neutral}, ({self._blocks.height}, {self._blocks.width}))")
        steps = self._steps(span)
        high = (
            self._let(total) if op == "add" and reduction.dtype in FLOATS and not (steps and steps <= _CHAIN) else None
        )
        with self._through(span, [reduction.value], high and f"{high}, {total} = carry({high}, {total})"):
            value, mask = self._value(reduction.value), self._masks[span.loops[0]]
            value = f"tl.where({mask}, {value}, {neutral})" if mask else value
            self._line(f"{total} = elementary.{op}({total}, {value})")
        whole = f"{high} + {total}" if high else total
        if op == "add":
            return self._let(f"tl.sum({whole}, 1, keep_dims=True).to({held})")
        return self._let(f"tl.reduce({whole}, 1, elementary.{op}, keep_dims=True)")

    def _access(self, name: str, index: Index, loops: frozenset[Loop], guards: Sequence[Guard] = ()) -> tuple[str, str]:
        """Whatever varies across a block is accessed by every thread for itself."""
        blocks, place = self._blocks, f"{name} + {self._index(index)}"
        if loops:
            width = 1 if loops <= {*blocks.down.loops} else blocks.width
            place = f"tl.broadcast_to({place}, ({blocks.height}, {width}))"
        running = [mask for loop, mask in self._masks.items() if mask and loop in loops]
        if not loops <= {*blocks.down.loops}:  # a limit makes that mask vary with the rows
            running += [mask for loop in blocks.down.loops[:1] if (mask := self._masks[loop])]
        return place, " & ".join(dict.fromkeys([*running, *map(self._holds, guards)]))

    def _made(self, expr: Expr) -> str:
        """A choice that is the same for a whole block is a branch, so that the other side costs nothing."""
        blocks = self._blocks
        if not isinstance(expr, Choice) or not (seam := seam_of(expr, blocks.across)) or seam % blocks.width:
            return super()._made(expr)
        name, known = f"chosen{len(self._lines)}", self._known
        for head, side in ((f"if left < {seam}:", expr.below), ("else:", expr.above)):
            self._line(head)
            self._indent, self._known = self._indent + 1, dict(known)
            self._line(f"{name} = tl.broadcast_to({self._value(side)}, ({blocks.height}, {blocks.width}))")
            self._indent, self._known = self._indent - 1, known
        return name

    def _number(self, number: int, kind: str) -> str:
        return f"tl.full((1, 1), {number}, {kind})"

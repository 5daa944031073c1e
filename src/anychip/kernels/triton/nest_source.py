"""A loop nest as the source of a Triton function. A value is a scalar, a column, or a whole block."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from anychip.core.dtypes import FLOATS
from anychip.core.shapes import Dim, parts
from anychip.core.sizes import ceil_div
from anychip.core.tolerances import SIXTEEN_BITS
from anychip.kernels.launch import MAX_EXTENT
from anychip.kernels.loops.indices import Atom, Division, Index, Lookup, Loop
from anychip.kernels.loops.nest import (
    COMBINING,
    Apply,
    Choice,
    Constant,
    Expr,
    Guard,
    Load,
    LoopNest,
    Position,
    Reduction,
    Span,
    Store,
    read_by,
)
from anychip.kernels.triton.nest_blocks import Blocks

_TYPES = {"bool": "int1", "u8": "uint8", "f16": "float16", "bf16": "bfloat16", "f32": "float32"}
_TYPES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "left": "<<", "right": ">>"}
_SYMBOLS |= {"quotient": "//", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FORMS = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _SYMBOLS.items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "floor", "ceil", "erf")},
    **{op: f"elementary.{op}({{0}}, {{narrow}})" for op in ("exp", "sigmoid")},
    **{op: f"elementary.{op}({{0}}, {{1}})" for op in ("maximum", "minimum")},
    **{op: f"activate({{0}}, '{op}', {{narrow}})" for op in ("relu", "gelu", "tanh")},
    "silu": "{0} * elementary.sigmoid({0}, {narrow})",
    "neg": "{0} * -1.0",  # Triton's own subtracts from zero, which loses the sign of a zero
    "div": "elementary.divide({0}, {1}, {narrow})",
    "sqrt": "tl.sqrt_rn({0})",
    "rsqrt": "1.0 / tl.sqrt_rn({0})",
    "log": "elementary.log({0}, False)",
    "log2": "elementary.log({0}, True)",
    "nearest": "elementary.nearest({0})",
    "where": "tl.where({0}, {1}, {2})",
    "round": "{0}.to({stored}).to(tl.float32)",
    "convert": "{0}.to({held})",
    "bitcast": "{0}.to({held}, bitcast=True)",
}
_CHAIN = 16  # additions between two carries


def _held(dtype: str) -> str:
    return f"tl.{_TYPES['f32' if dtype in FLOATS else dtype]}"


class Source:
    """The text of one kernel. `sizes` has the name of the argument for each dynamic size."""

    def __init__(self, nest: LoopNest, blocks: Blocks, sizes: Mapping[str, str]):
        self._nest, self._blocks, self._sizes = nest, blocks, sizes
        self._lines: list[str] = []
        self._indent, self._known = 1, dict[object, str]()
        self._masks: dict[Loop, str | None] = {}  # for each running loop, the lanes that are within it
        self._integer = "tl.int32" if _fits_32_bits(nest) else "tl.int64"

    def text(self, name: str) -> str:
        nest, blocks = self._nest, self._blocks
        for size in self._sizes.values():
            self._line(f"{size} = {size}.to(tl.int64)")
        self._line(f"program = tl.program_id(0).to({self._integer})")
        count = self._size(blocks.across.count)
        self._line(f"tiles = ({count} + {blocks.width - 1}) // {blocks.width}")
        self._enter(blocks.down, f"program // tiles * {blocks.height}", 0)
        if not nest.reductions:
            self._enter(
                blocks.across,
                f"program % tiles * {blocks.width}" if blocks.down.loops else f"program * {blocks.width}",
                1,
            )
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

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    def _let(self, text: str) -> str:
        self._line(f"v{len(self._lines)} = {text}")
        return f"v{len(self._lines) - 1}"

    def _size(self, dim: Dim) -> str:
        return self._index(Index.of(dim))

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
        span, held, op = reduction.span, _held(reduction.dtype), COMBINING[reduction.combiner]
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

    def _index(self, index: Index) -> str:
        terms = [
            " * ".join([*([self._atom(atom)] if atom else []), *map(self._sizes.__getitem__, names), str(factor)])
            for (atom, names), factor in index.terms.items()
        ]
        return f"({' + '.join(term.removesuffix(' * 1') for term in terms) or 0})"

    def _atom(self, atom: Atom) -> str:
        if atom not in self._known and isinstance(atom, Lookup):
            self._known[atom] = self._let(f"{self._value(atom.value)}.to({self._integer})")
        elif atom not in self._known:
            assert isinstance(atom, Division)
            divisor = self._size(atom.divisor)
            self._known[atom] = self._let(f"{self._index(atom.numerator)} {'%' if atom.remainder else '//'} {divisor}")
        return self._known[atom]

    def _holds(self, guard: Guard) -> str:
        if guard not in self._known:
            self._known[guard] = self._let(f"{self._tensor(guard[0])} {'>=' if guard[1] else '<'} 0")
        return self._known[guard]

    def _tensor(self, index: Index) -> str:
        return self._index(index) if index.number is None else f"tl.full((), {index.number}, {self._integer})"

    def _access(self, name: str, index: Index, loops: frozenset[Loop], guards: Sequence[Guard] = ()) -> tuple[str, str]:
        """The addresses and the mask. Whatever varies across a block is accessed by every thread for itself."""
        blocks, place = self._blocks, f"{name} + {self._index(index)}"
        if loops:
            width = 1 if loops <= {*blocks.down.loops} else blocks.width
            place = f"tl.broadcast_to({place}, ({blocks.height}, {width}))"
        running = [mask for loop, mask in self._masks.items() if mask and loop in loops]
        if not loops <= {*blocks.down.loops}:  # a limit makes that mask vary with the rows
            running += [mask for loop in blocks.down.loops[:1] if (mask := self._masks[loop])]
        return place, " & ".join(dict.fromkeys([*running, *map(self._holds, guards)]))

    def _value(self, expr: Expr) -> str:
        if expr not in self._known:
            self._known[expr] = self._let(self._made(expr))
        return self._known[expr]

    def _made(self, expr: Expr) -> str:
        held = _held(expr.dtype)
        if isinstance(expr, Constant):
            if expr.dtype not in FLOATS:
                return f"tl.full((1, 1), {int(expr.value)}, {held})"
            (bits,) = struct.unpack("i", struct.pack("f", expr.value))
            return f"tl.full((1, 1), {bits}, tl.int32).to(tl.float32, bitcast=True)  # {expr.value}"
        if isinstance(expr, Position):
            return f"{self._tensor(expr.index)}.to(tl.int64)"
        if isinstance(expr, Choice):
            return f"tl.where({self._holds((expr.index, False))}, {self._value(expr.below)}, {self._value(expr.above)})"
        if isinstance(expr, Load):
            place, mask = self._access(f"in{expr.buffer}", expr.index, expr.loops, expr.guards)
            loaded = f"tl.load({place}, {mask}, 0)" if mask else f"tl.load({place})"
            return f"{loaded} != 0" if expr.dtype == "bool" else f"{loaded}.to({held})"
        assert isinstance(expr, Apply), "a reduction is computed before anything reads it"
        arguments, narrow = [self._value(each) for each in expr.arguments], expr.dtype in SIXTEEN_BITS
        return _FORMS[expr.op].format(*arguments, narrow=narrow, held=held, stored=f"tl.{_TYPES[expr.dtype]}")

    def _store(self, store: Store) -> None:
        name, expr, loops = f"out{self._nest.stores.index(store)}", store.unrounded, store.index.loops
        value = f"{self._value(expr)}.to({name}.dtype.element_ty)"
        place, mask = self._access(name, store.index, loops)
        place = place if loops else f"tl.broadcast_to({place}, (1, 1))"
        self._line(f"tl.store({place}, {value}, {mask or None})")


def _fits_32_bits(nest: LoopNest) -> bool:
    """Whether every index and count is known to, with room for a block past the end."""
    counts = [Index.of(span.count) for span in (nest.rows, *nest.spans)]
    for index in (*counts, *nest.indices):
        terms = [Index([(term, abs(factor))]).bound(1).number for term, factor in index.terms.items()]
        if None in terms or math.fsum(term or 0 for term in terms) > MAX_EXTENT:
            return False
    return True

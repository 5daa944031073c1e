"""A loop nest's expressions as lines of Triton. Each is computed once."""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from anychip.core.dtypes import FLOATS
from anychip.core.shapes import Dim
from anychip.core.tolerances import SIXTEEN_BITS
from anychip.kernels.launch import MAX_EXTENT
from anychip.kernels.loops.indices import Atom, Division, Index, Lookup, Loop
from anychip.kernels.loops.nest import Apply, Choice, Constant, Expr, Guard, Load, LoopNest, Position, Store

TYPES = {"bool": "int1", "u8": "uint8", "f16": "float16", "bf16": "bfloat16", "f32": "float32"}
TYPES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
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


def held_as(dtype: str) -> str:
    return f"tl.{TYPES['f32' if dtype in FLOATS else dtype]}"


class Values(ABC):
    """The body of a function. `sizes` has the name of the argument for each dynamic size."""

    def __init__(self, nest: LoopNest, sizes: Mapping[str, str]):
        self._nest, self._sizes = nest, sizes
        self._lines: list[str] = []
        self._indent, self._known = 1, dict[object, str]()
        self._masks: dict[Loop, str | None] = {}  # for each running loop, the lanes that are within it
        self._integer = "tl.int32" if _fits_32_bits(nest) else "tl.int64"

    @abstractmethod
    def _access(self, name: str, index: Index, loops: frozenset[Loop], guards: Sequence[Guard] = ()) -> tuple[str, str]:
        """The addresses and the mask."""

    @abstractmethod
    def _number(self, number: int, kind: str) -> str: ...

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    def _let(self, text: str) -> str:
        self._line(f"v{len(self._lines)} = {text}")
        return f"v{len(self._lines) - 1}"

    def _size(self, dim: Dim) -> str:
        return self._index(Index.of(dim))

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
        return self._index(index) if index.number is None else f"tl.cast({index.number}, {self._integer})"

    def _value(self, expr: Expr) -> str:
        if expr not in self._known:
            self._known[expr] = self._let(self._made(expr))
        return self._known[expr]

    def _made(self, expr: Expr) -> str:
        held = held_as(expr.dtype)
        if isinstance(expr, Constant):
            if expr.dtype not in FLOATS:
                return self._number(int(expr.value), held)
            (bits,) = struct.unpack("i", struct.pack("f", expr.value))
            return f"{self._number(bits, 'tl.int32')}.to(tl.float32, bitcast=True)  # {expr.value}"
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
        return _FORMS[expr.op].format(*arguments, narrow=narrow, held=held, stored=f"tl.{TYPES[expr.dtype]}")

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

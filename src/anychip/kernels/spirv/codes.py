"""Read quantized weights, and the int8 codes of rounded inputs, as floats."""

import math
from collections.abc import Callable

from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory, Run
from anychip.kernels.dsl.values import Index, Type, Value, apply, at_most, where
from anychip.kernels.spirv.products import Line, Side
from anychip.weights.packing import MINIFLOATS, PER_WORD, Element, Packing


def numbers(word: Value, element: Element, zero: Value | float = 0.0, scale: Value | None = None) -> list[Value]:
    """The codes in a word, less `zero`, and perhaps times `scale`.

    They are put into a float's bits, which is faster than converting them.
    """
    bits = 32 // PER_WORD[element]
    if element in MINIFLOATS:
        found = [minifloat(word << 32 - bits - shift, element) for shift in range(0, 32, bits)]
        return found if scale is None else [value * scale for value in found]
    unsigned = word ^ sum(1 << shift for shift in range(bits - 1, 32, bits)) - 2**32
    place, offset, found = 23 - bits, zero + 1.5 * 2**bits, []
    for shift in range(0, 32, bits):
        moved = unsigned << place - shift if shift <= place else unsigned >> shift - place
        found.append((moved & (1 << bits) - 1 << place | 127 + bits << 23).cast("bitcast", "f32"))
    if scale is None:
        return [value - offset for value in found]
    lowest = -(scale * offset)
    return [apply("math.fma", value, scale, lowest) for value in found]


def minifloat(top: Value, element: Element) -> Value:
    """The value of a word's highest code. No step is subnormal, since a driver may read those as zero."""
    shift, mask, bias = MINIFLOATS[element]
    normal = (((top >> shift) & mask) + (127 - bias << 23)).cast("bitcast", "f32")
    size = at_most(normal, normal * 2 - 2.0 ** (1 - bias))
    return (size.cast("bitcast", "i32") | top & -(1 << 31)).cast("bitcast", "f32")


class PackedMatrix:
    """The buffers of a quantized weight. `alignment` is in words."""

    def __init__(self, f: Shader, packing: Packing, inputs: int, alignment: int = 1):
        self._f, self.packing, self._inputs = f, packing, inputs
        self.words = packing.padded(inputs) // packing.per_word  # in a row
        self.codes, self._scales = f.buffer("codes", "i32", alignment), f.buffer("scales", packing.scales)
        self._zeros = f.buffer("zeros", "i8") if packing.zeros else None

    def grid(self, row: Value, first: Value) -> Callable[[], tuple[Value, Value | float]]:
        """Load the scale and the zero of a row at input `first`. The function gives them."""
        packing = self.packing
        group = at_most(first, self._inputs - 1) // packing.group if packing.group else 0
        scale = self._scales.load(place := row * packing.groups(self._inputs) + group)
        zero = self._zeros.load(place) if self._zeros else None
        return lambda: (scale, 0.0 if zero is None else zero.cast("extsi", "i32").cast("sitofp", "f32"))

    def side(self, lines: int, width: int, dtype: str) -> Side:
        """The weight of a layer in `dtype`, with `lines` rows for each batch item.

        A scale for a whole row is left to `scaled`, so that the codes are exact in 16 bits. The other side has the
        zeros past the depth.
        """

        def line(item: Value, number: Value) -> Line:
            row, element = item * lines + at_most(number, lines - 1), self.packing.element

            def run(first: Value) -> Run:
                words = _words(self.codes, row, self.words, first, self.packing.per_word, width)
                grid = self.grid(row, first) if self.packing.group or self._zeros else lambda: (None, 0.0)

                def fours() -> list[Value]:
                    scale, zero = grid()
                    scale = scale if self.packing.group else None
                    return _fours(self._f, [x for word in words() for x in numbers(word, element, zero, scale)], width)

                is_quick = self.packing.group and dtype == "bf16"
                return Run(fours, (lambda: _in_bf16(self._f, fours(), grid()[0])) if is_quick else None)

            return run

        return Side(line)

    def scaled(self, offset: Index, column: Value, count: int, sums: list[Value]) -> list[Value]:
        """A run of sums of `side`, from `column` of the `count` rows at `offset`, with what that has left out."""
        if self.packing.group:
            return sums
        return list(map(Value.__mul__, sums, self._scales.run(offset, column, count, 4 * len(sums)).fours()))


def rounded_inputs(f: Shader, codes: Memory, rows: Index, inputs: int, width: int) -> Side:
    """The codes that a `Rounding` made, without their rows' scales. `inputs` fill whole words."""

    def line(_: Value, number: Value) -> Line:
        row = at_most(number, rows - 1)

        def run(first: Value) -> Run:
            words = _words(codes, row, inputs // 4, first, 4, width)

            def fours() -> list[Value]:
                inside = [where(first + 4 * n < inputs, word, 0) for n, word in enumerate(words())]
                return _fours(f, [value for word in inside for value in numbers(word, "int8")], width)

            return Run(fours)

        return run

    return Side(line)


def _words(
    codes: Memory, row: Value, length: int, first: Value, per_word: int, width: int
) -> Callable[[], list[Value]]:
    """Load the words of a run. The function gives them, with the run's first code lowest."""
    places = (at_most(first // per_word + n, length - 1) for n in range(width // per_word or 1))
    words = [codes.load(row * length + place) for place in places]
    if width >= per_word:
        return lambda: words
    return lambda: [where((first % per_word).equals(0), words[0], words[0] >> 16)]


def _in_bf16(f: Shader, fours: list[Value], scale: Value | None) -> Value:
    """Dequantized weights as words. Ties round away from zero, and only a scale that is not finite makes NaNs."""
    assert scale is not None
    bits = [part.cast("bitcast", "i32") + 0x8000 for four in fours for part in f.parts(four)]
    nans = where(abs(scale) < math.inf, f.constant(0, Type("i32")), 0x7FC07FC0)
    return f.vector([low >> 16 | high & -0x10000 | nans for low, high in zip(bits[::2], bits[1::2], strict=True)])


def _fours(f: Shader, values: list[Value], width: int) -> list[Value]:
    return [f.vector(values[n : n + 4]) for n in range(0, width, 4)]

"""Products and lookups on quantized weights. Codes are unpacked inside the loop that uses them, and so stay packed.

Each result is in f32.
"""

from anychip.core.shapes import TensorType, product
from anychip.lowering.ir import tensors
from anychip.lowering.ir.generics import Generic
from anychip.lowering.ir.graph import Value
from anychip.lowering.ir.rewriter import Builder
from anychip.ops.convolution import SlidingWindow
from anychip.ops.dequantize import QuantizedWeight
from anychip.weights.packing import MINIFLOATS


def linear(b: Builder, x: Value, weight: QuantizedWeight) -> Value:
    codes, per_word = weight.parts["codes"], weight.packing.per_word
    rows, g = tensors.view(b, x, product(x.shape[:-1]), x.shape[-1]), Generic(b, ["row", "output"], ["word"])
    inputs = {"codes": (codes, "output, word")}
    inputs |= {f"x{n}": (rows, f"row, word * {per_word} + {n}") for n in range(per_word)}
    y = g.finish("packed_product", inputs, TensorType((rows.shape[0], codes.shape[0]), "f32"), _dot(g, weight, x.dtype))
    return _scaled(b, tensors.view(b, y, *x.shape[:-1], codes.shape[0]), weight)


def convolution(b: Builder, x: Value, weight: QuantizedWeight, sliding: SlidingWindow, result: TensorType) -> Value:
    codes, per_word = weight.parts["codes"], weight.packing.per_word
    g = Generic(b, ["image", "output", "line", "column"], ["down", "across", "word"])
    if any(sliding.before + sliding.after):
        x = tensors.pad(b, x, list(zip(sliding.before, sliding.after, strict=True)), 0.0)
    codes = tensors.view(b, codes, codes.shape[0], *sliding.taps, codes.shape[1] // product(sliding.taps))
    steps = zip(("line", "column"), sliding.stride, ("down", "across"), sliding.dilation, strict=True)
    pixel = ", ".join(f"{place} * {stride} + {tap} * {dilation}" for place, stride, tap, dilation in steps)
    inputs = {"codes": (codes, "output, down, across, word")}
    inputs |= {f"x{n}": (x, f"image, word * {per_word} + {n}, {pixel}") for n in range(per_word)}
    return _scaled(b, g.finish("packed_convolution", inputs, result.of("f32"), _dot(g, weight, x.dtype)), weight, 1, 1)


def embedding(b: Builder, ids: Value, weight: QuantizedWeight, result: TensorType) -> Value:
    per_word = weight.packing.per_word
    axes = [f"d{axis}" for axis in range(ids.rank)]
    g = Generic(b, [*axes, "column"])
    row, word = g.cast("index_cast", "%id", ids.dtype, "index"), g.apply("divui", "index", "%column", per_word)
    position = g.cast("index_cast", g.apply("remui", "index", "%column", per_word), "index", "i32")
    (value,) = _on_grid(g, weight, [_number(g, weight, g.read(weight.parts["codes"], row, word), position)], row, word)
    if not weight.packing.group:
        value = g.apply("mulf", "f32", value, g.extract(weight.parts["scales"], row))
    return g.finish("packed_gather", {"id": (ids, ", ".join(axes))}, result.of("f32"), value)


def _scaled(b: Builder, sums: Value, weight: QuantizedWeight, *later_axes: int) -> Value:
    """Scale the sums. A weight without groups has one scale for each output, which multiplies the whole sum."""
    if weight.packing.group:
        return sums
    scales = tensors.cast(b, weight.parts["scales"], "f32")
    return tensors.elementwise(b, "mul.Tensor", sums, tensors.view(b, scales, *scales.shape, *later_axes))


def _number(g: Generic, weight: QuantizedWeight, word: str, position: str | int) -> str:
    """The value of the code at `position` in `word`."""
    bits = 32 // weight.packing.per_word
    top = g.apply("shli", "i32", word, g.apply("subi", "i32", 32 - bits, g.apply("muli", "i32", position, bits)))
    if weight.packing.element not in MINIFLOATS:
        return g.cast("sitofp", g.apply("shrsi", "i32", top, 32 - bits), "i32", "f32")
    # Read as a normal number, a subnormal code is too large. No subnormal f32 is made: a GPU may flush them to zero.
    shift, mask, bias = MINIFLOATS[weight.packing.element]
    exponent = g.apply(
        "addi", "i32", g.apply("andi", "i32", g.apply("shrui", "i32", top, shift), mask), 127 - bias << 23
    )
    normal = g.cast("bitcast", exponent, "i32", "f32")
    small = g.apply("subf", "f32", g.apply("addf", "f32", normal, normal), 2.0 ** (1 - bias))
    size = g.select(g.apply("cmpf olt,", "f32", small, normal), "f32", small, normal)
    return g.select(g.apply("cmpi slt,", "i32", top, 0), "f32", g.apply("negf", "f32", size), size)


def _on_grid(g: Generic, weight: QuantizedWeight, numbers: list[str], row: str, word: str) -> list[str]:
    """Grouped codes' values. `word` is its place in the row."""
    packing, parts = weight.packing, weight.parts
    if not packing.group:
        return numbers
    group = g.apply("divui", "index", word, packing.group // packing.per_word)
    if packing.zeros:
        zero = g.cast("sitofp", g.read(parts["zeros"], row, group), "i8", "f32")
        numbers = [g.apply("subf", "f32", number, zero) for number in numbers]
    scale = g.cast("extf", g.read(parts["scales"], row, group), packing.scales, "f32")
    return [g.apply("mulf", "f32", number, scale) for number in numbers]


def _dot(g: Generic, weight: QuantizedWeight, dtype: str) -> str:
    """The codes of `%codes`, which is word `%word` of row `%output`, times the inputs `%x0`, `%x1` and so on."""
    numbers = [_number(g, weight, "%codes", position) for position in range(weight.packing.per_word)]
    values = enumerate(_on_grid(g, weight, numbers, "%output", "%word"))
    total, *others = (g.apply("mulf", "f32", g.cast("extf", f"%x{n}", dtype, "f32"), value) for n, value in values)
    for other in others:
        total = g.apply("addf", "f32", total, other)
    return total

"""The quantized ops that no kernel took. Codes are unpacked inside the loop that uses them, and so stay packed."""

from anychip.core.shapes import TensorType, product
from anychip.lowering.ir import tensors
from anychip.lowering.ir.generics import Generic
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, rewrites
from anychip.lowering.ir.sliding import Sliding
from anychip.lowering.ir.tensors import elementwise
from anychip.lowering.passes.legalize.expand_fused_ops import finish_layer
from anychip.lowering.passes.precision.quantize_weights import READERS
from anychip.lowering.quantized import ROUND, Quantized
from anychip.weights.packing import LARGEST, LEAST_PEAK


@rewrites(*READERS, ROUND)
def expand_quantized_ops(op: Op, b: Builder) -> Value | None:
    if op.name == ROUND:
        return tensors.cast(b, _round(op, b), op.result.dtype)
    weight = Quantized.of(op.operands[READERS[op.name]])
    if weight is None:
        return None
    if op.name == "aten.embedding":
        return tensors.cast(b, _embedding(op, b, weight), op.result.dtype)
    x, _, bias, residual = op.args
    y = (_linear if op.name == "anychip.linear" else _convolution)(op, b, x, weight)

    def by_output(vector: Value) -> Value:
        wide = tensors.cast(b, vector, "f32")
        return wide if op.name == "anychip.linear" else tensors.view(b, wide, *vector.shape, 1, 1)

    y = y if weight.packing.group else elementwise(b, "mul.Tensor", y, by_output(weight.parts["scales"]))
    y = y if bias is None else tensors.add(b, y, by_output(bias))
    return tensors.cast(b, finish_layer(op, b, y, residual and tensors.cast(b, residual, "f32")), op.result.dtype)


def _number(g: Generic, weight: Quantized, word: str, position: str | int) -> str:
    """Of the code at `position` in `word`."""
    bits = 32 // weight.packing.per_word
    top = g.apply("shli", "i32", word, g.apply("subi", "i32", 32 - bits, g.apply("muli", "i32", position, bits)))
    if weight.packing.element != "fp8":
        return g.cast("sitofp", g.apply("shrsi", "i32", top, 32 - bits), "i32", "f32")
    # Read as a normal number, a subnormal code is too large. No subnormal f32 is made: a GPU may flush them to zero.
    exponent = g.apply("addi", "i32", g.apply("andi", "i32", g.apply("shrui", "i32", top, 4), 0x7F << 20), 120 << 23)
    normal = g.cast("bitcast", exponent, "i32", "f32")
    small = g.apply("subf", "f32", g.apply("addf", "f32", normal, normal), 2.0**-6)
    size = g.select(g.apply("cmpf olt,", "f32", small, normal), "f32", small, normal)
    return g.select(g.apply("cmpi slt,", "i32", top, 0), "f32", g.apply("negf", "f32", size), size)


def _on_grid(g: Generic, weight: Quantized, numbers: list[str], row: str, word: str) -> list[str]:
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


def _embedding(op: Op, b: Builder, weight: Quantized) -> Value:
    ids, per_word = op.operands[1], weight.packing.per_word
    axes = [f"d{axis}" for axis in range(ids.rank)]
    g = Generic(b, [*axes, "column"])
    row, word = g.cast("index_cast", "%id", ids.dtype, "index"), g.apply("divui", "index", "%column", per_word)
    position = g.cast("index_cast", g.apply("remui", "index", "%column", per_word), "index", "i32")
    (value,) = _on_grid(g, weight, [_number(g, weight, g.read(weight.parts["codes"], row, word), position)], row, word)
    if not weight.packing.group:
        value = g.apply("mulf", "f32", value, g.extract(weight.parts["scales"], row))
    return g.finish("packed_gather", {"id": (ids, ", ".join(axes))}, op.result.type.of("f32"), value)


def _dot(g: Generic, weight: Quantized, dtype: str) -> str:
    """The codes of `%codes`, which is word `%word` of row `%output`, times the inputs `%x0`, `%x1` and so on."""
    numbers = [_number(g, weight, "%codes", position) for position in range(weight.packing.per_word)]
    values = enumerate(_on_grid(g, weight, numbers, "%output", "%word"))
    total, *others = (g.apply("mulf", "f32", g.cast("extf", f"%x{n}", dtype, "f32"), value) for n, value in values)
    for other in others:
        total = g.apply("addf", "f32", total, other)
    return total


def _linear(op: Op, b: Builder, x: Value, weight: Quantized) -> Value:
    codes, per_word = weight.parts["codes"], weight.packing.per_word
    rows, g = tensors.view(b, x, product(x.shape[:-1]), x.shape[-1]), Generic(b, ["row", "output"], ["word"])
    inputs = {"codes": (codes, "output, word")}
    inputs |= {f"x{n}": (rows, f"row, word * {per_word} + {n}") for n in range(per_word)}
    y = g.finish("packed_product", inputs, TensorType((rows.shape[0], codes.shape[0]), "f32"), _dot(g, weight, x.dtype))
    return tensors.view(b, y, *x.shape[:-1], codes.shape[0])


def _convolution(op: Op, b: Builder, x: Value, weight: Quantized) -> Value:
    sliding, per_word, (outputs, channels, *taps) = Sliding.of(op), weight.packing.per_word, op.operands[1].shape
    assert isinstance(channels, int)
    g, padded = Generic(b, ["image", "output", "line", "column"], ["down", "across", "word"]), sliding.padded(b, x, 0.0)
    codes = tensors.view(b, weight.parts["codes"], outputs, *taps, channels // per_word)
    steps = zip(("line", "column"), sliding.stride, ("down", "across"), sliding.dilation, strict=True)
    pixel = ", ".join(f"{place} * {stride} + {tap} * {dilation}" for place, stride, tap, dilation in steps)
    inputs = {"codes": (codes, "output, down, across, word")}
    inputs |= {f"x{n}": (padded, f"image, word * {per_word} + {n}, {pixel}") for n in range(per_word)}
    return g.finish("packed_convolution", inputs, op.result.type.of("f32"), _dot(g, weight, x.dtype))


def _round(op: Op, b: Builder) -> Value:
    (x, multipliers), over, element = op.args, op.attribute("over"), op.attribute("element")
    x, axes = tensors.cast(b, x, "f32"), {"row": [x.rank - 1], "pixel": [1], "image": [1, 2, 3]}[over]
    if multipliers is not None:
        x = elementwise(
            b, "mul.Tensor", x, multipliers if over == "row" else tensors.view(b, multipliers, x.shape[1], 1, 1)
        )
    kept = x.type.shaped(*(1 if axis in axes else size for axis, size in enumerate(x.shape)))
    peak = b.aten("amax", elementwise(b, "abs", x), axes, True, result=kept)
    scale = elementwise(b, "div.Scalar", _at_least(b, peak, LEAST_PEAK), LARGEST[element])
    if element == "fp8":  # its step is an eighth of the power of two below the number
        bits = _bitcast(b, elementwise(b, "div.Tensor", x, scale), "i32")
        power = elementwise(b, "bitwise_and.Tensor", bits, tensors.full(b, TensorType((), "i32"), 0xFF << 23))
        power = _at_least(b, _bitcast(b, power, "f32"), 2.0**-6)
        scale = elementwise(b, "mul.Tensor", elementwise(b, "mul.Scalar", power, 0.125), scale)
    return elementwise(b, "mul.Tensor", elementwise(b, "round", elementwise(b, "div.Tensor", x, scale)), scale)


def _bitcast(b: Builder, x: Value, dtype: str) -> Value:
    return elementwise(b, "view.dtype", x, tensors.SCALAR_TYPES[dtype], dtype=dtype)


def _at_least(b: Builder, x: Value, floor: float) -> Value:
    return tensors.where(b, elementwise(b, "lt.Scalar", x, floor, dtype="bool"), floor, x, "f32")

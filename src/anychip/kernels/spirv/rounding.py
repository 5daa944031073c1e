"""Round each row of a layer's inputs to int8, four codes to a word, with a workgroup for each row."""

from collections.abc import Iterator

from anychip.core.sizes import power_of_two
from anychip.core.target import Spirv
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Type, Value, at_least, intrinsic
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.registry import register
from anychip.kernels.sites import Rounding
from anychip.weights.packing import LARGEST, MIN_PEAK

_THREADS = 128


@register(Rounding, "spirv", supports=[FLOATS, "element=int8", "multipliers"])
def rounding(site: Rounding, family: Spirv) -> Launch | Declined:
    if not family.integer_dot or site.width % 4:
        return Declined("it has no int8 dot products, or a row does not fill whole words")
    words = site.width // 4
    f = Shader(site.sizes, min(max(power_of_two(words), family.subgroup), _THREADS), family.subgroup)
    x, multipliers = f.buffer("x", site.dtype, 4), f.buffer("multipliers", "f32", 4) if site.multipliers else None
    scales, codes = f.buffer("scales", "f32"), f.buffer("codes", "i32")

    with f.workgroup(f.size("images") * f.size("rows")) as row:

        def read(carry: list[Value]) -> Iterator[tuple[Value, list[Value]]]:
            for word in f.range(f.thread, words, f.threads, carry):
                four = x.load(place := row * words + word)
                yield place, f.parts(four * multipliers.load(word) if multipliers else four)

        peak = [f.constant(0, Type("i32"))]  # as bits, among which NaN is on top
        for _, values in read(peak):
            for value in values:
                peak[0] = at_least(peak[0], value.cast("bitcast", "i32") & 0x7FFFFFFF)
        scale = at_least(f.fold(peak[0], at_least, f.threads).cast("bitcast", "f32"), MIN_PEAK) / LARGEST["int8"]
        with f.when(f.thread.equals(0)):
            scales.store(row, scale)
        for place, values in read([]):
            a, b, c, d = (intrinsic("roundeven", value / scale).cast("fptosi", "i32") & 0xFF for value in values)
            codes.store(place, a | b << 8 | c << 16 | d << 24)

    return f.finish(
        "rounding",
        "a workgroup for each row",
        lambda n: n["images"] * n["rows"],
        2 * (words // f.threads + 2),
        lambda n: n["images"] * n["rows"] * site.width,
    )

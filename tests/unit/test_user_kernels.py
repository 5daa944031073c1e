"""Users' kernels in the DSL: what a file keeps of them, and how mistakes are reported."""

import msgspec
import pytest

import anychip
from anychip.core.shapes import Product, TensorType
from anychip.extend import Declined, Function, Shader, ceil_div, kernel
from anychip.kernels.sites import Call
from anychip.lowering.custom.customization import Customization
from anychip.lowering.custom.user_kernels import UserKernels
from anychip.support import codec
from anychip.targets import TARGETS

CPU, VULKAN = TARGETS["cpu:x86-64-v3"], TARGETS["vulkan"]
X = TensorType((Product(3, ("batch",)), 8), "f32")
SITE = Call("mine::copy", {"x": X}, (X,), {})


def copying(tasks=lambda sizes: (ceil_div(sizes["rows"], 2) * sizes["width"], 1), read="x", results=1):
    @kernel("vector", supports=["dtype=f32"])
    def copy(site, unit):
        f = Function(unit, dict(zip(("rows", "width"), site.inputs["x"].shape, strict=True)))
        x = f.input(read, "f32")
        for out in [f.result("f32") for _ in range(results)]:
            out.store(0, x[0])
        return f.launch("my copy", "", tasks)

    return copy


@kernel("spirv", supports=["dtype=f32"])
def shader(site, _):
    f = Shader({"rows": site.inputs["x"].shape[0]}, 64)
    x, out = f.buffer("x", "f32"), f.buffer("out", "f32")
    with f.workgroup(f.size("rows")) as row:
        out.store(row, x.load(row))
    return f.finish("copy", "", lambda sizes: sizes["rows"], 5)


@pytest.mark.parametrize(("target", "grid"), [(CPU, (8, 1200, 1)), (VULKAN, (256, 2, 1))], ids=["vector", "spirv"])
def test_a_kernel_is_kept_without_its_python(target, grid):
    given = UserKernels({SITE.name: (copying(), shader)})
    first = given.offer(SITE, target)
    section = codec.parse(codec.encode(Customization(kernels=given.compiled)))
    kept = UserKernels(compiled=msgspec.convert(section, Customization).kernels)
    again = kept.offer(SITE, target)
    assert (again.name, again.code, again.sizes, again.dims["rows"]) == (
        first.name,
        first.code,
        first.sizes,
        X.shape[0],
    )
    assert again.grid({"rows": 300, "width": 8}) == grid
    assert kept.offer(SITE, TARGETS["metal"]) == Declined("its kernel was not given")
    assert kept.offer(SITE, target.as_plain()) == Declined("built on the plain path")


def test_a_call_with_an_unlisted_feature_is_declined():
    given, half = UserKernels({SITE.name: (copying(),)}), X.of("f16")
    for site, reason in [
        (Call(SITE.name, {"x": half}, (X,), {}), "the vector kernel does not support dtype=f16"),
        (Call(SITE.name, {"x": X}, (X,), {"scale": 2}, ("scale",)), "the vector kernel does not support scale"),
    ]:
        assert given.offer(site, CPU) == Declined(reason)
    assert given.offer(SITE, VULKAN) == Declined("it has no spirv kernel")


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (copying(read="y"), "reads 'y', which is not one of the op's tensors"),
        (copying(results=2), "writes 2 of the op's 1 results"),
        (copying(tasks=lambda sizes: (min(sizes["rows"], 9), 1)), "cannot be compared"),
        (copying(tasks=lambda sizes: (sizes["rows"],)), "too many or too few"),
        (kernel("vector", supports=["dtype=f32"])(lambda site, unit: None), "returns a NoneType"),
        (kernel("vector", supports=["dtype=f32"])(lambda site, unit: 1 / 0), "mine::copy on cpu.* ZeroDivisionError"),
    ],
)
def test_mistakes_are_named(faulty, message):
    with pytest.raises(anychip.CompileError, match=message):
        UserKernels({SITE.name: (faulty,)}).offer(SITE, CPU)

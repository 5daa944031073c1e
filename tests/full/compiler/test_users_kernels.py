"""Users' kernels of every family, with two results: they run, and a rebuild keeps them."""

from pathlib import Path

import pytest
import torch
from helpers.harness import CPU, Lambda, assert_same, dynamic

import anychip
from anychip import extend
from anychip.extend import Function, Operator, Shader, kernel, product
from anychip.support.scripts import running

EXAMPLE = Path(__file__).parents[3] / "examples/add_rms_norm/op.py"
KERNELS = {
    CPU: "vector.add_rms_norm",
    "vulkan": "shader.add_rms_norm",
    "cuda:sm_90": "triton.add_rms_norm",
    "rocm:gfx942": "triton.add_rms_norm",
}


def chosen(artifact, target):
    return [site.kernel for site in artifact.main.module(target).sites if "::" in site.op]


def test_the_example_runs_and_is_rebuilt_without_its_python(vulkan, tmp_path):
    with running(EXAMPLE, "the example") as script:
        module, *inputs = script.model()
    options = {"targets": list(KERNELS), "dtype": "bf16", "strict": True}
    anychip.compile(module, *inputs, extensions=script.EXTENSIONS, **options).save(path := tmp_path / "norm.anychip")
    first, rebuilt = anychip.Artifact.open(path), anychip.compile(path, targets=list(KERNELS), strict=True)
    for target, name in KERNELS.items():
        assert chosen(first, target) == chosen(rebuilt, target) == [name]
        assert rebuilt.code(rebuilt.main, target).tobytes() == first.code(first.main, target).tobytes()
    for device in ("cpu", "vulkan"):
        model = anychip.load(rebuilt, device)
        for x in (torch.randn(1, 100), torch.randn(300, 100)):
            for ours, theirs in zip(model(x), module(x), strict=True):
                assert (ours.float() - theirs).norm() < 0.01 * theirs.norm()  # bf16 has 8 bits


def curves(x):
    return extend.exp(x) + extend.tanh(x) * extend.erf(x) + extend.log(extend.sqrt(abs(x) + 1))


@kernel("vector", supports=["dtype=f32"])
def on_cpu(site, unit):
    f = Function(unit, {"zero": product(site.inputs["result"].shape)})
    x, vectors, scalars = f.input("result", "f32"), f.result("f32"), f.result("f32")
    with f.task():
        for first, mask in f.vectors(f.size("zero")):
            vectors.store(first, curves(x.load(first, mask)), mask)
        for place in f.range(0, f.size("zero")):
            scalars.store(place, -curves(x[place]))
    return f.launch("curves", "", lambda _: (1, 1))


@kernel("spirv", supports=["dtype=f32"])
def in_shader(site, _):
    f = Shader({"zero": product(site.inputs["result"].shape)}, 1)
    x, first, second = (f.buffer(name, "f32") for name in ("result", "first", "second"))
    with f.workgroup(f.size("zero")) as place:
        first.store(place, value := curves(x.load(place)))
        second.store(place, -value)
    return f.finish("curves", "", lambda sizes: sizes["zero"], 1, results=2)


def test_the_functions_of_the_dsl_and_names_that_it_uses_itself(vulkan):
    def definition(result: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y = result.exp() + result.tanh() * result.erf() + (result.abs() + 1).sqrt().log()
        return y, -y

    op, x = Operator("test::curves", definition, kernels=[on_cpu, in_shader]), torch.linspace(-12, 3, 77)
    built = anychip.compile(Lambda(op), (x,), None, dynamic((0,)), [CPU, "vulkan"], extensions=[op], strict=True)
    assert (chosen(built, CPU), chosen(built, "vulkan")) == (["curves"], ["shader.curves"])
    for device in ("cpu", "vulkan"):
        assert_same(anychip.load(built, device)(x), definition(x))


def test_a_wrong_kernel_is_caught_where_the_models_tolerance_would_hide_it():
    def definition(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @kernel("vector", supports=["dtype=bf16"])
    def triples(site, unit):
        f = Function(unit, {"count": product(site.inputs["x"].shape)})
        x, out = f.input("x", "bf16"), f.result("bf16")
        with f.task():
            for first, mask in f.vectors(f.size("count")):
                out.store(first, x.load(first, mask) * 3.0, mask)
        return f.launch("triples", "", lambda _: (1, 1))

    double = Operator("users::double", definition, kernels=[triples])
    model, options = Lambda(lambda x: x + double(x) / 100), {"targets": CPU, "dtype": "bf16", "strict": True}
    with pytest.raises(anychip.MismatchError, match=r"(?s)relative error 0\.5.*Check the kernel for users::double"):
        anychip.compile(model, torch.randn(5, 64), extensions=[double], **options)

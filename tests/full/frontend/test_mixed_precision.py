"""Under `dtype=`, what 16 bits would ruin stays in f32, and the rest does not."""

import onnx
import pytest
import torch
from cases.mixed_precision import LONG, assert_close, extreme_constants, partly_wide, positions
from helpers.harness import CPU, Lambda, kernels
from torch import nn
from torch.nn import functional

import anychip


def compiled(case, dtype):
    return anychip.compile(case.module, case.args, None, case.dynamic_shapes, CPU, dtype=dtype, strict=True)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_positions_and_timesteps_stay_wide(dtype):
    artifact = compiled(case := positions(), dtype)
    program, model = artifact.main.program, anychip.load(artifact)
    assert [spec.dtype for spec in program.signature.inputs] == [dtype, "i64", "f32"]
    assert {spec.dtype for spec in program.signature.outputs} == {program.weights["layer.weight"].dtype} == {dtype}
    for args in case.other_args:
        assert_close(model(*args), case.module(*args), dtype)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_constants_beyond_the_type_keep_their_meaning(dtype):
    model, (args,) = anychip.load(compiled(case := extreme_constants(), dtype)), case.other_args
    assert_close(model(*args), case.module(*args), dtype)


def test_a_wide_input_that_overflows_on_its_way_to_a_layer_is_an_error():
    module = Lambda(lambda x, layer: layer(x).tanh() + x.sin(), layer=nn.Linear(8, 8))
    model = anychip.load(anychip.compile(module, torch.randn(2, 8), targets=CPU, dtype="f16", strict=True))
    with pytest.raises(anychip.InputError, match="too large for f16"):
        model(torch.full((2, 8), 1e5))


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_types_epsilon_stays_that_of_f32(dtype):
    def unit(x):
        return {"y": x / (x.abs().amax(-1, keepdim=True) + torch.finfo(x.dtype).eps)}

    model = anychip.load(anychip.compile(Lambda(unit), torch.randn(2, 8) * 100, targets=CPU, dtype=dtype))
    assert_close(model(small := torch.randn(2, 8) / 1000), unit(small), dtype)


def test_the_kernels_still_take_what_is_partly_wide():
    case = partly_wide()
    found = {dtype: compiled(case, dtype) for dtype in ("f32", "f16")}
    assert kernels(found["f16"]) == kernels(found["f32"]) == ["vector.norm", "vector.rotary", "vector.flash_attention"]
    assert_close(anychip.load(found["f16"])(*case.args), case.module(*case.args), "f16")


GRAPH = """<ir_version: 9, opset_import: ["": 17]>
g (float[length, 2] x) => (float[length, 2] turned, float[length, 2] unit, float[length, 2] scaled)
<int64 zero = {0}, int64 one = {1}, int64[1] last = {1}, float[2] speeds = {0.987, 0.31623},
 float least = {1e-12}, float million = {1e6}, float thousand = {1e3}> {
    sizes = Shape(x)
    count = Gather(sizes, zero)
    whole = Range(zero, count, one)
    real = Cast<to = 1>(whole)
    column = Unsqueeze(real, last)
    angles = Mul(column, speeds)
    cosines = Cos(angles)
    turned = Mul(x, cosines)
    norms = ReduceL2<axes = [-1]>(x)
    safe = Clip(norms, least)
    unit = Div(x, safe)
    large = Mul(x, thousand)
    scaled = Div(large, million)
}"""


def test_onnx(tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH), path := tmp_path / "g.onnx")
    model, x = anychip.load(anychip.compile(path, targets=CPU, dtype="f16", strict=True)), torch.randn(LONG, 2)
    x[0] = 0
    angles = torch.arange(LONG)[:, None] * torch.tensor([0.987, 0.31623])
    assert_close(model(x), {"turned": x * angles.cos(), "unit": functional.normalize(x), "scaled": x / 1000}, "f16")

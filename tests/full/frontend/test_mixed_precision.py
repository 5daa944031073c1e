"""Under `dtype=`, what 16 bits would ruin stays in f32, and the rest does not."""

import onnx
import pytest
import torch
from helpers.harness import CPU, DYNAMIC, Lambda, dynamic, kernels
from torch import nn
from torch.nn import functional

import anychip
from anychip.core.tolerances import TOLERANCES, difference

LONG = 4099


def assert_close(found, expected, dtype):
    errors = {name: difference(found[name].float().numpy(), y.detach().float().numpy()) for name, y in expected.items()}
    assert not {name: str(error) for name, error in errors.items() if not error.within(TOLERANCES[dtype])}


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        speeds = 0.3 ** torch.arange(8.0) * 0.987
        self.register_buffer("speeds", speeds)
        self.register_buffer("angles", torch.outer(torch.arange(float(LONG)), speeds), persistent=False)
        self.register_buffer("alphas", torch.linspace(0.9999, 0.99, 1000))
        self.register_buffer("clock", torch.tensor(3000.0))
        self.learned, self.layer, self.time = nn.Parameter(speeds.clone()), nn.Linear(8, 8), nn.Linear(1, 8)

    def forward(self, x, steps, times):
        length = x.shape[0]
        counted, whole = torch.arange(length, dtype=x.dtype)[:, None], torch.arange(length)[:, None]
        self.clock += 1
        scores = self.layer(x)[:, 0] + 0.5 * counted[:, 0]
        return {
            "buffer": x * (counted * self.speeds).cos(),
            "f32 into a layer": self.layer(x * (whole.float() @ self.speeds[None].float()).sin()),
            "parameter": x * (whole * self.learned).cos(),
            "literal": x * (counted * x.new_tensor([0.987, 0.123] * 4)).cos(),
            "table": x * self.angles[:length].cos(),
            "phase": (counted * self.speeds + self.layer(x)).sin(),
            "distance": x * (length - 1 - counted).clamp(max=5),
            "bias": scores.softmax(0),
            "schedule": (1 - self.alphas[steps]).sqrt(),
            "clock": (self.clock * self.speeds).sin(),
            "timestep": self.layer((times[:, None] * self.speeds).sin()),
            "learned timestep": self.time(times[:, None]).sin(),
            "interval": times[1:] - times[:-1],
            "index": self.alphas[times.long() % 1000] * (times % 2),
        }


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_positions_and_timesteps_stay_wide(dtype):
    module, rest = Positions(), (torch.tensor([0, 1, 7]), torch.tensor([2999.5, 3001, 3003.25]))
    axes = ({0: DYNAMIC}, None, None)
    artifact = anychip.compile(module, (torch.randn(5, 8), *rest), None, axes, CPU, dtype=dtype, strict=True)
    program, model = artifact.main.program, anychip.load(artifact)
    assert [spec.dtype for spec in program.signature.inputs] == [dtype, "i64", "f32"]
    assert {spec.dtype for spec in program.signature.outputs} == {program.weights["layer.weight"].dtype} == {dtype}
    for x in torch.randn(2, LONG, 8):
        assert_close(model(x, *rest), module(x, *rest), dtype)


def guarded(x, keep, least):
    scores, centered = x @ x.T, x - x.mean(-1, keepdim=True)
    share = (x * 30).sigmoid().clamp(1e-7, 1 - 1e-4)
    return {
        "normalize": functional.normalize(x),
        "sum": x / (x.abs().sum(-1, keepdim=True) + 1e-9),
        "tensor": x / torch.maximum(x.norm(dim=-1, keepdim=True), least),
        "inverse": centered * (centered.square().mean(-1, keepdim=True) + 1e-12).rsqrt(),
        "log": (x.relu() + 1e-10).log(),
        "near one": (1 - share).log().amin(),
        "mean": (x * keep[:, :1]) / keep[:, :1].to(x.dtype).clamp(min=1e-9),
        "fill": scores.masked_fill(~keep, -1e9).softmax(-1) @ x,
        "added": (scores + (1 - keep.to(x.dtype)) * -1e9).softmax(-1),
        "lowest": scores.masked_fill(~keep, torch.finfo(torch.float32).min).softmax(-1),
        "logits": scores.masked_fill(~keep, -1e9),
        "bound": x.clamp(max=1e9),
    }


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_constants_beyond_the_type_keep_their_meaning(dtype):
    module, x = Lambda(guarded, least=torch.tensor(1e-12)), torch.randn(4, 8).bfloat16().float() / 2
    keep = torch.ones(4, 4, dtype=torch.bool).tril()
    model = anychip.load(anychip.compile(module, (x, keep), targets=CPU, dtype=dtype, strict=True))
    x[0], keep[1] = 0, False
    assert_close(model(x, keep), module(x, keep), dtype)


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


def written_out(x, keep, weight, speeds):
    centered = x - x.mean(-1, keepdim=True)
    x = weight * (centered / (centered.pow(2).mean(-1, keepdim=True) + 1e-12).sqrt())
    angles = torch.arange(x.shape[2], dtype=x.dtype)[:, None] * speeds
    turned = x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()
    return {"y": (turned @ x.mT / 4).masked_fill(~keep, -1e9).softmax(-1) @ x}


def test_the_kernels_still_take_what_is_partly_wide():
    module = Lambda(written_out, weight=nn.Parameter(torch.rand(16)), speeds=torch.rand(16))
    args = torch.randn(1, 2, 9, 16), torch.arange(9) < 7
    found = {
        dtype: anychip.compile(module, args, None, dynamic((2,), (0,)), CPU, dtype=dtype, strict=True)
        for dtype in ("f32", "f16")
    }
    assert kernels(found["f16"]) == kernels(found["f32"]) == ["vector.norm", "vector.rotary", "vector.flash_attention"]
    assert_close(anychip.load(found["f16"])(*args), module(*args), "f16")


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

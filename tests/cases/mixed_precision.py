"""Models that 16 bits would ruin in part, in the form of `cases.operators`. `other_args` has the calls to check."""

import torch
from helpers.harness import DYNAMIC, Lambda, dynamic
from torch import nn
from torch.nn import functional

from anychip.core.tolerances import TOLERANCES, difference
from cases.operators import Case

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


def positions():
    module, rest = Positions(), (torch.tensor([0, 1, 7]), torch.tensor([2999.5, 3001, 3003.25]))
    example, calls = (torch.randn(5, 8), *rest), tuple((x, *rest) for x in torch.randn(2, LONG, 8))
    return Case(module, example, ({0: DYNAMIC}, None, None), calls)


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


def extreme_constants():
    example = torch.randn(4, 8).bfloat16().float() / 2, torch.ones(4, 4, dtype=torch.bool).tril()
    x, keep = (each.clone() for each in example)
    x[0], keep[1] = 0, False
    return Case(Lambda(guarded, least=torch.tensor(1e-12)), example, None, ((x, keep),))


def written_out(x, keep, weight, speeds):
    centered = x - x.mean(-1, keepdim=True)
    x = weight * (centered / (centered.pow(2).mean(-1, keepdim=True) + 1e-12).sqrt())
    angles = torch.arange(x.shape[2], dtype=x.dtype)[:, None] * speeds
    turned = x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()
    return {"y": (turned @ x.mT / 4).masked_fill(~keep, -1e9).softmax(-1) @ x}


def partly_wide():
    module = Lambda(written_out, weight=nn.Parameter(torch.rand(16)), speeds=torch.rand(16))
    args = torch.randn(1, 2, 9, 16), torch.arange(9) < 7
    return Case(module, args, dynamic((2,), (0,)), (args,))

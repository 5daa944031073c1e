"""Whole networks reach the kernels, with their weights folded and their images left in one order."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from cases import families
from helpers.harness import CPU, DYNAMIC, Lambda, assert_agrees, assert_same, dynamic, kernels, without_code
from torch import nn
from transformers.activations import ACT2FN

import anychip
from anychip.artifact.artifact import WEIGHT
from anychip.core.tolerances import TOLERANCES, difference
from anychip.profiling import profile
from anychip.targets import parse_targets


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.Hardswish(), nn.MaxPool2d(3, 2, 1))
        self.wide = nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1, bias=False), nn.BatchNorm2d(32))
        self.thin = nn.Sequential(nn.ZeroPad2d((0, 2, 1, 1)), nn.Conv2d(32, 32, 3, groups=32), nn.ReLU6())
        self.excite, self.grouped = nn.Conv2d(32, 32, 1), nn.Conv2d(64, 8, 1, groups=2)
        for norm in (self.stem[1], self.wide[1]):
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.data.uniform_(0.5, 2)

    def forward(self, x):
        x = self.stem(x)
        y = self.thin((self.wide(x) + x).relu())
        y = y * self.excite(y.mean((2, 3), keepdim=True)).sigmoid()
        return F.avg_pool2d(self.grouped(torch.cat([x, y], 1)), 3, 1, 1).mean((2, 3))


@pytest.fixture(scope="module")
def blocks():
    others = [(torch.randn(1, 3, 9, 70),), (torch.randn(3, 3, 61, 12),)]
    axes = (dict.fromkeys((0, 2, 3), DYNAMIC),)
    return assert_agrees(Blocks().eval(), (torch.randn(2, 3, 37, 40),), None, axes, others)


def test_every_layer_has_a_kernel(blocks):
    names = ["convolution", "pooling", "winograd", "depthwise", "convolution", "convolution", "pooling"]
    assert kernels(blocks) == [f"vector.{name}" for name in names]
    assert blocks.main.module(CPU).notes == ()


def test_batch_norms_are_folded_again_for_other_weights(blocks):
    other, x = Blocks().eval(), torch.randn(1, 3, 20, 20)
    assert not [name for name in blocks.main.program.weights if "running" in name]
    with torch.no_grad():
        assert_same(anychip.load(blocks, weights=other.state_dict())(x), other(x))


def transposed(module, x, folder):
    """The shapes of the tensors that a kernel transposes."""
    anychip.compile(module, x, targets=CPU, dump=folder)
    last = max(next(folder.glob("cpu*")).glob("[0-9]*.mlir")).read_text()
    return re.findall(r"flow.dispatch @vector_fused_transpose.*? : \(tensor<(\w+)xf32>", last)


def test_only_the_input_is_transposed(tmp_path):
    assert transposed(Blocks().eval(), torch.randn(1, 3, 32, 32), tmp_path) == ["1x3x32x32"]


def test_a_profile_names_kernels_and_modules(blocks):
    found = profile(anychip.load(blocks), {"x": torch.randn(2, 3, 16, 16).numpy()}, seconds=0.01)
    assert {line.name: line.calls for line in found.by_kernel}["vector.convolution"] == 3
    assert {"stem.*", "wide.*", "excite"} <= {line.name for line in found.by_module}
    assert sum(line.share for line in found.by_module) == pytest.approx(1)
    assert 2 * 2 * 3 * 16 * 16 * 4 in {line.bytes for line in found.by_symbol}  # putting the channels last


def test_bf16_is_stored_once_for_every_cpu():
    config = hf.LlamaConfig(**families.text_sizes(num_hidden_layers=1, intermediate_size=80, tie_word_embeddings=True))
    module, call = hf.LlamaForCausalLM(config).eval(), families.tokens(2, 41)
    artifact = anychip.compile(module, dtype="bf16", generate=False)
    assert artifact.targets == [target.name for target in parse_targets("cpu", "bf16")]
    assert artifact.size(WEIGHT) < 1.05 * 2 * sum(weight.numel() for weight in module.parameters())
    for code in artifact.main.modules:
        assert [site.op for site in code.sites].count("linear") == 5  # the gate and its partner are one
        assert kernels(artifact, code.target).count("vector.rotary") == 2
        assert all(artifact.manifest.layouts[b.weight] == b.layout for b in code.bindings if b.layout.panel)
    with torch.no_grad():
        found, expected = anychip.load(artifact)(**call)["logits"], module(**call).logits
    assert difference(found.float().numpy(), expected.numpy()).within(TOLERANCES["bf16"])


def test_products_of_computed_matrices():
    def products(x, y):
        heads = x.unflatten(-1, (2, 16)).transpose(1, 2)
        return heads @ heads.mT, x.mT @ x, y @ heads[:, None], torch.bmm(x[..., ::2], x[..., 1::2].mT)

    others = [(torch.randn(1, 1, 32), torch.randn(3, 1, 40, 1)), (torch.randn(3, 70, 32), torch.randn(3, 1, 40, 70))]
    batch, length = torch.export.Dim("batch"), torch.export.Dim("length")
    axes, example = (({0: batch, 1: length}, {3: length}),), (torch.randn(2, 9, 32), torch.randn(3, 1, 40, 9))
    assert kernels(assert_agrees(Lambda(products), example, None, axes, others)) == ["vector.batched"] * 4


def test_resizing_and_group_norm_keep_the_channels_last(tmp_path):
    def resize(x, mode):
        return F.interpolate(x, scale_factor=2, mode=mode)

    steps = [nn.GroupNorm(2, 8), Lambda(lambda x: resize(x, "bilinear")), Lambda(lambda x: resize(x, "nearest"))]
    module = nn.Sequential(*(part for step in steps for part in (nn.Conv2d(8, 8, 1), step)), nn.Conv2d(8, 4, 1))
    assert_agrees(module, (x := torch.randn(2, 8, 5, 7),))
    assert transposed(module, x, tmp_path) == ["2x8x5x7", "2x20x28x4"]


def test_fractional_factors_and_windows_larger_than_the_image():
    def resize(x, small):
        pooled = [F.avg_pool2d(small, 1280, ceil_mode=True), F.avg_pool2d(small, 8, 8, 1, True)]
        return [F.interpolate(x, scale_factor=factor) for factor in (1.5, 2.01, 3)], pooled

    small = torch.randn(1, 2, 5, 4)
    others = [(torch.randn(1, 2, 120, 47), small)]
    assert_agrees(Lambda(resize), (torch.randn(1, 2, 90, 45), small), None, dynamic((2, 3), ()), others)


def test_activations_that_are_written_out_join_their_layer():
    names = {"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_python": "gelu", "quick_gelu": "quick_gelu"}
    near_misses = [
        lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x**3))),
        lambda x: x * (1 + torch.erf(x / 2**0.5)),
        lambda x: x * x.flip(0).sigmoid(),
    ]
    functions = [*(ACT2FN[name] for name in names), *near_misses]
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in functions)
    module = Lambda(lambda x, layers: [f(layer(x)) for f, layer in zip(functions, layers, strict=True)], layers=layers)
    artifact = assert_agrees(module, (3 * torch.randn(5, 8),))
    program = artifact.program(artifact.main)
    assert re.findall(r'activation = "(\w+)"', program.mlir) == list(names.values())
    narrow = without_code(module, (torch.randn(5, 8),), dtype="bf16")
    assert re.findall(r'activation = "(\w+)"', narrow.program(narrow.main).mlir) == list(names.values())


def test_one_half_of_a_layer_gates_the_other():
    """The last two are no gates: one takes the same half twice, and one needs a half for more."""

    def gates(x, layers):
        (a, b), (c, d), (e, _), (f, g) = (layer(x + n).chunk(2, -1) for n, layer in enumerate(layers))
        return F.silu(a) * b, c * F.gelu(d), e * F.relu(e), F.relu(f) * g, g

    module = Lambda(gates, layers=nn.ModuleList(nn.Linear(8, 64) for _ in range(4)))
    artifact, x = assert_agrees(module, (torch.randn(2, 5, 8),)), torch.randn(2, 5, 8)
    assert re.findall(r'activation = "(\w+)", gated', artifact.program(artifact.main).mlir) == ["silu", "gelu"]
    other = Lambda(gates, layers=nn.ModuleList(nn.Linear(8, 64) for _ in range(4)))
    with torch.no_grad():
        assert_same(anychip.load(artifact, weights=other.state_dict())(x), other(x))


def test_norms_keep_their_digits_in_bf16():
    module = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16))
    module[0].weight.data, module[0].bias.data = (
        torch.eye(16),
        torch.full((16,), 512.0),
    )  # too large for bf16 sums
    module[1].weight.data.uniform_(0.5, 2)
    x = torch.randn(3, 16).bfloat16()
    artifact = anychip.compile(module, x.float(), dtype="bf16")
    assert [derivation.dtype for derivation in artifact.main.program.weights.values()] == ["bf16", "bf16", "f32", "f32"]
    with torch.no_grad():
        torch.testing.assert_close(anychip.load(artifact)(x).float(), module(x.float()), rtol=2**-8, atol=1e-4)


def test_a_scale_that_would_underflow_is_refused():
    module = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    artifact = anychip.compile(module, torch.randn(1, 4, 2, 2), dtype="f16", targets=CPU)
    with pytest.raises(anychip.WeightsError, match="too small for f16"):
        anychip.load(artifact, weights=module.state_dict() | {"1.weight": torch.full((4,), 1e-6)})


def test_a_hidden_key_may_be_nan():
    def attend(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    q, k, v = torch.randn(3, 1, 2, 65, 8)
    k[..., 3, :] = torch.nan
    assert kernels(assert_agrees(Lambda(attend), (q, k, v, torch.arange(65) == 3))) == ["vector.flash_attention"]


def test_layers_are_joined_after_the_one_that_they_read():
    def chained(x, first, second, third, fourth):
        inner = first(x)
        return third(inner) * fourth(inner) * second(x)

    layers = {name: nn.Linear(8, 8) for name in ("first", "second", "third", "fourth")}
    assert len(kernels(assert_agrees(Lambda(chained, **layers), (torch.randn(3, 8),)))) == 2

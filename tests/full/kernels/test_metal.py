"""Metal's shaders, run on the emulator as a Mac would compile them. tests/emulated/test_metal.py has every case."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from cases import accuracy, adapters, experts, format1, hybrid_models, language_models, operators, quantized
from cases.attention import keep
from cases.sampling import ways
from helpers.harness import DYNAMIC, assert_same, assert_simulates, without_fusion
from helpers.metal import emulation
from torch import nn, randn

import anychip
from anychip.core import paging
from anychip.core.target import Spirv
from anychip.kernels import registry
from anychip.runtime.checking import step_check
from anychip.runtime.stepper import Stepper
from anychip.runtime.weight_store import WeightStore
from anychip.targets import devices
from anychip.targets.metal import device, safe_math

CASES = {}
NOT_FOR_METAL = {"Rounding"}  # ops whose shaders need what its target lacks, such as int8 dot products
# What runs before an op's own kernel, and is not listed beside it.
STAGES = {"GroupedLinear": "ExpertSort", "LoraExpand": "LoraShrink"}


def _heavy_inputs(rows, keys, special):
    x, image, q, k, v = randn(rows, 136), randn(2, 16, 9, keys), randn(2, 2, rows, 16), *randn(2, 2, 2, keys, 16)
    if special:
        x[1, 5], x[2, 7], image[0, 3, 4, 4], image[1, 2, 0, 0] = math.nan, math.inf, math.nan, -math.inf
        q[1, 0, 1, 0], k[1, 1, 3, 0] = math.nan, math.nan
    return x, image, q, k, v, keep(2, 1, rows, keys) | (torch.arange(keys) == 3) * special


@operators.case(
    inputs=_heavy_inputs,
    axes=[(0,), (3,), (2,), (2,), (2,), (2, 3)],
    sizes=[(5, 9, False), (1, 4, False), (37, 70, False), (37, 70, True), (523, 33, False)],
    cases=CASES,
    linear=lambda: nn.Linear(136, 203),
    norm=lambda: nn.LayerNorm(136),
    convolution=lambda: nn.Conv2d(16, 32, 3, 1, 1),
    depthwise=lambda: nn.Conv2d(16, 16, 3, groups=16),
    gru=lambda: nn.GRU(5, 12),
)
def heavy_ops(x, image, q, k, v, mask, linear, norm, convolution, depthwise, gru):
    """One of each, also those that have no shader of their own. Some rows of the mask hide every key."""
    hidden = torch.zeros(mask.shape).masked_fill(~mask, -math.inf)
    attended = F.scaled_dot_product_attention(q, k, v, mask), (q @ k.mT / 3 + hidden).softmax(-1) @ v
    images = convolution(image).relu(), depthwise(image), F.max_pool2d(image, 2)
    return linear(x).relu(), norm(x), attended, images, (q + 1) @ v.mT, gru(x[:, :5])


@operators.case(inputs=lambda: (operators.with_nans(40, 7), *operators.grid(operators.EDGES)()), cases=CASES)
def special_values(x, a, b):
    rows = x.amax(1), x.argmin(0), x.softmax(1), x.logsumexp(1), x.cumsum(1), x.half().sum(1), x.nan_to_num(1, 2, 3)
    return rows, a.isnan() | b.isinf(), a.maximum(b), a < b, 1 / (a * b), a.exp() - b.log(), a.sqrt() + b.tanh()


def _long_inputs(n):
    q, k = accuracy.level(1, 1, 2, 8), accuracy.two_levels(1, 1, n, 1).repeat(1, 1, 1, 8) / 8
    return accuracy.level(2, n), accuracy.level(2, 60_000), q, k, accuracy.level(1, 1, n, 8)


@operators.case(
    inputs=_long_inputs,
    axes=[(1,), (), (), (2,), (2,)],
    sizes=[(9,), (200_001,)],
    cases=CASES,
    linear=lambda: accuracy.positive(nn.Linear(60_000, 4)),
)
def long_sums(x, wide, q, k, v, linear):
    return x.sum(1), x.cumsum(1), linear(wide), F.scaled_dot_product_attention(q, k, v)


def _compiled(case, **options):
    return anychip.compile(case.module, case.args, None, case.dynamic_shapes, "metal", **options)


def _unfused():
    with pytest.MonkeyPatch.context() as patch:
        without_fusion(patch)
        return _compiled(CASES["special_values"]())


def _layer():
    torch.manual_seed(0)
    return nn.Linear(256, 83)


def _quantized(scheme):
    return anychip.compile(_layer(), randn(9, 256), None, ({0: DYNAMIC},), "metal", "f16", quantize=scheme)


def _language_model():
    return language_models.build("gemma2", num_hidden_layers=1, layer_types=["sliding_attention"], hidden_size=128)


def _mixture():
    return experts.build("mixtral")


BUILDS = {name: lambda name=name: _compiled(CASES[name]()) for name in CASES} | {
    "unfused": _unfused,
    "int4": lambda: _quantized("int4"),
    "int8": lambda: _quantized("int8"),
    "language_model": lambda: anychip.compile(_language_model(), targets="metal", max_lora_rank=adapters.MAX_RANK),
    "recurrent_layers": lambda: anychip.compile(hybrid_models.build("qwen3.5"), targets="metal", generate=False),
    "experts": lambda: anychip.compile(_mixture(), targets="metal", generate=False),
}


@pytest.fixture
def built(built_once):
    """`built(name)` is a file of `BUILDS`. No device checks it as it compiles, so the tests alone judge it."""

    def build(name, folder):
        torch.manual_seed(0)
        BUILDS[name]().save(folder / "model.anychip")

    return lambda name: anychip.Artifact.open(built_once(f"metal-{name}", lambda at: build(name, at)) / "model.anychip")


def loaded(source):
    with emulation():
        return anychip.load(source, "metal", check=False)


@torch.no_grad()
def assert_case(artifact, case):
    model = loaded(artifact)
    for inputs in (case.args, *case.other_args):
        assert_same(model(*inputs), case.module(*inputs))


def inaccurate_sums(artifact):
    case = CASES["long_sums"]()
    return accuracy.mismatches(loaded(artifact)(*case.other_args[0]), case.module, case.other_args[0])


def test_heavy_ops(built):
    assert_case(built("heavy_ops"), case := CASES["heavy_ops"]())
    assert_simulates(built("heavy_ops"), case.module)  # so the ops' definitions give those answers too


@pytest.mark.parametrize("name", ["special_values", "unfused"])
def test_nans_and_infinities(built, name):
    kernels = set(re.findall(rb"kernel void (shader_fused)?", built(name).code(built(name).main, "metal").tobytes()))
    assert (b"shader_fused" in kernels) == (name != "unfused")
    assert_case(built(name), CASES["special_values"]())


def test_long_sums(built):
    assert not inaccurate_sums(built("long_sums"))


@pytest.mark.parametrize("scheme", ["int4", "int8"])
@torch.no_grad()
def test_quantized_layers(built, scheme):
    """The file's reference holds what the ops' definitions give with the quantized weights."""
    artifact, layer = built(scheme), _layer()
    with emulation():
        model = anychip.load(artifact, "metal")
    assert model.status == "checked against PyTorch's reference"
    for x in (randn(rows, 256) for rows in (1, 3, 41, 523)):
        assert quantized.decibels(model(x), layer(x)) > quantized.FLOORS[scheme]


def test_generation(built):
    """The first prompt is longer than the attention's window."""
    artifact, prompts = built("language_model"), [[*range(100, 145)], [7]]
    with emulation(), anychip.LLM(artifact, "metal", check=False) as llm:
        found = [each.token_ids for each in llm.generate(prompts, max_tokens=4, temperature=0)]
    assert found == [language_models.greedy(_language_model(), prompt, 4) for prompt in prompts]


def test_adapters(built, tmp_path):
    folders, models = adapters.made(_language_model(), tmp_path, adapters.PROJECTIONS)
    with emulation(), anychip.LLM(built("language_model"), "metal", check=False, lora_modules=folders) as llm:
        adapters.assert_as_peft(llm, models)


@torch.no_grad()
def test_recurrent_layers(built):
    ids, model = torch.randint(300, (2, 19)), hybrid_models.build("qwen3.5")
    assert_same(loaded(built("recurrent_layers"))(input_ids=ids)["logits"], model(ids).logits)


@torch.no_grad()
def test_experts(built):
    ids = torch.randint(300, (2, 19))
    assert_same(loaded(built("experts"))(input_ids=ids)["logits"], _mixture()(ids).logits)


def test_an_fp8_kv_cache_passes_its_check(built):
    with emulation(), anychip.LLM(built("language_model"), "metal", max_model_len=32, kv_cache_dtype="fp8") as llm:
        assert len(llm.generate([[5, 6]], max_tokens=2)[0].token_ids) == 2


def test_sampling(built):
    """Every other row rules out a third of the tokens."""
    step = (artifact := built("language_model")).step()
    with emulation():
        stepper = Stepper(artifact, step, *devices.candidates(artifact, step, "metal")[0], WeightStore(artifact), None)
    stepper.allocate([5] * len(stepper.layout.groups))
    rows, ruled_out = ways(stepper.vocabulary, 70), paging.logit_edits(range(0, stepper.vocabulary, 3), 1, -math.inf)
    rows[::2] = [row._replace(edits=ruled_out) for row in rows[::2]]
    batch = paging.make_batch([paging.SequenceChunk(range(70), 0, [paging.Pages(range(1, 6))], 70)], rows)
    choices = stepper.start(batch)()
    assert step_check.wrong_choice(batch, stepper.logits(), choices) is None
    assert len({*choices[:, 0]}) > 30 and (choices[::2, 0] % 3).all()


def test_every_registered_shader_is_in_one_of_those_files(built):
    registry._import_kernels(Spirv.package)
    entries = [entry for name in BUILDS for entry in built(name).entries.values() if entry.kind in ("method", "step")]
    taken = {each.site["op"] for entry in entries for each in entry.module("metal").kernel_sites}
    taken |= {stage for op, stage in STAGES.items() if op in taken}
    assert taken == {op for op, family in registry._KERNELS if family == Spirv.name} - NOT_FOR_METAL


def test_a_file_of_format_1(metal):
    format1.assert_answers("plain", "metal")


def test_fast_math_alone_would_lose_the_special_values(built, monkeypatch):
    """The library's functions stay precise, so the fault is the optimiser's."""
    monkeypatch.setattr(safe_math, "_PRAGMAS", "")
    with pytest.raises(AssertionError, match="Tensor-likes are not"):
        assert_case(built("special_values"), CASES["special_values"]())


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"(_resource_var_0_0_\)\._m0\[)", r"\g<1>100000u + ", "an access outside a buffer"),
        (r"threadgroup_barrier", r"if (gl_LocalInvocationID.x) \g<0>", "a barrier that some threads never reach"),
    ],
)
def test_the_emulator_finds_a_planted_fault(pattern, replacement, fault, monkeypatch, capfd):
    monkeypatch.setattr(device, "with_safe_math", lambda source: re.sub(pattern, replacement, source))
    with pytest.raises(anychip.DeviceError):
        loaded(format1.path("plain"))(format1.IDS)
    assert fault in capfd.readouterr().err

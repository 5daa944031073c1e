"""Recipes, calibration and the reported cost, through the public calls."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from cases.quantized import decibels
from helpers.harness import CPU, DYNAMIC, Lambda
from helpers.plugins import substitute
from PIL import Image
from torch import nn, randn

import anychip
from anychip import Quantization
from anychip.cli import main
from anychip.core.records import replace
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.values import Value
from anychip.kernels.vector import packed
from anychip.targets import TARGETS, devices, parse_targets
from anychip.weights.packing import Packing, nearest


def schemes(artifact):
    return {module: layer.scheme for layer in artifact.manifest.quantization.layers for module in layer.modules}


def test_a_language_model_from_calibration_to_perplexity(tmp_path, capsys, caplog):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.LlamaConfig(
        vocab_size=40, max_position_embeddings=16, tie_word_embeddings=True, initializer_range=0.3, **sizes
    )
    model, folder, file, text = hf.LlamaForCausalLM(config), tmp_path / "lm", tmp_path / "lm.anychip", tmp_path / "text"
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(40)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    ids = torch.randint(40, (1, 300))
    text.write_text("\n".join(f"w{n}" for n in ids[0]))
    (recipe := tmp_path / "recipe.json").write_text(
        '{"scheme": "int4", "wider": {"v_proj": "w8a8"}, "skip": ["o_proj"]}'
    )

    assert main(f"compile {folder} -o {file} -t {CPU} --quantize {recipe} --calibration {text}".split()) == 0
    assert "of the float model's; relative error 0." in capsys.readouterr().out
    artifact = anychip.Artifact.open(file)
    narrow = dict.fromkeys(("q_proj", "k_proj", "gate_proj", "up_proj", "down_proj"), "int4")
    found = {name.rpartition(".")[2]: scheme for name, scheme in schemes(artifact).items()}
    assert found == narrow | {"v_proj": "w8a8", "embed_tokens": "int8"}
    with pytest.raises(anychip.WeightsError, match="calibration"):
        anychip.load(file, weights=folder)
    artifact.save(tmp_path / "empty.anychip", weights=False)
    assert "empty.anychip will not run" in caplog.text

    assert main(f"compare {file} --text {text} --float {folder} --json".split()) == 0
    report = json.loads(capsys.readouterr().out)
    ours, theirs = anychip.load(file)(ids)["logits"][0, :-1], model(ids).logits[0, :-1].detach()
    assert report["fluency"].pop("device") == "cpu"
    assert report["fluency"] == pytest.approx(
        {
            "tokens": 299,
            "perplexity": nn.functional.cross_entropy(ours, ids[0, 1:]).exp().item(),
            "float_perplexity": nn.functional.cross_entropy(theirs, ids[0, 1:]).exp().item(),
            "divergence": nn.functional.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean").item(),
            "top1": (ours.argmax(1) == theirs.argmax(1)).float().mean().item(),
        },
        rel=1e-3,
    )
    assert all(15 < layer["alone"] < 60 for layer in report["quantization"]["layers"])
    assert "q_proj + k_proj" in str(anychip.compare(file))


@pytest.mark.parametrize(("dtype", "group", "floor"), [("f32", 24, 110), ("f32", 128, 110), ("bf16", 32, 48)])
def test_int4_for_short_and_tall_tiles_on_each_vector_width(dtype, group, floor):
    """The last group is short, and there are several slabs."""
    layer, packing = nn.Linear(1096, 70, bias=False), Packing("int4", group, "bf16", zeros=True)
    exact = torch.from_numpy(nearest(layer.weight.detach().numpy(), packing).values((70, 1096))).double()
    runnable = [target.name for target in parse_targets("cpu", dtype) if devices.host().runs(target)]
    for target in {CPU if dtype == "f32" else max(runnable, key=lambda name: TARGETS[name].rank), runnable[-1]}:
        options = {"targets": target, "dtype": dtype, "quantize": Quantization("int4", group)}
        artifact = anychip.compile(layer, randn(3, 1096), None, ({0: DYNAMIC},), **options)
        assert not artifact.main.modules[0].notes
        for rows in (1, 2, 8, 13):
            x = (randn(rows, 1096) + 1).bfloat16().float()
            assert decibels(anychip.load(artifact)(x).double(), x.double() @ exact.T) > floor


def test_a_budget_widens_the_layer_that_matters():
    layers = {name: nn.Linear(64, 64) for name in ("quiet", "loud", "quieter")}
    module = Lambda(lambda x, quiet, loud, quieter: quiet(x.sin()) * 0.1 + loud(x) + quieter(x.cos()) * 0.05, **layers)
    artifact = anychip.compile(module, randn(9, 64), targets=CPU, quantize=Quantization("int4", max_error=0.02))
    assert schemes(artifact) == {"quiet": "int4", "loud": "int8", "quieter": "int4"}
    x = randn(9, 64)
    error = 10 ** (-decibels(anychip.load(artifact)(x), module(x).detach()) / 20)
    assert error < 0.02 and artifact.manifest.quantization.errors["output"] == pytest.approx(error, rel=0.3)


def test_a_budget_holds_on_data_that_was_not_fitted_and_says_something():
    module, x = nn.Linear(256, 16, bias=False), randn(8, 256)
    calibration = [randn(8, 256) * 1e20, torch.zeros(8, 256), randn(8, 256)]
    recipe = Quantization("int4", group_size=2**20, max_error=0.03)
    artifact = anychip.compile(module, x, targets=CPU, quantize=recipe, calibration=calibration)
    assert "held out" in artifact.manifest.quantization.measured_on
    assert decibels(anychip.load(artifact)(x), module(x).detach()) > 30.5
    with pytest.raises(anychip.CompileError, match="all zero, infinite or NaN"):
        anychip.compile(module, x, quantize=recipe, calibration=[torch.zeros(8, 256), torch.full((8, 256), torch.inf)])


def with_an_outlier():
    """The first layer has a large weight in each group, for an input that is always zero. int4 loses the others."""
    module, x = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)), randn(9, 64)
    module[0].weight.data[:, ::32], x[:, ::32] = 5, 0
    return module, x


@pytest.mark.falls_back
def test_a_ruinous_quantization_is_widened(caplog):
    module, x = with_an_outlier()
    artifact = anychip.compile(module, x, targets=CPU, quantize="int4")
    assert schemes(artifact) == {"0": "int8", "1": "int4"} and "1 of 2 layers are widened" in caplog.text
    error = 10 ** (-decibels(anychip.load(artifact)(x), module(x).detach()) / 20)
    assert error < 0.25 and artifact.manifest.quantization.errors["output"] == pytest.approx(error, rel=0.01)
    with pytest.raises(anychip.CompileError, match="ruins the model"):
        anychip.compile(module, x, targets=CPU, quantize="int4", strict=True)
    allowed = anychip.compile(module, x, targets=CPU, quantize=Quantization("int4", max_error=2))
    assert schemes(allowed) == {"0": "int4", "1": "int4"}


@pytest.mark.falls_back
def test_ruin_on_the_example_counts_though_the_calibration_data_is_served():
    module, x = with_an_outlier()
    module[0].weight.data[:, ::32] = 500
    artifact = anychip.compile(module, x, targets=CPU, quantize="int8", calibration=[randn(9, 64)])
    assert schemes(artifact) == {"1": "int8"}
    assert decibels(anychip.load(artifact)(x), module(x).detach()) > 30


def test_inputs_that_the_calibration_left_idle_lose_nothing(caplog):
    module, x = nn.Linear(64, 64), randn(32, 64)
    calibration = [randn(32, 64).index_fill(1, torch.arange(32), 0) for _ in range(3)]
    artifact = anychip.compile(module, x, targets=CPU, quantize="w8a8", calibration=calibration)
    assert decibels(anychip.load(artifact)(x), module(x).detach()) > 40 and "real inputs" not in caplog.text


def test_a_folder_of_images_calibrates(tmp_path):
    for n in range(3):
        Image.fromarray(np.random.default_rng(n).integers(256, size=(9 + n, 20, 3), dtype=np.uint8)).save(
            tmp_path / f"{n}.PNG"
        )
    module, x = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3)), randn(2, 3, 8, 8)
    artifact = anychip.compile(module, x, targets=CPU, dtype="f16", quantize="w8a8", calibration=tmp_path)
    assert schemes(artifact) == {"0": "w8a8", "2": "w8a8"} and artifact.manifest.quantization.calibrated
    assert decibels(anychip.load(artifact)(x), module(x).detach()) > 34


def spelled_out(kind, a, b, total):
    """What `vpdpbusd` and `sdot` do, in ordinary vector code."""
    for shift in (24, 16, 8, 0):
        byte = Value.__rshift__ if kind == "unsigned bytes" else Value.signed_shift
        total += (b << shift).signed_shift(24) * byte(a << shift, 24)
    return total


@pytest.mark.parametrize("channels", [12, 68])  # copied, and read in place
@pytest.mark.parametrize(
    "unit", [None, VectorUnit(16, 32, integer_dot="unsigned bytes"), VectorUnit(4, 32, integer_dot="bytes")], ids=str
)
def test_integer_products_are_exact_at_the_largest_codes(unit, channels, monkeypatch):
    """With this machine's best instructions, and in the shapes that VNNI and NEON have."""
    target = max((t for t in TARGETS.values() if devices.host().runs(t)), key=lambda t: t.rank)
    if unit:
        substitute(monkeypatch, replace(target, kernels=(unit,)))
        monkeypatch.setattr(packed, "dot_integers", spelled_out)
    module = Lambda(
        lambda x, y, linear, conv: (linear(x), conv(y)),
        linear=nn.Linear(1100, 19, False),
        conv=nn.Conv2d(channels, 5, 3, 1, 1, bias=False),
    )
    x, y = (torch.randint(-127, 128, shape).float() for shape in [(7, 1100), (2, channels, 2, 3)])
    for tensor in (module.linear.weight.data.random_(-127, 128), module.conv.weight.data.random_(-127, 128), x, y):
        tensor.view(len(tensor), -1)[:, 0], tensor[0], tensor[1] = 127, 127, -127
    artifact = anychip.compile(module, (x, y), targets=[target.name], quantize="w8a8")
    assert ["int8 dot products" in site.detail for site in artifact.main.module(target.name).sites] == [True] * 2
    model, exact = anychip.load(artifact), module.double()(x.double(), y.double())
    torch.testing.assert_close(model(x, y), tuple(result.float() for result in exact), rtol=0, atol=0)
    x[2, 9], x[3] = torch.nan, 0
    assert model(x, y)[0].isnan().all(1).tolist() == [n == 2 for n in range(7)]

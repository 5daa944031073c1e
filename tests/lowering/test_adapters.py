"""Adapters as far as the shared IR: where each family's terms land, against peft, and what is refused."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from cases import adapters, encoder_decoders, hybrid_models, language_models
from helpers.harness import assert_same, without_code
from safetensors.torch import load_file, save_file

import anychip
from anychip.artifact import validation
from anychip.checkpoints.adapters import read_all
from anychip.core import lora, paging
from anychip.core.dtypes import to_numpy
from anychip.core.records import replace
from anychip.lowering import lora_room
from anychip.quantization.simulation import SimulatedCall, Simulation

Q = "base_model.model.model.layers.0.self_attn.q_proj"
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}


def _with_swapped_halves():
    """Its gate is the second half, and a scale follows its last layer."""
    model = language_models.build("phi3", num_hidden_layers=1)

    class Swapped(type(model.model.layers[0].mlp)):
        def forward(self, x):
            up, gate = self.gate_up_proj(x).chunk(2, -1)
            return self.down_proj(up * self.activation_fn(gate)) * self.scale

    for layer in model.model.layers:
        layer.mlp.__class__, layer.mlp.scale = Swapped, torch.nn.Parameter(torch.rand(64) + 0.5)
    return model


FAMILIES = {
    "qwen2": (lambda: language_models.build("qwen2", **ONE_LAYER), adapters.PROJECTIONS),
    "gemma3": (lambda: language_models.build("gemma3", **ONE_LAYER), adapters.PROJECTIONS),
    "gpt2": (lambda: language_models.build("gpt2"), ["c_attn", "c_proj", "c_fc"]),
    "phi3, swapped": (_with_swapped_halves, ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]),
    "qwen3.5": (
        lambda: hybrid_models.build("qwen3.5"),
        ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "up_proj"],
    ),
}


def simulated(artifact, model, loaded, numbers, ids):
    """The logits of `forward` with the step's terms, and an adapter for each row."""
    room, held, rows = artifact.manifest.generation.lora, model.state_dict(), lora.rows_of(loaded)
    program = lora_room.with_room(artifact.program(artifact.main), room)
    sources = {
        name: artifact.constant(artifact.main, name) if source.constant else to_numpy(held[name])
        for name, source in program.sources.items()
    }
    lists = lora.index(np.repeat(numbers, ids.shape[1]), rows).values()
    inputs = [ids.numpy(), np.ones_like(ids), *lists, *(lora.pool(layer, loaded, rows) for layer in room.layers)]
    return torch.from_numpy(Simulation(program, sources).results([SimulatedCall(inputs)])[0][0])


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_the_logits_of_peft(name, tmp_path):
    build, targets = FAMILIES[name]
    artifact = without_code(model := build(), max_lora_rank=adapters.MAX_RANK)
    validation.check(artifact.manifest)
    (folders, models), ids = adapters.made(model, tmp_path, targets), torch.randint(300, (1, 9))
    with torch.no_grad():
        expected = torch.cat([each(input_ids=ids).logits for each in models.values()])
        assert_same(simulated(artifact, model, read_all(artifact, folders), range(4), ids.repeat(4, 1)), expected)
    assert all(not torch.allclose(expected[0], row, atol=0.01) for row in expected[1:])
    assert artifact.step().file_weights.keys() <= artifact.main.file_weights.keys()


def _one_layer():
    return language_models.build("llama", num_hidden_layers=1, vocab_size=300)


@pytest.fixture(scope="module")
def llama():
    return without_code(_one_layer(), dtype="f16", max_lora_rank=8)


@pytest.fixture(scope="module")
def plain_adapter(tmp_path_factory):
    adapters.saved(
        _one_layer(), folder := tmp_path_factory.mktemp("adapter"), r=4, target_modules=["q_proj", "up_proj"]
    )
    return folder


@pytest.fixture
def read(llama, plain_adapter, tmp_path):
    """Reads that adapter, with other settings, and with the tensors that a function makes of its own."""

    def edited(tensors=dict, **settings):
        folder = shutil.copytree(plain_adapter, tmp_path / "edited", dirs_exist_ok=True)
        config, file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        save_file(tensors(load_file(plain_adapter / file.name)), file)
        return read_all(llama, {"x": folder})[0]

    return edited


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}


def with_tensor(name, value):
    return lambda tensors: tensors | {name: value}


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("alora_invocation_tokens", [1, 2]),
        ("peft_type", "IA3"),
        ("peft_type", None),
        ("task_type", "SEQ_CLS"),
        ("init_lora_weights", "pissa_niter_4"),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("layer_replication", [[0, 1]]),
        ("of_a_later_release", 0),
    ],
)
def test_a_setting_that_would_change_the_results_is_refused_by_name(read, setting, value):
    with pytest.raises(anychip.WeightsError, match=f"adapter 'x' .* has {setting}={re.escape(repr(value))}"):
        read(**{setting: value})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"r": 16}, "rank 16 in .* room for 8"),
        ({"r": 2}, r"has the shape \[4, 64\]. This model and the rank 2 need \[2, 64\]"),
        ({"r": "4"}, r"not valid: .*\$\.r"),
        ({"alpha_pattern": {"(": 1}}, "pattern that is not valid"),
        ({"lora_alpha": 1e9}, "lora_B.weight, once scaled, .* too large for f16"),
        ({"target_modules": ["q_proj"]}, "up_proj, which its config does not target"),
        ({"target_modules": "q_proj|up_proj"}, "does not target"),
        ({"exclude_modules": ["q_proj"]}, "q_proj, which its config does not target"),
        ({"layers_to_transform": 1}, "does not target"),
        ({"tensors": renamed("layers.0", "layers.7")}, "layers.7.mlp.up_proj, which this model does not have"),
        ({"tensors": renamed("model.layers.0.mlp.up_proj", "lm_head")}, "changes lm_head, which is not supported"),
        ({"tensors": renamed("mlp.up", "mlp.experts.0.up")}, "experts.0.up_proj, which is not supported"),
        (
            {"tensors": renamed("mlp.up_proj", "self_attn.k_proj"), "target_modules": None},
            r"\[96, 4\].* need \[32, 4\]",
        ),
        ({"tensors": with_tensor(f"{Q}.lora_magnitude_vector", torch.ones(64))}, "tensor .*lora_magnitude_vector"),
        ({"tensors": with_tensor(f"{Q}.lora_A.weight", torch.full((4, 64), torch.nan))}, "NaN"),
        ({"tensors": with_tensor(f"{Q}.lora_A.weight", torch.ones(4, 64).char())}, "is in int8"),
        ({"tensors": with_tensor(f"{Q[17:]}.lora_A.weight", torch.ones(4, 64))}, "twice"),
        ({"tensors": with_tensor(f"{Q[23:]}.lora_A.weight", torch.ones(4, 64))}, "two terms"),
        ({"tensors": lambda x: {k: v for k, v in x.items() if "lora_B" not in k}}, "lacks .*lora_B.weight"),
        ({"tensors": lambda _: {}}, "no tensors"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(read, change, words):
    with pytest.raises(anychip.WeightsError, match=words):
        read(**change)


@pytest.mark.parametrize(
    "change",
    [
        {"tensors": renamed("base_model.model.", "")},
        {"tensors": renamed("model.layers", "model.language_model.layers")},
        {"tensors": renamed("model.layers", "language_model.model.layers")},
        {"target_modules": "all-linear", "of_a_later_release": None, "lora_dropout": 0.1},
        {"target_modules": r".*\.(q|up)_proj", "layers_to_transform": None, "rank_pattern": None},
        {"layers_to_transform": [0], "layers_pattern": "layers", "r": 99, "rank_pattern": {"q_proj|up_proj": 4}},
    ],
)
def test_other_spellings_give_the_same_terms(read, change):
    np.testing.assert_equal(read(**change), read())


def test_a_module_that_was_never_trained_may_be_one_that_is_not_supported(read):
    tower = "base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj"
    untrained = {f"{tower}.lora_A.weight": torch.randn(4, 32), f"{tower}.lora_B.weight": torch.zeros(32, 4).bfloat16()}
    np.testing.assert_equal(read(lambda tensors: tensors | untrained), read())
    with pytest.raises(anychip.WeightsError, match="no tensors"):
        read(lambda _: untrained)
    untrained[f"{tower}.lora_B.weight"][31, 3] = 1e-9
    with pytest.raises(anychip.WeightsError, match=r"changes model\.vision_tower"):
        read(lambda tensors: tensors | untrained)


def test_what_is_not_an_adapters_folder(llama, plain_adapter, tmp_path):
    with pytest.raises(anychip.WeightsError, match=r"not a folder with an adapter_config\.json"):
        read_all(llama, {"x": tmp_path})
    shutil.copy(plain_adapter / "adapter_config.json", tmp_path)
    (tmp_path / "adapter_model.bin").touch()
    with pytest.raises(anychip.WeightsError, match=r"only adapter_model\.bin, which is a pickle"):
        read_all(llama, {"x": tmp_path})
    for wrong in ([plain_adapter], {"": plain_adapter}, {"x": 3}):
        with pytest.raises(anychip.InputError, match="takes folders by name"):
            read_all(llama, wrong)
    without = llama.with_manifest(generation=replace(llama.manifest.generation, lora=None))
    with pytest.raises(anychip.InputError, match="no room for LoRA adapters"):
        read_all(without, {"x": plain_adapter})
    with pytest.raises(ValueError, match="adapters do not fit"):
        validation.check(without.manifest)


def test_pools_follow_the_adapters_that_are_loaded(llama, read):
    loaded, layers = [read(), read()], llama.manifest.generation.lora.layers
    assert sorted(len(lora.pool(layer, loaded, lora.rows_of(loaded))) for layer in layers) == [1, 1, 8, 8]


def test_a_batch_names_adapters_only_if_it_has_any():
    chunks = [paging.SequenceChunk([5] * count, 0, [], 1, adapter=n) for count, n in ((2, 0), (1, 2), (2, 1))]
    assert paging.make_batch(chunks, []).extras[paging.ADAPTERS].tolist() == [0, 0, 2, 1, 1]
    assert not paging.make_batch(chunks[:1], []).extras


def test_an_encoders_layers_are_refused_by_name(tmp_path):
    (config := encoder_decoders.CONFIGS["t5"]()).update({"num_layers": 1, "num_decoder_layers": 1})
    artifact = without_code(model := hf.T5ForConditionalGeneration(config).eval(), max_lora_rank=8)
    adapters.saved(
        model, tmp_path / "decoder", target_modules=r"decoder.*(SelfAttention\.[qkv]|EncDecAttention\.q|wi_0)"
    )
    assert len(read_all(artifact, {"x": tmp_path / "decoder"})[0]) == 5
    for module in ("encoder.block.0.layer.0.SelfAttention.q", "decoder.block.0.layer.1.EncDecAttention.k"):
        adapters.saved(model, tmp_path / module, target_modules=[module])
        with pytest.raises(anychip.WeightsError, match=f"changes {module}, which is not supported"):
            read_all(artifact, {"x": tmp_path / module})


def test_a_term_in_the_wrong_place_fails_the_compile(monkeypatch):
    def misplaced(*args):
        return tuple(replace(x, parts=x.parts[::-1]) if len(x.parts) == 2 else x for x in lora_room.find_layers(*args))

    monkeypatch.setattr("anychip.compiler.lora.find_layers", misplaced)
    with pytest.raises(anychip.CompileError, match="with seeded LoRA adapters, its program disagrees with PyTorch"):
        without_code(_one_layer(), max_lora_rank=4)


@pytest.mark.parametrize(
    "options", [{"max_lora_rank": 0}, {"max_lora_rank": "8"}, {"max_lora_rank": 8, "generate": False}]
)
def test_wrong_options(options):
    with pytest.raises(anychip.CompileError, match="max_lora_rank"):
        anychip.compile(torch.nn.ReLU(), **options)


def test_a_model_that_cannot_generate_is_refused():
    with pytest.raises(anychip.CompileError, match="cannot generate with LoRA adapters: it is not a transformers"):
        without_code(torch.nn.Linear(2, 2), torch.ones(2), max_lora_rank=8)

"""`methods=` on several kinds of model, and with each of the compile's other options."""

import copy

import numpy as np
import pytest
import torch
import transformers as hf
from helpers.harness import CPU, DYNAMIC, assert_same
from torch import nn
from torch.nn import functional as F

import anychip
from anychip.compiler import stages
from anychip.lowering import pipeline
from anychip.lowering.ir.rewriter import rewrites
from anychip.runtime.state_store import StateStore

IDS, ROWS = torch.tensor([[3, 1, 4, 1, 5]]), torch.linspace(-1, 1, 5 * 32).reshape(1, 5, 32).sin()


def held_bytes(model):
    arrays = (array for method in model.methods.values() for array in method._executor._weights.values())
    return sum({array.ctypes.data: array.nbytes for array in arrays}.values())


class Tied(nn.Module):
    """Its table is looked up by one method and multiplied with by another, which also reaches a submodule."""

    def __init__(self):
        super().__init__()
        self.table, self.inner = nn.Embedding(64, 32), nn.Sequential(nn.Linear(32, 32), nn.Tanh())

    def embed(self, ids):
        return self.inner(self.table(ids))

    def score(self, x):
        return F.linear(self.inner(x), self.table.weight)


TIED = {"embed": ((IDS,), None, ({1: DYNAMIC},)), "score": (ROWS,)}


def test_a_tied_table_has_one_layout_also_after_a_rebuild(tmp_path):
    module = Tied().requires_grad_(False)
    artifact = anychip.compile(module, methods=TIED | {"inner.0": (ROWS,)}, targets=CPU)
    artifact.save(tmp_path / "bare.anychip", weights=False)
    for each, weights in (
        (anychip.compile(artifact, targets=CPU), None),
        (tmp_path / "bare.anychip", module.state_dict()),
    ):
        model = anychip.load(each, weights=weights)
        assert_same([model.embed(IDS[:, :3]), model.score(ROWS)], [module.embed(IDS[:, :3]), module.score(ROWS)])
        assert_same(getattr(model.inner, "0")(ROWS), module.inner[0](ROWS))
        assert held_bytes(model) == artifact.size("weight/") == sum(x.nbytes for x in module.parameters())


def test_a_shared_weight_is_quantized_once_on_the_data_of_the_method_that_has_some():
    module, recipe = Tied().requires_grad_(False), anychip.Quantization("w8a8", max_error=0.05)
    data = [(torch.randn(1, 5, 32),) for _ in range(8)]
    artifact = anychip.compile(module, methods=TIED, targets=CPU, quantize=recipe, calibration=data)
    cost, model = artifact.manifest.quantization, anychip.load(artifact)
    assert cost.calibrated and cost.errors.keys() == {"embed.output", "score.output"} and len(cost.layers) == 2
    assert held_bytes(model) <= artifact.size("weight/") < 0.4 * cost.float_bytes
    for ours, theirs in ((model.embed(IDS), module.embed(IDS)), (model.score(ROWS), module.score(ROWS))):
        assert 0 < ours.dist(theirs) < 0.05 * theirs.norm()
    with pytest.raises(anychip.CompileError, match="names 'decode', but the methods are embed, score"):
        anychip.compile(module, methods=TIED, quantize="int4", calibration={"score": data, "decode": data})


class Stream(nn.Module):
    """It keeps its state in attributes."""

    def __init__(self):
        super().__init__()
        self.cell, self.head, self.state, self.steps = nn.LSTMCell(32, 32), nn.Linear(32, 4), None, 0

    def step(self, x):
        self.state, self.steps = self.cell(x, self.state), self.steps + 1
        return self.head(self.state[0]) / self.steps

    def restart(self):
        self.state, self.steps = None, 0


@pytest.mark.parametrize(("options", "error"), [({}, 1e-5), ({"dtype": "bf16", "quantize": "int8"}, 0.05)])
def test_a_streaming_rnn_restarts(options, error):
    module = Stream().requires_grad_(False)
    model = anychip.load(anychip.compile(module, methods={"step": (ROWS[0],), "restart": ()}, targets=CPU, **options))
    for call in ("step", "step", "restart", "step", "step", "step"):
        ours, theirs = (getattr(each, call)(*[ROWS[0]] * (call == "step")) for each in (model, module))
        assert theirs is None or ours.float().dist(theirs) < error * theirs.norm()
    state = model.state_dict()
    assert state.keys() == {"state[0]", "state[1]", "steps"} and state["steps"] == 3


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.zeros(1, 2, 256, 16), persistent=False)
        self.register_buffer("length", torch.tensor(0))

    def forward(self, x, at):
        new = self.layer(x).unflatten(2, (2, 16)).transpose(1, 2)
        self.keys[:, :, at] = new
        self.values.index_copy_(2, at, -new)
        self.length += x.shape[1]
        return F.scaled_dot_product_attention(new, self.keys, self.values, torch.arange(256)[None] <= at[:, None])

    def clear(self):
        for buffer in self.buffers():
            buffer.zero_()


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_a_kv_cache_is_written_in_place_and_a_fault_leaves_it_alone(device, request, monkeypatch):
    request.getfixturevalue("vulkan") if device == "vulkan" else None
    module, at = Cached().requires_grad_(False), torch.arange(5)
    targets = [CPU, "cuda:sm_90"] if device == "cpu" else [device]
    with torch.device("meta"):
        empty = Cached()
    given = {name: torch.zeros_like(buffer) for name, buffer in module.named_buffers()} | module.state_dict()
    artifact = anychip.compile(empty, (ROWS, at), methods=["clear"], targets=targets)
    assert all(each.plan_version for entry in artifact.methods for each in entry.modules if each.backend == "cuda")
    assert artifact.forward().signature.in_place == ("keys", "values")
    model = anychip.load(artifact, device, given)

    def memory():
        return model._executor.memory.download(model._executor.state._buffers["keys"], "f32")

    for start in (0, 5, None, 0, 5):
        if start is None:  # after which both caches may be one buffer of zeros
            assert model.clear() is module.clear()
            continue
        before = memory()
        assert_same(model(ROWS * (start + 1), at + start), module(ROWS * (start + 1), at + start))
        assert device != "cpu" or start == 0 or np.shares_memory(before, memory())
    with pytest.raises(anychip.InputError, match="outside"):
        model(ROWS, at + 253)
    assert_same({k: torch.from_numpy(v) for k, v in model.state_dict().items()}, dict(module.named_buffers()))
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(model._executor.executable, "call", None)
        model(ROWS, at)
    with pytest.raises(anychip.DeviceError, match="while it wrote into keys"):
        model(ROWS, at)
    model.reset(), module.clear()
    assert_same(model(ROWS, at), module(ROWS, at))


def test_the_check_catches_state_that_is_not_shared(monkeypatch):
    put = StateStore.put
    monkeypatch.setattr(StateStore, "put", lambda self, its, new: put(self, its, new) if its.inputs else None)
    monkeypatch.setattr("anychip.compiler.targets._checked", lambda _, entry, module, calls: as_checked(module))
    with pytest.raises(anychip.MismatchError, match="in restart, called after step"):
        anychip.compile(Stream(), methods={"step": (ROWS[0],), "restart": ()}, targets=CPU)


def as_checked(module):
    from anychip.core.records import replace
    from anychip.targets import devices

    return replace(module, checked_on=(devices.host().description,))


@pytest.mark.falls_back
def test_only_the_method_that_fails_falls_back(monkeypatch):
    @rewrites("aten.embedding")
    def wrong(op, b):
        raise anychip.CompileError("A planted failure.")

    monkeypatch.setattr(stages, "SHARED", (wrong, *pipeline.SHARED))
    embed, score = anychip.compile(Tied(), methods=TIED, targets=CPU).methods
    assert "In embed: A planted failure" in embed.modules[0].notes[0] and not score.modules[0].notes


def test_clips_towers_by_name_and_from_the_cache(tmp_path, monkeypatch):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = {"vocab_size": 50, "eos_token_id": 2, **small}, {"image_size": 16, "patch_size": 8, **small}
    module = hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16)).eval()
    module.requires_grad_(False).save_pretrained(tmp_path / "clip")
    names = ["get_text_features", "get_image_features"]
    anychip.compile(tmp_path / "clip", methods=names, targets=CPU)
    monkeypatch.setattr(stages, "create", None)
    model = anychip.load(anychip.compile(tmp_path / "clip", methods=names, targets=CPU), weights=tmp_path / "clip")
    for name, given in zip(names, (IDS, torch.randn(3, 3, 16, 16)), strict=True):
        assert_same(getattr(model, name)(given), dict(getattr(module, name)(given)))


@pytest.mark.slow
def test_an_encoder_beside_the_whole_model():
    config = hf.T5Config(vocab_size=50, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    module = hf.T5ForConditionalGeneration(config).eval().requires_grad_(False)
    artifact = anychip.compile(copy.deepcopy(module), methods=["encoder", "forward"], targets=CPU)
    model = anychip.load(artifact)
    assert_same(model.encoder(IDS), dict(module.encoder(IDS)))
    assert_same(model(IDS, decoder_input_ids=IDS)["logits"], module(IDS, decoder_input_ids=IDS).logits)
    assert artifact.entries["encoder"].file_weights.items() <= artifact.forward().file_weights.items()
    assert held_bytes(model) == artifact.size("weight/")


def test_a_language_model_with_another_method_still_generates():
    from cases import language_models

    module = language_models.build("llama", num_hidden_layers=1, tie_word_embeddings=True).requires_grad_(False)
    artifact = anychip.compile(module, methods={"model.embed_tokens": (IDS,), "forward": None}, targets=CPU)
    model = anychip.load(artifact)
    assert_same(model.model.embed_tokens(IDS), module.model.embed_tokens(IDS))
    assert len({each.layout for x in artifact.methods for each in x.modules[0].bindings if "embed" in each.weight}) == 1
    with anychip.LLM(artifact, kv_cache_bytes=1 << 16) as llm:
        (answer,) = llm.generate(IDS[0], max_tokens=1, temperature=0)
    assert answer.token_ids == [module(IDS).logits[0, -1].argmax()]

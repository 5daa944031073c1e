"""Code and weights are apart: stored once, left out on request, and made again from any checkpoint."""

import copy

import numpy as np
import pytest
import torch
from helpers.harness import CPU, assert_same
from safetensors.torch import save_model
from torch import nn, randn

import anychip
from anychip.artifact.artifact import WEIGHT
from anychip.runtime.weight_store import WeightStore

IDS = torch.tensor([[1, 5, 47, 0]])


class Model(nn.Module):
    """A tied table, projections that are joined, a weight that is transposed, and a buffer that is not saved."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(48, 32), nn.Linear(32, 48, bias=False)
        self.head.weight = self.embed.weight
        self.q, self.k, self.turn = nn.Linear(32, 32), nn.Linear(32, 32), nn.Parameter(randn(32, 32) / 6)
        self.register_buffer("offset", torch.linspace(0, 1, 32, device="cpu"), persistent=False)

    def forward(self, ids):
        x = self.embed(ids) + self.offset
        return self.head((self.q(x) * self.k(x)) @ self.turn)


@pytest.fixture(scope="module")
def compiled():
    module = Model().requires_grad_(False)
    return module, anychip.compile(module, (IDS,), targets=["cpu", "cuda:sm_80", "vulkan"])


def test_weights_are_stored_once_and_read_in_place(compiled, tmp_path):
    module, artifact = compiled
    assert artifact.size(WEIGHT) == sum(parameter.nbytes for parameter in module.parameters())
    assert {derivation.transform for derivation in artifact.main.program.weights.values()} == {
        "source",
        "concatenate",
        "transpose",
    }
    artifact.save(tmp_path / "model.anychip")
    mapped = anychip.Artifact.open(tmp_path / "model.anychip")
    for binding in mapped.main.module(CPU).bindings:
        array = WeightStore(mapped).get(mapped.main, binding.weight, binding.layout)
        assert array.ctypes.data % 64 == 0
        assert binding.weight == "offset" or np.shares_memory(array, mapped.read(WEIGHT + binding.weight))


def test_a_file_without_weights_takes_them_from_any_source(compiled, tmp_path):
    module, artifact = compiled
    artifact.save(path := tmp_path / "code.anychip", weights=False)
    with pytest.raises(anychip.WeightsError, match="holds no weights"):
        anychip.load(path)
    save_model(module, tmp_path / "model.safetensors")
    arrays = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    for weights in (module.state_dict(), arrays, tmp_path / "model.safetensors", str(tmp_path)):
        model = anychip.load(path, "cpu", weights=weights)
        assert model.status == "checked when compiled"
        assert_same(model(IDS), module(IDS))


def test_a_fine_tuned_checkpoint_replaces_the_files_own(compiled, tmp_path):
    tuned = Model().bfloat16()
    save_model(tuned, tmp_path / "model.safetensors")
    tuned = tuned.float()
    tuned.offset = compiled[0].offset
    assert_same(anychip.load(compiled[1], "cpu", weights=tmp_path)(IDS), tuned(IDS).detach())


def test_a_checkpoint_in_fp8_is_refused(compiled, tmp_path):
    save_model(Model().to(torch.float8_e4m3fn), tmp_path / "model.safetensors")
    with pytest.raises(anychip.WeightsError, match=r"F8_E4M3|float8"):
        anychip.load(compiled[1], "cpu", weights=tmp_path)


def test_a_module_on_meta_compiles(compiled):
    with torch.device("meta"):
        empty = Model()
    artifact = anychip.compile(empty, (IDS,), targets=[CPU])
    assert_same(anychip.load(artifact, weights=compiled[0].state_dict())(IDS), compiled[0](IDS))
    with pytest.raises(anychip.WeightsError, match="meta device"):
        anychip.load(artifact, weights=empty.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q.bias": None}, "lack q.bias"),
        ({"turn": randn(16, 64)}, r"turn: compiled for shape \[32, 32\], but the weights have \[16, 64\]"),
        ({"turn": torch.ones(32, 32, dtype=torch.int32)}, "compiled for f32, but the weights have int32"),
        ({"head.weight": randn(48, 32)}, "were one tensor when compiled"),
        ({"turn": torch.full((32, 32), 1e300, dtype=torch.float64)}, "too large for f32"),
    ],
)
def test_weights_that_do_not_fit_are_refused(compiled, change, message):
    weights = {
        name: value for name, value in (copy.copy(compiled[0].state_dict()) | change).items() if value is not None
    }
    with pytest.raises(anychip.WeightsError, match=message):
        anychip.load(compiled[1], "cpu", weights=weights)


def test_a_target_is_added_without_the_model(compiled, tmp_path):
    module, path = compiled[0], tmp_path / "model.anychip"
    anychip.compile(module, (IDS,), targets="rocm").save(path)
    anychip.compile(path, targets=[CPU]).save(path)
    artifact = anychip.Artifact.open(path)
    assert artifact.targets == ["rocm:gfx942", CPU] and artifact.main.module(CPU).checked_on
    assert artifact.manifest.layouts == compiled[1].manifest.layouts
    assert_same(anychip.load(path)(IDS), module(IDS))

"""`load` replays the reference on a device that the compile did not check, and starts no code that a device lacks."""

import gc

import pytest
import torch
from helpers.harness import CPU, Lambda, without_fusion
from torch import nn, randn

import anychip
from anychip.artifact.artifact import MODULE, PLAN, REFERENCE
from anychip.core.records import replace
from anychip.lowering.codegen import dispatch
from anychip.runtime.checking import verification
from anychip.runtime.executor import Executor
from anychip.runtime.weight_store import SeededWeights
from anychip.targets import devices

pytestmark = pytest.mark.usefixtures("vulkan")


def layer(function):
    torch.manual_seed(0)
    return Lambda(lambda x, linear: function(linear(x)), linear=nn.Linear(8, 8))


def changed(artifact, target, sections=None, **fields):
    entry = artifact.main.with_module(replace(artifact.main.module(target), **fields))
    return artifact.with_entry(entry, sections or {})


@pytest.fixture(scope="module")
def good():
    return anychip.compile(layer(torch.sin), (randn(3, 8),), targets=[CPU, "vulkan"])


@pytest.fixture(scope="module")
def wrong(good):
    """As if built elsewhere, with Vulkan code that computes something else."""
    other = anychip.compile(layer(torch.cos), (randn(3, 8),), targets="vulkan")
    sections = {name: other.sections[other.main.section(name)] for name in (MODULE + "vulkan", PLAN + "vulkan")}
    return changed(good, "vulkan", sections, checked_on=())


def test_an_unchecked_device_is_checked_once(good, monkeypatch):
    replays, replay = [], verification.first_mismatch
    monkeypatch.setattr(verification, "first_mismatch", lambda *args: replays.append(1) or replay(*args))
    assert anychip.load(good, "vulkan").status == "checked when compiled"
    elsewhere = changed(good, "vulkan", checked_on=("another card",))
    assert [anychip.load(elsewhere, "vulkan").status for _ in range(2)] == ["checked against PyTorch's reference"] * 2
    assert len(replays) == 1


def test_wrong_code_is_refused_every_time_unless_the_check_is_off(good, wrong):
    anychip.load(changed(good, "vulkan", checked_on=()), "vulkan")  # a pass for the good file does not vouch for it
    for _ in range(2):
        with pytest.raises(anychip.MismatchError, match="wrong results on vulkan"):
            anychip.load(wrong, "vulkan")
    assert anychip.load(wrong, "vulkan", check=False).status == "unchecked"


def test_other_weights_are_checked_against_the_cpu(good, wrong):
    weights = {"linear.weight": randn(8, 8), "linear.bias": randn(8)}
    assert anychip.load(good, "vulkan", weights=weights).status == "checked against the CPU"
    assert anychip.load(good, "cpu", weights=weights).status == "checked with other weights"
    with pytest.raises(anychip.MismatchError):
        anychip.load(wrong, "vulkan", weights=weights)


def test_auto_passes_over_a_device_that_cannot_run_the_file(good):
    lacking = changed(good, CPU, requires=("avx1024",))
    assert anychip.load(lacking).target == "vulkan"
    with pytest.raises(anychip.DeviceError, match="needs avx1024"):
        anychip.load(lacking, "cpu")


def test_vulkan_code_requires_the_features_that_it_uses(good):
    assert "shaderFloat16" not in good.main.module("vulkan").requires
    narrow = anychip.compile(Lambda(lambda x, n: (x * 2, n + 1)), (randn(4).half(), torch.arange(4)), targets="vulkan")
    assert {"storageBuffer16BitAccess", "shaderInt64"} <= set(narrow.main.module("vulkan").requires)
    assert narrow.main.module("vulkan").checked_on


def test_the_reference_stays_small_and_still_checks():
    artifact = anychip.compile(Lambda(lambda x, y: (x + y, x * 2)), (randn(900, 1000), randn(900, 1000)), targets=[CPU])
    assert artifact.size(artifact.main.section(REFERENCE)) <= 1_000_000
    assert anychip.load(changed(artifact, CPU, checked_on=())).status == "checked against PyTorch's reference"


def test_a_model_with_state_outlives_its_failed_call():
    """Its device closes with it, and must do so after the last of its buffers."""

    def store(slot, rows):
        rows.running_mean[slot] = 5
        return rows.running_mean + 1

    artifact = anychip.compile(Lambda(store, rows=torch.nn.BatchNorm1d(3)), torch.tensor([0]), targets="vulkan")
    model = anychip.load(artifact)
    assert model([1]).tolist() == [1, 6, 1]
    with pytest.raises(anychip.InputError) as failure:
        model([9])
    del model, failure
    gc.collect()
    assert anychip.load(artifact)([2]).tolist() == [1, 1, 6]


def test_a_failure_in_our_loops_names_its_op(monkeypatch):
    without_fusion(monkeypatch)
    whole = dispatch.Dispatch.function
    monkeypatch.setattr(dispatch.Dispatch, "function", lambda *args: whole(*args).replace("math.exp", "llvm.fneg"))
    with pytest.raises(anychip.CompileError, match=r"aten.exp for vulkan, in 0 \(.*test_verification.py"):
        anychip.compile(nn.Sequential(Lambda(lambda x: x.exp())), randn(3), targets="vulkan")


def test_seeded_layers_share_their_memory_only_on_a_cpu():
    layers = nn.ModuleDict({"layers": nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))})
    artifact = anychip.compile(Lambda(lambda x, net: net.layers(x), net=layers), randn(3, 8), targets=[CPU, "vulkan"])
    unplanned = replace(artifact.main.module("vulkan"), plan_version=None)  # so that IREE's driver runs it
    artifact = artifact.with_entry(artifact.main.with_module(unplanned))
    for backend, distinct in (("cpu", 2), ("vulkan", 4)):
        ((device, module),) = devices.candidates(artifact, artifact.main, backend)
        weights = Executor(artifact, artifact.main, device, module, SeededWeights(artifact), 1).executable.weights
        assert (len(weights), len({weight.ctypes.data for weight in weights.values()})) == (4, distinct)


def test_wrong_code_is_refused_with_other_weights_and_no_cpu(wrong):
    alone = wrong.with_entry(replace(wrong.main, modules=(wrong.main.module("vulkan"),)))
    with pytest.raises(anychip.MismatchError, match="wrong results on vulkan"):
        anychip.load(alone.without_weights(), "vulkan", weights={"linear.weight": randn(8, 8), "linear.bias": randn(8)})


@pytest.mark.parametrize("keep", [False, True])
def test_the_example_is_in_the_file_only_if_it_is_asked_for(tmp_path, keep):
    values, ids = randn(3, 8), torch.tensor([31337, 4242, 27182])
    artifact = anychip.compile(Lambda(lambda x, n: x * n[:, None]), (values, ids), targets=CPU, keep_example=keep)
    artifact.save(tmp_path / "file")
    stored = (tmp_path / "file").read_bytes()
    assert [part.numpy().tobytes() in stored for part in (values[0, :2], ids[:1])] == [keep, keep]

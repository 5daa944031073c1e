"""The example of a file with two entries, and what a loaded model does with their weights and state."""

import os
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.harness import CPU, assert_same

import anychip
from anychip.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples/two_methods.py"
XS = torch.linspace(-1, 1, 3 * 256).reshape(3, 256).sin()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    made = tmp_path_factory.mktemp("methods") / "siamese.anychip"
    assert main(["compile", f"{EXAMPLE}:make", "-t", CPU, "-o", str(made)]) == 0
    return made


@pytest.fixture
def eager():
    return runpy.run_path(str(EXAMPLE))["make"]()["model"].requires_grad_(False)


def test_each_method_gives_pytorchs_answer_on_what_the_other_left(path, eager):
    model = anychip.load(path)
    for x in XS:
        assert model.remember(x) is eager.remember(x) is None
        assert_same(model.compare(XS), eager.compare(XS))
    assert_same(model.methods["compare"].run({"xs": XS[:1]})["output"], eager.compare(XS[:1]))
    assert [spec.name for spec in model.compare.signature.inputs] == ["xs"]
    model.reset()
    assert not model.compare(XS).any()


@pytest.mark.parametrize("other_weights", [False, True])
def test_the_weights_are_in_the_file_and_in_memory_once(path, eager, other_weights):
    size = sum(tensor.nbytes for tensor in eager.state_dict().values())
    assert size < path.stat().st_size < 1.5 * size
    models = [anychip.load(path, weights=eager.state_dict() if other_weights else None) for _ in range(2)]
    held = {
        x.ctypes.data: x.nbytes for each in models for m in each.methods.values() for x in m._executor._weights.values()
    }
    assert sum(held.values()) == size - eager.query.nbytes
    halved = anychip.load(path, weights={name: tensor / 2 for name, tensor in eager.state_dict().items()})
    for model in (models[0], halved):
        model.remember(XS[0])
    assert not np.allclose(halved.state_dict()["query"], models[0].state_dict()["query"])
    assert not models[1].state_dict()["query"].any()


def test_the_state_can_be_saved_and_loaded(path, eager):
    model = anychip.load(path)
    for each in (model, eager):
        each.remember(XS[0])
    saved = model.state_dict()
    assert_same({name: torch.from_numpy(value) for name, value in saved.items()}, {"query": eager.query})
    model.state_dict()["query"][:] = 0
    for bad, words in (
        ({}, "lacks query"),
        (eager.state_dict(), "'tower.0.weight', which is no state"),
        ({"query": np.zeros(3, "f4")}, r"f32\[64\], and the value has shape \[3\]"),
        ({"query": np.zeros(64, int)}, "called with i64"),
        ([], "in a dict"),
    ):
        with pytest.raises(anychip.InputError, match=words):
            model.load_state_dict(bad)
    assert_same(model.compare(XS), eager.compare(XS))
    for state, strict in ((saved, True), (eager.state_dict(), False)):
        model.reset()
        model.load_state_dict(state, strict)
        assert_same(model.compare(XS), eager.compare(XS))


def test_threads_see_whole_states(path, eager):
    model, answers = anychip.load(path), [eager.tower(XS) @ eager.tower(x) for x in XS]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: model.remember(XS[n % 3]) or model.compare(XS), range(40)))
    assert all(any(torch.allclose(each, answer, atol=1e-4) for answer in answers) for each in found)


def test_a_forked_child_has_one_copy_of_the_state_for_all_methods(path):
    model, xs = anychip.load(path, threads=1), XS.numpy()
    model.remember(xs[0])
    before = model.compare(xs)
    if not (child := os.fork()):
        try:
            kept = np.array_equal(model.compare(xs), before)
            model.remember(xs[1])
            os._exit(0 if kept and not np.array_equal(model.compare(xs), before) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and np.array_equal(model.compare(xs), before)


def test_what_needs_forward_names_the_methods(path):
    model = anychip.load(path)
    for use in (lambda: model(XS), lambda: model.run({}), lambda: model.signature, lambda: anychip.Pipeline(model)):
        with pytest.raises(anychip.AnychipError, match="remember, compare"):
            use()
    with pytest.raises(anychip.ArtifactError, match="without forward"):
        anychip.LLM(path)
    with pytest.raises(anychip.DeviceError, match="share state"):
        anychip.load(path, {"remember": "cpu", "compare": "vulkan"})
    with pytest.raises(anychip.DeviceError, match="the methods are remember, compare"):
        anychip.load(path, {"forward": "cpu"})
    method = model.compare
    model.close()
    with pytest.raises(anychip.AnychipError, match="closed"):
        method(XS)

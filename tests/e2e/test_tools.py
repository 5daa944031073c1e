"""`inspect`, `compare`, `bench` and `run` cover every entry of a file."""

import copy
import json

import numpy as np
import pytest
import torch
from cases import format1
from helpers.harness import CPU
from torch import nn

import anychip
from anychip.artifact.reference import stored_calls
from anychip.cli import main
from anychip.comparison import results
from anychip.comparison.judging import PYTORCH
from anychip.core import sampling
from anychip.core.records import replace

CHAT, STEP = format1.path("chat"), "generation-step"


class Tally(nn.Module):
    """It has no forward. Its methods share a layer and a buffer."""

    def __init__(self):
        super().__init__()
        self.shared, self.head = nn.Linear(64, 64, bias=False), nn.Linear(64, 2, bias=False)
        self.register_buffer("total", torch.zeros(64))

    def add(self, x):
        self.total += self.shared(x).sum(0)
        return self.total * 2

    def read(self, y):
        return self.head(self.shared(y + self.total))


@pytest.fixture(scope="module")
def tally(tmp_path_factory):
    torch.manual_seed(0)
    module, path = Tally(), tmp_path_factory.mktemp("tools") / "tally.anychip"
    methods = {"add": (torch.randn(2, 64),), "read": (torch.randn(3, 64),)}
    anychip.compile(module, methods=methods, targets=CPU).save(path)
    np.savez(path.with_name("in.npz"), y=np.ones((3, 64), np.float32))
    return module, path


@pytest.fixture(scope="module")
def compared_chat(tmp_path_factory):
    saved = tmp_path_factory.mktemp("chat") / "cpu.results"
    return anychip.compare(CHAT, "cpu", save=saved), saved


@pytest.fixture
def printed(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return run


def test_inspect_shows_each_method_and_what_they_share_once(tally, printed):
    summary, text = printed("inspect", tally[1], "--json"), printed("inspect", tally[1])
    assert {name: entry["inputs"][0]["name"] for name, entry in summary["entries"].items()} == {"add": "x", "read": "y"}
    assert summary["shared_weight_bytes"] == (64 * 64 + 64) * 4 < summary["weight_bytes"] < 2 * 64 * 64 * 4
    assert text.count("total") == 1 and "state total: f32[64], used by add, read" in text
    assert list(printed("inspect", tally[1], "--entry", "read", "--json")["entries"]) == ["read"]


def test_inspect_says_which_modules_have_a_launch_plan(printed):
    summary = printed("inspect", CHAT, "--json")
    for entry in summary["entries"].values():
        modules = {module["target"]: module for module in entry["targets"]}
        assert "commands" in modules["cuda:sm_90"]["launch_plan"] and not modules["cuda:sm_90"]["no_launch_plan"]
        assert modules["vulkan"]["launch_plan"] is None and "Rebuild its code" in modules["vulkan"]["no_launch_plan"]
    with anychip.LLM(CHAT, "cpu") as llm:
        assert summary["generation"]["kv_cache_bytes_per_token"] * 16 == llm.page_bytes
    assert "no launch plan: its backend does not record calls" in printed("inspect", CHAT, "--entry", STEP)


def test_run_calls_the_method_that_is_named(tally, printed):
    module, path = tally
    (found,) = printed("run", path, "--entry", "read", "--inputs", path.with_name("in.npz"), "--json")[
        "outputs"
    ].values()
    assert np.allclose(found, module.read(torch.ones(3, 64)).detach(), atol=1e-5)
    assert "Choose one of add, read with --entry" in printed("run", path, status=2)


@pytest.mark.parametrize("command", ["inspect", "run", "bench", "compare"])
def test_a_missing_entry_is_refused_with_those_that_there_are(printed, command):
    assert f"no entry 'step'. It has forward, {STEP}." in printed(command, CHAT, "--entry", "step", status=2)


def test_compare_runs_each_method_and_gives_inputs_to_one(tally):
    path = tally[1]
    report = anychip.compare(path)
    assert report.ok and {name: each.status for name, each in report["cpu"].entries.items()} == {
        "add": "agrees",
        "read": "agrees",
    }
    assert ("add", "total") in {(measure.entry, measure.output) for measure in report["cpu"].measures}
    alone = anychip.compare(path, inputs=path.with_name("in.npz"), entry="read")
    assert alone.entries == ("read",) and alone["cpu"].status == "not compared" and not alone.ok
    with pytest.raises(anychip.InputError, match="Choose one of add, read"):
        anychip.compare(path, inputs=path.with_name("in.npz"))


def test_a_method_is_also_compared_on_the_state_that_another_left(tally, tmp_path):
    module, artifact = copy.deepcopy(tally[0]), anychip.Artifact.open(tally[1])
    report = anychip.compare(artifact, entry="read", save=tmp_path / "r")
    *_, call = calls = stored_calls(artifact, artifact.entries["read"])
    measured = {(x.call, x.output, x.against) for x in report["cpu"].measures}
    assert report.ok and (f"reference {len(calls)}", "output", PYTORCH) in measured and call.state[0].all()
    with torch.no_grad():
        module.total.copy_(torch.tensor(call.state[0]))
        output = results.read(tmp_path / "r").runs[0].entries["read"].outputs[-1][0]
        assert np.allclose(output.sample(output.count), module.read(torch.tensor(call.inputs[0])), atol=1e-5)


def test_compare_takes_real_steps_and_shows_times_beside_errors(compared_chat):
    report, saved = compared_chat
    forward, step = report["cpu"].entries.values()
    assert report.ok and report.entries == ("forward", STEP)
    assert [(each.output, each.against) for each in step.measures] == [("logits", "PyTorch")] and 0 < step.error < 1e-5
    assert [each.call for each in (*forward.timings, *step.timings)] == ["reference 1", "prefill", "decode"]
    loaded = anychip.compare(CHAT, [], load=saved)
    assert loaded.ok and loaded["cpu"].entries == report["cpu"].entries
    row = [f"{step.error:.1e}", f"{step.timings[0]}, {step.timings[1]}"]
    assert "  ".join(str(loaded).splitlines()[-3].split()).endswith("  ".join(" ".join(row).split()))
    assert "<td>{}</td><td>{}</td>".format(*row) in loaded.html()
    prefill = loaded.as_dict()["verdicts"][0]["entries"][STEP]["timings"][0]
    assert prefill["tokens_per_second"] == pytest.approx(1e3 * prefill["tokens"] / step.timings[0].median_ms)


def test_the_steps_of_two_machines_are_compared_with_each_other(compared_chat, tmp_path):
    found = results.read(compared_chat[1])
    (run,) = found.runs
    ((sample, prefill, decode),) = (outcome := run.entries[STEP]).outputs
    wrong = type(decode).of(decode.sample(decode.count) * 1.01)
    other = run.with_outcome(STEP, replace(outcome, outputs=((sample, prefill, wrong),)))
    results.write(tmp_path / "r", replace(found, runs=(other,)))
    _, verdict = anychip.compare(CHAT, [], load=[compared_chat[1], tmp_path / "r"]).verdicts
    assert [(each.entry, each.output) for each in verdict.measures if not each.ok] == [(STEP, "decode logits")]
    assert (verdict.status, verdict.entries["forward"].status) == ("differs", "agrees")


def test_results_that_lack_an_entry_do_not_pass_for_it(compared_chat, tmp_path):
    anychip.compare(CHAT, [], load=compared_chat[1], entry="forward", save=tmp_path / "r")
    report = anychip.compare(CHAT, [], load=tmp_path / "r")
    assert list(report["cpu"].entries) == ["forward"] and f"{STEP} on cpu from" in str(report).splitlines()[-1]
    with pytest.raises(anychip.InputError, match=f"none for {STEP}"):
        anychip.compare(CHAT, [], load=tmp_path / "r", entry=STEP)


def test_a_wrongly_sampled_token_differs(tmp_path, monkeypatch):
    """The worker's definition of sampling is changed, so that the kernel no longer agrees with it."""
    (tmp_path / "sitecustomize.py").write_text(
        f"import {sampling.__name__} as sampling\n"
        "right = sampling.sample_tokens\n"
        "sampling.sample_tokens = lambda logits, *rest, **more: right(logits * 2, *rest, **more)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    verdict = anychip.compare(CHAT, "cpu", entry=STEP)["cpu"]
    assert verdict.status == "differs" and "sampling is wrong" in verdict.failure
    assert all(measure.ok for measure in verdict.measures)


def test_bench_times_each_method(tally, printed):
    report = printed("bench", tally[1], "--seconds", "0", "--json")
    assert {name: each["inputs"] for name, each in report["entries"].items()} == {
        "add": {"x": [2, 64]},
        "read": {"y": [3, 64]},
    }


def test_bench_gives_prefill_and_decode_in_tokens_a_second(printed):
    options = "--device", "cpu", "--seconds", "0", "--prompt-tokens", "20", "--batch-size", "3"
    report = printed("bench", CHAT, *options, "--profile", "--json")
    assert report["median_ms"] == report["entries"]["forward"]["median_ms"]
    for phase, tokens in {"prefill": 20, "decode": 3}.items():
        found = report["entries"][STEP][phase]
        assert found["tokens_per_second"] == pytest.approx(1e3 * tokens / found["median_ms"])
        assert {"vector.paged_attention", "vector.sampling"} <= {line["name"] for line in found["profile"]["by_kernel"]}
    assert "decode in batches of 3" in printed("bench", CHAT, *options, "--entry", STEP)
    assert "a prompt may have at most" in printed("bench", CHAT, "--entry", STEP, "--prompt-tokens", "9999", status=2)

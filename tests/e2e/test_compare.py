"""`compare` with the CPU alone: what counts as agreement, result files, and traced code."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers.harness import CPU, DYNAMIC
from torch import nn

import anychip
from anychip.cli import main
from anychip.comparison import results
from anychip.comparison.digests import Output, Sketch
from anychip.core.records import replace

FOREIGN = "cpu:aarch64" if "x86" in CPU else "cpu:x86-64-v3"
IDS = {"ids": np.arange(6).reshape(2, 3)}


class Tagger(nn.Module):
    """It has dynamic sizes, state, an index that can be out of range, and an output too large to store."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(10, 8), nn.Linear(8, 4000)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, ids):
        self.calls += 1
        return {"logits": self.head(self.table(ids)).relu(), "odd": ids % 2 == 1}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Tagger()


@pytest.fixture(scope="module")
def artifact(model):
    ids = torch.randint(0, 10, (3, 20))
    return anychip.compile(model, (ids,), dynamic_shapes=({0: DYNAMIC, 1: DYNAMIC},), targets=[CPU, FOREIGN])


@pytest.fixture(scope="module")
def saved(artifact, tmp_path_factory):
    path = tmp_path_factory.mktemp("compare") / "cpu.results"
    assert anychip.compare(artifact, save=path).ok
    return path


def test_a_script_without_a_main_guard_compares_an_artifact_in_memory(artifact, tmp_path):
    artifact.save(tmp_path / "model.anychip")
    (tmp_path / "script.py").write_text(
        "import os, sys, anychip\n"
        "artifact = anychip.Artifact.open('model.anychip')\n"
        "os.remove('model.anychip')\n"
        "report = anychip.compare(artifact)\n"
        "print(report.ok, *report.not_run, *{'torch', 'iree.compiler'} & sys.modules.keys())\n"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["True", FOREIGN], done.stderr


def test_nothing_to_compare_against_is_not_ok(artifact, tmp_path, capsys):
    artifact.save(tmp_path / "model.anychip")
    np.savez(tmp_path / "in.npz", **IDS)
    arguments = ["compare", str(tmp_path / "model.anychip"), "--inputs", str(tmp_path / "in.npz")]
    assert main(arguments) == 2 and "NOT COMPARED" in capsys.readouterr().out
    assert main([*arguments, "--json", "--save", str(tmp_path / "r")]) == 0
    assert json.loads(capsys.readouterr().out)["ok"] is False
    assert not anychip.compare(artifact, [], IDS, load=[tmp_path / "r", tmp_path / "r"]).ok
    assert anychip.compare(artifact, inputs=IDS, load=tmp_path / "r").ok
    assert not anychip.compare(artifact, "none").ok


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"devices": "gpu"}, "no device 'gpu'"),
        ({"devices": ["cuda"]}, "none for cuda"),
        ({"devices": [FOREIGN]}, "No device here"),
        ({"inputs": {"ids": np.arange(3)}}, "compiled for"),
        ({"inputs": {"ids": np.full((2, 3), 10)}}, "ids"),
        ({"inputs": [1]}, "a dict with ids"),
        ({"weights": {}}, "lack"),
        ({"timeout": 0}, "positive"),
        ({"save": "no/such/folder/r"}, "Cannot write"),
        ({"load": "no-such-file"}, "Cannot read"),
        ({"load": __file__}, "not a result file"),
    ],
)
def test_mistakes_are_explained(artifact, options, words):
    with pytest.raises(anychip.AnychipError, match=words):
        anychip.compare(artifact, **options)


def test_a_hang_is_a_failure(artifact, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    report = anychip.compare(artifact, timeout=0.5)
    assert report.differs and report["cpu"].status == "failed" and "no answer in 0.5 s" in report["cpu"].failure


def test_results_are_judged_where_nothing_can_run(artifact, saved, tmp_path):
    artifact.save(tmp_path / "bare.anychip", weights=False)
    report = anychip.compare(tmp_path / "bare.anychip", load=saved)
    assert report.ok and report.baseline == "PyTorch" and list(report.not_run) == [FOREIGN]
    assert any(measure.sampled for measure in report["cpu"].measures) and saved.stat().st_size < 600_000


def test_results_of_another_question_are_refused(artifact, model, saved, tmp_path):
    with pytest.raises(anychip.InputError, match="other inputs"):
        anychip.compare(artifact, inputs=IDS, load=saved)
    with pytest.raises(anychip.WeightsError, match="other weights"):
        anychip.compare(artifact, weights={name: x + 1 for name, x in model.state_dict().items()}, load=saved)
    found = results.read(saved)
    (run,), asked = found.runs, found.entries["forward"]
    other_code = run.with_outcome("forward", replace(run.entries["forward"], code="0"))
    questions = [{"forward": replace(asked, program="0")}, {"forward": asked, "encode": asked}]
    for other in (*(replace(found, entries=each) for each in questions), replace(found, runs=(other_code,))):
        results.write(tmp_path / "other", other)
        with pytest.raises(anychip.ArtifactError, match="another file"):
            anychip.compare(artifact, load=tmp_path / "other")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:20], "cut short"),
        (lambda data: data[:-1], "checksum"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data[:8] + b"\x63" + data[9:], "Upgrade anychip"),
    ],
)
def test_damaged_and_newer_results_are_refused(saved, tmp_path, spoil, words):
    (tmp_path / "spoilt").write_bytes(spoil(saved.read_bytes()))
    with pytest.raises(anychip.ArtifactError, match=words):
        results.read(tmp_path / "spoilt")


def test_the_first_format_stays_readable():
    """The file was written by release 0.1.0. Never write it again."""
    tensor = np.arange(300, dtype=np.float32).reshape(3, 100)
    tensor[1, 1] = -np.inf
    (run,) = results.read(Path(__file__).parents[1] / "format1/first.results").runs
    outcome = run.entries["forward"]
    assert run.target == "cuda:sm_90" and outcome.outputs == ((Output.of(tensor).shrunk(16),),)
    assert outcome.trace.sketches == ((Sketch.of(tensor),),) and outcome.trace.probes[0].origin.module == "head"


def test_a_sketch_estimates_the_relative_error():
    random = np.random.default_rng(0)
    tensor = random.normal(size=(127, 10_000)).astype(np.float32)
    for change in (1e-3 * random.normal(size=tensor.shape), np.full(tensor.shape, 1e-3)):
        assert Sketch.of(tensor + change).error(Sketch.of(tensor)) == pytest.approx(1e-3, rel=0.3)


@pytest.mark.parametrize("wrong", [0.02, np.nan, -np.inf])
def test_one_wrong_element_outside_the_sample_is_seen(wrong):
    random = np.random.default_rng(0)
    right = random.normal(size=(1000, 1000)).astype(np.float32)
    rounded = right + 1e-6 * random.normal(size=right.shape).astype(np.float32)
    assert Output.of(rounded).shrunk(100).against(Output.of(right)).within(1e-4)
    rounded[0, 0] += wrong
    assert not Output.of(rounded).shrunk(100).against(Output.of(right)).within(1e-4)


def test_a_traced_file_is_still_the_model(artifact, tmp_path):
    artifact.save(tmp_path / "model.anychip")
    assert main(["compare", str(tmp_path / "model.anychip"), "--trace", str(tmp_path / "traced.anychip")]) == 0
    logits = [anychip.load(tmp_path / f"{name}.anychip")(**IDS)["logits"] for name in ("model", "traced")]
    np.testing.assert_array_equal(*logits)
    report = anychip.compare(tmp_path / "traced.anychip", locate=True)
    assert report.ok and {"table", "head"} <= {layer.module for layer in report["cpu"].layers}
    assert max(layer.error for layer in report["cpu"].layers) < 1e-5

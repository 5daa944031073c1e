"""The tuner: what it chooses, what it survives, and the file that `compile` reads."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from cases import format1
from helpers.harness import CPU, assert_same
from torch import nn
from unit.test_tuning import JOB, LINEAR

import anychip
from anychip import kernels
from anychip.artifact.selection import selected
from anychip.cli import main
from anychip.core.records import replace
from anychip.kernels import sites
from anychip.kernels.tuning_table import TuningRecord, TuningTable
from anychip.targets import TARGETS
from anychip.targets.cpu.kernel_timer import CpuKernelTimer
from anychip.tuning import calls, points, worker
from anychip.tuning.operands import operands

LAYER = nn.Linear(600, 200)


def compiled(**options):
    return anychip.compile(LAYER, torch.ones(5, 600), None, ({0: torch.export.Dim("rows")},), CPU, **options)


@pytest.fixture(scope="module")
def artifact():
    return compiled()


def calls_of(artifact, target, at):
    chosen = points.by_entry(artifact, selected(artifact), at, JOB.device)
    return calls.of_sites(selected(artifact), target, chosen, artifact.entries)


def test_a_band_is_tuned_only_around_the_sizes_that_were_asked_for():
    rows, target = ({0: torch.export.Dim("rows", max=500)},), TARGETS["cuda:sm_90"]
    built = anychip.compile(LAYER, torch.ones(5, 600), None, rows, target.name, "f16")
    (found,) = calls_of(built, target.name, [{"rows": 200}, {"rows": 400}])
    assert (found.site.band.above, found.reach) == (16, (130, 540))
    assert sorted(call["rows"] for call in found.nearby) == [134, 266, 267, 500]

    usual, other = list(kernels.candidates(found.site, target))[:2]
    table = TuningTable([replace(TuningRecord.of(found.site, target, other), reach=found.reach)])
    before, after = (each.main.module(target.name) for each in (built, anychip.compile(built, tuning=table)))
    assert f"; up to 129: {usual}; up to 540: {other}" in after.sites[0].detail
    assert after.sites[0].detail.replace(f"; up to 129: {usual}; up to 540: {other}", "") == before.sites[0].detail
    assert after.kernel_sites == before.kernel_sites  # so that the tuned file can be tuned again


def test_sizes_are_given_as_people_have_them(artifact):
    for at in ({"rows": 7}, [{"rows": np.int64(7)}]):
        assert json.dumps(calls_of(artifact, CPU, at)[0].asked) == '[{"rows": 7}]'
    with pytest.raises(anychip.InputError, match="a list of sizes"):
        anychip.tune(artifact, at=[7])
    with pytest.raises(anychip.DeviceError, match="not on vulkan"):
        anychip.tune(artifact, "vulkan")


def test_every_configuration_is_right():
    processor, sizes = CpuKernelTimer(JOB.device, JOB.target, 1), JOB.calls[1]
    data = operands(LINEAR, sizes)
    expected = data["x"].astype(float) @ data["weight"].T + data["bias"]
    for name, build in kernels.candidates(LINEAR, JOB.target).items():
        np.testing.assert_allclose(processor.bind(build(), data, sizes).result(), expected, atol=1e-5, err_msg=name)


def test_a_configuration_that_crashes_or_hangs_is_dropped(monkeypatch):
    fake = """
import os, time
from anychip.tuning import race, worker
def troubled(job, timer, skipped, starting):
    for name, trouble in (("a", lambda: os._exit(1)), ("b", lambda: time.sleep(600)), ("c", lambda: 1 / 0)):
        if name not in skipped:
            starting(name), print("noise", flush=True), trouble()
    return race.Result("d")
race.race = troubled
worker.serve()
"""
    monkeypatch.setattr(worker, "_COMMAND", fake)
    monkeypatch.setattr(worker, "_PATIENCE", 3)
    with closing(worker.Racer()) as racer:
        result = racer.race(JOB)
    assert result.config == "d"
    assert [why.split()[0] for why in result.dropped.values()] == ["crashed", "hung", "failed"]


def test_the_command_keeps_other_entries(artifact, tmp_path, capsys):
    artifact.save(file := tmp_path / "model.anychip", weights=False)
    other = TuningRecord.of(LINEAR, TARGETS["cuda:sm_90"], "any")
    TuningTable([other]).save(output := tmp_path / "tuning.json")
    assert main(["tune", str(file), "-o", str(output), "--at", "rows=7", "--seconds", "0.5"]) == 0
    kept, new = TuningTable.read(output).records
    assert kept == other and (new.target, new.site) == (CPU, LINEAR) and new.measured["sizes"] == [{"rows": 7}]
    assert main(["tune", str(file), "-o", str(output), "--at", "batch=7"]) == 2
    assert "It has: rows" in capsys.readouterr().err


def test_a_compile_uses_the_table_unless_it_is_stale(artifact, tmp_path, caplog):
    entry = TuningRecord.of(LINEAR, TARGETS[CPU], "slabs of 128")
    TuningTable([entry]).save(path := tmp_path / "tuning.json")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    tuned, x = anychip.compile(artifact, tuning=path), torch.randn(9, 600)
    assert "slabs of 128" in tuned.main.module(CPU).sites[0].detail
    assert_same(anychip.load(tuned)(x), LAYER(x).detach())
    stale = anychip.compile(artifact, tuning=TuningTable([replace(entry, version=0)]))
    assert stale.main.module(CPU).sites == artifact.main.module(CPU).sites and "Tune again" in caplog.text


def test_the_same_inputs_give_the_same_file(artifact, tmp_path):
    artifact.save(tmp_path / "first")
    compiled().save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_tuning_covers_and_changes_every_entry():
    """A language model's file of format 1, whose step has kernels of its own."""
    old = anychip.Artifact.open(format1.path("chat"))
    found = anychip.tune(old, "cpu", entry="generation-step", at=[{"tokens": 3}], seconds=1).records
    assert found and all(
        (each.measured["entries"], each.measured["sizes"]) == (["generation-step"], [{"rows": 3}]) for each in found
    )

    target = TARGETS[found[0].target]
    work = [each for each in calls_of(old, target.name, []) if isinstance(each.site, sites.Linear)]
    tuned = anychip.compile(
        old, tuning=TuningTable(TuningRecord.of(each.site, target, "blocks of 44 tiles") for each in work)
    )
    for entry in selected(tuned):
        symbols = {site.symbol for site in entry.module(target.name).sites if site.op == "linear"}
        used = [
            sites.decode(each.site) for each in entry.module(target.name).kernel_sites if each.site["op"] == "Linear"
        ]
        assert symbols == {kernels.offer(site, target, "blocks of 44 tiles").name for site in used}
        assert symbols != {kernels.offer(site, target).name for site in used}
    format1.assert_answers("chat", "cpu", tuned)

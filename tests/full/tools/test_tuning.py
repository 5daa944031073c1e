"""The tuner: what it chooses, what it survives, and the file that `compile` reads."""

import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cases import format1
from helpers.harness import CPU, assert_same
from torch import nn

import anychip
from anychip import kernels
from anychip.artifact.selection import selected
from anychip.cli import main
from anychip.core.records import replace
from anychip.kernels import sites
from anychip.kernels.table import Table, TuningRecord
from anychip.targets import TARGETS, devices
from anychip.targets.cpu.kernel_timer import CpuKernelTimer
from anychip.tuning import calls, isolation, points, race
from anychip.tuning.operands import operands
from anychip.weights.packing import Packing

LINEAR = sites.Linear("f32", {"rows": sites.Size()}, 600, 200, bias=True)
JOB = race.Job(LINEAR, [{"rows": 1}, {"rows": 301}], TARGETS[CPU], devices.find("cpu")[0], 1, 60)
LAYER = nn.Linear(600, 200)


def compiled(**options):
    return anychip.compile(LAYER, torch.ones(5, 600), None, ({0: torch.export.Dim("rows")},), CPU, **options)


@pytest.fixture(scope="module")
def artifact():
    return compiled()


def timer(bind):
    return SimpleNamespace(bind=bind, max_elements=1 << 22, turn_seconds=0)


def calls_of(artifact, target, at):
    chosen = points.by_entry(artifact, selected(artifact), at, JOB.device)
    return calls.of_sites(selected(artifact), target, chosen, artifact.entries)


class Scripted:
    def __init__(self, value, seconds):
        self.result, self.seconds = lambda: np.full(3, value, np.float32), lambda: seconds


@pytest.mark.parametrize(
    ("script", "chosen", "dropped"),
    [
        ({"slabs of 128": (1, [0.9, 0.8]), "slabs of 512": (1, [0.95, 0.9])}, "slabs of 128", {}),
        ({"slabs of 128": (2, [0.1, 0.1]), "slabs of 512": (1, [0.9, 0.9])}, "slabs of 512", {"slabs of 128"}),
        ({"slabs of 128": (np.nan, [0.1, 0.1]), "slabs of 512": (1, [0.99, 0.99])}, None, {"slabs of 128"}),
        ({"slabs of 128": (1, [0.1, 1.01])}, None, {}),
    ],
)
def test_only_what_is_right_and_never_slower_wins(script, chosen, dropped):
    by_code = {kernels.candidates(LINEAR, JOB.target)[name]().name: found for name, found in script.items()}

    def bind(launch, buffers, sizes):
        value, seconds = by_code.get(launch.name, (1, [1, 1]))
        return Scripted(value, seconds[JOB.calls.index(sizes)])

    result = race.race(JOB, timer(bind), (), len)
    assert (result.config, set(result.dropped)) == (chosen, set(dropped))


@pytest.mark.parametrize(("nearby", "chosen"), [(1.01, "slabs of 128"), (1.1, None)])
def test_a_winner_must_not_lose_at_nearby_sizes(nearby, chosen):
    quicker = kernels.candidates(LINEAR, JOB.target)["slabs of 128"]().name

    def bind(launch, buffers, sizes):
        assert buffers["x"].shape == (sizes["rows"], 600)
        return Scripted(1, 1 if launch.name != quicker else 0.5 if sizes in JOB.calls else nearby)

    assert race.race(replace(JOB, nearby=[{"rows": 10**9}, {"rows": 75}]), timer(bind), (), len).config == chosen


def test_a_band_is_tuned_only_around_the_sizes_that_were_asked_for():
    rows, target = ({0: torch.export.Dim("rows", max=500)},), TARGETS["cuda:sm_90"]
    built = anychip.compile(LAYER, torch.ones(5, 600), None, rows, target.name, "f16")
    (found,) = calls_of(built, target.name, [{"rows": 200}, {"rows": 400}])
    assert (found.site.band.above, found.reach) == (16, (130, 540))
    assert sorted(call["rows"] for call in found.nearby) == [134, 266, 267, 500]

    usual, other = list(kernels.candidates(found.site, target))[:2]
    table = Table([replace(TuningRecord.of(found.site, target, other), reach=found.reach)])
    before, after = (each.main.module(target.name) for each in (built, anychip.compile(built, tuning=table)))
    assert f"; up to 129: {usual}; up to 540: {other}" in after.sites[0].detail
    assert after.sites[0].detail.replace(f"; up to 129: {usual}; up to 540: {other}", "") == before.sites[0].detail
    assert after.kernel_sites == before.kernel_sites  # so that the tuned file can be tuned again


@pytest.mark.parametrize("reach", [[1, 5], [1, 99], [20, 30], [17, 40], [30, 99], [50, 99], [17, 17]])
def test_each_size_of_a_band_is_served_once(reach):
    site, target = replace(LINEAR, band=sites.Band(16, 40)), TARGETS["cuda:sm_90"]
    parts = Table([replace(TuningRecord.of(site, target, "tuned"), reach=reach)]).choices(site, target)
    for rows in range(1, 60):
        expected = ["tuned" if reach[0] <= rows <= reach[1] else None] * (16 < rows <= 40)
        assert [config for part, config in parts if sites.serves(part, {"rows": rows})] == expected


@pytest.mark.parametrize("reach", [[0, 5], [5, 4], [1], 7, [1.5, 3], "ab", [1, 2**40]])
def test_a_reach_must_be_a_range(tmp_path, reach):
    Table([replace(TuningRecord.of(LINEAR, TARGETS[CPU], "usual"), reach=reach)]).save(path := tmp_path / "tuning.json")
    with pytest.raises(anychip.CompileError, match="is not a tuning file"):
        Table.read(path)


def test_sizes_are_given_as_people_have_them(artifact):
    for at in ({"rows": 7}, [{"rows": np.int64(7)}]):
        assert json.dumps(calls_of(artifact, CPU, at)[0].asked) == '[{"rows": 7}]'
    with pytest.raises(anychip.InputError, match="a list of sizes"):
        anychip.tune(artifact, at=[7])
    with pytest.raises(anychip.DeviceError, match="not on vulkan"):
        anychip.tune(artifact, "vulkan")


def test_other_sizes_share_the_weights():
    site = replace(LINEAR, packing=Packing("int8", rounds=True))
    first = operands(site, {"rows": 1})
    second = operands(site, {"rows": 9}, like=first)
    assert second.keys() == first.keys() and second["x"].dtype == first["x"].dtype and len(second["row_scales"]) == 9
    assert all(second[name] is first[name] for name in ("weight", "scales", "sums"))


def test_a_large_file_of_another_kind_gets_a_short_error(tmp_path):
    (path := tmp_path / "model").write_bytes(b"\x89" * 100_000)
    with pytest.raises(anychip.CompileError, match=r"is not a tuning file .{,200}$"):
        Table.read(path)


def test_every_configuration_is_right():
    processor, sizes = CpuKernelTimer(JOB.device, JOB.target, 1), JOB.calls[1]
    data = operands(LINEAR, sizes)
    expected = data["x"].astype(float) @ data["weight"].T + data["bias"]
    for name, build in kernels.candidates(LINEAR, JOB.target).items():
        np.testing.assert_allclose(processor.bind(build(), data, sizes).result(), expected, atol=1e-5, err_msg=name)


def test_a_configuration_that_crashes_or_hangs_is_dropped(monkeypatch):
    fake = """
import os, time
from anychip.tuning import isolation, race
def troubled(job, timer, skipped, starting):
    for name, trouble in (("a", lambda: os._exit(1)), ("b", lambda: time.sleep(600)), ("c", lambda: 1 / 0)):
        if name not in skipped:
            starting(name), print("noise", flush=True), trouble()
    return race.Result("d")
race.race = troubled
isolation.serve()
"""
    monkeypatch.setattr(isolation, "_COMMAND", fake)
    monkeypatch.setattr(isolation, "_PATIENCE", 3)
    with closing(isolation.Racer()) as racer:
        result = racer.race(JOB)
    assert result.config == "d"
    assert [why.split()[0] for why in result.dropped.values()] == ["crashed", "hung", "failed"]


def test_the_command_keeps_other_entries(artifact, tmp_path, capsys):
    artifact.save(file := tmp_path / "model.anychip", weights=False)
    other = TuningRecord.of(LINEAR, TARGETS["cuda:sm_90"], "any")
    Table([other]).save(output := tmp_path / "tuning.json")
    assert main(["tune", str(file), "-o", str(output), "--at", "rows=7", "--seconds", "0.5"]) == 0
    kept, new = Table.read(output).records
    assert kept == other and (new.target, new.site) == (CPU, LINEAR) and new.measured["sizes"] == [{"rows": 7}]
    assert main(["tune", str(file), "-o", str(output), "--at", "batch=7"]) == 2
    assert "It has: rows" in capsys.readouterr().err


def test_a_compile_uses_the_table_unless_it_is_stale(artifact, tmp_path, caplog):
    entry = TuningRecord.of(LINEAR, TARGETS[CPU], "slabs of 128")
    Table([entry]).save(path := tmp_path / "tuning.json")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    tuned, x = anychip.compile(artifact, tuning=path), torch.randn(9, 600)
    assert "slabs of 128" in tuned.main.module(CPU).sites[0].detail
    assert_same(anychip.load(tuned)(x), LAYER(x).detach())
    stale = anychip.compile(artifact, tuning=Table([replace(entry, version=0)]))
    assert stale.main.module(CPU).sites == artifact.main.module(CPU).sites and "Tune again" in caplog.text


def test_an_entry_without_a_band_serves_every_band():
    target = TARGETS["cuda:sm_90"]
    few, many = kernels.bands(LINEAR, target)
    table = Table([TuningRecord.of(LINEAR, target, "any"), TuningRecord.of(few, target, "own")])
    assert [table.choices(site, target) for site in (few, many)] == [[(few, "own")], [(many, "any")]]


def test_an_entry_for_sixteen_rows_of_int4_serves_the_bands_within_it():
    target, whole = TARGETS["cuda:sm_90"], replace(LINEAR, dtype="f16", packing=Packing("int4", 32, "bf16"))
    table = Table([TuningRecord.of(replace(whole, band=sites.Band(0, 16)), target, "few")])
    chosen = {site.band.most: table.choices(site, target)[0][1] for site in kernels.bands(whole, target)}
    assert {most: config for most, config in chosen.items() if config} == {8: "few", 16: "few"}


def test_the_innermost_band_around_a_site_serves_it():
    target, bands = TARGETS["cuda:sm_90"], {"wide": (0, 99), "narrow": (16, 64), "open": (16, None), "part": (20, 30)}
    table = Table(
        TuningRecord.of(replace(LINEAR, band=sites.Band(*ends)), target, name) for name, ends in bands.items()
    )
    expected = {(16, 40): "narrow", (8, 40): "wide", (64, 128): "open", (8, 128): None}
    assert {ends: table.choices(replace(LINEAR, band=sites.Band(*ends)), target)[0][1] for ends in expected} == expected


def test_the_same_inputs_give_the_same_file(artifact, tmp_path):
    artifact.save(tmp_path / "first")
    compiled().save(tmp_path / "second")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_file_of_format_1_opens():
    (entry,) = Table.read(Path(__file__).parents[2] / "format1/first.tuning.json").records
    assert (entry.site, entry.config, entry.measured["us"]) == (LINEAR, "slabs of 128", [9.0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a tuning file"),
        ("[]", "not a tuning file"),
        (json.dumps({"format": 1, "entries": [{"chip": 3}]}), "not a tuning file"),
        (json.dumps({"format": 3}), "Upgrade anychip"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(tmp_path, content, message):
    if content is not None:
        (tmp_path / "tuning.json").write_text(content)
    with pytest.raises(anychip.CompileError, match=message):
        anychip.compile("no such model", tuning=tmp_path / "tuning.json")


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
        old, tuning=Table(TuningRecord.of(each.site, target, "blocks of 44 tiles") for each in work)
    )
    for entry in selected(tuned):
        symbols = {site.symbol for site in entry.module(target.name).sites if site.op == "linear"}
        used = [
            sites.decode(each.site) for each in entry.module(target.name).kernel_sites if each.site["op"] == "Linear"
        ]
        assert symbols == {kernels.offer(site, target, "blocks of 44 tiles").name for site in used}
        assert symbols != {kernels.offer(site, target).name for site in used}
    format1.assert_answers("chat", "cpu", tuned)

"""What the tuner chooses, and which sites a tuning file serves."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.harness import CPU

import anychip
from anychip import kernels
from anychip.core.records import replace
from anychip.kernels import sites
from anychip.kernels.tuning_table import TuningRecord, TuningTable
from anychip.targets import TARGETS, devices
from anychip.tuning import race
from anychip.tuning.operands import operands
from anychip.weights.packing import Packing

LINEAR = sites.Linear("f32", {"rows": sites.Size()}, 600, 200, bias=True)
JOB = race.Job(LINEAR, [{"rows": 1}, {"rows": 301}], TARGETS[CPU], devices.find("cpu")[0], 1, 60)


def timer(bind):
    return SimpleNamespace(bind=bind, max_elements=1 << 22, turn_seconds=0)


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


@pytest.mark.parametrize("reach", [[1, 5], [1, 99], [20, 30], [17, 40], [30, 99], [50, 99], [17, 17]])
def test_each_size_of_a_band_is_served_once(reach):
    site, target = replace(LINEAR, band=sites.Band(16, 40)), TARGETS["cuda:sm_90"]
    parts = TuningTable([replace(TuningRecord.of(site, target, "tuned"), reach=reach)]).choices(site, target)
    for rows in range(1, 60):
        expected = ["tuned" if reach[0] <= rows <= reach[1] else None] * (16 < rows <= 40)
        assert [config for part, config in parts if sites.serves(part, {"rows": rows})] == expected


@pytest.mark.parametrize("reach", [[0, 5], [5, 4], [1], 7, [1.5, 3], "ab", [1, 2**40]])
def test_a_reach_must_be_a_range(tmp_path, reach):
    TuningTable([replace(TuningRecord.of(LINEAR, TARGETS[CPU], "usual"), reach=reach)]).save(
        path := tmp_path / "tuning.json"
    )
    with pytest.raises(anychip.CompileError, match="is not a tuning file"):
        TuningTable.read(path)


def test_other_sizes_share_the_weights():
    site = replace(LINEAR, packing=Packing("int8", rounds=True))
    first = operands(site, {"rows": 1})
    second = operands(site, {"rows": 9}, like=first)
    assert second.keys() == first.keys() and second["x"].dtype == first["x"].dtype and len(second["row_scales"]) == 9
    assert all(second[name] is first[name] for name in ("weight", "scales", "sums"))


def test_a_large_file_of_another_kind_gets_a_short_error(tmp_path):
    (path := tmp_path / "model").write_bytes(b"\x89" * 100_000)
    with pytest.raises(anychip.CompileError, match=r"is not a tuning file .{,200}$"):
        TuningTable.read(path)


def test_an_entry_without_a_band_serves_every_band():
    target = TARGETS["cuda:sm_90"]
    few, many = kernels.bands(LINEAR, target)
    table = TuningTable([TuningRecord.of(LINEAR, target, "any"), TuningRecord.of(few, target, "own")])
    assert [table.choices(site, target) for site in (few, many)] == [[(few, "own")], [(many, "any")]]


def test_an_entry_for_sixteen_rows_of_int4_serves_the_bands_within_it():
    target, whole = TARGETS["cuda:sm_90"], replace(LINEAR, dtype="f16", packing=Packing("int4", 32, "bf16"))
    table = TuningTable([TuningRecord.of(replace(whole, band=sites.Band(0, 16)), target, "few")])
    chosen = {site.band.max_work: table.choices(site, target)[0][1] for site in kernels.bands(whole, target)}
    assert {most: config for most, config in chosen.items() if config} == {8: "few", 16: "few"}


def test_the_innermost_band_around_a_site_serves_it():
    target, bands = TARGETS["cuda:sm_90"], {"wide": (0, 99), "narrow": (16, 64), "open": (16, None), "part": (20, 30)}
    table = TuningTable(
        TuningRecord.of(replace(LINEAR, band=sites.Band(*ends)), target, name) for name, ends in bands.items()
    )
    expected = {(16, 40): "narrow", (8, 40): "wide", (64, 128): "open", (8, 128): None}
    assert {ends: table.choices(replace(LINEAR, band=sites.Band(*ends)), target)[0][1] for ends in expected} == expected


def test_a_file_of_format_1_opens():
    (entry,) = TuningTable.read(Path(__file__).parents[1] / "format1/first.tuning.json").records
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

"""Tuning files: what they survive, and the sizes at which each entry is tuned."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from cases import format1

import anychip
from anychip import kernels
from anychip.artifact.selection import selected
from anychip.core.records import replace
from anychip.kernels import sites
from anychip.kernels.tuning_table import TuningRecord, TuningTable
from anychip.targets import TARGETS
from anychip.tuning import calls, points
from anychip.weights.packing import Packing

CPU = TARGETS["cpu:x86-64-v3"]
LINEAR = sites.Linear("f32", {"rows": sites.Size()}, 600, 200, bias=True)
FORMAT_1 = Path(__file__).parents[1] / "format1/plain.tuning.json"


def test_a_site_has_one_form():
    slide, packing = sites.Slide(3, 2, 4, 1), Packing("int4", 32, "f16", True, True)
    sizes = {"batch": sites.Size(None, 4), "width": sites.Size(9)}
    site = sites.Convolution("f16", sizes, 8, 16, slide, sites.Slide(1), packing=packing, band=sites.Band(2, 5))
    written = {
        "op": "Convolution",
        "dtype": "f16",
        "sizes": {"batch": {"multiple": 4}, "width": {"value": 9}},
        "channels": 8,
        "outputs": 16,
        "down": {"taps": 3, "stride": 2, "dilation": 4, "padding": 1},
        "across": {"taps": 1},
        "packing": {"element": "int4", "group": 32, "scales": "f16", "zeros": True, "rounds": True},
        "band": {"above": 2, "most": 5},
    }
    assert sites.encode(site) == written
    assert sites.decode(written) == sites.decode(written | {"bias": False, "activation": None}) == site


def test_tuning_outlasts_renaming_moving_and_comments(tmp_path):
    TuningTable([TuningRecord.of(LINEAR, CPU, "slabs of 128")]).save(path := tmp_path / "tuning.json")
    copy = shutil.copytree(Path(anychip.__file__).parent, tmp_path / "anychip")
    (copy / "kernels/vector/matmul.py").rename(copy / "kernels/vector/dense.py")
    for file in (copy / "kernels").rglob("*.py"):
        text = re.sub(r'(?<!")\bLinear\b', "Dense", file.read_text()).replace(
            "vector.matmul import", "vector.dense import"
        )
        if file.parent.name == "vector" or file.name == "sites.py":
            text = re.sub(r"(site\.|^    )outputs\b(?=[^,])", r"\1out_features", text, flags=re.MULTILINE)
        file.write_text(f"{text}\n# A comment.\n")
    script = f"""
from anychip import kernels
from anychip.kernels import sites, tuning_table
from anychip.targets import TARGETS
site, target = sites.Dense("f32", {{"rows": sites.Size()}}, 600, out_features=200, bias=True), TARGETS["{CPU.name}"]
((_, config),) = tuning_table.TuningTable.read({str(path)!r}).choices(site, target)
print(kernels.offer(site, target, config).name)
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    found = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()
    assert found == kernels.offer(LINEAR, CPU, "slabs of 128").name != kernels.offer(LINEAR, CPU).name


def test_a_record_for_another_version_or_a_later_feature_is_kept_but_not_used(tmp_path):
    current = TuningRecord.of(LINEAR, CPU, "slabs of 128")
    later = replace(current, encoded_site=current.encoded_site | {"sparse": True})
    TuningTable([replace(current, version=0), later]).save(path := tmp_path / "tuning.json")
    table = TuningTable.read(path)
    assert table.choices(LINEAR, CPU) == [(LINEAR, None)]
    assert table.outdated(CPU) == table.records == [replace(current, version=0), later]
    assert TuningTable([*table.records, current]).outdated(CPU) == [later]


def test_every_record_of_format_1_applies(tmp_path):
    old = json.loads(FORMAT_1.read_text())["entries"]
    TuningTable.read(FORMAT_1).save(path := tmp_path / "tuning.json")
    assert old and json.loads(path.read_text())["format"] == 2
    for table in (TuningTable.read(FORMAT_1), TuningTable.read(path)):
        for record in old:
            choices = table.choices(sites.decode(record["site"]), TARGETS[record["chip"]])
            assert record["config"] in [config for _, config in choices]


@pytest.fixture(scope="module")
def chat():
    return anychip.Artifact.open(format1.path("chat"))


def rows_of(artifact, target, at=(), entry=None):
    """For each linear layer, the rows that are asked for, those that are nearby, and the entries that ask."""
    entries, wanted = selected(artifact), [each.name for each in selected(artifact, entry)]
    chosen = points.by_entry(artifact, entries, at, SimpleNamespace(max_batched_tokens=512))
    return [
        (*({call["rows"] for call in group} for group in (each.asked, each.nearby)), each.entries)
        for each in calls.of_sites(entries, target, chosen, wanted)
        if isinstance(each.site, sites.Linear)
    ]


def test_the_step_of_a_format_1_file_is_tuned_for_decode_and_prefill(chat):
    found = rows_of(chat, chat.targets[0])
    shared = [asked for asked, _, names in found if names == ["forward", "generation-step"]]
    assert any(asked > {1, 32, 512} for asked in shared)
    assert any({1, 32} <= asked and 512 not in asked for asked, *_ in found)  # a prefill has logits for one token


def test_each_entry_takes_the_sizes_that_it_has(chat):
    found = rows_of(chat, chat.targets[0], [{"batch": 3, "sequence": 7}, {"tokens": 300}])
    assert {frozenset(asked) for asked, *_ in found} == {frozenset({21, 300}), frozenset({21, 1})}
    with pytest.raises(anychip.InputError, match=r"It has: .*sequence.*tokens"):
        rows_of(chat, chat.targets[0], [{"frames": 3}])


def test_tuning_one_entry_guards_the_sizes_of_the_others(chat):
    found = rows_of(chat, chat.targets[0], [{"batch": 3, "sequence": 7}], "forward")
    assert found and all(asked == {21} and {1, 32} <= near and names == ["forward"] for asked, near, names in found)


@pytest.mark.parametrize("name", ["plain", "quantized", "text", "image", "chat"])
def test_every_site_of_a_format_1_file_still_has_its_kernel(name):
    modules = [module for entry in selected(anychip.Artifact.open(format1.path(name))) for module in entry.modules]
    taken = [(sites.decode(each.site), TARGETS[module.target]) for module in modules for each in module.kernel_sites]
    assert taken and all(site and kernels.version(site, target) for site, target in taken)

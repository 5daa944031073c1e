"""The files of release 0.1.0 run on Vulkan, and their programs still compile, also with its tuning file."""

import sys

import pytest
from cases import format1
from helpers.harness import kernels

import anychip

ADDED = {"extended": "vulkan", "text": "vulkan", "quantized": "cuda:sm_80"}


@pytest.mark.parametrize("name", format1.names_on("vulkan"))
def test_answers_on_vulkan_without_the_compiler(name, vulkan, monkeypatch):
    monkeypatch.setitem(sys.modules, "iree.compiler", None)
    format1.assert_answers(name, "vulkan")


@pytest.mark.parametrize("name", format1.DEVICES)
def test_a_file_is_rebuilt_and_given_a_target(name, vulkan, tmp_path):
    old, added = anychip.Artifact.open(format1.path(name)), ADDED.get(name, "cpu:aarch64")
    targets = [format1.CPU, *[added] * (added not in old.targets)]
    anychip.compile(old, targets=targets).save(path := tmp_path / "rebuilt.anychip")
    new = anychip.Artifact.open(path)
    assert {*new.targets} == {*old.targets, added} and kernels(new, format1.CPU) == kernels(old, format1.CPU)
    assert not any(module.notes for entry in new.entries.values() for module in entry.modules)
    for device in ("cpu", "vulkan")[: 1 + (added == "vulkan")]:
        format1.assert_answers(name, device, path)


def test_a_tuning_file_still_changes_its_layer(caplog):
    old = anychip.Artifact.open(format1.path("plain"))
    new = anychip.compile(old, tuning=format1.FOLDER / "plain.tuning.json")
    assert "Tune again" not in caplog.text
    for target, words in format1.recorded()["tuned"].items():
        before, after = ([s.module for s in each.main.module(target).sites if words in s.detail] for each in (old, new))
        assert (before, after) == ([], ["down"])
    format1.assert_answers("plain", "cpu", new)

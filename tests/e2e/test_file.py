"""A damaged file is an error, never a crash or a wrong answer, and a failed save loses nothing."""

import os
import random
import struct
from pathlib import Path

import numpy as np
import pytest

import anychip
from anychip import loading
from anychip.core.records import replace
from anychip.targets.devices import stale

# Compiled by the first release from `nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 2))`, with a dynamic length,
# where the table counts up from 0, the matrix is all ones and the bias is (0, 100). Never regenerate it.
FORMAT_1 = Path(__file__).parents[1] / "format1/first.anychip"
IDS, ANSWER = np.array([3, 0, 1]), [[30, 130], [3, 103], [12, 112]]


def test_format_1_opens_and_its_program_still_compiles():
    assert anychip.load(FORMAT_1)(IDS).tolist() == ANSWER
    assert anychip.load(anychip.compile(FORMAT_1, targets="cpu"))(IDS).tolist() == ANSWER


def test_code_from_another_iree_is_rebuilt_or_refused(tmp_path, monkeypatch, caplog):
    artifact = anychip.Artifact.open(FORMAT_1)
    modules = tuple(replace(module, toolchain="IREE 1.2.3") for module in artifact.main.modules)
    artifact.with_entry(replace(artifact.main, modules=modules)).save(path := tmp_path / "old.anychip")
    before = path.read_bytes()
    assert anychip.load(path)(IDS).tolist() == ANSWER
    assert "is being built again" in caplog.text and path.read_bytes() == before
    rebuilt = anychip.compile(path)
    newer = replace(modules[0], target="cuda:sm_999")
    assert stale(anychip.compile(rebuilt.with_entry(replace(rebuilt.main, modules=(newer,))))) == [newer]
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    assert anychip.load(rebuilt)(IDS).tolist() == ANSWER
    with pytest.raises(anychip.ArtifactError, match=r"built with IREE 1\.2\.3.*3\.14.*anychip compile"):
        anychip.load(path)


def test_old_code_in_any_entry_counts():
    artifact = anychip.Artifact.open(FORMAT_1)
    old = replace(artifact.main.modules[0], toolchain="IREE 1.2.3")
    assert stale(artifact.with_entry(replace(artifact.main, name="other", modules=(old,)))) == [old]


def test_a_flipped_bit_is_caught_or_harmless(tmp_path):
    data, chooser, caught = FORMAT_1.read_bytes(), random.Random(0), 0
    for number, position in enumerate([*range(64), *chooser.sample(range(len(data)), 200)]):
        damaged = bytearray(data)
        damaged[position] ^= 1 << chooser.randrange(8)
        (path := tmp_path / f"{number}.anychip").write_bytes(damaged)
        try:
            assert anychip.load(path)(IDS).tolist() == ANSWER
        except anychip.ArtifactError:
            caught += 1
    assert caught >= 64


def test_a_damaged_weight_is_caught(tmp_path):
    data = bytearray(FORMAT_1.read_bytes())
    data[data.index(np.arange(12, dtype=np.float32).tobytes()) + 7] ^= 1
    (path := tmp_path / "model.anychip").write_bytes(data)
    with pytest.raises(anychip.ArtifactError, match="fails its checksum"):
        anychip.load(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not an anychip file"),
        (lambda data: b"PK\3\4" + data, "not an anychip file"),
        (lambda data: data[:20], "cut short"),
        (lambda data: data[:-1], "bytes where"),
        (lambda data: data[:8] + struct.pack("<Q", 3) + data[16:], "has format 3.*Upgrade anychip"),
    ],
)
def test_foreign_short_and_newer_files(tmp_path, damage, message):
    (path := tmp_path / "model.anychip").write_bytes(damage(FORMAT_1.read_bytes()))
    with pytest.raises(anychip.ArtifactError, match=message):
        anychip.load(path)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.anychip").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(anychip.ArtifactError, match="No space left"):
        anychip.Artifact.open(FORMAT_1).save(path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_saving_over_a_file_that_is_in_use(tmp_path):
    anychip.Artifact.open(FORMAT_1).save(path := tmp_path / "model.anychip")
    model = anychip.load(path)
    anychip.Artifact.open(FORMAT_1).save(path, weights=False)
    assert model(IDS).tolist() == ANSWER and not anychip.Artifact.open(path).has_weights

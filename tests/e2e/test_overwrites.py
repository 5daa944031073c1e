"""No output replaces an input, and no write to a file reaches those who have opened it. Little here compiles."""

import os
import pickle
import shutil
import stat
import zipfile

import numpy as np
import pytest
from e2e.test_file import ANSWER, FORMAT_1, IDS
from safetensors.numpy import save_file

import anychip
from anychip.artifact.storage import container, sections, spilling
from anychip.cli import main
from anychip.core.program import STORED
from anychip.core.records import replace
from anychip.runtime.weight_store import WeightStore
from anychip.support import files

WEIGHTS = {
    "0.weight": np.arange(12, dtype=np.float32).reshape(4, 3),
    "1.weight": np.ones((2, 3), np.float32),
    "1.bias": np.float32([0, 100]),
}
OTHERS = "m.py m.onnx m.onnx.data tuning.json text.txt cat.jpg old.results bert/config.json"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (home := tmp_path / "files" / "bert").mkdir(parents=True)
    monkeypatch.chdir(home := home.parent)
    for name in OTHERS.split():
        (home / name).write_text("{}")
    shutil.copyfile(FORMAT_1, "m.anychip")
    save_file(WEIGHTS, "bert/model.safetensors")
    np.savez("in.npz", input=IDS)
    with zipfile.ZipFile("m.pt2", "w") as archive:
        archive.writestr("m/data/weights/weight_0", bytes(8))
    os.symlink("bert/model.safetensors", "soft.anychip")
    os.link("in.npz", "hard.npz")
    return home


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        *(f"compile m.onnx -o {name}" for name in ("m.onnx", "m.onnx.data")),
        *(f"compile bert -o {name}" for name in ("bert/config.json", "soft.anychip")),
        "compile m.py:make -o m.py",
        "compile m.pt2 -o bert/../m.pt2",
        "compile m.anychip --tuning tuning.json -o tuning.json",
        "compile m.anychip --no-weights -o m.anychip",
        *(f"run m.anychip --outputs {name}" for name in ("m.anychip", "m.pt2", "bert/model.safetensors")),
        *(f"run m.anychip --inputs in.npz --outputs {name}" for name in ("in.npz", "hard.npz")),
        "run m.anychip --weights bert/model.safetensors --outputs bert/config.json",
        "run m.anychip --image cat.jpg --outputs cat.jpg",
        "compare m.anychip --inputs in.npz --html in.npz",
        "compare m.anychip --load old.results --save old.results",
        "compare m.anychip --text text.txt --float bert --save bert/config.json",
        "compare m.anychip --save new --html ./new",
        "compare m.anychip --trace m.anychip",
        "tune m.anychip -o m.anychip",
    ],
)
def test_a_command_refuses_to_replace_what_it_reads_or_writes(folder, command, capsys):
    before = contents(folder)
    assert main(command.split()) == 2
    assert "Choose another" in capsys.readouterr().err and contents(folder) == before


@pytest.mark.parametrize(
    "command",
    [
        "compile m.anychip -o",
        "run m.anychip --weights bert --inputs in.npz --outputs",
        "compare m.anychip --devices cpu --html",
        "compare m.anychip --devices cpu --save",
        "tune m.anychip --device cpu --seconds 0 -o",
    ],
)
def test_an_earlier_output_is_replaced_whatever_its_name(folder, command):
    assert main([*command.split(), "bert/out"]) != 1
    with open("bert/out", "rb") as first:
        assert main([*command.split(), "bert/out"]) != 1 and os.fstat(first.fileno()).st_nlink == 0


def test_a_damaged_or_empty_file_is_replaced(folder):
    for name, old in [("damaged.anychip", b"half a download"), ("temporary", b"")]:
        (folder / name).write_bytes(old)
        anychip.Artifact.open("m.anychip").save(name)
        assert anychip.load(name)(IDS).tolist() == ANSWER


def test_the_python_interface_refuses_too(folder):
    opened, rebuilt = anychip.Artifact.open("m.anychip"), anychip.compile("m.anychip")
    opened.save("bare.anychip", weights=False)
    before, table = contents(folder), anychip.tune("m.anychip", "cpu", seconds=0)
    os.chdir(folder / "bert")
    attempts = [
        lambda: rebuilt.save("model.safetensors"),
        lambda: rebuilt.save("../m.anychip", weights=False),
        lambda: anychip.compile("../bare.anychip").save("../m.anychip"),
        lambda: anychip.compare(opened, inputs="../in.npz", save="../in.npz"),
        lambda: table.save("../m.anychip"),
    ]
    for attempt in attempts:
        with pytest.raises(anychip.AnychipError, match="Choose another name"):
            attempt()
    assert contents(folder) == before


def test_only_weights_that_can_be_made_again_are_dropped(folder):
    artifact = anychip.Artifact.open(FORMAT_1)
    program = artifact.main.program
    stored = {
        name: replace(derivation, transform=STORED, inputs=(derivation,), options={"why": "were calibrated"})
        for name, derivation in program.weights.items()
    }
    calibrated = replace(
        artifact.with_entry(replace(artifact.main, program=replace(program, weights=stored))), origin=None
    )
    calibrated.save("new")
    with pytest.raises(anychip.ArtifactError, match="only copy"):
        calibrated.save("new", weights=False)
    artifact.save("m.anychip", weights=False)
    assert anychip.Artifact.open("new").has_weights and not anychip.Artifact.open("m.anychip").has_weights


def test_a_replaced_file_keeps_who_may_read_it(folder, monkeypatch):
    def access():
        status = os.stat("m.anychip")
        return status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)

    if os.geteuid() == 0:
        os.chown("m.anychip", 65534, 65533)
    os.chmod("m.anychip", 0o640)
    before = access()
    anychip.Artifact.open(FORMAT_1).save("m.anychip")
    assert access() == before
    monkeypatch.setattr(files, "_inherit_access", lambda *_: False)
    with pytest.raises(anychip.ArtifactError, match="would lose access"):
        anychip.Artifact.open(FORMAT_1).save("m.anychip")


def spoil(path, how):
    with open(path, "r+b") as file:
        file.truncate(0) if how == "truncated" else file.write(b"\x40" * os.path.getsize(path))


@pytest.fixture(params=["small", "large", "larger than memory"])
def size(request, monkeypatch):
    if request.param != "small":
        monkeypatch.setattr(container, "LARGE", 1)
        monkeypatch.setattr(spilling, "LARGE", 1)
        monkeypatch.setattr(sections, "_PIECE", 16)
    if request.param == "larger than memory":
        monkeypatch.setattr(sections, "usable_bytes", lambda: 100)
    return request.param


@pytest.mark.parametrize("how", ["truncated", "overwritten"])
def test_writing_over_a_loaded_file_changes_nothing(folder, size, how):
    model, opened = anychip.load("m.anychip"), anychip.Artifact.open("m.anychip")
    spoil("m.anychip", how)
    model.artifact.save("again.anychip")  # which hands back the pages that it may
    assert model(IDS).tolist() == anychip.load("again.anychip")(IDS).tolist() == ANSWER
    assert anychip.load(pickle.loads(pickle.dumps(model.artifact)))(IDS).tolist() == ANSWER
    assert any(section.mapping for section in model.artifact.sections.values()) == (size == "larger than memory")
    if size == "small":
        assert anychip.load(opened)(IDS).tolist() == ANSWER
    else:
        with pytest.raises(anychip.ArtifactError, match="written over since it was opened"):
            anychip.load(opened, verify_weights=False)


def test_an_opened_file_may_be_touched_or_replaced(folder, size):
    opened = anychip.Artifact.open("m.anychip")
    os.utime("m.anychip", (1, 1))
    os.replace("m.pt2", "m.anychip")
    assert anychip.load(opened)(IDS).tolist() == ANSWER


@pytest.mark.parametrize("how", ["truncated", "overwritten"])
def test_writing_over_a_checkpoint_changes_nothing(folder, how):
    model = anychip.load("m.anychip", weights="bert/model.safetensors")
    loading = WeightStore(model.artifact, "bert/model.safetensors")
    spoil("bert/model.safetensors", how)
    assert model(IDS).tolist() == ANSWER
    with pytest.raises(anychip.WeightsError, match="written over"):
        loading.fingerprint(model.artifact.main)

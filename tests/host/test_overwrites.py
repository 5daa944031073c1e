"""No output replaces an input, and no write to a file reaches those who have opened it. Little here compiles."""

import os
import pickle
import shutil
import stat
from dataclasses import replace

import numpy as np
import onnx
import pytest
from host.test_file import ANSWER, FORMAT_1, IDS
from safetensors.numpy import save_file

import anychip
from anychip import files
from anychip.artifact import container, residency, sections
from anychip.build.inputs import of_compile
from anychip.cli import main
from anychip.program import STORED
from anychip.runtime.parameters import Parameters

WEIGHTS = {
    "0.weight": np.arange(12, dtype=np.float32).reshape(4, 3),
    "1.weight": np.ones((2, 3), np.float32),
    "1.bias": np.float32([0, 100]),
}
PLAIN_FILES = "m.pt2 m.py helper.py ext.py recipe.json tuning.json text.txt cat.jpg old.results"
FOLDER_FILES = "bert/config.json bert/1_Pooling/config.json images/a.png dump/cpu/loops.mlir hub/models--a--b/blobs/1"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (home := tmp_path / "files").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home / "hub"))
    for name in f"{PLAIN_FILES} {FOLDER_FILES}".split():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(name)
    shutil.copyfile(FORMAT_1, "m.anychip")
    save_file(WEIGHTS, "bert/model.safetensors")
    np.savez("in.npz", input=IDS)
    weight = onnx.numpy_helper.from_array(np.ones(4, np.float32), "w")
    graph = onnx.helper.make_graph([], "g", [], [onnx.helper.make_tensor_value_info("w", 1, [4])], [weight])
    onnx.save(onnx.helper.make_model(graph), "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    os.symlink("bert/model.safetensors", "soft.anychip")
    os.link("bert/config.json", "hard.anychip")
    os.symlink("../text.txt", "bert/vocab.txt")
    os.symlink(".", "bert/loop")
    return home


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        *(f"compile m.onnx -o {name}" for name in ("m.onnx", "m.data")),
        *(f"compile m.py:make -o {name}" for name in ("m.py", "helper.py")),
        *(f"compile bert -o {name}" for name in ("bert/1_Pooling/config.json", "soft.anychip", "hard.anychip")),
        "compile bert -o text.txt",
        "compile a/b -o hub/models--a--b/blobs/1",
        "compile m.pt2 -o bert/../m.pt2",
        "compile m.pt2 --quantize recipe.json -o recipe.json",
        "compile m.pt2 --quantize int4 --calibration images -o images/a.png",
        "compile m.pt2 --extension ext.py -o ext.py",
        "compile m.anychip --tuning tuning.json -o tuning.json",
        "compile m.anychip --no-weights -o m.anychip",
        "compile m.pt2 --dump new -o new",
        "compile m.pt2 --dump dump -o dump/cpu/loops.mlir",
        "compile m.pt2 --dump dump --quantize int4 --calibration dump/cpu/loops.mlir -o new",
        "run m.anychip --outputs m.anychip",
        "run m.anychip --inputs in.npz --outputs in.npz",
        "run m.anychip --weights bert --outputs bert/model.safetensors",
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


def test_earlier_outputs_are_replaced_even_in_an_input_folder(folder):
    for _ in range(2):
        assert main(["run", "m.anychip", "--weights", "bert", "--inputs", "in.npz", "--outputs", "bert/out.npz"]) == 0
    assert [array.tolist() for array in np.load("bert/out.npz").values()] == [ANSWER]
    shutil.copyfile(FORMAT_1, "bert/model")
    for model, output in [("bert", "bert/model"), ("m.py:make", "m.anychip"), ("m.onnx", "cat.jpg"), (".", "new")]:
        of_compile(model).check("dump", output)
    assert main(["compile", "m.anychip", "-o", "m.anychip"]) == 0 and anychip.load("m.anychip")(IDS).tolist() == ANSWER


def test_the_python_interface_refuses_too(folder):
    (folder / "tuning.json").write_text('{"format": 1, "entries": []}')
    before, opened = contents(folder), anychip.Artifact.open("m.anychip")
    rebuilt = anychip.compile("m.anychip", tuning="tuning.json")
    table = anychip.tune("m.anychip", "cpu", seconds=0)
    os.chdir(folder / "bert")
    attempts = [
        lambda: rebuilt.save("../tuning.json"),
        lambda: rebuilt.save("../m.anychip", weights=False),
        lambda: opened.without_weights().save("../m.anychip"),
        lambda: anychip.compare(opened, inputs="../in.npz", save="../in.npz"),
        lambda: table.save("../m.anychip"),
    ]
    for attempt in attempts:
        with pytest.raises(anychip.AnychipError, match="Choose another name"):
            attempt()
    assert contents(folder) == before


def test_calibrated_weights_are_not_dropped(folder):
    artifact = anychip.Artifact.open(FORMAT_1)
    weights = {name: replace(recipe, step=STORED) for name, recipe in artifact.manifest.program.weights.items()}
    weights = {name: replace(x, inputs=(artifact.manifest.program.weights[name],)) for name, x in weights.items()}
    manifest = replace(artifact.manifest, program=replace(artifact.manifest.program, weights=weights))
    calibrated = anychip.Artifact(manifest, artifact.sections)
    calibrated.save("new")
    with pytest.raises(anychip.ArtifactError, match="only copy"):
        calibrated.save("new", weights=False)
    assert anychip.Artifact.open("new").has_weights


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
        monkeypatch.setattr(residency, "LARGE", 1)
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
    loading = Parameters(model.artifact, "bert/model.safetensors")
    spoil("bert/model.safetensors", how)
    assert model(IDS).tolist() == ANSWER
    with pytest.raises(anychip.WeightsError, match="written over"):
        loading.fingerprint()

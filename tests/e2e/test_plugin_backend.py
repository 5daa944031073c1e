"""examples/numpy_backend: a backend from outside the package, found by its entry point, that uses no IREE."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers.harness import CPU, Lambda
from helpers.plugins import distribute_example, installed
from torch import nn

import anychip
from anychip.cli import main
from anychip.compiler.checking import isolated_ops
from anychip.core.records import replace
from anychip.extend import Build
from anychip.targets import backend, registry

ROWS = ({0: torch.export.Dim("rows")},)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        scores = self.layers(x)
        self.total += scores.mean(0)
        return scores.softmax(-1) + self.total


def classifier():
    torch.manual_seed(1)
    return Classifier().eval().requires_grad_(False)


def compiled(targets, **options):
    return anychip.compile(classifier(), torch.randn(3, 8), None, ROWS, targets, **options)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    distribute_example(folder := tmp_path_factory.mktemp("site"))
    return folder


@pytest.fixture
def plugin(site):
    with installed(site):
        yield


@pytest.fixture(scope="module")
def file(site):
    with installed(site):
        compiled(["numpy", CPU]).save(site / "both.anychip")
    return site / "both.anychip"


def break_matmul(monkeypatch):
    from anychip_numpy.functions import FUNCTIONS

    for name in ("aten.mm", "aten.matmul"):
        monkeypatch.setitem(FUNCTIONS, name, lambda a, b: -a @ b)


def unchecked(file):
    artifact = anychip.Artifact.open(file)
    return artifact.with_entry(artifact.main.with_module(replace(artifact.main.module("numpy"), checked_on=())))


def output(capsys, *arguments):
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_it_gives_pytorchs_results_and_keeps_state(file, plugin):
    model, eager = anychip.load(file, "numpy"), classifier()
    assert (model.device, model.target, model.status) == ("numpy:0", "numpy", "checked when compiled")
    for rows in (1, 5, 5):
        torch.testing.assert_close(model(x := torch.randn(rows, 8)), eager(x))
    model.reset()
    torch.testing.assert_close(model(x), classifier()(x))
    assert anychip.load(file).device == "cpu"  # which has the higher priority


def test_the_compile_catches_wrong_code(plugin, monkeypatch):
    break_matmul(monkeypatch)
    with pytest.raises(anychip.MismatchError, match="The code for numpy disagrees with PyTorch"):
        compiled("numpy")


def test_the_load_catches_a_wrong_device(file, plugin, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(anychip.MismatchError, match="wrong results on numpy:0"):
        break_matmul(patch)
        anychip.load(unchecked(file), "numpy")
    assert anychip.load(unchecked(file), "numpy").status == "checked against PyTorch's reference"


def test_the_commands_cover_it(file, plugin, capsys):
    (device,) = (row for row in output(capsys, "devices") if row["backend"] == "numpy")
    assert device["usable"] and device["targets"] == ["numpy"]
    assert main(["inspect", str(file)]) == 0
    assert "agrees with PyTorch on NumPy" in capsys.readouterr().out
    assert main(["compare", str(file), "--devices", "numpy,cpu"]) == 0
    assert "numpy:0" in capsys.readouterr().out
    assert main(["bench", str(file), "--device", "numpy", "--profile", "--seconds", "0.01"]) != 0
    assert "cannot time its kernels" in capsys.readouterr().err


def test_it_loads_without_iree_or_pytorch(file, plugin):
    program = """import sys
sys.modules.update(iree=None, torch=None)
import anychip, numpy
print(anychip.load(sys.argv[1], "numpy")(numpy.ones((2, 8), "f")).tolist())"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", program, os.fspath(file)]))
    np.testing.assert_allclose(found, classifier()(torch.ones(2, 8)), atol=1e-5)


def test_the_file_works_where_the_backend_is_not_installed(file, capsys):
    assert not registry.is_installed("numpy")
    torch.testing.assert_close(anychip.load(file)(x := torch.randn(2, 8)), classifier()(x))
    with pytest.raises(anychip.DeviceError, match="No backend 'numpy' is installed"):
        anychip.load(file, "numpy")
    assert main(["inspect", str(file)]) == 0
    assert "agrees with PyTorch on NumPy" in capsys.readouterr().out
    assert main(["compare", str(file)]) == 0
    assert "No backend 'numpy' is installed" in capsys.readouterr().out
    assert anychip.compile(file).targets == ["numpy", CPU]


def test_code_for_another_release_of_it_is_built_again(file, plugin, monkeypatch):
    monkeypatch.setattr(backend("numpy"), "toolchain", "anychip-numpy 2")
    built = anychip.load(file, "numpy").artifact.main
    assert built.module("numpy").toolchain == "anychip-numpy 2" and built.module("numpy").checked_on


def test_a_model_spans_two_devices(plugin):
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(8, 3), requires_grad=False)

        def encode(self, x):
            return (x @ self.table).tanh()

        def decode(self, z):
            return z @ self.table.T

    eager, x = Autoencoder(), torch.randn(2, 8)
    artifact = anychip.compile(eager, methods={"encode": (x,), "decode": (eager.encode(x),)}, targets=["numpy", CPU])
    without_cpu = artifact.with_entry(replace(encode := artifact.entries["encode"], modules=(encode.module("numpy"),)))
    for model in (anychip.load(artifact, {"encode": "numpy", "decode": "cpu"}), anychip.load(without_cpu)):
        assert (model.encode.device, model.decode.device) == ("numpy:0", "cpu")
        torch.testing.assert_close(model.decode(model.encode(x)), eager.decode(eager.encode(x)))


def test_an_op_that_it_lacks_is_named(plugin):
    with pytest.raises(anychip.CompileError, match=r"Cannot compile aten\.abs for numpy"):
        anychip.compile(Lambda(torch.abs), torch.randn(3), targets="numpy")


@pytest.mark.parametrize("build", [lambda *_: {}["tile"], lambda *_: Build(lambda: {}["tile"])])
def test_its_own_exception_is_laid_at_its_door(file, plugin, monkeypatch, build):
    monkeypatch.setattr(backend("numpy"), "build", build)
    with pytest.raises(anychip.CompileError, match=r"failed with KeyError: 'tile'.\nThis is a bug in anychip-numpy"):
        anychip.compile(file, targets="numpy")


def test_auto_passes_over_it_if_it_cannot_load(file, plugin, monkeypatch, caplog):
    monkeypatch.setattr(backend("numpy"), "priority", 99)
    assert anychip.load(file).device == "numpy:0"
    monkeypatch.setattr("anychip_numpy.NumpyDevice.load", lambda *_: {}["tile"])
    assert anychip.load(file).device == "cpu" and "numpy failed on numpy:0" in caplog.text


@pytest.mark.falls_back
class TestIsolatedOpsThatFailToBuild:
    """Where the whole model's check is too weak, they are all that stands between a wrong kernel and the user."""

    @pytest.fixture(autouse=True)
    def failing(self, plugin, monkeypatch):
        build = backend("numpy").build

        def failing(program, target, options):
            if not program.signature.state and not target.plain:  # the model itself has state
                raise anychip.CompileError("Planted.")
            return build(program, target, options)

        monkeypatch.setattr(isolated_ops, "are_needed", lambda *_: True)
        monkeypatch.setattr(backend("numpy"), "build", failing)

    def test_the_plain_path_is_taken_and_checked(self, monkeypatch):
        monkeypatch.setattr(type(backend("numpy").targets[0]), "has_plain_path", True)
        artifact = compiled("numpy")
        assert artifact.main.module("numpy").plain and "Planted" in artifact.main.module("numpy").notes[0]
        assert artifact.derived(artifact.main, "ops").module("numpy").plain

    def test_without_one_the_compile_refuses(self):
        with pytest.raises(anychip.CompileError, match=r"isolated ops.* Planted"):
            compiled("numpy")


def test_a_nan_that_was_compiled_in_can_be_passed(plugin):
    model = anychip.load(anychip.compile(Lambda(lambda x, _: -x), (torch.ones(2), float("nan")), targets="numpy"))
    assert model(torch.ones(2), float("nan")).tolist() == [-1, -1]
    with pytest.raises(anychip.InputError, match="compiled for the constant nan, called with 1"):
        model(torch.ones(2), 1.0)

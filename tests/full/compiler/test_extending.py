"""The worked example, from outside the package."""

import gc
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers.fake_cuda import in_a_process, with_driver
from helpers.harness import CPU, assert_same, kernels

import anychip
from anychip.cli import main
from anychip.core.records import replace
from anychip.extend import Configuration, rewrites

EXAMPLE = Path(__file__).parents[3] / "examples/extensions.py"
GPUS = ("cuda:sm_90", "rocm:gfx942")
LAUNCHES = """import anychip, json, numpy as np; from helpers.fake_cuda import watch
model = anychip.load("capped.anychip", "cuda", check=False); seen = watch(model.artifact)
model(np.zeros((100, 64))); print(json.dumps([each[:4] for each in seen if "softcap" in each.kernel]))"""
INTERPRETED = """import runpy, sys, torch; from helpers.triton_interpreter import mend_loop_bounds
mend_loop_bounds(); example = runpy.run_path(sys.argv[1]); x = torch.randn(70, 48); out = torch.empty_like(x)
chosen = example["configure"](x, 0.5)
example["softcap_kernel"][chosen.grid(chosen.arguments)](x, out, limit=0.5, **chosen.arguments)
torch.testing.assert_close(out, example["softcap"](x, 0.5))"""


def test_from_the_command_line(tmp_path):
    targets, path = ",".join([CPU, *GPUS]), tmp_path / "capped.anychip"
    assert main(["compile", f"{EXAMPLE}:model", "--extension", str(EXAMPLE), "-t", targets, "-o", str(path)]) == 0
    artifact = anychip.Artifact.open(path)
    assert artifact.main.module(CPU).checked_on and not any(module.notes for module in artifact.main.modules)
    assert kernels(artifact) == [None, "vector.matmul"]
    assert all(kernels(artifact, name) == ["triton.softcap_kernel", "triton.matmul"] for name in GPUS)
    assert (
        "aten.rsqrt" in artifact.program(artifact.main).mlir and "aten.sqrt" not in artifact.program(artifact.main).mlir
    )
    ((_, shape, buffers, sizes),) = json.loads(in_a_process(with_driver(tmp_path), "-c", LAUNCHES))
    assert (shape[:4], len(buffers), sizes) == ([5, 1, 1, 128], 2, [4800])
    added = anychip.compile(artifact, targets="cuda:sm_80").main.module("cuda:sm_80")
    assert (added.sites[0].kernel, added.sites[0].detail) == (None, "its kernel was not given")


def test_the_kernel_equals_its_op():
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", INTERPRETED, EXAMPLE], env=environment).returncode == 0


@pytest.fixture(scope="module")
def example():
    found = runpy.run_path(str(EXAMPLE))
    return found["model"](), found["EXTENSIONS"][0]


def test_an_operator_needs_no_kernel_and_survives_quantization(example):
    (module, *inputs), operator = example
    x, bare = torch.randn(9, 64), replace(operator, kernel=None, configure=None)
    assert_same(anychip.load(anychip.compile(module, *inputs, CPU, extensions=[bare]))(x), module(x).detach())
    assert anychip.compile(module, *inputs, CPU, quantize="int8", extensions=[operator]).main.module(CPU).checked_on


def test_an_op_that_was_defined_before():
    """As when a notebook's cell runs again. Freeing the first definition makes `torch.ops` forget the second."""
    first = runpy.run_path(str(EXAMPLE))
    second = runpy.run_path(str(EXAMPLE))
    module, *inputs = second["model"]()
    for _ in range(2):
        assert anychip.compile(module, *inputs, CPU, extensions=second["EXTENSIONS"]).main.module(CPU).checked_on
        first.clear()
        gc.collect()


def with_grid(grid):
    return lambda x, limit: Configuration(grid, {"count": x.shape[0], "BLOCK": 4})


def test_a_grid_with_an_empty_axis_launches_nothing(example, tmp_path):
    empty = replace(example[1], configure=with_grid(lambda given: (given["count"], 0)))
    anychip.compile(*example[0], "cuda:sm_90", extensions=[empty]).save(tmp_path / "capped.anychip")
    assert json.loads(in_a_process(with_driver(tmp_path), "-c", LAUNCHES)) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"op": print}, "not a torch.library op"),
        ({"configure": None}, "both a kernel and a configure"),
        ({"configure": lambda x, limit: Configuration(lambda _: (1,))}, "BLOCK, count is on one side only"),
        ({"configure": lambda: None}, "configure function of example::softcap failed"),
        ({"configure": lambda x, limit: Configuration(lambda _: (1,), {"count": 1, "BLOCK": 3})}, "cannot compile"),
        ({"configure": lambda x, limit: {}}, "not a Configuration"),
        ({"configure": with_grid(lambda given: (min(given["count"], 9),))}, "cannot be compared"),
        ({"configure": with_grid(lambda given: 1)}, "returns a tuple"),
    ],
)
def test_mistakes_are_named(example, change, message):
    with pytest.raises(anychip.CompileError, match=message):
        anychip.compile(*example[0], "cuda:sm_80", extensions=[replace(example[1], **change)])


@pytest.mark.falls_back
def test_a_wrong_extension_is_never_shipped(example, caplog):
    model, operator = example
    with pytest.raises(anychip.MismatchError):
        anychip.compile(*model, CPU, extensions=[replace(operator, fallback=lambda x, limit: x * limit)])
    wrong = rewrites("aten.sqrt")(lambda op, b: op.operands[0])
    artifact = anychip.compile(*model, CPU, extensions=[operator, wrong])
    assert "aten.sqrt" in artifact.program(artifact.main).mlir
    assert "disagrees with PyTorch" in caplog.text
    with pytest.raises(anychip.CompileError, match="failed: ZeroDivisionError"):
        anychip.compile(*model, CPU, extensions=[operator, rewrites("aten.sqrt")(lambda op, b: 1 / 0)])

"""The files that release 0.1.0 wrote open whole, and give its answers without a compiler."""

import json
import os
import struct
import subprocess
import sys

import pytest
from cases import format1
from helpers.fake_cuda import in_a_process, with_driver
from helpers.harness import kernels

import anychip
from anychip.cli import main

BASE_INSTALL = """import sys
sys.modules.update(dict.fromkeys(["torch", "torch_mlir", "iree.compiler", "triton", "transformers", "sympy"]))
from cases import format1
for name in sys.argv[2:]:
    format1.assert_answers(name, sys.argv[1])
    print(name)
"""
# For each call, the kernels that are started one by one. A replay starts a graph instead.
LAUNCHES = """import ctypes, json, anychip
from cases import format1
seen, counts = [], {}
hook = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(seen.append)
ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch").value = ctypes.cast(hook, ctypes.c_void_p).value
def count(name, call):
    for _ in range(3):
        seen.clear(), call()
        counts.setdefault(name, []).append(len(seen))
rows = format1.waves(2, 64)
for name, x in dict(plain=format1.IDS, chat=format1.IDS, quantized=rows, extended=rows, state=rows[:, :4]).items():
    with anychip.load(format1.path(name), "cuda", check=False) as model:
        count(name, lambda: model(x))
with anychip.LLM(format1.path("chat"), "cuda", check=False) as llm:
    count("step", lambda: llm.generate([5, 6, 7], max_tokens=3, repetition_penalty=1))
print(json.dumps(counts))
"""


def inspected(path, capsys):
    assert main(["inspect", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def format_of(path):
    return struct.unpack_from("<Q", path.read_bytes(), 8)[0]


@pytest.mark.parametrize("name", format1.DEVICES)
def test_a_file_opens_whole_and_survives_format_2(name, tmp_path, capsys):
    (artifact := anychip.Artifact.open(old := format1.path(name))).verify()
    artifact.save(new := tmp_path / old.name)
    assert (format_of(old), format_of(new)) == (1, 2)
    format1.assert_holds(summary := inspected(old, capsys), format1.recorded()["inspect"][name])
    assert inspected(new, capsys) == summary
    format1.assert_answers(name, "cpu", new)


@pytest.mark.parametrize(("device", "names"), [("cpu", format1.names_on("cpu")), ("vulkan", ["state"])])
def test_the_base_install_gives_the_same_answers(device, names):
    """lavapipe is slow, so full/compiler/test_format1.py has the other files on Vulkan."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", BASE_INSTALL, device, *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == names, done.stderr


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return with_driver(tmp_path_factory.mktemp("driver"))


def test_cuda_code_is_still_replayed(driver):
    """That release replayed no model with state. tests/gpu checks the answers on a card."""
    counts = json.loads(in_a_process(driver, "-c", LAUNCHES))
    assert counts.pop("state")[0] > 0
    assert {name: each[-1] for name, each in counts.items()} == dict.fromkeys(counts, 0)


@pytest.mark.parametrize("name", ["plain", "quantized", "extended"])
def test_a_replay_has_the_same_kernels(driver, name):
    options = ["--device", "cuda", "--no-check", "--profile", "--json", "--seconds", "0"]
    profile = json.loads(in_a_process(driver, "-m", "anychip", "bench", format1.path(name), *options))["profile"]
    assert {line["name"]: line["calls"] for line in profile["by_kernel"]} == format1.recorded()["cuda kernels"][name]


@pytest.mark.parametrize("saved_again", [False, True])
def test_old_traced_code_and_results_locate(saved_again, tmp_path):
    path = format1.path("traced")
    if saved_again:
        anychip.Artifact.open(path).save(path := tmp_path / path.name)
    report = anychip.compare(path, "cpu", load=format1.FOLDER / "traced.results", locate=True)
    assert report.ok and [verdict.status for verdict in report.verdicts] == ["agrees"] * 3
    layers = report["vulkan"].layers
    assert {"table", "qkv", "down", "norm"} <= {layer.module for layer in layers}
    assert max(layer.error for layer in layers) < 1e-5


def test_an_old_file_is_given_a_target():
    """full/compiler/test_format1.py rebuilds them all."""
    artifact = anychip.compile(format1.path("state"), targets="cpu:aarch64")
    assert artifact.targets == [format1.CPU, "vulkan", "cuda:sm_90", "cpu:aarch64"]
    assert kernels(artifact, "cpu:aarch64") == ["vector.matmul"]
    format1.assert_answers("state", "cpu", artifact)


def test_the_old_example_of_extensions_compiles(tmp_path):
    example, path = format1.FOLDER / "extensions.py", tmp_path / "capped.anychip"
    options = ["--extension", str(example), "-t", f"{format1.CPU},cuda:sm_90", "-o", str(path)]
    assert main(["compile", f"{example}:model", *options]) == 0
    artifact = anychip.Artifact.open(path)
    assert artifact.main.module(format1.CPU).checked_on
    assert kernels(artifact, "cuda:sm_90") == ["triton.softcap_kernel", "triton.matmul"]
    assert "aten.rsqrt" in (text := artifact.program(artifact.main).mlir) and "aten.sqrt" not in text

"""A model is right, in f32 and w8a8, on processors that this machine is not: an x86 with only AVX2, and a 64-bit Arm.

Needs, on Debian x86-64: qemu-user, libc6-arm64-cross and libstdc++6-arm64-cross.
"""

import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch

import anychip
from anychip.core.tolerances import difference
from anychip.runtime.iree.profiler import write_call
from anychip.runtime.weight_store import WeightStore

_WORKSPACE = 1 << 24  # bytes, far more than the layer needs


def on_haswell(artifact: anychip.Artifact, x: np.ndarray, folder: Path) -> np.ndarray:
    """The whole of Python and anychip runs emulated, so this also tests which code `load` picks."""
    artifact.save(folder / "model.anychip")
    np.savez(folder / "in.npz", src=x)
    command = ["-m", "anychip", "run", "model.anychip", "--inputs", "in.npz", "--outputs", "out.npz"]
    subprocess.run(["qemu-x86_64", "-cpu", "Haswell-v4", sys.executable, *command], cwd=folder, check=True)
    return np.load(folder / "out.npz")["output"]


def on_arm(artifact: anychip.Artifact, x: np.ndarray, folder: Path) -> np.ndarray:
    """Through the command-line runner in IREE's wheel for Arm."""
    wheel = f"iree-base-runtime=={metadata.version('iree-base-runtime')}"
    options = ["-q", "--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_aarch64", "-d", folder]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, wheel], check=True)
    runner = Path(zipfile.ZipFile(next(folder.glob("*.whl"))).extract("iree/_runtime_libs/iree-run-module", folder))
    runner.chmod(0o755)
    entry, module = artifact.main, artifact.main.modules[-1]
    code, weights = artifact.code(entry, module.target), WeightStore(artifact).bound(entry, module)
    arguments = write_call(folder, code, weights, [x], _WORKSPACE if module.workspace else None)
    files = ["--device=local-sync", "--output=@y.npy", "--output="]
    subprocess.run(["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", runner, *arguments, *files], cwd=folder, check=True)
    return np.load(folder / "y.npy")


@pytest.mark.parametrize("run", [on_haswell, on_arm])
@pytest.mark.parametrize(("scheme", "arm"), [(None, "cpu:aarch64"), ("w8a8", "cpu:aarch64-dotprod")])
@torch.no_grad()
def test_an_encoder_layer(scheme, arm, run, tmp_path):
    layer = torch.nn.TransformerEncoderLayer(72, 3, 100, activation="gelu", batch_first=True).eval()
    axes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    example, x = (torch.randn(2, 9, 72),), torch.randn(3, 37, 72)
    artifact = anychip.compile(layer, example, None, axes, ["cpu", arm], quantize=scheme)
    # A few roundings to int8 may turn the other way than on this machine.
    expected, tolerance = (anychip.load(artifact)(x), 1e-3) if scheme else (layer(x), 1e-4)
    assert difference(run(artifact, x.numpy(), tmp_path), expected.numpy()).within(tolerance)

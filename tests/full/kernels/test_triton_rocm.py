"""A whole module for an AMD GPU, and linking its kernels in a new process."""

import subprocess
import sys

import torch

import anychip

from ...kernels.test_triton_rocm import read


def test_the_module_holds_the_code_object(tmp_path):
    layer, x = torch.nn.Linear(64, 64), torch.randn(3, 64)
    artifact = anychip.compile(layer, x, dtype="f16", targets="rocm:gfx942", dump=tmp_path)
    (site,), code = artifact.main.module("rocm:gfx942").sites, artifact.code(artifact.main, "rocm:gfx942").tobytes()
    assert read(code[code.index(b"\x7fELF") :])[1][".name"] == site.symbol
    assert "v_mfma" in (tmp_path / "rocm-gfx942" / "kernels" / f"{site.symbol}.s").read_text()


def test_a_kernel_from_tritons_cache_links_in_a_new_process():
    code = """from anychip import kernels; from anychip.kernels import sites; from anychip.targets import TARGETS
print(kernels.offer(sites.Norm("f32", {"rows": sites.Size(3)}, 8, 1e-5), TARGETS["rocm:gfx942"].triton).name)"""
    first, second = (subprocess.check_output([sys.executable, "-c", code], text=True) for _ in range(2))
    assert first == second != ""

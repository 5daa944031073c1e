"""What Triton does when its cache is empty."""

import os
import subprocess
import sys

import pytest
from cases.triton_sites import NORM

from anychip import kernels
from anychip.core.records import replace
from anychip.kernels.triton import compiler, planner, ptx
from anychip.kernels.triton.plan import source
from anychip.targets import TARGETS

from ...kernels.test_triton_compiled import AMPERE


@pytest.mark.parametrize(("target", "binary"), [("cuda:sm_80", True), ("cuda:sm_90", False), ("rocm:gfx942", False)])
def test_triton_assembles_only_what_we_do_not(target, binary, monkeypatch, tmp_path):
    import triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernels.offer(replace(NORM, epsilon=0.125), TARGETS[target].triton)
    (theirs,) = [*tmp_path.glob("*/norm.cubin"), *tmp_path.glob("*/norm.hsaco")]
    assert bool(theirs.read_bytes()) == (binary or (target == "cuda:sm_90" and not ptx.can_assemble()))
    assert triton.knobs.runtime.add_stages_inspection_hook is None


@pytest.mark.parametrize("target", ["cuda:sm_90", "rocm:gfx942"])
@pytest.mark.parametrize("reason", ["a user's kernel", "a dump"])
def test_triton_keeps_every_stage_for(reason, target, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TRITON_DUMP_DIR", str(tmp_path / "dump"))
    monkeypatch.setenv("TRITON_KERNEL_DUMP", str(int(reason == "a dump")))
    (plan,) = planner.plans(replace(NORM, epsilon=0.25), chip := TARGETS[target].triton)
    compiler.compile_plan(plan if reason == "a dump" else replace(plan, function=source("norm")), chip)
    (theirs,) = [*tmp_path.glob("cache/*/norm.cubin"), *tmp_path.glob("cache/*/norm.hsaco")]
    assert theirs.read_bytes().startswith(b"\x7fELF")


def test_another_process_gives_the_same_code_and_imports_triton_late(tmp_path):
    script = f"""
import sys
from anychip.kernels import offer
from anychip.kernels.sites import Norm, Size
from anychip.core.target import TritonChip
assert "triton" not in sys.modules
print(offer({NORM!r}, {AMPERE!r}).code.text, end="")
"""
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == kernels.offer(NORM, AMPERE).code.text

import pytest
import torch
from helpers.harness import CPU, Lambda, dynamic, kernels
from helpers.plugins import substitute
from torch import nn, randn

import anychip
from anychip.core.records import replace
from anychip.core.target import IreeTarget
from anychip.targets import TARGETS, parse_targets
from anychip.targets.cpu.device import CpuDevice
from anychip.targets.cuda.device import CudaDevice

BUILT_IN = [name for name, target in TARGETS.items() if isinstance(target, IreeTarget)]


@pytest.fixture(scope="module")
def everywhere():
    def block(x, qkv, norm):
        q, k, v = qkv(norm(x)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).flatten(1).argmax(-1)

    with torch.device("meta"):
        module = Lambda(block, qkv=nn.Linear(64, 192), norm=nn.LayerNorm(64))
    return anychip.compile(module, (randn(2, 9, 64),), None, dynamic((0, 1)), BUILT_IN, "bf16")


@pytest.mark.parametrize("target", BUILT_IN)
def test_every_target_compiles_without_its_hardware(everywhere, target):
    assert everywhere.main.module(target).notes == ()
    with_kernels = bool(TARGETS[target].vectors) or (target.startswith(("cuda", "rocm")) and target != "cuda:sm_75")
    wanted = [with_kernels, with_kernels, with_kernels or bool(TARGETS[target].shaders)]  # a shader for the attention
    assert [kernel is not None for kernel in kernels(everywhere, target)] == wanted
    if target.startswith("cuda"):  # only Hopper's kernels are assembled beforehand
        assert (b"\x7fELF" in everywhere.code(everywhere.main, target).tobytes()) == (target == "cuda:sm_90")


def card(arch):
    older = {f"sm_{number}" for number in range(50, arch + 1)}
    return CudaDevice("cuda", 0, "", frozenset({f"sm_{arch}a", "CUDA 12.0", "CUDA 12.8", *older}))


@pytest.mark.parametrize(("arch", "best"), [(75, None), (86, "cuda:sm_80"), (90, "cuda:sm_90"), (120, "cuda:sm_80")])
def test_a_card_runs_the_best_code_that_is_valid_on_it(everywhere, arch, best):
    modules = tuple(everywhere.main.module(target.name) for target in parse_targets("cuda"))
    module = card(arch).best_module(replace(everywhere.main, modules=modules))
    assert (module and module.target) == best


def test_a_cpu_with_only_avx2_gets_code_for_it(everywhere):
    haswell = CpuDevice("cpu", 0, "", TARGETS["cpu:x86-64-v3"].requires)
    assert haswell.best_module(everywhere.main).target == "cpu:x86-64-v3"
    assert replace(haswell, features=frozenset({"x86_64", "avx"})).best_module(everywhere.main) is None


def test_only_our_kernels_use_tensor_cores(monkeypatch):
    """IREE 3.14's code for them gives wrong results on an H100."""
    substitute(monkeypatch, replace(TARGETS["cuda:sm_80"], kernels=()))
    artifact = anychip.compile(torch.nn.Conv2d(16, 16, 1), torch.randn(2, 16, 8, 8), targets="cuda:sm_80", dtype="f16")
    code = artifact.code(artifact.main, "cuda:sm_80").tobytes()
    assert b".entry" in code and b"mma.sync" not in code


def test_tf32_is_used_only_when_it_is_asked_for():
    for dtype in ("f32", "tf32"):
        artifact = anychip.compile(nn.Linear(32, 32), randn(64, 32), targets=["cuda:sm_80", CPU], dtype=dtype)
        assert (b".tf32" in artifact.code(artifact.main, "cuda:sm_80").tobytes()) == (dtype == "tf32")
        assert artifact.main.program.precision == dtype and artifact.main.module(CPU).checked_on


def test_iree_still_refuses_gfx1102_by_name(monkeypatch):
    flags = ("--iree-hal-target-device=hip", "--iree-rocm-target=gfx1102")
    substitute(monkeypatch, replace(TARGETS["rocm:gfx1102"], flags=flags))
    with pytest.raises(anychip.CompileError, match="Unknown ROCM target"):
        anychip.compile(nn.ReLU(), randn(3), targets="rocm:gfx1102")

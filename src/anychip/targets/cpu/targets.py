"""CPUs, by instruction set. Feature names are those of /proc/cpuinfo."""

import platform
import sys
import sysconfig
from typing import Any

from anychip.core.records import replace
from anychip.core.target import STACK_BYTES, IreeTarget, Loops, VectorUnit

_V3 = frozenset({"x86_64", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "abm"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


def _cpu(
    chip: str, triple: str, option: str, requires: frozenset[str], vectors: VectorUnit | None, rank: int = 0
) -> IreeTarget:
    flags: tuple[str, ...] = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={triple}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-{option}",
        f"--iree-llvmcpu-stack-allocation-limit={STACK_BYTES}",
    )
    if triple == "riscv64":
        flags += ("--iree-llvmcpu-target-abi=lp64d",)
    loops = Loops("gathers", threads=1, batch=2048)
    kernels = (vectors,) if vectors else ()
    target = IreeTarget(
        f"cpu:{chip}", requires, rank, kernels, flags=flags, loops=loops, workspace=True, queued_allocations=False
    )
    return replace(target, flushing="mxcsr" if triple == "x86_64" else "fpcr" if triple == "aarch64" else None)


def _extended(
    base: IreeTarget, name: str, flags: str, requires: set[str], rank: int, only_for: str, **unit: Any
) -> IreeTarget:
    assert base.vectors is not None
    return replace(
        base,
        name=f"{base.name}-{name}",
        flags=(*base.flags, f"--iree-llvmcpu-target-cpu-features={flags}"),
        requires=base.requires | requires,
        rank=rank,
        kernels=(replace(base.vectors, **unit),),
        only_for=only_for,
    )


_AVX512 = _cpu("x86-64-v4", "x86_64", "cpu=x86-64-v4", _V4, VectorUnit(16, 32, integer_dot="pairs"), rank=1)
_NEON = _cpu("aarch64", "aarch64", "cpu=generic", frozenset({"aarch64"}), VectorUnit(4, 32))
_VNNI: dict[str, Any] = {"integer_dot": "unsigned bytes"}

TARGETS = (
    _AVX512,
    _extended(_AVX512, "vnni", "+avx512vnni", {"avx512_vnni"}, 2, "int8", **_VNNI),
    _extended(
        _AVX512, "bf16", "+avx512bf16,+avx512vnni", {"avx512_bf16", "avx512_vnni"}, 3, "bf16", bf16_dot=True, **_VNNI
    ),
    _cpu("x86-64-v3", "x86_64", "cpu=x86-64-v3", _V3, VectorUnit(8, 16, integer_dot="pairs")),
    _NEON,
    _extended(_NEON, "dotprod", "+dotprod", {"asimddp"}, 1, "int8", integer_dot="bytes"),
    _cpu("riscv64", "riscv64", "cpu-features=+m,+a,+f,+d,+c", frozenset({"riscv64"}), None),
)


def architecture() -> str:
    """This process's processor family, under one spelling on every operating system."""
    # On Windows, `platform` names the hardware even where Python runs emulated.
    machine = sysconfig.get_platform().removeprefix("win-") if sys.platform == "win32" else platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)

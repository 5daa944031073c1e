"""CPUs, by instruction set. Feature names are those of /proc/cpuinfo."""

import platform
from dataclasses import replace

from anychip.targets.target import Loops, Target, VectorUnit

STACK_BYTES = 1 << 20  # that one dispatch may use

_V3 = frozenset({"x86_64", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "abm"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


def _cpu(
    chip: str, triple: str, option: str, requires: frozenset[str], vectors: VectorUnit | None, rank: int = 0
) -> Target:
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
    return Target(
        f"cpu:{chip}", flags, requires, loops, rank, vectors=vectors, workspace=True, queued_allocations=False
    )


_AVX512 = _cpu("x86-64-v4", "x86_64", "cpu=x86-64-v4", _V4, VectorUnit(16, 32), rank=1)

TARGETS = (
    _AVX512,
    replace(
        _AVX512,
        name="cpu:x86-64-v4-bf16",
        flags=(*_AVX512.flags, "--iree-llvmcpu-target-cpu-features=+avx512bf16"),
        requires=_V4 | {"avx512_bf16"},
        rank=2,
        vectors=VectorUnit(16, 32, bf16_dot=True),
        only_for="bf16",
    ),
    _cpu("x86-64-v3", "x86_64", "cpu=x86-64-v3", _V3, VectorUnit(8, 16)),
    _cpu("aarch64", "aarch64", "cpu=generic", frozenset({"aarch64"}), VectorUnit(4, 32)),
    _cpu("riscv64", "riscv64", "cpu-features=+m,+a,+f,+d,+c", frozenset({"riscv64"}), None),
)


def architecture() -> str:
    """This machine's processor family, under one spelling on every operating system."""
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)

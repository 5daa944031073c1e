"""Find the first plan whose code fits a chip. Only Triton knows what a plan takes, which changes between releases."""

from collections.abc import Callable, Iterable

from anychip.core.records import replace
from anychip.core.target import TritonChip
from anychip.kernels.launch import CodeObject, Launch
from anychip.kernels.triton import hsaco
from anychip.kernels.triton.compiler import compile_plan
from anychip.kernels.triton.plan import KernelPlan

_MAX_THREADS = 1024


def first_fit(
    plans: Iterable[KernelPlan],
    chip: TritonChip,
    build: Callable[[KernelPlan, TritonChip], Launch | None] = compile_plan,
) -> Launch | None:
    """The launch of the first plan that fits in shared memory and, on an AMD chip, in registers.

    If all spill registers, the one that spills least is shared among more warps.
    """
    spilling: list[tuple[KernelPlan, Launch]] = []
    for plan in plans:
        if launch := build(plan, chip):
            if not _spills(launch):
                return launch
            spilling.append((plan, launch))
    if not spilling:
        return None
    plan, best = min(spilling, key=lambda pair: _spills(pair[1]))
    warps = 2 * plan.warps
    while _spills(best) and warps * chip.warp_size <= _MAX_THREADS:
        if launch := build(replace(plan, warps=warps, config=f"{plan.config}, widened to {warps} warps"), chip):
            best = min(best, launch, key=_spills)
        warps *= 2
    return best


def _spills(launch: Launch) -> int:
    return hsaco.spilled_registers(launch.code) if isinstance(launch.code, CodeObject) else 0

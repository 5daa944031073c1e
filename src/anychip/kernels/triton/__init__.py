"""Triton kernels for NVIDIA and AMD GPUs, compiled ahead of time on a machine that needs no GPU."""

from functools import partial
from importlib.util import find_spec

from anychip.core.records import replace
from anychip.core.target import TritonChip
from anychip.kernels.launch import Candidates, Declined, Launch
from anychip.kernels.sites import (
    Attention,
    Batched,
    Convolution,
    Linear,
    Norm,
    PagedAttention,
    PageStore,
    Pooling,
    Rotary,
    Rounding,
    Sampling,
    Site,
)
from anychip.kernels.triton import attention, batched, images, matmul, norm, rotary, rounding, shipped, step
from anychip.kernels.triton.compiler import compile_plan
from anychip.kernels.triton.plan import Plan, is_hopper
from anychip.support.progress import log

__all__ = ["bands", "candidates", "offer", "plans"]


def offer(site: Site, chip: TritonChip) -> Launch | Declined:
    """Code for `site` in the best configuration that fits `chip`, or the reason why there is none."""
    ways = plans(site, chip)
    if isinstance(ways, Declined):
        return ways
    if find_spec("triton") is None:
        return Declined("Triton is not installed")
    # Only Triton knows how much shared memory a configuration takes, and that changes between its releases.
    for plan in ways:
        try:
            if launch := compile_plan(plan, chip):
                return launch
        except Exception as error:
            if not plan.in_gluon:
                raise
            log.warning(
                "This Triton cannot compile %s (%s), so a slower kernel is used.", plan.kernel, type(error).__name__
            )
    return Declined(f"no configuration fits in {chip.shared_memory} bytes of shared memory")


def candidates(site: Site, chip: TritonChip) -> Candidates:
    ways = plans(site, chip)
    if isinstance(ways, Declined) or len(ways) == 1 or isinstance(site, PagedAttention) or find_spec("triton") is None:
        return {}
    return {plan.config: partial(compile_plan, plan, chip) for plan in ways}


def bands(site: Site, chip: TritonChip) -> list[Site]:
    if isinstance(plans(site, chip), Declined):
        return [site]
    match site:
        case Linear():
            found = matmul.bands(site, chip)
        case Convolution():
            found = images.bands(site, chip)
        case Attention():
            found = attention.bands(site, chip)
        case PagedAttention():
            return [*step.stages(site)]
        case _:
            return [site]
    return [replace(site, band=band) for band in found] or [site]


def plans(site: Site, chip: TritonChip) -> list[Plan] | Declined:
    """The ways to run `site`, the likely quickest first."""
    ways = _estimated(site, chip)
    if isinstance(ways, Declined) or not is_hopper(chip):
        return ways
    measured = shipped.choice(site)
    return sorted(ways, key=lambda plan: plan.config != measured)


def _estimated(site: Site, chip: TritonChip) -> list[Plan] | Declined:
    if chip.backend == "cuda" and int(chip.arch) < 80:
        return Declined(f"the Triton kernels need sm_80 or newer, not sm_{chip.arch}")
    if site.dtype not in ("f16", "bf16", "f32"):
        return Declined(f"the Triton kernels take f16, bf16 and f32, not {site.dtype}")
    match site:
        case Linear():
            return matmul.plans(site, chip)
        case Attention():
            return attention.plans(site, chip)
        case Convolution() | Pooling():
            return images.plans(site, chip)
        case Batched():
            return batched.plans(site, chip)
        case Norm():
            return norm.plans(site)
        case Rotary():
            return rotary.plans(site)
        case Rounding():
            return rounding.plans(site)
        case PageStore() | PagedAttention() | Sampling():
            return step.plans(site, chip)

"""Triton kernels for NVIDIA and AMD GPUs, compiled ahead of time on a machine that needs no GPU."""

from functools import partial
from importlib.util import find_spec

from anychip.kernels.gpu import attention, matmul, norm, packed
from anychip.kernels.gpu.compiler import compile_plan
from anychip.kernels.gpu.plan import Plan
from anychip.kernels.launch import Candidates, Declined, Launch
from anychip.kernels.sites import Attention, Batched, Convolution, Linear, Pooling, Rotary, Rounding, Site
from anychip.targets.target import TritonChip

__all__ = ["candidates", "offer", "plans"]


def offer(site: Site, chip: TritonChip) -> Launch | Declined:
    """Code for `site` in the best configuration that fits `chip`, or the reason why there is none."""
    usual = plans(site, chip)
    if isinstance(usual, Declined):
        return usual
    if find_spec("triton") is None:
        return Declined("Triton is not installed")
    # Only Triton knows how much shared memory a configuration takes, and that changes between its releases.
    for plan in usual:
        if launch := compile_plan(plan, chip):
            return launch
    return Declined(f"no configuration fits in {chip.shared_memory} bytes of shared memory")


def candidates(site: Site, chip: TritonChip) -> Candidates:
    return {plan.config: partial(compile_plan, plan, chip) for plan in other_plans(site, chip)}


def other_plans(site: Site, chip: TritonChip) -> list[Plan]:
    """Those that only a tuner chooses, once it has seen them right on the card."""
    if isinstance(plans(site, chip), Declined) or find_spec("triton") is None:
        return []
    if isinstance(site, Linear) and not site.packing:
        return matmul.other_plans(site, chip)
    return attention.other_plans(site, chip) if isinstance(site, Attention) else []


def plans(site: Site, chip: TritonChip) -> list[Plan] | Declined:
    """The ways to run `site`, best first."""
    if chip.backend == "cuda" and int(chip.arch) < 80:
        return Declined(f"the Triton kernels need sm_80 or newer, not sm_{chip.arch}")
    if site.dtype not in ("f16", "bf16", "f32"):
        return Declined(f"the Triton kernels take f16, bf16 and f32, not {site.dtype}")
    if isinstance(site, Batched | Convolution | Pooling | Rotary):
        return Declined("no Triton kernel for it yet")
    if isinstance(site, Rounding):
        return packed.rounding_plans(site)
    if isinstance(site, Linear):
        return packed.plans(site, chip) if site.packing else matmul.plans(site, chip)
    if isinstance(site, Attention):
        return attention.plans(site, chip)
    return norm.plans(site)

"""The plan for sampling."""

from anychip.core.sizes import power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.sites import Sampling
from anychip.kernels.triton.plan import KernelPlan, is_hopper
from anychip.kernels.triton.planner import register_plans

_SPLIT, _MIN_SLICE = 8, 4096  # programs for one row, and the fewest tokens that are worth one


@register_plans(Sampling, supports=[FLOATS, "penalties", "masks"])
def plans(site: Sampling, chip: TritonChip) -> list[KernelPlan]:
    """A large vocabulary keeps one processor busy for long, so a cluster shares it."""
    shares = is_hopper(chip) and site.vocabulary >= _SPLIT * _MIN_SLICE
    return [_plan(site, chip, split) for split in ([_SPLIT, 1] if shares else [1])]


def _plan(site: Sampling, chip: TritonChip, split: int) -> KernelPlan:
    block = min(power_of_two(site.vocabulary), 8192 if split == 1 else 2048)
    warps = max(block // 8 // chip.warp_size, 1)
    optional = dict.fromkeys(("penalties", "latest"), "i32" if site.penalties else None)
    optional |= dict.fromkeys(("masks", "mask_numbers"), "i32" if site.masks else None)
    return KernelPlan(
        kernel="sampling",
        config=f"{block} tokens at a time, {warps} warps" + f", split {split}" * (split > 1),
        buffers={"logits": site.dtype, "settings": "i32", "edits": "i32", **optional, "out": "i32", "parts": "f32"},
        sizes={},
        constants={"COUNT": site.vocabulary, "BLOCK": block, "SPLIT": split},
        warps=warps,
        stages=1,
        programs=lambda sizes: sizes["rows"] * split,
        second_result=lambda sizes: sizes["rows"] * (4 * (site.vocabulary + 2 * split * (split > 1))),
        cluster=split,
    )

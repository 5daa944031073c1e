"""Plans for a LoRA term. In a decode both stages wait for memory, so each has many programs with few loads in a row."""

from anychip.core import lora
from anychip.core.sizes import power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.lora_sites import LoraExpand, LoraShape, LoraShrink, busy_tiles
from anychip.kernels.triton.matmul import ACTIVATIONS
from anychip.kernels.triton.plan import Constant, KernelPlan, is_hopper
from anychip.kernels.triton.planner import register_plans

_RANKS = 16  # at a time


def _constants(site: LoraShape) -> dict[str, Constant]:
    sizes = {"PARTS": len(site.widths), "SPLITS": site.splits, "PITCH": site.pitch, "POOL": site.pool_width}
    return {"INPUTS": site.inputs, **sizes, "TILE": lora.TILE, "R": _RANKS}


@register_plans(LoraShrink, supports=[FLOATS])
def shrink_plans(site: LoraShrink, chip: TritonChip) -> list[KernelPlan]:
    across = len(site.widths) * site.splits * site.pitch // _RANKS
    after = "i8" if site.beside and is_hopper(chip) else None
    deepest = min(max(power_of_two(site.inputs), 32), 64 if site.dtype == "f32" else 256)
    return [
        KernelPlan(
            kernel="lora_shrink",
            config=f"{lora.TILE}x{_RANKS}x{depth}, split {site.splits}",
            buffers={"x": site.dtype, "pool": site.dtype, "tile_list": "i32", "after": after, "out": "f32"},
            sizes={},
            constants=_constants(site) | {"DEPTH": min(site.depth, site.inputs), "K": depth},
            warps=2,
            stages=2 if chip.is_amd else 3,
            programs=lambda sizes: busy_tiles(sizes) * across,
        )
        for depth in dict.fromkeys((deepest, 32))
    ]


@register_plans(LoraExpand, supports=[FLOATS, ACTIVATIONS, "gated", "wide_result"])
def expand_plans(site: LoraExpand, chip: TritonChip) -> list[KernelPlan]:
    widest = min(max(power_of_two(max(site.pieces)), 64), 128)
    return [_expand(site, columns, chip) for columns in dict.fromkeys((widest, 64))]


def _expand(site: LoraExpand, columns: int, chip: TritonChip) -> KernelPlan:
    own = {"sums": site.result_dtype, "rank_list": "i32"} if site.activation else {"sums": None, "rank_list": None}
    shape: dict[str, Constant] = {"PIECES": site.pieces, "OUTPUTS": site.outputs, "ACROSS": site.across(columns)}
    shape |= {"S": power_of_two(site.splits), "N": columns}
    return KernelPlan(
        kernel="lora_expand",
        config=f"{lora.TILE}x{columns}x{_RANKS}",
        buffers={"hidden": "f32", "pool": site.dtype, "tile_list": "i32", **own, "out": site.result_dtype},
        sizes=site.sizes,
        constants=_constants(site) | shape | {"ACTIVATION": site.activation, "GATED": site.gated},
        warps=4 if chip.is_amd or site.dtype == "f32" else 2,
        stages=1,
        programs=lambda sizes: site.all_tiles(sizes) * site.across(columns),
    )

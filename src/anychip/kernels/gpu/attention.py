"""The flash attention kernel's configurations, and the rule that picks one."""

from dataclasses import dataclass

from anychip.kernels.gpu.plan import Plan, check_extents, is_hopper, power_of_two
from anychip.kernels.launch import Declined, ceil_div
from anychip.kernels.sites import Attention, Size
from anychip.targets.target import TritonChip

_STRIDES = ("offset", "batch", "head", "row")
_LARGEST_HEAD = 256


@dataclass(frozen=True)
class Tiling:
    m: int  # queries
    n: int  # keys
    warps: int
    stages: int
    tma: bool = False
    x: str = ""

    def __str__(self) -> str:
        return f"{self.m}x{self.n}, {self.warps} warps, {self.stages} stages" + ", TMA" * self.tma


def plans(site: Attention, chip: TritonChip) -> list[Plan] | Declined:
    counts = {name: site.sizes[name].value for name in ("batch", "queries", "keys")}
    widths = {"head_size": site.head_size, "value_size": site.value_size}
    if declined := check_extents(**counts, **widths, heads=site.heads, kv_heads=site.kv_heads):
        return declined
    if (width := max(widths.values())) > _LARGEST_HEAD:
        return Declined(f"heads of up to {_LARGEST_HEAD} elements are covered, not of {width}")
    if site.heads % site.kv_heads:
        return Declined(f"{site.heads} query heads do not divide among {site.kv_heads} key and value heads")
    if site.mask not in (None, "bool", "f16", "bf16", "f32"):
        return Declined(f"the mask may be bool, f16, bf16 or f32, not {site.mask}")
    if site.dtype == "f32":
        return [plan(site, Tiling(32, 32, 4, 2)), plan(site, Tiling(16, 16, 4, 1))]
    first = [Tiling(128, 128, 8, 3, True)] if is_hopper(chip) and _suits_tma(site) and width == 128 else []
    return [plan(site, tiling) for tiling in (*first, Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 1))]


def _suits_tma(site: Attention) -> bool:
    """TMA needs every row of `k` and `v` to start on 16 bytes, and rows that do not overlap."""
    aligned = all(site.sizes[f"{buffer}_{stride}"].divisible_by(8) for buffer in "kv" for stride in _STRIDES)
    k_row, v_row = (site.sizes[name].value or 0 for name in ("k_row", "v_row"))
    return aligned and k_row >= site.head_size and v_row >= site.value_size


def plan(site: Attention, tiling: Tiling) -> Plan:
    names = ["queries", "keys", *(f"{buffer}_{stride}" for buffer in ("q", "k", "v", "out") for stride in _STRIDES)]
    sizes = {name: site.sizes[name] for name in names}
    for stride in (*_STRIDES, "column"):
        sizes[f"mask_{stride}"] = site.sizes[f"mask_{stride}"] if site.mask else Size(0)
    batch = site.sizes["batch"].value  # only the grid needs it
    return Plan(
        kernel="flash_attention",
        config=str(tiling),
        buffers={"q": site.dtype, "k": site.dtype, "v": site.dtype, "mask": site.mask, "out": site.dtype},
        sizes=sizes,
        constants={
            "HEADS": site.heads,
            "GROUP": site.heads // site.kv_heads,
            "HEAD_SIZE": site.head_size,
            "VALUE_SIZE": site.value_size,
            "SCALE": float(site.scale),
            "CAUSAL": site.causal,
            "ADDITIVE": site.mask not in (None, "bool"),
            "KEY_MASK": sizes["mask_row"].value == 0,
            "EMPTY_IS_ZERO": site.empty_rows == "zero",
            "WHOLE_BLOCKS": sizes["keys"].divisible_by(tiling.n),
            "M": tiling.m,
            "N": tiling.n,
            "HEAD_BLOCK": _block(site.head_size),
            "VALUE_BLOCK": _block(site.value_size),
            "TMA": tiling.tma,
            "X": tiling.x,
        },
        warps=tiling.warps,
        stages=tiling.stages,
        programs=lambda sizes: (batch or sizes["batch"]) * site.heads * ceil_div(sizes["queries"], tiling.m),
    )


def _block(width: int) -> int:
    return max(power_of_two(width), 16)  # the smallest that `tl.dot` takes

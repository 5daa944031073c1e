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
    specialised: bool = False  # some warps only load. Triton 3.6 then needs TMA for `q` and the result too.

    def __str__(self) -> str:
        return (
            f"{self.m}x{self.n}, {self.warps} warps, {self.stages} stages"
            + ", TMA" * self.tma
            + ", specialised" * self.specialised
        )


# By the widest head that each serves.
HOPPER = {128: Tiling(64, 64, 4, 3), 256: Tiling(128, 64, 8, 2)}
AMPERE = {64: Tiling(64, 64, 4, 2), 128: Tiling(128, 32, 4, 3), 256: Tiling(64, 32, 4, 2)}
IEEE = {128: Tiling(32, 32, 4, 2), 256: Tiling(16, 16, 4, 1)}  # no tensor cores: theirs is TF32
FULL_MASK = {128: Tiling(64, 64, 4, 2), 256: Tiling(64, 32, 4, 2)}  # the mask's blocks take shared memory too
FEW_QUERIES = {64: Tiling(16, 128, 4, 3), 128: Tiling(16, 64, 4, 3), 256: Tiling(16, 32, 4, 3)}
# For Hopper, heads of 65 to 128, and enough keys to repay the building of TMA descriptors.
LONG = Tiling(128, 64, 4, 2, tma=True)  # two share a processor, so one's softmax overlaps the other's products
LONG_CAUSAL = Tiling(64, 64, 4, 3, tma=True)
LONG_FULL_MASK = Tiling(128, 128, 8, 2, tma=True)
SPECIALISED = Tiling(128, 128, 4, 2, tma=True, specialised=True)
_OTHERS = (
    Tiling(64, 32, 4, 3),
    Tiling(64, 128, 4, 2),
    Tiling(128, 128, 8, 2),
    Tiling(128, 64, 4, 3),
    Tiling(64, 64, 4, 3),
)
SMALLEST = Tiling(16, 16, 4, 1)  # always fits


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
    return [plan(site, tiling) for tiling in dict.fromkeys((*_tilings(site, chip, width), SMALLEST))]


def other_plans(site: Attention, chip: TritonChip) -> list[Plan]:
    if site.dtype == "f32":
        return [plan(site, tiling) for tiling in (Tiling(64, 32, 8, 2), Tiling(16, 32, 4, 2))]
    tilings = list(_OTHERS)
    if is_hopper(chip) and _suits_tma(site, "k", "v"):
        tilings += [LONG, LONG_CAUSAL, LONG_FULL_MASK]
        tilings += [SPECIALISED] if not site.mask and _suits_tma(site, "q", "out") else []
    return [plan(site, tiling) for tiling in reversed(tilings)]


def _tilings(site: Attention, chip: TritonChip, width: int) -> list[Tiling]:
    def pick(table: dict[int, Tiling]) -> Tiling:
        return next(tiling for widest, tiling in table.items() if width <= widest)

    queries, keys = site.sizes["queries"].value, site.sizes["keys"].value
    if site.dtype == "f32":
        return [pick(IEEE)]
    if queries is not None and queries <= 16:
        return [pick(FEW_QUERIES)]
    long = is_hopper(chip) and 64 < width <= 128 and (keys is None or keys >= 512) and _suits_tma(site, "k", "v")
    if site.mask and site.sizes["mask_row"].value != 0:
        return [LONG_FULL_MASK, pick(FULL_MASK)] if long else [pick(FULL_MASK)]
    usual = pick(HOPPER if is_hopper(chip) else AMPERE)
    return [LONG_CAUSAL if site.causal else LONG, usual] if long else [usual]


def _suits_tma(site: Attention, *buffers: str) -> bool:
    """TMA needs every row to start on 16 bytes, and rows that do not overlap."""
    widths = {name: site.head_size if name in ("q", "k") else site.value_size for name in buffers}
    aligned = all(site.sizes[f"{name}_{stride}"].divisible_by(8) for name in buffers for stride in _STRIDES)
    return aligned and all(n % 8 == 0 and (site.sizes[f"{name}_row"].value or 0) >= n for name, n in widths.items())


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
            "SPECIALISED": tiling.specialised,
        },
        warps=tiling.warps,
        stages=tiling.stages,
        programs=lambda sizes: (batch or sizes["batch"]) * site.heads * ceil_div(sizes["queries"], tiling.m),
    )


def _block(width: int) -> int:
    return max(power_of_two(width), 16)  # the smallest that `tl.dot` takes

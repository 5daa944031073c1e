"""The flash attention kernel's configurations, and the rule that picks one."""

from dataclasses import dataclass

from anychip.core.records import replace
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS, MASKS
from anychip.kernels.launch import Declined, decline_attention
from anychip.kernels.sites import Attention, Band, Site, Size
from anychip.kernels.triton.plan import PROCESSORS, KernelPlan, check_extents, is_hopper, is_rdna, precision
from anychip.kernels.triton.planner import in_bands, register_plans

_STRIDES = ("offset", "batch", "head", "row")
_SIZES = ("queries", "keys", *(f"{buffer}_{stride}" for buffer in ("q", "k", "v", "out") for stride in _STRIDES))
WIDE, MAX_HEAD_SIZE = 256, 512
_FEW_QUERIES, _ONE_BLOCK, _LONG, _MANY_KEYS = 16, 64, 1024, 32768
_FEATURES = (FLOATS, MASKS, "causal", "empty_rows=nan", "window", "fill")


@dataclass(frozen=True)
class Tiling:
    """The block sizes, warps and pipeline stages of one configuration."""

    m: int  # queries
    n: int  # keys
    warps: int
    stages: int
    tma: bool = False
    slice: int = 0  # columns of a head that are multiplied at a time, or 0 for all

    def __str__(self) -> str:
        words = f"{self.m}x{self.n}, {self.warps} warps, {self.stages} stages" + ", TMA" * self.tma
        return words + f", in slices of {self.slice}" * bool(self.slice)


# By the widest head that each serves.
HOPPER = {128: Tiling(64, 64, 4, 3), 256: Tiling(128, 64, 8, 2)}
AMPERE = {64: Tiling(64, 64, 4, 2), 128: Tiling(128, 32, 4, 3), 256: Tiling(64, 32, 4, 2)}
IEEE = {128: Tiling(32, 32, 4, 2), 256: Tiling(16, 16, 4, 1)}  # no tensor cores
TF32 = {128: Tiling(64, 32, 4, 2), 256: Tiling(32, 16, 4, 2)}
SPLIT = {64: Tiling(64, 64, 4, 2), 128: Tiling(64, 32, 4, 2)}
FULL_MASK = {128: Tiling(64, 64, 4, 2), 256: Tiling(64, 32, 4, 2)}  # the mask's blocks take shared memory too
FEW_QUERIES = {64: Tiling(16, 128, 4, 3), 128: Tiling(16, 64, 4, 3), 256: Tiling(16, 32, 4, 3)}
# For Hopper, heads of 65 to 128, and enough keys to repay the building of TMA descriptors.
LONG = Tiling(128, 64, 4, 2, tma=True)  # two share a processor, so one's softmax overlaps the other's products
LONG_CAUSAL = Tiling(64, 64, 4, 3, tma=True)
LONG_FULL_MASK = Tiling(128, 128, 8, 2, tma=True)
_OTHERS = (
    Tiling(64, 32, 4, 3),
    Tiling(64, 128, 4, 2),
    Tiling(128, 128, 8, 2),
    Tiling(128, 64, 4, 3),
    Tiling(64, 64, 4, 3),
)
_TMA_OTHERS = (LONG, LONG_CAUSAL, LONG_FULL_MASK)
_WIDE_OTHERS = (Tiling(64, 32, 8, 2), Tiling(16, 32, 4, 2))
SMALLEST = Tiling(16, 16, 4, 1)  # always fits
# RDNA has 256 registers a thread, and a thread holds whole rows of a product's factors.
_RDNA = {
    64: (Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 1)),
    128: (Tiling(64, 16, 4, 1), Tiling(64, 16, 4, 1, slice=32)),
    256: (Tiling(32, 16, 4, 1, slice=32),),
}
_RDNA_IEEE = {
    16: (Tiling(32, 32, 4, 2),),
    64: (Tiling(32, 32, 4, 1, slice=16),),
    256: (Tiling(16, 16, 4, 1, slice=16),),
}
LEANEST = Tiling(16, 16, 8, 1, slice=16)  # takes the fewest registers


def rdna_tilings(dtype: str, width: int) -> list[Tiling]:
    table = _RDNA_IEEE if dtype == "f32" else _RDNA
    return list(next(tilings for max_head_size, tilings in table.items() if width <= max_head_size))


def wide_tilings(dtype: str, chip: TritonChip) -> list[Tiling]:
    """For heads wider than `WIDE`, whose results alone take many registers."""
    if chip.is_amd or dtype == "f32":
        return [LEANEST]
    return [Tiling(32, 32, 8, 2), Tiling(16, 32, 8, 2), Tiling(16, 32, 8, 1)]


def _bands(site: Attention, chip: TritonChip) -> list[Site]:
    if site.sizes["queries"].value or site.dtype == "f32":
        return []
    if is_hopper(chip):
        return in_bands(site, [Band(0, _FEW_QUERIES), Band(_FEW_QUERIES, _LONG - 1), Band(_LONG - 1)])
    return in_bands(site, [Band(0, _FEW_QUERIES), Band(_FEW_QUERIES)])


@register_plans(Attention, supports=_FEATURES, split=_bands, tunable=True)
def plans(site: Attention, chip: TritonChip) -> list[KernelPlan] | Declined:
    counts = {name: site.sizes[name].value for name in ("batch", "queries", "keys")}
    if declined := check_extents(**counts, heads=site.heads) or decline_attention(site, MAX_HEAD_SIZE, MAX_HEAD_SIZE):
        return declined
    width = max(site.head_size, site.value_size)
    if width > WIDE:
        return [_plan(site, tiling, chip) for tiling in wide_tilings(site.dtype, chip)]
    tilings = [*_tilings(site, chip, width), SMALLEST, *[LEANEST] * chip.is_amd]
    found = [_plan(site, tiling, chip) for tiling in dict.fromkeys(tilings)]
    if _suits_gluon(site, chip):
        found.insert(0 if _is_long(site) else -1, _gluon_plan(site))
    return found


def _max_queries(site: Attention) -> int:
    return site.sizes["queries"].value or (site.band and site.band.max_work) or _LONG


def _is_long(site: Attention) -> bool:
    """Whether the sequences are long enough to repay the building of TMA descriptors."""
    return _max_queries(site) >= _LONG and (site.sizes["keys"].value or _LONG) >= _LONG // 2


def _tilings(site: Attention, chip: TritonChip, width: int) -> list[Tiling]:
    def pick(table: dict[int, Tiling]) -> Tiling:
        return next(tiling for max_head_size, tiling in table.items() if width <= max_head_size)

    if is_rdna(chip):
        few = _max_queries(site) <= _FEW_QUERIES
        return [replace(tiling, m=_FEW_QUERIES) if few else tiling for tiling in rdna_tilings(site.dtype, width)]
    if site.dtype == "f32":
        return [pick({"ieee": IEEE, "tf32": TF32}.get(_precision(site, chip), SPLIT)), pick(IEEE), *_WIDE_OTHERS]
    if _max_queries(site) <= _FEW_QUERIES:
        return [pick(FEW_QUERIES), *FEW_QUERIES.values()]
    with_tma = is_hopper(chip) and _suits_tma(site, "k", "v")
    long, others = with_tma and 64 < width <= 128 and _is_long(site), [*_OTHERS, *_TMA_OTHERS * with_tma]
    if site.mask and site.sizes["mask_row"].value != 0:
        return [*[LONG_FULL_MASK] * long, pick(FULL_MASK), *others]
    return [*[LONG_CAUSAL if site.causal else LONG] * long, pick(HOPPER if is_hopper(chip) else AMPERE), *others]


def _precision(site: Attention, chip: TritonChip) -> str:
    """The pieces of a wide head's factors would not fit in registers."""
    found = precision(site.dtype, site.tf32, None, chip)
    return "ieee" if found != "tf32" and max(site.head_size, site.value_size) > max(SPLIT) else found


def _suits_gluon(site: Attention, chip: TritonChip) -> bool:
    plain = not site.mask and not site.window and site.scale > 1e-30 and site.dtype != "f32"
    sized = site.head_size == site.value_size and site.head_size in (64, 128) and _max_queries(site) > _FEW_QUERIES
    return is_hopper(chip) and plain and sized and _suits_tma(site, "q", "k", "v", "out")


def _gluon_plan(site: Attention) -> KernelPlan:
    return KernelPlan(
        kernel="hopper_attention",
        config="128x128, specialised warps, 2 stages",
        buffers=dict.fromkeys(("q", "k", "v", "out"), site.dtype),
        sizes={name: site.sizes[name] for name in ("batch", *_SIZES)},
        constants={
            "HEADS": site.heads,
            "GROUP": site.heads // site.kv_heads,
            "SIZE": site.head_size,
            "SCALE": float(site.scale),
            "CAUSAL": site.causal,
            "EMPTY_IS_ZERO": site.empty_rows == "zero",
            "STAGES": 2,
        },
        warps=4,
        stages=1,
        programs=lambda _: PROCESSORS,
    )


def _suits_tma(site: Attention, *buffers: str) -> bool:
    """Whether TMA can load these buffers. TMA needs every row to start on 16 bytes, and rows that do not overlap."""
    widths = {name: site.head_size if name in ("q", "k") else site.value_size for name in buffers}
    aligned = all(site.sizes[f"{name}_{stride}"].divisible_by(8) for name in buffers for stride in _STRIDES)
    return aligned and all(n % 8 == 0 and (site.sizes[f"{name}_row"].value or 0) >= n for name, n in widths.items())


def _plan(site: Attention, tiling: Tiling, chip: TritonChip) -> KernelPlan:
    sizes = {name: site.sizes[name] for name in _SIZES}
    for stride in (*_STRIDES, "column"):
        sizes[f"mask_{stride}"] = site.sizes[f"mask_{stride}"] if site.mask else Size(0)
    batch = site.sizes["batch"].value  # only the grid needs it
    return KernelPlan(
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
            "WINDOW": site.window,
            "PRECISION": _precision(site, chip),
            "ADDITIVE": site.mask not in (None, "bool"),
            "FILL": float(site.fill),
            "CARRY": _carries(site),
            "SLICE": tiling.slice,
            "KEY_MASK": sizes["mask_row"].value == 0,
            "EMPTY_IS_ZERO": site.empty_rows == "zero",
            "WHOLE_BLOCKS": sizes["keys"].divisible_by(tiling.n),
            "M": tiling.m,
            "N": tiling.n,
            "HEAD_BLOCK": _block(site.head_size),
            "VALUE_BLOCK": _value_block(site, chip),
            "TMA": tiling.tma,
        },
        warps=tiling.warps,
        stages=tiling.stages,
        programs=lambda sizes: (batch or sizes["batch"]) * site.heads * ceil_div(sizes["queries"], tiling.m),
    )


def _carries(site: Attention) -> bool:
    """Whether the sums use Kahan's summation, which doubles their registers.

    Tensor cores truncate as they add, which shows in 16 bits over very many keys. PyTorch avoids that for few queries.
    """
    many_keys = (site.sizes["keys"].value or _MANY_KEYS) >= _MANY_KEYS
    return site.dtype == "f32" or (many_keys and _max_queries(site) <= _ONE_BLOCK)


def _value_block(site: Attention, chip: TritonChip) -> int:
    """With split products, Triton 3.6 makes wrong code for a block of values that is narrower than the heads'."""
    is_split = _precision(site, chip) not in ("ieee", "tf32")
    return _block(max(site.value_size, site.head_size * is_split))


def _block(width: int) -> int:
    return max(power_of_two(width), 16)  # the smallest that `tl.dot` takes

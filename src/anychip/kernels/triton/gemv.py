"""Plans for a linear layer of one row."""

from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import PACKINGS
from anychip.kernels.gemv_site import Gemv
from anychip.kernels.launch import Declined
from anychip.kernels.triton.matmul import EPILOGUES
from anychip.kernels.triton.plan import PROCESSORS, KernelPlan, is_hopper
from anychip.kernels.triton.planner import register_plans
from anychip.weights.packing import LARGEST, MIN_PEAK

_MAX_INPUTS = 1 << 15  # which are all held in registers
_PROLOGUES = ("packing.rounds", "multipliers", "epsilon", "gain", "wide_input", "wide_gain")


@register_plans(Gemv, supports=["dtype=f16|bf16", *EPILOGUES, *PACKINGS, *_PROLOGUES, "gated", "wide_result"])
def plans(site: Gemv, chip: TritonChip) -> list[KernelPlan] | Declined:
    piece = 4 * site.packing.per_word if site.packing else 8
    if not is_hopper(chip) or site.inputs % piece or site.inputs > _MAX_INPUTS or not _unpacks(site):
        return Declined("it is left to the kernel for few rows")
    if site.epsilon and site.epsilon < 2**-126:
        return Declined("its square root would read so small an epsilon as zero")
    turns = power_of_two(ceil_div(site.inputs, 32 * piece))  # of a lone warp
    is_wide = site.packing and site.packing.element == "int4" and _programs(site) > 8 * PROCESSORS
    depth, registers = (2, 96) if is_wide and turns <= 8 else (4, 128)  # unpacking is hidden by more programs
    depth = min(depth, 3) if piece == 32 and site.gain else depth  # a fourth chunk would spill registers
    return [_plan(site, min(turns, 8) if turns <= 16 else 16, depth, registers)]


def _programs(site: Gemv) -> int:
    return ceil_div(site.outputs, 8 if site.gated else 16)


def _unpacks(site: Gemv) -> bool:
    if (packing := site.packing) is None:
        return True
    if packing.element == "int4":
        return packing.group in (32, 64, 128) and site.inputs % 256 == 0 and packing.scales in ("bf16", site.dtype)
    return not packing.group and (packing.element == "int8" or (packing.element == "fp8" and packing.rounds))


def _plan(site: Gemv, warps: int, depth: int, registers: int) -> KernelPlan:
    packing = site.packing
    element = packing.element if packing else None
    return KernelPlan(
        kernel="hopper_gemv",
        config=f"{warps} warps, {depth} chunks ahead",
        buffers={
            "x": "f32" if site.wide_input else site.dtype,
            "gain": None if not site.gain else "f32" if site.wide_gain else site.dtype,
            "multipliers": "f32" if site.multipliers else None,
            "weight": "i8",
            "scales": packing.scales if packing else None,
            "zeros": "i8" if packing and packing.zeros else None,
            "bias": site.dtype if site.bias else None,
            "residual": site.dtype if site.residual else None,
            "out": "f32" if site.wide_result else site.dtype,
        },
        sizes={},
        constants={
            "INPUTS": site.inputs,
            "OUTPUTS": site.outputs,
            "ACTIVATION": site.activation,
            "GATED": site.gated,
            "HALF": site.dtype == "f16",
            "ELEMENT": element,
            "GROUP": packing.group if packing else 0,
            "EPSILON": site.epsilon,
            "LARGEST": LARGEST[packing.element] if packing and packing.rounds else None,
            "LEAST_PEAK": MIN_PEAK,
            "DEPTH": depth,
        },
        warps=warps,
        stages=1,
        registers=registers,
        programs=lambda _: _programs(site),
    )

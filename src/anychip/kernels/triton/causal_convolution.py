"""The plan for the causal convolution."""

from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import Declined
from anychip.kernels.sites import CausalConvolution
from anychip.kernels.triton.plan import KernelPlan
from anychip.kernels.triton.planner import register_plans

_TOKENS, _CHANNELS, _MAX_REACH = 16, 256, 64


@register_plans(CausalConvolution, supports=[FLOATS, "dilation", "bias", "silu"])
def plans(site: CausalConvolution, _: TritonChip) -> list[KernelPlan] | Declined:
    if site.reach > _MAX_REACH:
        return Declined(f"states of up to {_MAX_REACH} inputs are covered, not of {site.reach}")
    opening = power_of_two(site.reach)
    columns = min(power_of_two(site.channels), _CHANNELS * _TOKENS // max(opening, _TOKENS))
    weights = {"weight": site.dtype, "bias": site.dtype if site.bias else None}
    plan = KernelPlan(
        kernel="causal_convolution",
        config=f"{_TOKENS}x{columns}",
        buffers={
            "x": site.dtype,
            **weights,
            "run_list": "i32",
            "saves": "i32",
            "states": site.dtype,
            "out": site.dtype,
        },
        sizes={name: site.sizes[name] for name in ("tokens", "runs", "x_offset", "x_row")},
        constants={
            "CHANNELS": site.channels,
            "TAPS": site.taps,
            "DILATION": site.dilation,
            "SILU": site.silu,
            "OPENING": opening,
            "M": _TOKENS,
            "N": columns,
        },
        warps=4,
        stages=1,
        programs=lambda sizes: (sizes["runs"] + ceil_div(sizes["tokens"], _TOKENS)) * ceil_div(site.channels, columns),
        results=("states", "out"),
    )
    return [plan]

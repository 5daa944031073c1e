"""Dynamic quantization of a layer's input, and what a layer with quantized operands asks of its kernels."""

from collections.abc import Iterator
from typing import Any, Literal

from anychip.core.records import replace
from anychip.core.shapes import TensorType, product
from anychip.kernels import sites
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, torch
from anychip.ops.base.request import Operand, Request, Stage, describe
from anychip.ops.dequantize import QuantizedWeight
from anychip.weights.packing import LARGEST, MIN_PEAK

Over = Literal["row", "pixel", "image"]  # what shares a scale. A row is the last axis.
_SHARING = {"row": (-1,), "pixel": (1,), "image": (1, 2, 3)}


def rounded(
    x: Tensor,
    multipliers: Tensor | None = None,
    *,
    element: Literal["int8", "fp8"],
    over: Over,
    slack: float | None = 0.0,
) -> Tensor:
    """`x * multipliers`, rounded to the nearest value of `element` times a scale that makes its peak the largest.

    Only a simulation gives a `slack`. It stretches the grid, which changes every rounding. With `None`, there is none.
    """
    if multipliers is not None:
        x = x * (multipliers if over == "row" else multipliers.reshape(x.shape[1], 1, 1))
    if slack is None or 0 in x.shape:
        return x
    scale = x.abs().amax(_SHARING[over], keepdim=True).clamp(min=MIN_PEAK) / LARGEST[element]
    scale = scale * (1 + slack) if slack else scale
    levels = x / scale
    return (levels.to(torch.float8_e4m3fn).float() if element == "fp8" else levels.round()) * scale


class Round(Operator):
    """The operator `anychip.round`."""

    types = "T[*shape], float[_] -> T[*shape]"
    widens, fused_into_reader = True, True


ROUND = Round("anychip.round", rounded)


def on_codes(request: Request, x: Operand, weight: Operand) -> Iterator[Request]:
    """The requests of a layer, from the one that it has for floats.

    A quantized weight is given as its parts. If the input is rounded, a kernel may multiply the codes of both.
    """
    quantized = QuantizedWeight.of(weight.value)
    if quantized is None:
        yield request
        return
    site: Any = request.site
    parts = {name: weight.of(value) for name, value in quantized.parts.items()}
    request = replace(request, buffers={**request.buffers, **parts, "weight": parts["codes"]})
    if rounding := x.value.made_by(ROUND.name):
        unrounded, multipliers = x.of(rounding.args)
        stages = _stages(unrounded, multipliers, rounding.attribute("element"), rounding.attribute("over"))
        yield replace(request, site=replace(site, packing=replace(quantized.packing, rounds=True)), before=stages)
    yield replace(request, site=replace(site, packing=quantized.packing))


def _stages(x: Operand, multipliers: Operand, element: Any, over: Over) -> tuple[Stage, ...]:
    """The launches that make the codes and their scales."""
    x, split = x if over == "row" else x.permute(0, 2, 3, 1), int(over == "image")
    sizes = {"images": product(x.shape[:split]), "rows": product(x.shape[split:-1])}

    def stage(name: Literal["rows", "scales", "images"], axes: int) -> Stage:
        site = sites.Rounding(x.dtype, describe(sizes), x.shape[-1], element, multipliers is not None, name)
        request = Request(site, {"x": x, "multipliers": multipliers}, sizes)
        return Stage(request, TensorType(x.shape[:axes], "f32"), ("row_scales", "x"))

    return (stage("scales", -1), stage("images", 1)) if over == "image" else (stage("rows", -1),)

"""Cases for the Triton kernel of one row."""

from functools import partial

import torch
import torch.nn.functional as F

from anychip.core.dtypes import to_torch
from anychip.kernels.gemv_site import Gemv
from anychip.ops.norm import norm
from anychip.ops.round import rounded
from anychip.weights.packing import Packing, nearest
from cases.triton_builders import DTYPES, Case, epilogue, poison, random

INT4, FP8 = Packing("int4", 32, "bf16", zeros=True), Packing("fp8", rounds=True)


def gemv(dtype, inputs, outputs, nan=False, **options) -> Case:
    site = Gemv(dtype, {}, inputs, outputs, **options)
    sums, packing = outputs * (1 + site.gated), site.packing
    plain = {
        "x": random("f32" if site.wide_input else dtype, 1, inputs, scale=3),
        "gain": random("f32" if site.wide_gain else dtype, inputs) if site.gain else None,
        "multipliers": torch.rand(inputs) if site.multipliers else None,
        "weight": random(dtype, sums, inputs, scale=inputs**-0.5),
        "bias": random(dtype, sums) if site.bias else None,
        "residual": random(dtype, 1, outputs) if site.residual else None,
    }
    if packing and packing.rounds:  # under a rounder peak, a division's last bit would decide many ties
        plain["x"][0, 0] = 251 / 16
    if nan:
        plain["x"][0, -1] = torch.nan
    buffers = {name: buffer for name, buffer in plain.items() if buffer is not None}
    if packing:
        weight = nearest(plain["weight"].float().numpy(force=True), packing)
        buffers |= {name: to_torch(part).to(plain["x"].device) for name, part in weight.parts.items()}
        buffers["weight"], plain["weight"] = buffers.pop("codes"), torch.tensor(weight.values((sums, inputs)))

    def compute(precision):
        x = plain["x"].float()
        if site.epsilon is not None:
            x = norm(x, plain["gain"], epsilon=site.epsilon, centered=False).to(DTYPES[dtype]).float()
        if packing and packing.rounds:
            x = rounded(x, plain["multipliers"], element=packing.element, over="row")
        x, weight, bias, residual = (
            each if each is None else each.to(precision)
            for each in (x, *map(plain.get, ("weight", "bias", "residual")))
        )
        return epilogue(site, F.linear(x, weight, bias), residual)

    buffers["out"] = poison("f32" if site.wide_result else dtype, 1, outputs)
    return Case(site, {}, buffers, partial(compute, torch.float64), partial(compute, DTYPES[dtype]))


NORMED = {"epsilon": 1e-5, "gain": True}
FUSED = {"bias": True, "activation": "gelu", "residual": True}
GATED = {"bias": True, "activation": "silu", "gated": True}
CASES = {
    f"one row, {name}": partial(gemv, inputs=inputs, outputs=outputs, **options)
    for name, (inputs, outputs, options) in {
        "short": (8, 3, {}),
        "long": (14336, 100, FUSED),
        "normed and gated": (576, 45, NORMED | GATED),
        "wide": (2056, 77, NORMED | {"wide_input": True, "wide_gain": True, "wide_result": True}),
        "no gain": (4096, 64, {"epsilon": 0.5}),
        "int4": (4096, 45, NORMED | GATED | {"packing": INT4}),
        "int4, long": (14336, 100, FUSED | {"packing": INT4}),
        "int4 in groups of 64": (768, 100, {"packing": Packing("int4", 64, "bf16", zeros=True)}),
        "int4 in groups of 128": (4352, 100, {"packing": Packing("int4", 128, "bf16", zeros=True)}),
        "int4 without zeros": (256, 100, {"packing": Packing("int4", 128, "f16")}),
        "int8": (2064, 100, NORMED | FUSED | {"packing": Packing("int8")}),
        "int8 products": (1040, 100, {"packing": Packing("int8", rounds=True), "multipliers": True}),
        "fp8 products": (4096, 45, NORMED | GATED | {"packing": FP8, "multipliers": True}),
        "fp8 products, long": (14336, 100, FUSED | {"packing": FP8}),
        "fp8 products of NaN": (64, 20, {"packing": FP8, "nan": True}),
    }.items()
}

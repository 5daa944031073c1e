"""Cases for the Triton kernels of a mixture of experts."""

import math
from functools import partial

import torch

from anychip.core.dtypes import to_torch
from anychip.core.records import replace
from anychip.kernels.sites import Band, ExpertSort, GroupedLinear, Routing, Size
from anychip.ops.linear import activate
from anychip.weights.packing import MXFP4, PackedWeight, Packing, nearest
from cases.triton_builders import Case, poison, random


class IndexCase(Case):
    """Its second result holds integers. `pytorch` gives that buffer's name, and what it must hold."""

    def error(self, result) -> float:
        name, second = self.pytorch()
        return super().error(result.double()) if self.buffers[name].equal(second.int()) else math.inf


class SortCase(Case):
    def error(self, result) -> float:
        order, ends = self.expected()
        return 0.0 if result.equal(order.int()) and self.buffers["parts"].equal(ends.int()) else math.inf


def routing(dtype, experts, slots, weighing) -> Case:
    scores = (random("f32", 5, experts) * 4).round().to(random(dtype, 1).dtype)  # with ties
    scores[3, 1], scores[4, 2:] = math.nan, -math.inf
    values, chosen = (each[:, :slots] for each in scores.double().sort(dim=1, descending=True, stable=True))
    shares = {
        "scores": values,
        "softmax": scores.double().softmax(1).gather(1, chosen),
        "top_softmax": values.softmax(1),
    }
    buffers = {"scores": scores, "out": poison("f32", 5, slots), "sums": torch.zeros(5, slots, dtype=torch.int32)}
    site = Routing(dtype, {"rows": Size()}, experts, slots, weighing)
    return IndexCase(site, {"rows": 5}, buffers, lambda: shares[weighing], lambda: ("sums", chosen))


def _choices(rows, slots, experts):
    """The first experts are the likeliest, and the second gets nothing."""
    chosen = (torch.rand(rows, slots) ** 2 * experts).int()
    return chosen.masked_fill(chosen == 1, experts - 1)


def _sorted(chosen, experts):
    return chosen.flatten().argsort(stable=True).int(), chosen.flatten().bincount(minlength=experts).cumsum(0).int()


def sorting(_) -> Case:
    chosen = _choices(800, 3, 7)
    buffers = {"chosen": chosen, "out": torch.full((2400,), -1).int(), "parts": torch.full((7,), -1).int()}
    return SortCase(
        ExpertSort("i32", {"rows": Size()}, 7, 3), {"rows": 800}, buffers, partial(_sorted, chosen, 7), None
    )


def _packed(weight, packing):
    """Only checkpoints have fp8 in groups."""
    if packing.element != "fp8":
        return nearest(weight, packing)
    parts = nearest(weight, Packing("fp8")).parts
    factors = torch.rand(len(weight), packing.groups(weight.shape[1])).numpy(force=True) + 0.5
    return PackedWeight(packing, parts | {"scales": parts["scales"][:, None] * factors})


def grouped(dtype, rows, inputs, outputs, **options) -> Case:
    site = GroupedLinear(dtype, {"rows": Size()}, 5, 3, inputs, outputs, band=Band(0, rows), **options)
    chosen, weight = _choices(rows, 3, 5), random(dtype, 5 * site.sums, inputs, scale=inputs**-0.5)
    buffers = {"x": random(dtype, rows, 3 if site.by_slot else 1, inputs), "weight": weight, "chosen": chosen}
    buffers |= {"bias": random(dtype, 5, site.sums), "shares": torch.rand(rows, 3)}
    buffers |= dict(zip(("order", "groups"), _sorted(chosen, 5), strict=True))
    if site.packing:
        packed = _packed(weight.float().numpy(force=True), site.packing)
        buffers |= {name: to_torch(part).to(chosen.device) for name, part in packed.parts.items()}
        buffers["weight"] = buffers["codes"].view(torch.int32 if rows == 1 else torch.int8)
        weight = torch.tensor(packed.values(weight.shape))
    y = (weight.double().unflatten(0, (5, -1))[chosen] @ buffers["x"].double()[..., None])[..., 0]
    y = y + buffers["bias"][chosen] * site.bias
    if site.gate:
        gate, up = y.chunk(2, 2) if site.gate == "halves" else (y[..., ::2], y[..., 1::2])
        limit = site.limit or math.inf
        y = activate(site.activation, gate.clamp(max=limit)) * (up.clamp(-limit, limit) + site.shift)
    if site.combines and site.stage == "all":
        buffers["products"] = y.to(buffers["x"].dtype)
        y = ((y if rows == 1 else buffers["products"].double()) * buffers["shares"][..., None]).sum(1)
    return Case(site, {"rows": rows}, buffers | {"out": poison(dtype, *y.shape)}, lambda: y, None)


def normed_rotary(make, dtype) -> Case:
    """The case that `make` gives, with a norm before it."""
    case = make(dtype)
    x, weight = case.buffers["x"], torch.rand(case.site.width) + 0.5
    normed = x.double() * (x.double().square().mean(-1, keepdim=True) + 0.5).rsqrt() * weight
    heads, half = normed[:, :, 2:].transpose(1, 2), case.site.width // 2
    turned = torch.cat([-heads[..., half:], heads[..., :half]], -1)
    expected = heads * case.buffers["cos"] + turned * case.buffers["sin"]
    return Case(replace(case.site, epsilon=0.5), case.sizes, case.buffers | {"weight": weight}, lambda: expected, None)


_CLAMPED = {"bias": True, "gate": "pairs", "activation": "quick_gelu", "limit": 0.75, "shift": 1.0}
_FORMS = {
    "gated": {"inputs": 200, "outputs": 36, "gate": "halves", "activation": "silu"},
    "combined": {"inputs": 72, "outputs": 37, "by_slot": True, "bias": True, "combines": True},
    "mxfp4, clamped": {"inputs": 288, "outputs": 36, "packing": MXFP4, **_CLAMPED},
    "int4": {"inputs": 136, "outputs": 20, "packing": Packing("int4", 32, "bf16", zeros=True)},
    "int8": {"inputs": 132, "outputs": 20, "packing": Packing("int8")},
    "fp8 in blocks": {"inputs": 160, "outputs": 20, "packing": Packing("fp8", 128), "by_slot": True},
}
CASES = {
    **{
        f"routing, {weighing}": partial(routing, experts=experts, slots=3, weighing=weighing)
        for weighing, experts in {"scores": 5, "softmax": 128, "top_softmax": 70}.items()
    },
    "experts' sort": sorting,
    **{
        f"experts, {name}, {rows} rows": partial(grouped, rows=rows, **form)
        for name, form in _FORMS.items()
        for rows in ((1, 13, 60, 150) if "gate" in form else (1, 13))
    },
    "experts, before they are combined": partial(grouped, rows=13, stage="products", **_FORMS["combined"]),
}

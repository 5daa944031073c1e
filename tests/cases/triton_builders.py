"""For each kind of Triton kernel, a site of any size with its data and PyTorch's answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from msgspec.structs import astuple

from anychip.core.dtypes import to_numpy, to_torch
from anychip.kernels.sites import (
    Attention,
    Batched,
    Convolution,
    Linear,
    Norm,
    Pooling,
    Rotary,
    Rounding,
    Site,
    Size,
)
from anychip.ops.attention import ATTENTION
from anychip.ops.linear import activate
from anychip.weights.packing import LARGEST, nearest
from cases import recurrences

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
# Of the largest error, over the element's size plus the result's typical size. For 16 bits it is two roundings' worth.
TOLERANCES = {"f16": 2**-9, "bf16": 2**-6, "f32": 2e-5, "tf32": 2**-7}


@dataclass
class Case:
    site: Site
    sizes: dict[str, int]
    buffers: dict[str, torch.Tensor]  # with "out", full of NaN
    expected: Callable[[], torch.Tensor]  # in f64
    pytorch: Callable[[], torch.Tensor]  # the same work at the site's precision, to time against

    def laid_out(self, layouts) -> dict[str, torch.Tensor]:
        device = self.buffers["out"].device
        packed = {name: layout.pack(to_numpy(self.buffers[name])) for name, layout in layouts.items()}
        return self.buffers | {name: to_torch(array).to(device) for name, array in packed.items()}

    def operands(self, launch) -> tuple[tuple[str, ...], int]:
        """The buffers that have values when a launch starts, and how many results follow those."""
        in_place = ("states",) * ("states" in self.buffers)
        return (*launch.inputs, *in_place), launch.results - len(in_place)

    def error(self, result: torch.Tensor) -> float:
        """As a share of the tolerance. NaN and infinities must be exactly where PyTorch has them."""
        expected = self.expected()
        if not (result.isnan().equal(expected.isnan()) and result.isinf().equal(expected.isinf())):
            return math.inf
        expected, result = (x.double().nan_to_num(0, 1, -1) for x in (expected, result))
        scale = expected.abs() + expected.square().mean(-1, keepdim=True).sqrt() + 1e-30
        return ((result - expected).abs() / scale).max().item() / TOLERANCES[
            "tf32" if getattr(self.site, "tf32", False) else self.site.dtype
        ]


def random(dtype: str, *shape: int, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape) * scale).to(DTYPES[dtype])


def poison(dtype: str, *shape: int) -> torch.Tensor:
    return torch.full(shape, math.nan, dtype=DTYPES[dtype])


def epilogue(site, sums: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    activation = partial(activate, site.activation)
    if getattr(site, "gated", False):
        return activation(sums[:, : site.outputs]) * sums[:, site.outputs :]
    if residual is None:
        return activation(sums)
    return activation(sums + residual) if getattr(site, "residual_first", False) else activation(sums) + residual


def linear(dtype, rows, inputs, outputs, *, dynamic=True, gain=1.0, nan=False, **options) -> Case:
    site = Linear(dtype, {"rows": Size(None if dynamic else rows)}, inputs, outputs, **options)
    sums = outputs * (1 + site.gated)
    buffers = {"x": random(dtype, rows, inputs), "weight": random(dtype, sums, inputs, scale=gain / inputs**0.5)}
    if nan:
        buffers["x"][rows // 2, 0] = math.nan
    if site.bias:
        buffers["bias"] = random(dtype, sums)
    if site.residual:
        buffers["residual"] = random(dtype, rows, outputs)

    def compute(precision):
        b = {name: buffer.to(precision) for name, buffer in buffers.items()}
        return epilogue(site, F.linear(b["x"], b["weight"], b.get("bias")), b.get("residual"))

    all_buffers = buffers | {"out": poison(dtype, rows, outputs)}
    if site.transposed:
        all_buffers["weight"] = buffers["weight"].T.contiguous()
    return Case(site, {"rows": rows}, all_buffers, partial(compute, torch.float64), partial(compute, DTYPES[dtype]))


def extremes(dtype, inputs) -> Case:
    """Infinities on either side, and the greatest finite number, which rounding it to fewer bits would make one."""
    case = linear(dtype, 20, inputs, 24, dynamic=False, gain=0.5)
    x, weight = case.buffers["x"], case.buffers["weight"]
    x[1, 2], x[2, 3], weight[4, 5], weight[5, 2] = -math.inf, torch.finfo(x.dtype).max, math.inf, 0.25
    return case


def as_codes(levels: torch.Tensor, element: str) -> torch.Tensor:
    return levels.round().to(torch.int8) if element == "int8" else levels.to(torch.float8_e4m3fn)


def packed(dtype, rows, inputs, outputs, packing, *, dynamic=True, gated=False, fused=True) -> Case:
    sizes, sums = {"rows": Size(None if dynamic else rows)}, outputs * (1 + gated)
    extras = (True, "gelu", not gated) if fused else ()  # a bias, an activation and a residual
    site = Linear(dtype, sizes, inputs, outputs, *extras, gated=gated, packing=packing)
    weight = nearest(random("f32", sums, inputs, scale=inputs**-0.5).numpy(force=True), packing)
    others = {
        "x": random(dtype, rows, inputs),
        "bias": random(dtype, sums),
        "residual": random(dtype, rows, outputs),
    }
    plain = others | {"weight": torch.tensor(weight.values((sums, inputs)))}
    buffers = others | {name: to_torch(part).to(others["x"].device) for name, part in weight.parts.items()}
    buffers["weight"] = buffers.pop("codes").view(torch.int8)
    if packing.rounds:
        codes, scales = (
            as_codes((40 * torch.randn(rows, inputs)).clamp(-127, 127), packing.element),
            torch.rand(rows) / 20,
        )
        buffers |= {"x": codes.view(torch.int8), "row_scales": scales}
        plain["x"] = codes.double() * scales[:, None]

    def compute(precision):
        b = {name: buffer.to(precision) for name, buffer in plain.items()}
        bias, residual = (b["bias"], b["residual"]) if fused else (None, None)
        return epilogue(site, F.linear(b["x"], b["weight"], bias), residual)

    buffers["out"] = poison(dtype, rows, outputs)
    return Case(site, {"rows": rows}, buffers, partial(compute, torch.float64), partial(compute, DTYPES[dtype]))


class RoundingCase(Case):
    def error(self, result: torch.Tensor) -> float:
        """A code may differ only where a division's last bit decides it, which is rare."""
        levels = (
            self.buffers["x"].float()
            * self.buffers["multipliers"]
            / result.view(-1, *[1] * (self.buffers["x"].ndim - 1))
        )
        wanted = as_codes(levels.nan_to_num(), self.site.element).view(torch.int8)
        wrong = (self.buffers["codes"] != wanted)[result.isfinite()]
        return super().error(result) if wrong.float().mean() < 1e-4 else math.inf


def rounding(dtype, rows, width, element) -> Case:
    site = Rounding(dtype, {"images": Size(1), "rows": Size()}, width, element, multipliers=True)
    buffers = {"x": random(dtype, rows, width), "multipliers": torch.rand(width) ** 8}
    buffers["x"][0], buffers["x"][1, -1] = 0, math.nan

    def compute(precision):
        return (buffers["x"] * buffers["multipliers"].to(precision)).abs().amax(1).clamp(min=1e-30) / LARGEST[element]

    results = {"out": poison("f32", rows), "codes": torch.ones(rows, width, dtype=torch.int8)}
    return RoundingCase(
        site, {"rows": rows}, buffers | results, partial(compute, torch.float64), partial(compute, torch.float32)
    )


def image_rounding(dtype, images, rows, width, stage) -> Case:
    """The first stage leaves a scale for each 16,384 elements, at the start of its image's part of the result."""
    site = Rounding(dtype, {"images": Size(), "rows": Size()}, width, "int8", multipliers=True, stage=stage)
    x, multipliers = random(dtype, images, rows, width) * torch.rand(images, 1, 1).to(DTYPES[dtype]), torch.rand(width)
    x[0], x[1, -1, -1] = 0, math.nan
    parts = [part.abs().amax((1, 2)) for part in (x.double() * multipliers).split(-(-16384 // width), 1)]
    scales = torch.stack(parts, 1).clamp(min=1e-30) / LARGEST["int8"]
    first = F.pad(scales, (0, rows - len(parts)), value=math.nan)
    buffers, sizes = {"x": x, "multipliers": multipliers}, {"images": images, "rows": rows}
    if stage == "scales":
        return Case(site, sizes, buffers | {"out": poison("f32", images, rows)}, lambda: first, None)
    buffers |= {
        "row_scales": first.float(),
        "out": poison("f32", images),
        "codes": torch.ones_like(x, dtype=torch.int8),
    }
    return RoundingCase(site, sizes, buffers, lambda: scales.amax(1), None)


class SumCase(Case):
    def error(self, result: torch.Tensor) -> float:
        right = self.buffers["sums"].equal(self.buffers["x"] + self.buffers["residual"])
        return super().error(result) if right else math.inf


def _quantize(site: Convolution, buffers: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The kernel's buffers. `buffers` get the values that those stand for."""
    x, shape = buffers["x"], buffers["weight"].shape
    weight = nearest(buffers["weight"].float().numpy(force=True), site.packing)
    codes, scales = (to_torch(weight.parts[name]).to(x.device) for name in ("codes", "scales"))
    buffers["weight"], found = torch.tensor(weight.values(shape)), {"weight": codes.view(torch.int8), "scales": scales}
    if site.packing.rounds:
        found["x"] = as_codes((40 * x).clamp(-127, 127), "int8")
        found["row_scales"] = torch.rand(len(x), *(x.shape[1:3] if site.pointwise else (1, 1)), 1) / 20
        buffers["x"] = found["x"].double() * found["row_scales"]
    return found


def images(dtype, shape, down, across, outputs=None, *, kind=None, dynamic=True, nan=False, **options) -> Case:
    """A convolution, or without `outputs` a pooling. `shape` is [batch, height, width, channels]."""
    (batch, *image, channels), slides = shape, (down, across)
    made = [
        (n + 2 * s.padding - s.dilation * (s.taps - 1) - 1) // s.stride + 1 for n, s in zip(image, slides, strict=True)
    ]
    sizes = dict(zip(("batch", "height", "width", "out_height", "out_width"), (batch, *image, *made), strict=True))
    known = {name: Size(None if dynamic else size) for name, size in sizes.items()}
    taps, strides, dilations, paddings = zip(astuple(down), astuple(across), strict=True)
    buffers = {"x": random(dtype, *shape)}
    if outputs:
        site = Convolution(dtype, known, channels, outputs, down, across, unpadded=not any(paddings), **options)
        depth = channels // site.groups * math.prod(taps)
        buffers["weight"] = random(dtype, outputs, channels // site.groups, *taps, scale=depth**-0.5)
        buffers |= {"bias": random(dtype, outputs)} if site.bias else {}
        buffers |= {"residual": random(dtype, batch, *made, outputs)} if site.residual else {}
    else:
        site = Pooling(dtype, known, channels, down, across, kind)
    if nan or not outputs:
        buffers["x"][0, 1, 1, 0] = math.nan
    codes = _quantize(site, buffers) if outputs and site.packing else {}

    def compute(precision):
        b = {name: buffer.to(precision) for name, buffer in buffers.items()}
        x = b["x"].permute(0, 3, 1, 2)
        if not outputs:
            return (F.max_pool2d if kind == "max" else F.avg_pool2d)(x, taps, strides, paddings).permute(0, 2, 3, 1)
        sums = F.conv2d(x, b["weight"], b.get("bias"), strides, paddings, dilations, site.groups)
        return epilogue(site, sums.permute(0, 2, 3, 1), b.get("residual"))

    all_buffers = buffers | codes | {"out": poison(dtype, batch, *made, outputs or channels)}
    return Case(site, sizes, all_buffers, partial(compute, torch.float64), partial(compute, DTYPES[dtype]))


def windows_on(**views: torch.Tensor) -> dict[str, int]:
    """The offsets and strides of views with four axes."""
    return {
        f"{name}_{axis}": value
        for name, view in views.items()
        for axis, value in zip(
            ("offset", "batch", "head", "row"), (view.storage_offset(), *view.stride()), strict=False
        )
    }


def batched(dtype, rows, depth, columns, *, dynamic=True, **options) -> Case:
    """`x` is a slice with its heads inside its rows, and the batch shares one `y`."""
    shape = (columns, depth) if options.get("transposed") else (depth, columns)
    buffers = {"x": random(dtype, 2, rows, 4, depth), "y": random(dtype, 3, *shape)}
    x, y = buffers["x"][:, :, 1:].transpose(1, 2), buffers["y"].expand(2, 3, *shape)
    sizes = {"batch": 2, "heads": 3, "rows": rows, "columns": columns, "depth": depth, **windows_on(x=x, y=y)}
    site = Batched(dtype, {name: Size(None if dynamic else size) for name, size in sizes.items()}, **options)

    def compute(precision):
        return x.to(precision) @ (y.mT if site.transposed else y).to(precision)

    buffers["out"] = poison(dtype, 2, 3, rows, columns)
    return Case(site, sizes, buffers, partial(compute, torch.float64), partial(compute, DTYPES[dtype]))


def rotary(dtype, rows, width) -> Case:
    buffers = {
        "x": random(dtype, 2, rows, 5, width),
        "cos": random(dtype, rows, width),
        "sin": random(dtype, rows, width),
    }
    views = {name: buffers[name].expand(2, 3, rows, width) for name in ("cos", "sin")}
    views["x"] = buffers["x"][:, :, 2:].transpose(1, 2)
    sizes = {"batch": 2, "rows": rows, **windows_on(**views)}
    known = {name: Size(None if name in ("batch", "rows", "x_batch") else size) for name, size in sizes.items()}

    def compute(precision):
        x, cos, sin = (views[name].to(precision) for name in ("x", "cos", "sin"))
        return x * cos + torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) * sin

    buffers["out"] = poison(dtype, 2, 3, rows, width)
    site = Rotary(dtype, known, 3, width)
    return Case(site, sizes, buffers, partial(compute, torch.float64), partial(compute, DTYPES[dtype]))


def norm(dtype, rows, width, *, dynamic=True, mean=0.5, **options) -> Case:
    site = Norm(dtype, {"rows": Size(None if dynamic else rows)}, width, 1e-5, **options)
    buffers = {"x": random(dtype, rows, width) + mean}
    buffers |= {name: random(dtype, width) for name in ("weight", "bias") if getattr(site, name)}
    buffers |= {"residual": random(dtype, rows, width)} if site.residual else {}

    def compute(precision):
        b = {name: buffer.to(precision) for name, buffer in buffers.items()}
        b["x"] = (buffers["x"] + buffers["residual"]).to(precision) if site.residual else b["x"]
        if site.centered:
            return F.layer_norm(b["x"], (width,), b.get("weight"), b.get("bias"), site.epsilon)
        result = F.rms_norm(b["x"], (width,), b.get("weight"), site.epsilon)
        return result + b["bias"] if site.bias else result

    all_buffers = buffers | {"out": poison(dtype, rows, width), "sums": poison(dtype, rows, width)}
    return (SumCase if site.keeps_sum else Case)(
        site, {"rows": rows}, all_buffers, partial(compute, torch.float64), partial(compute, DTYPES[dtype])
    )


@dataclass
class RecurrenceCase(Case):
    last: Callable[[], torch.Tensor]

    def error(self, result: torch.Tensor) -> float:
        state = Case(self.site, self.sizes, self.buffers, self.last, self.last)
        return max(super().error(result), state.error(self.buffers["final"]))


def recurrence(dtype, form, dynamic=True) -> Case:
    site, tensors = recurrences.site_of(form, dtype, dynamic), recurrences.operands(form, DTYPES[dtype])
    (*_, length, batch, _), final = recurrences.FORMS[form], poison("f32", *tensors["state"].shape)
    out = poison(dtype, *tensors["gates"].shape[:2], site.directions * site.hidden)
    buffers = {name: x for name, x in tensors.items() if x is not None} | {"out": out, "final": final, "sums": final}
    buffers["parts"] = poison(dtype, 4 * (length + 1) * batch * (site.units + 16))

    def compute(result):
        return recurrences.exact(form, tensors)[result]

    sizes = {"length": length, "batch": batch}
    return RecurrenceCase(site, sizes, buffers, partial(compute, 0), partial(compute, 0), partial(compute, 1))


def attention_mask(dtype: str, form: str, batch: int, heads: int, queries: int, keys: int, lowest: bool):
    """Some rows are wholly hidden, and some are hidden up to their last few keys."""
    shape = {"keys": (batch, 1, 1, keys), "full": (batch, 1, queries, keys), "transposed": (1, heads, keys, queries)}
    visible = torch.rand(shape[form]) < 0.8
    mask = torch.empty(shape[form], dtype=DTYPES.get(dtype, torch.bool))
    view = mask
    if form == "transposed":
        visible, view = visible.mT, mask.mT
    visible[0, :, ::3, :-3] = False
    visible[-1, :, -1] = False
    if dtype == "bool":
        view.copy_(visible)
    else:
        view.copy_(torch.randn(visible.shape)).masked_fill_(
            ~visible, torch.finfo(mask.dtype).min if lowest else -math.inf
        )
    return mask, view.expand(batch, heads, queries, keys)


def attention(
    dtype, batch, heads, queries, keys, size, *,
    kv_heads=None, value_size=None, scale=None, layout="rows", dynamic=True, form="keys", lowest=False, gain=1.0,
    value_mean=0.0, **options,
) -> Case:  # fmt: skip
    """`layout` is "heads" for [batch, heads, length, size], "rows" for [batch, length, heads, size], or "joined"."""
    kv_heads, value_size = kv_heads or heads, value_size or size
    scale = size**-0.5 if scale is None else scale
    shapes = {
        "q": (queries, heads, size),
        "k": (keys, kv_heads, size),
        "v": (keys, kv_heads, value_size),
        "out": (queries, heads, value_size),
    }
    buffers = {name: random(dtype, batch, *shape, scale=gain) for name, shape in shapes.items()}
    buffers["v"] += value_mean
    buffers["out"].fill_(math.nan)
    views = {name: buffer.transpose(1, 2) for name, buffer in buffers.items()}
    if layout == "heads":
        buffers = views = {name: view.contiguous() for name, view in views.items()}
    elif layout == "joined":
        parts = [buffers[name].flatten(2) for name in "qkv"]
        joined = torch.cat(parts, 2)
        for name, part in zip("qkv", joined.split([part.shape[2] for part in parts], 2), strict=True):
            buffers[name], views[name] = joined, part.unflatten(2, shapes[name][1:]).transpose(1, 2)
    if options.get("mask"):
        buffers["mask"], views["mask"] = attention_mask(options["mask"], form, batch, heads, queries, keys, lowest)

    sizes = {"batch": batch, "queries": queries, "keys": keys}
    known = {name: Size(None if dynamic else value) for name, value in sizes.items()}
    for name, view in views.items():
        strides = dict(zip(("batch", "head", "row", "column"), view.stride(), strict=True))
        # A stride that spans a dynamic length is known only as a multiple of the strides inside that length.
        inner = 1 if name == "mask" else strides["row"]
        for axis, value in {"offset": view.storage_offset(), **strides}.items():
            sizes[f"{name}_{axis}"] = value
            varies = dynamic and axis != "offset" and value > inner and value % inner == 0
            known[f"{name}_{axis}"] = Size(None, inner) if varies else Size(value)
    site = Attention(dtype, known, heads, kv_heads, size, value_size, scale, **options)

    def expected():
        options = {name: getattr(site, name) for name in ATTENTION.schema.attributes if hasattr(site, name)}
        items = []
        for item in range(batch):  # the scores of a whole batch may not fit in memory
            q, k, v, mask = (views[name][item, None] if name in views else None for name in ("q", "k", "v", "mask"))
            items.append(ATTENTION(q.double(), k, v, mask, **options)[0])
        return torch.stack(items) if layout == "heads" else torch.stack(items).transpose(1, 2)

    def pytorch():
        operands = (*(views[name] for name in "qkv"), views.get("mask"))
        return F.scaled_dot_product_attention(
            *operands, is_causal=site.causal, scale=scale, enable_gqa=heads != kv_heads
        )

    return Case(site, sizes, buffers, expected, pytorch)

"""Sites with data and PyTorch's answer. Triton's interpreter runs them in the tests, and tests/gpu does on a card."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch
import torch.nn.functional as F
from msgspec.structs import astuple

from anychip.core.dtypes import to_numpy, to_torch
from anychip.kernels.sites import (
    Activation,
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
    Slide,
)
from anychip.ops.attention import ATTENTION
from anychip.ops.linear import activate
from anychip.weights.packing import LARGEST, Packing, nearest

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

    def error(self, result: torch.Tensor) -> float:
        """As a share of the tolerance. NaN must be exactly where PyTorch has it."""
        expected = self.expected()
        if not torch.equal(result.isnan(), expected.isnan()):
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


class ExtremesCase(Case):
    def error(self, result: torch.Tensor) -> float:
        return super().error(result) if result.isinf().equal(self.expected().isinf()) else math.inf


def extremes(dtype, inputs) -> Case:
    """Infinities on either side, and the greatest finite number, which rounding it to fewer bits would make one."""
    case = linear(dtype, 20, inputs, 24, dynamic=False, gain=0.5)
    x, weight = case.buffers["x"], case.buffers["weight"]
    x[1, 2], x[2, 3], weight[4, 5], weight[5, 2] = -math.inf, torch.finfo(x.dtype).max, math.inf, 0.25
    return ExtremesCase(case.site, case.sizes, case.buffers, case.expected, case.pytorch)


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
        levels = self.buffers["x"].float() * self.buffers["multipliers"] / result[:, None]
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


class SumCase(Case):
    def error(self, result: torch.Tensor) -> float:
        right = self.buffers["sums"].equal(self.buffers["x"] + self.buffers["residual"])
        return super().error(result) if right else math.inf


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

    def compute(precision):
        b = {name: buffer.to(precision) for name, buffer in buffers.items()}
        x = b["x"].permute(0, 3, 1, 2)
        if not outputs:
            return (F.max_pool2d if kind == "max" else F.avg_pool2d)(x, taps, strides, paddings).permute(0, 2, 3, 1)
        sums = F.conv2d(x, b["weight"], b.get("bias"), strides, paddings, dilations, site.groups)
        return epilogue(site, sums.permute(0, 2, 3, 1), b.get("residual"))

    all_buffers = buffers | {"out": poison(dtype, batch, *made, outputs or channels)}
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


THREE, RESIDUAL_FIRST = (
    Slide(3, padding=1),
    {"bias": True, "activation": "relu", "residual": True, "residual_first": True},
)
PACKINGS = {
    "int4": Packing("int4", 32, "bf16", zeros=True),
    **{element: Packing(element) for element in ("int8", "fp8")},
    **{f"{element} products": Packing(element, rounds=True) for element in ("int8", "fp8")},
}
# Each takes the element type. The sizes leave a tail on every axis, unless the name says otherwise.
CASES: dict[str, Callable[[str], Case]] = {
    "linear": lambda t: linear(t, 150, 200, 264),
    "linear, no tails": lambda t: linear(t, 128, 128, 256, dynamic=False),
    "linear, one row": lambda t: linear(t, 1, 72, 40, bias=True),
    "linear, one input and output": lambda t: linear(t, 5, 1, 1, dynamic=False, bias=True),
    "linear, odd inputs": lambda t: linear(t, 70, 67, 72, bias=True, residual=True),
    "linear, odd outputs": lambda t: linear(t, 70, 72, 67, bias=True, residual=True),
    "linear, many rows": lambda t: linear(t, 1100, 24, 2001, bias=True, residual=True),
    "linear, 700 rows": lambda t: linear(t, 700, 136, 2120, bias=True, residual=True, activation="relu"),
    "linear, 700 known rows": lambda t: linear(t, 700, 72, 1901, dynamic=False),
    "linear, 60 known rows": lambda t: linear(t, 60, 72, 11300, dynamic=False),
    "linear, transposed": lambda t: linear(t, 700, 136, 2120, bias=True, transposed=True),
    "linear, transposed, odd outputs": lambda t: linear(t, 70, 72, 67, transposed=True),
    "linear, narrow": lambda t: linear(t, 210, 24, 32, bias=True),
    "linear, few outputs": lambda t: linear(t, 5200, 24, 100),
    "linear, tanh near zero": lambda t: linear(t, 9, 40, 40, gain=1e-3, activation="tanh"),
    **{
        f"linear, {name}": partial(
            linear, rows=33, inputs=40, outputs=72, gain=4, nan=True, bias=True, residual=True, activation=name
        )
        for name in get_args(Activation)
    },
    "linear, gated": lambda t: linear(t, 150, 200, 136, bias=True, activation="silu", gated=True),
    "linear, long": lambda t: linear(t, 9100, 200, 1032, bias=True, residual=True, activation="gelu"),
    "linear, deep": lambda t: linear(t, 70, 2120, 72, dynamic=False, bias=True, residual=True),
    "linear, few rows, gated": lambda t: linear(t, 3, 4104, 40, dynamic=False, activation="gelu", gated=True),
    "linear, tf32": lambda t: linear(t, 150, 200, 264, tf32=t == "f32"),
    "linear, tf32, odd inputs": lambda t: linear(t, 70, 67, 72, tf32=t == "f32"),
    **{f"linear, extremes, {n} inputs": partial(extremes, inputs=n) for n in (40, 264)},
    "linear, carried": lambda t: linear(t, 20, 4200, 24, dynamic=False),
    "linear, tf32, deep": lambda t: linear(t, 70, 1064, 72, dynamic=False, tf32=t == "f32"),
    "linear, tf32, few rows": lambda t: linear(t, 3, 2056, 40, dynamic=False, tf32=t == "f32"),
    "convolution": lambda t: images(t, (2, 9, 11, 64), THREE, THREE, 136, **RESIDUAL_FIRST),
    "convolution, deep": lambda t: images(t, (1, 9, 8, 264), THREE, THREE, 72, dynamic=False, **RESIDUAL_FIRST),
    "convolution, pointwise": lambda t: images(t, (2, 9, 11, 72), Slide(1), Slide(1), 136, **RESIDUAL_FIRST),
    "convolution, three channels": lambda t: images(t, (2, 19, 21, 3), Slide(7, 2, 1, 3), Slide(7, 2, 1, 3), 40),
    "convolution, grouped": lambda t: images(
        t,
        (2, 9, 14, 48),
        Slide(2, 2),
        Slide(3, 1, 2, 1),
        21,
        groups=3,
        bias=True,
        residual=True,
        activation="hardswish",
    ),
    "convolution, small groups": lambda t: images(t, (2, 9, 8, 64), THREE, THREE, 64, groups=16, nan=True, bias=True),
    "convolution, odd groups": lambda t: images(t, (1, 9, 8, 15), THREE, Slide(2, 2), 30, groups=15, nan=True),
    "convolution, patches": lambda t: images(t, (2, 17, 24, 3), Slide(8, 8), Slide(8, 8), 40, dynamic=False),
    "convolution, few pixels": lambda t: images(t, (1, 3, 4, 456), THREE, THREE, 40, dynamic=False),
    **{
        f"convolution, tf32{name}": lambda t, shape=shape: images(
            t, shape, THREE, THREE, 136, dynamic=False, tf32=t == "f32"
        )
        for name, shape in {"": (1, 9, 8, 120), ", few pixels": (1, 3, 4, 232), ", odd channels": (1, 9, 8, 5)}.items()
    },
    "depthwise": lambda t: images(
        t, (2, 9, 11, 72), Slide(3, 2, 1, 1), Slide(5, 1, 2, 3), 72, groups=72, **RESIDUAL_FIRST
    ),
    "depthwise, several lines": lambda t: images(t, (1, 9, 14, 600), Slide(5, 1, 1, 2), THREE, 600, groups=600),
    "depthwise, strided lines": lambda t: images(t, (1, 17, 5, 600), Slide(3, 2, 1, 1), THREE, 600, groups=600),
    "depthwise, dilated lines": lambda t: images(t, (1, 9, 5, 600), Slide(3, 1, 2, 2), THREE, 600, groups=600),
    "depthwise, tall": lambda t: images(t, (1, 40, 3, 6), Slide(35, 1, 1, 3), THREE, 6, groups=6, bias=True),
    "depthwise, one line": lambda t: images(
        t, (2, 1, 30, 58), Slide(1), Slide(4, 1, 1, 3), 58, groups=58, dynamic=False, bias=True, residual=True
    ),
    "max pooling": lambda t: images(t, (2, 9, 11, 72), Slide(3, 2, 1, 1), Slide(3, 2, 1, 1), kind="max"),
    "mean pooling": lambda t: images(t, (2, 9, 11, 5), Slide(2, 2), THREE, kind="mean", dynamic=False),
    "batched": lambda t: batched(t, 70, 45, 67),
    "batched, carried": lambda t: batched(t, 9, 300, 300),
    "batched, transposed": lambda t: batched(t, 70, 40, 72, transposed=True, dynamic=False, tf32=t == "f32"),
    "rotary": lambda t: rotary(t, 37, 64),
    "rotary, heads of 6": lambda t: rotary(t, 5, 6),
    **{
        f"{name}, deep{', more rows' * (rows > 5)}": partial(
            packed, rows=rows, inputs=8224 if rows == 5 else 4128, outputs=70, packing=packing, dynamic=False
        )
        for name, packing in PACKINGS.items()
        for rows in (5, 70)
    },
    **{
        f"{name}, long": partial(packed, rows=1100, inputs=1056, outputs=4104, packing=PACKINGS[name])
        for name in ("int4", "int8", "fp8")
    },
    "int4, gated": lambda t: packed(t, 70, 512, 72, Packing("int4", 128, "f16"), gated=True),
    "int4, few rows, gated": lambda t: packed(t, 7, 544, 72, PACKINGS["int4"], dynamic=False, gated=True),
    "int4, 13 rows": lambda t: packed(t, 13, 544, 72, PACKINGS["int4"], dynamic=False),
    "int8 products, gated": lambda t: packed(t, 150, 272, 136, Packing("int8", rounds=True), gated=True),
    "fp8 products, aligned": lambda t: packed(t, 150, 272, 264, Packing("fp8", rounds=True)),
    "int4": lambda t: packed(t, 37, 200, 70, Packing("int4", 32, "bf16", zeros=True)),
    "int4, few rows, odd groups": lambda t: packed(t, 3, 136, 70, Packing("int4", 24, "f16", zeros=True)),
    "int8": lambda t: packed(t, 5, 132, 70, Packing("int8"), dynamic=False),
    "int8 products": lambda t: packed(t, 37, 132, 70, Packing("int8", rounds=True)),
    "fp8": lambda t: packed(t, 20, 68, 40, Packing("fp8")),
    "fp8 products": lambda t: packed(t, 37, 132, 70, Packing("fp8", rounds=True)),
    "rounding to int8": lambda t: rounding(t, 4, 100, "int8"),
    "rounding to fp8": lambda t: rounding(t, 4, 4100, "fp8"),
    "layer norm": lambda t: norm(t, 7, 768),
    "layer norm, narrow": lambda t: norm(t, 700, 5, dynamic=False, bias=False),
    "layer norm, one column": lambda t: norm(t, 3, 1),
    "layer norm, wide": lambda t: norm(t, 2, 20001, weight=False, bias=False),
    "layer norm, far from zero": lambda t: norm(t, 3, 3000, mean=30.0),
    "layer norm, residual": lambda t: norm(t, 7, 100, residual=True),
    "rms norm, residual that is kept": lambda t: norm(t, 3, 9000, centered=False, residual=True, keeps_sum=True),
    "rms norm": lambda t: norm(t, 7, 100, centered=False, bias=False),
    "attention": lambda t: attention(t, 2, 2, 150, 150, 64, layout="joined"),
    "attention, no tails": lambda t: attention(t, 1, 2, 128, 256, 128, layout="heads", dynamic=False),
    "attention, one query and key": lambda t: attention(t, 1, 2, 1, 1, 128),
    **{
        f"attention, few queries, heads of {size}": partial(
            attention, batch=3, heads=2, queries=3, keys=300, size=size, kv_heads=1, mask="bool", dynamic=False
        )
        for size in (64, 128, 256)
    },
    "attention, window": lambda t: attention(t, 1, 2, 300, 300, 64, causal=True, window=70),
    "attention, window, padding": lambda t: attention(t, 2, 1, 200, 90, 32, mask="bool", window=3),
    "attention, tf32": lambda t: attention(t, 1, 2, 70, 70, 64, tf32=t == "f32"),
    "attention, tf32, large heads": lambda t: attention(t, 1, 1, 40, 40, 136, tf32=t == "f32"),
    "attention, grouped, heads of 128": lambda t: attention(t, 2, 4, 300, 300, 128, kv_heads=2, causal=True),
    "attention, many heads, causal": lambda t: attention(t, 5, 16, 600, 520, 64, kv_heads=4, causal=True),
    "attention, long": lambda t: attention(t, 1, 1, 128, 1024, 128, layout="heads", dynamic=False),
    "attention, large heads, float mask": lambda t: attention(t, 2, 1, 40, 70, 200, mask="f32", form="full"),
    "attention, grouped": lambda t: attention(t, 2, 4, 40, 40, 80, kv_heads=2, layout="joined", causal=True),
    "attention, causal, more keys": lambda t: attention(t, 1, 1, 140, 300, 96, causal=True),
    "attention, causal, more queries": lambda t: attention(t, 1, 1, 300, 140, 32, causal=True),
    # Three averages of zero-mean values can all cancel, and leave no size to measure an error against.
    "attention, small heads": lambda t: attention(t, 2, 3, 20, 70, 5, value_size=3, value_mean=1.0),
    **{
        f"attention, heads of {size}": partial(attention, batch=3, heads=2, queries=64, keys=270, size=size)
        for size in (8, 16, 24)
    },
    "attention, padding, heads of 80": lambda t: attention(
        t, 3, 1, 150, 150, 80, layout="joined", mask="f32", lowest=True
    ),
    "attention, large heads": lambda t: attention(t, 1, 1, 70, 70, 256),
    "attention, narrower values": lambda t: attention(t, 1, 2, 70, 70, 192, value_size=128),
    "attention, negative scale": lambda t: attention(t, 1, 1, 40, 70, 16, scale=-0.3, causal=True),
    "attention, carried": lambda t: attention(t, 1, 1, 20, 1100, 16, gain=2.0, value_mean=1.0),
    "attention, zero scale": lambda t: attention(t, 2, 1, 40, 70, 16, scale=0.0, mask="bool"),
    "attention, huge scores": lambda t: attention(t, 1, 1, 40, 150, 128, gain=1e4, scale=7.0),
    "attention, padding": lambda t: attention(t, 3, 2, 150, 150, 64, layout="joined", mask="bool"),
    "attention, padding, causal": lambda t: attention(t, 3, 1, 150, 150, 128, mask="bool", causal=True),
    "attention, padding, NaN rows": lambda t: attention(t, 3, 1, 20, 150, 16, mask="f16", empty_rows="nan"),
    "attention, padding, f32 minimum": lambda t: attention(t, 3, 1, 20, 150, 16, mask="f32", lowest=True),
    "attention, bool mask": lambda t: attention(t, 2, 2, 70, 150, 64, mask="bool", form="full", empty_rows="nan"),
    "attention, float mask": lambda t: attention(t, 2, 1, 70, 150, 128, mask="f32", form="full"),
    "attention, bf16 minimum": lambda t: attention(t, 2, 1, 70, 150, 16, mask="bf16", form="full", lowest=True),
    "attention, transposed mask": lambda t: attention(
        t, 2, 2, 70, 90, 16, mask="f16", form="transposed", dynamic=False
    ),
}

"""Sites for the CPU kernels, with inputs and what each op's definition makes of them in float64."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from msgspec.structs import astuple

from anychip.core.dtypes import NUMPY, Array
from anychip.core.records import replace
from anychip.core.target import VectorUnit
from anychip.kernels import offer
from anychip.kernels.dsl.function import Function
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.sites import Attention, Batched, Convolution, Linear, Norm, Pooling, Rotary, Size, Slide
from anychip.ops.attention import ATTENTION
from anychip.ops.convolution import CONVOLUTION
from anychip.ops.linear import LINEAR
from anychip.ops.norm import NORM
from anychip.ops.rotary import ROTARY


@dataclass
class Call:
    sizes: dict[str, int]
    buffers: dict[str, Array]
    expected: Array  # float64, in the result's memory order


@dataclass
class Case:
    """One kernel, and the calls to make to it."""

    launch: Callable[[VectorUnit], Launch | Declined]
    dtype: str
    calls: list[Call]


def random(seed: int, dtype: str, *shape: int, scale: float = 1) -> Array:
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(NUMPY[dtype])


def exact(array: Array) -> torch.Tensor:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return torch.from_numpy(array.astype(np.float64))


def operands(site, *required: Array, **optional: Array) -> list:
    """The optional ones are named as the site's features."""
    return [*map(exact, required), *(exact(x) if getattr(site, name) else None for name, x in optional.items())]


def attributes(site, operator) -> dict:
    return {name: getattr(site, name) for name in operator.schema.attributes if hasattr(site, name)}


ACTIVATIONS = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": torch.nn.functional.silu,
    "tanh": torch.tanh,
    "relu6": torch.nn.functional.relu6,
    "hardswish": torch.nn.functional.hardswish,
}


def linear(dtype, inputs, outputs, rows, known=False, **options) -> Case:
    site = Linear(dtype, {"rows": Size(rows[0] if known else None)}, inputs, outputs, **options)
    sums = outputs * (1 + site.gated)
    weight, bias = random(0, dtype, sums, inputs, scale=inputs**-0.5), random(1, dtype, sums)

    def call(count: int) -> Call:
        x, residual = random(2, dtype, count, inputs), random(3, dtype, count, outputs)
        result = LINEAR(*operands(site, x, weight, bias=bias, residual=residual), **attributes(site, LINEAR))
        return Call({"rows": count}, {"x": x, "weight": weight, "bias": bias, "residual": residual}, result.numpy())

    return Case(functools.partial(offer, site), dtype, [call(count) for count in rows])


def batched(dtype, shapes, transposed=False, known=False) -> Case:
    """Each shape is rows, depth and columns. `x` has its heads inside its rows, and `y` is shared by the batch."""

    def call(rows: int, depth: int, columns: int) -> Call:
        x, y = random(0, dtype, 2, rows, 3, depth), random(1, dtype, 3, depth, columns)
        stored = np.ascontiguousarray(y.mT) if transposed else y
        sizes = {"batch": 2, "heads": 3, "rows": rows, "columns": columns, "depth": depth}
        sizes |= {"x_offset": 0, "x_batch": rows * 3 * depth, "x_head": depth, "x_row": 3 * depth}
        sizes |= {"y_offset": 0, "y_batch": 0, "y_head": depth * columns, "y_row": stored.shape[-1]}
        return Call(sizes, {"x": x, "y": stored}, (exact(x).transpose(1, 2) @ exact(y)).numpy())

    calls = [call(*shape) for shape in shapes]
    sizes = {name: Size(value if known else None) for name, value in calls[0].sizes.items()}
    return Case(functools.partial(offer, Batched(dtype, sizes, transposed)), dtype, calls)


def on_images(site, images, known, compute) -> Case:
    """`compute` gets the padded input, with its channels second, and gives the other buffers and the result."""

    def call(batch: int, height: int, width: int) -> Call:
        x = random(2, site.dtype, batch, height, width, site.channels)
        if isinstance(site, Pooling):
            x[0, 0, 0, 0], x[0, -1, -1, -1] = np.nan, -np.inf
        margins = [site.across.padding] * 2 + [site.down.padding] * 2
        fill = -math.inf if getattr(site, "kind", "") == "max" else 0
        buffers, result = compute(torch.nn.functional.pad(exact(x).permute(0, 3, 1, 2), margins, value=fill))
        sizes = {"batch": batch, "height": height, "width": width}
        sizes |= {"out_height": result.shape[1], "out_width": result.shape[2]}
        return Call(sizes, {"x": x, **buffers}, result.numpy())

    calls = [call(*image) for image in images]
    sizes = {name: Size(value if known else None) for name, value in calls[0].sizes.items()}
    return Case(functools.partial(offer, replace(site, sizes=sizes)), site.dtype, calls)


def slides(down, across):
    return Slide(*down), Slide(*across or down)


def convolution(dtype, channels, outputs, down, images, across=None, known=False, **options) -> Case:
    site = Convolution(dtype, {}, channels, outputs, *slides(down, across), **options)
    taps, stride, dilation, _ = zip(astuple(site.down), astuple(site.across), strict=True)
    shape = (outputs, channels // site.groups, *taps)
    weight, bias = random(0, dtype, *shape, scale=math.prod(shape[1:]) ** -0.5), random(1, dtype, outputs)

    def compute(x):
        options = attributes(site, CONVOLUTION) | {"stride": stride, "dilation": dilation}
        layer = functools.partial(CONVOLUTION, x, *operands(site, weight, bias=bias), **options)
        residual = random(3, dtype, *layer().permute(0, 2, 3, 1).shape)
        result = layer(exact(residual).permute(0, 3, 1, 2) if site.residual else None)
        return {"weight": weight, "bias": bias, "residual": residual}, result.permute(0, 2, 3, 1)

    return on_images(site, images, known, compute)


def pooling(dtype, kind, channels, down, images, across=None, known=False) -> Case:
    site = Pooling(dtype, {}, channels, *slides(down, across), kind)
    taps, stride, dilation, _ = zip(astuple(site.down), astuple(site.across), strict=True)

    def compute(x):
        y = (
            torch.max_pool2d(x, taps, stride, 0, dilation)
            if kind == "max"
            else torch._C._nn.avg_pool2d(x, taps, stride)
        )
        return {}, y.permute(0, 2, 3, 1)

    return on_images(site, images, known, compute)


def norm(dtype, width, rows, mean=0.0, spread=1.0, **options) -> Case:
    site = Norm(dtype, {"rows": Size()}, width, 1e-5, **options)
    weight, bias = random(0, dtype, width), random(1, dtype, width)

    def call(count: int) -> Call:
        x = (random(2, "f64", count, width, scale=spread) + mean).astype(NUMPY[dtype])
        result = NORM(*operands(site, x, weight=weight, bias=bias), **attributes(site, NORM))
        return Call({"rows": count}, {"x": x, "weight": weight, "bias": bias}, result.numpy())

    return Case(functools.partial(offer, site), dtype, [call(count) for count in rows])


def rotary(dtype, width, rows) -> Case:
    """`x` has its heads inside its rows, and the tables are shared by the batch."""
    batch, heads = 2, 3
    sizes = {f"{name}_{axis}": 0 for name in ("x", "cos", "sin") for axis in ("offset", "batch", "head")}
    sizes |= {"batch": batch, "rows": rows, "cos_row": width, "sin_row": width}
    sizes |= {"x_batch": rows * heads * width, "x_head": width, "x_row": heads * width}
    x, cos, sin = random(0, dtype, batch, rows, heads, width), *(random(n, dtype, rows, width) for n in (1, 2))
    result = ROTARY(exact(x).transpose(1, 2), exact(cos), exact(sin))
    site = Rotary(dtype, {name: Size(None if name == "rows" else n) for name, n in sizes.items()}, heads, width)
    return Case(functools.partial(offer, site), dtype, [Call(sizes, {"x": x, "cos": cos, "sin": sin}, result.numpy())])


def make_mask(dtype: str, shape: tuple[int, int, int, int]) -> Array:
    """Random, except that the first batch item hides its first 70 keys and the last hides every key."""
    visible = random(4, "f32", *shape) > -0.5
    visible[0, ..., : min(70, shape[3] - 1)] = False
    visible[-1] = False
    if dtype == "bool":
        return visible
    mask = np.where(visible, random(5, "f32", *shape), -np.inf).astype(NUMPY[dtype])
    if dtype != "f16":  # whose lowest value is too small to swallow a score
        mask[1, 0, 0] = torch.finfo(torch.float32 if dtype == "f32" else torch.bfloat16).min
    return mask


def attention(dtype, head_size, lengths, value_size=None, mask_form="keys", known=False, poison=False, **options):
    """q, k and v are views of one buffer. Only the sizes that differ between calls are passed at run time."""
    options = {"heads": 2, "kv_heads": 2, "scale": head_size**-0.5, **options}
    site = Attention(dtype, {}, head_size=head_size, value_size=value_size or head_size, **options)
    batch, heads, kv_heads = 3, site.heads, site.kv_heads

    def call(queries: int, keys: int) -> Call:
        ends = np.cumsum([heads * head_size, kv_heads * head_size, kv_heads * site.value_size])
        joined = random(0, dtype, batch, max(queries, keys), ends[-1])
        if poison:
            joined[0, 0, 0] = joined[1, keys - 1, ends[0]] = np.nan
        q, k, v = (
            part[:, :length].reshape(batch, length, count, -1).transpose(0, 2, 1, 3)
            for part, length, count in zip(
                np.split(joined, ends[:2], 2), (queries, keys, keys), (heads, kv_heads, kv_heads), strict=True
            )
        )
        out = np.empty((batch, queries, heads, site.value_size))
        views = {"q": (q, joined), "k": (k, joined), "v": (v, joined), "out": (out.transpose(0, 2, 1, 3), out)}
        sizes = {"batch": batch, "queries": queries, "keys": keys}

        given = None
        if site.mask:
            shape = (batch, 1, 1, keys) if mask_form == "keys" else (batch, heads, queries, keys)
            mask = make_mask(site.mask, shape)
            stored = np.ascontiguousarray(mask.mT if mask_form == "transposed" else mask)
            view = np.broadcast_to(stored.mT if mask_form == "transposed" else stored, (batch, heads, queries, keys))
            views["mask"] = view, stored
            sizes["mask_column"] = queries if mask_form == "transposed" else 1
            given = exact(view).bool() if site.mask == "bool" else exact(view)
        views["out"][0][...] = ATTENTION(*operands(site, q, k, v), given, **attributes(site, ATTENTION))

        for name, (view, base) in views.items():
            in_bytes = (view.ctypes.data - base.ctypes.data, *view.strides[:3])
            for part, distance in zip(("offset", "batch", "head", "row"), in_bytes, strict=True):
                sizes[f"{name}_{part}"] = distance // base.itemsize
        if site.mask and mask_form == "keys":
            sizes["mask_row"] = 0
        return Call(sizes, {name: base for name, (_, base) in views.items()}, out)

    calls = [call(*pair) for pair in lengths]
    fixed = {name for name, value in calls[0].sizes.items() if all(each.sizes[name] == value for each in calls)}
    sizes = {
        name: Size(value if known or name in fixed - {"batch"} else None) for name, value in calls[0].sizes.items()
    }
    return Case(functools.partial(offer, replace(site, sizes=sizes)), dtype, calls)


def elementwise(function: Callable, reference: Callable, dtype: str, x: Array) -> Case:
    def launch(unit: VectorUnit) -> Launch:
        f = Function(unit, {"count": Size()})
        source, out = f.input("x", "f32"), f.result(dtype)
        with f.task():
            for start, mask in f.vectors(f.size("count")):
                out.store(start, function(source.load(start, mask)), mask)
        return f.launch("elementwise", "", lambda _: (1, 1))

    return Case(launch, dtype, [Call({"count": x.size}, {"x": x}, reference(exact(x)).numpy())])

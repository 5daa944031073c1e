"""Describe a heavy op as a site for the kernels, with the values that are its buffers and its sizes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from anychip.core.records import replace
from anychip.core.shapes import Dim, Product, TensorType, parts, product
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.lowering import native
from anychip.lowering.ir import strides, tensors
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import untransposed
from anychip.lowering.ir.rewriter import Builder
from anychip.lowering.ir.sliding import POOLINGS, Sliding
from anychip.lowering.quantized import ROUND, Quantized

_AXES = ("batch", "head", "row", "column")


@dataclass(frozen=True)
class Request:
    site: sites.Site
    buffers: Mapping[str, Value]
    sizes: Mapping[str, Dim]
    result: TensorType
    finish: Callable[[Value], Value] = lambda value: value
    into: Value | None = None  # the kernel changes this in place, and it is the result


Describer = Callable[[Op, Builder], Request | Declined]


def describe(sizes: Mapping[str, Dim]) -> dict[str, sites.Size]:
    return {
        name: sites.Size(dim) if isinstance(dim, int) else sites.Size(None, parts(dim)[0])
        for name, dim in sizes.items()
    }


def _present(**buffers: Value | None) -> dict[str, Value]:
    return {name: value for name, value in buffers.items() if value is not None}


def _with_packing(request: Request) -> Request:
    """A quantized weight is given as its parts."""
    weight = Quantized.of(request.buffers["weight"])
    if weight is None:
        return request
    assert isinstance(request.site, sites.Linear | sites.Convolution)
    buffers = {**request.buffers, **weight.parts, "weight": weight.parts["codes"]}
    return replace(request, site=replace(request.site, packing=weight.packing), buffers=buffers)


def roundings(op: Op, b: Builder) -> list[Request]:
    """The launches that make the codes of a layer's input. There are none if the layer does not round it."""
    rounding = op.operands[0].made_by(ROUND)
    if rounding is None:
        return []
    (x, multipliers), over = rounding.args, rounding.attribute("over")
    x, split = x if over == "row" else tensors.channels_last(b, x), int(over == "image")
    sizes, width = {"images": product(x.shape[:split]), "rows": product(x.shape[split:-1])}, x.shape[-1]
    assert isinstance(width, int)
    site = sites.Rounding(x.dtype, describe(sizes), width, rounding.attribute("element"), multipliers is not None)
    by_row = Request(site, _present(x=x, multipliers=multipliers), sizes, TensorType(x.shape[:-1], "f32"))
    if over != "image":
        return [by_row]
    by_image = replace(by_row, site=replace(site, stage="images"), result=TensorType(x.shape[:1], "f32"))
    return [replace(by_row, site=replace(site, stage="scales")), by_image]


def _linear(op: Op, b: Builder) -> Request | Declined:
    x, weight, bias, residual = op.args
    if not weight.type.is_static:
        return Declined("the matrix has a dynamic size")
    sizes = {"rows": product(x.shape[:-1])}
    outputs, inputs, gated = op.result.shape[-1], weight.shape[1], bool(op.attribute("gated"))
    assert isinstance(outputs, int)
    as_given = untransposed(weight)  # the right side of a plain `a @ b`
    epilogue = bias is not None, op.attribute("activation"), residual is not None
    options = as_given is not None, gated, op.result.dtype != x.dtype
    site = sites.Linear(x.dtype, describe(sizes), inputs, outputs, *epilogue, *options)
    buffers = _present(x=x, weight=as_given or weight, bias=bias, residual=residual)
    return _with_packing(Request(site, buffers, sizes, op.result.type))


def _norm(op: Op, b: Builder) -> Request | Declined:
    x, weight, bias = op.args
    if not isinstance(x.shape[-1], int):
        return Declined("the normalised axis has a dynamic size")
    buffers, sizes = _present(x=x, weight=weight, bias=bias), {"rows": product(x.shape[:-1])}
    dtype, weights = op.result.dtype, {value.dtype for value in (weight, bias) if value}
    if len(weights) > 1 or not {x.dtype, *weights} <= {dtype, "f32"}:
        return Declined("the weight's type differs from the input's")
    options = op.attribute("epsilon"), op.attribute("centered"), weight is not None, bias is not None
    site = sites.Norm(dtype, describe(sizes), x.shape[-1], *options, x.dtype != dtype, bool(weights - {dtype}))
    return Request(site, buffers, sizes, op.result.type)


def with_residual(op: Op, request: Request) -> Request | None:
    """A norm that also does the addition before it. If others read the sum, they must all come later."""
    add = op.operands[0].made_by("aten.add.Tensor")
    if not isinstance(request.site, sites.Norm) or add is None or add.args[2] != 1:
        return None
    (x, residual), others = add.operands[:2], [user for user in add.result.uses if user != op]
    if not x.type == residual.type == add.result.type or not all(map(op.precedes, others)):
        return None
    if add.block != op.block or add.result in op.operands[1:]:
        return None
    site = replace(request.site, residual=True, keeps_sum=bool(others))
    return replace(request, site=site, buffers={**request.buffers, "x": x, "residual": residual})


def in_place(b: Builder, name: str, value: Value, sizes: dict[str, Dim]) -> Value:
    """The buffer that `value` is a window on. Its offset and strides go into `sizes`. Only a mask's rows have gaps."""
    window = strides.window(value)
    if name != "mask" and window.strides[3] != 1:
        window = strides.dense(value)
    axes = zip(_AXES[: 4 if name == "mask" else 3], value.shape, window.strides, strict=False)
    sizes |= {f"{name}_offset": window.offset} | {f"{name}_{axis}": 0 if n == 1 else step for axis, n, step in axes}
    return tensors.cast(b, window.base, "i8") if value.dtype == "bool" else window.base


def _rotary(op: Op, b: Builder) -> Request | Declined:
    batch, heads, rows, width = op.result.shape
    if not isinstance(heads, int) or not isinstance(width, int):
        return Declined("the number of heads is dynamic")
    sizes = {"batch": batch, "rows": rows}
    buffers = {name: in_place(b, name, x, sizes) for name, x in zip(("x", "cos", "sin"), op.operands, strict=True)}
    return Request(sites.Rotary(op.result.dtype, describe(sizes), heads, width), buffers, sizes, op.result.type)


def _batched(op: Op, b: Builder) -> Request | Declined:
    (x, y), shape = op.operands, op.result.shape
    if min(x.rank, y.rank) < 2:
        return Declined("one side is a vector")
    *batch, heads = (1, *shape[:-2]) if len(shape) > 2 else (1, 1)
    sizes = {"batch": product(batch), "heads": heads, "rows": shape[-2], "columns": shape[-1], "depth": x.shape[-1]}
    x, y = (
        tensors.view(b, tensors.expand(b, m, *shape[:-2], *m.shape[-2:]), sizes["batch"], heads, *m.shape[-2:])
        for m in (x, y)
    )
    *_, down, across = strides.window(y).strides
    transposed = down == 1 and across != 1
    buffers = {
        "x": in_place(b, "x", x, sizes),
        "y": in_place(b, "y", tensors.transposed(b, y) if transposed else y, sizes),
    }
    return Request(sites.Batched(op.result.dtype, describe(sizes), transposed), buffers, sizes, op.result.type)


def _attention(op: Op, b: Builder) -> Request | Declined:
    q, k, v, mask = op.args
    (batch, heads, queries, head_size), (_, kv_heads, keys, value_size) = q.shape, v.shape
    if not all(isinstance(size, int) for size in (heads, kv_heads, head_size, value_size)):
        return Declined("the number or the size of the heads is dynamic")
    sizes = {"batch": batch, "queries": queries, "keys": keys}
    buffers = {name: in_place(b, name, x, sizes) for name, x in _present(q=q, k=k, v=v, mask=mask).items()}
    # Nearly every model moves the heads inside the rows next, so the kernel writes them there.
    moved = all(user.name == "aten.permute" and user.args[1] == [0, 2, 1, 3] for user in op.result.users)
    order = (0, 2, 1, 3) if moved else (0, 1, 2, 3)
    result = op.result.type.shaped(*(op.result.shape[axis] for axis in order))
    steps = strides.dense_strides(result.shape)
    sizes |= {"out_offset": 0} | {f"out_{name}": steps[axis] for name, axis in zip(_AXES[:3], order, strict=False)}
    options = {name: op.attribute(name) for name in ("scale", "causal", "empty_rows")}
    options["window"] = op.attribute("window") or 0
    options["fill"] = op.attribute("fill") or 0.0
    site = sites.Attention(
        q.dtype, describe(sizes), heads, kv_heads, head_size, value_size, mask=mask and mask.dtype, **options
    )
    return Request(site, buffers, sizes, result, lambda value: tensors.permute(b, value, *order))


def _image_sizes(op: Op, b: Builder, sliding: Sliding) -> tuple[dict[str, Dim], list[sites.Slide]]:
    (batch, _, *given), made = op.operands[0].shape, op.result.shape[2:]
    slides = [
        sites.Slide(*one) for one in zip(sliding.taps, sliding.stride, sliding.dilation, sliding.before, strict=True)
    ]
    for size, result, slide, after in zip(given, made, slides, sliding.after, strict=True):
        if isinstance(result, Product) and result != size:  # no tensor has this size yet
            room = native.Index(b, native.index(b, size)) + (
                slide.padding + after - (slide.taps - 1) * slide.dilation - 1
            )
            b.indices[result] = (room // slide.stride + 1).value
    return dict(
        zip(("batch", "height", "width", "out_height", "out_width"), (batch, *given, *made), strict=True)
    ), slides


def _on_images(op: Op, b: Builder, site: sites.Site, sizes: dict[str, Dim], **others: Value | None) -> Request:
    buffers, (batch, channels, *image) = _present(x=tensors.channels_last(b, op.operands[0]), **others), op.result.shape
    result = op.result.type.shaped(batch, *image, channels)
    return Request(site, buffers, sizes, result, lambda value: tensors.channels_first(b, value))


def _convolution(op: Op, b: Builder) -> Request:
    x, weight, bias, residual = op.args
    sliding, groups = Sliding.of(op), op.attribute("groups")
    sizes, (down, across) = _image_sizes(op, b, sliding)
    options: dict[str, Any] = {
        "bias": bias is not None,
        "activation": op.attribute("activation"),
        "residual": residual is not None,
        "residual_first": bool(op.attribute("residual_first")),
        "unpadded": not any(sliding.before + sliding.after),
    }
    outputs, channels = weight.shape[:2]
    site = sites.Convolution(x.dtype, describe(sizes), channels * groups, outputs, down, across, groups, **options)
    residual = residual and tensors.channels_last(b, residual)
    return _with_packing(_on_images(op, b, site, sizes, weight=weight, bias=bias, residual=residual))


def _pooling(op: Op, b: Builder) -> Request | Declined:
    x = op.operands[0]
    if not isinstance(channels := x.shape[1], int):
        return Declined("the number of channels is dynamic")
    sizes, (down, across) = _image_sizes(op, b, Sliding.of(op))
    site = sites.Pooling(x.dtype, describe(sizes), channels, down, across, "max" if "max" in op.name else "mean")
    return _on_images(op, b, site, sizes)


# For each op, what `anychip inspect` calls it, and its request.
REQUESTS: dict[str, tuple[str, Describer]] = {
    "anychip.linear": ("linear", _linear),
    "anychip.attention": ("attention", _attention),
    "anychip.norm": ("norm", _norm),
    "anychip.rotary": ("rotary", _rotary),
    "anychip.convolution": ("convolution", _convolution),
    **dict.fromkeys(POOLINGS, ("pooling", _pooling)),
    "aten.convolution": ("convolution", lambda *_: Declined("it was not fused, or its weight has a dynamic size")),
    **dict.fromkeys(("aten.matmul", "aten.bmm", "aten.mm"), ("matmul", _batched)),
}

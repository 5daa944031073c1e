"""Offer each heavy op to the target's kernels, and record what runs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from anychip import kernels
from anychip.artifact.manifest import SiteChoice
from anychip.kernels import sites
from anychip.kernels.launch import Declined, Launch
from anychip.lowering import native, strides, tensors
from anychip.lowering.ir import Op, Value
from anychip.lowering.matching import untransposed
from anychip.lowering.rewriter import Builder, Pass
from anychip.lowering.shapes import Dim, TensorType, parts, product
from anychip.targets import Target
from anychip.weights.layouts import Layout

_WITHOUT_KERNELS = {
    "aten.convolution": "convolution",
    "aten.matmul": "matmul",
    "aten.bmm": "matmul",
    "aten.mm": "matmul",
}


@dataclass(frozen=True)
class _Request:
    site: sites.Site
    buffers: Mapping[str, Value]
    sizes: Mapping[str, Dim]
    result: TensorType
    finish: Callable[[Value], Value] = lambda value: value


@dataclass
class Selection:
    """The pass for one target, and what it chose."""

    target: Target
    choices: list[SiteChoice] = field(default_factory=list)
    launches: dict[str, Launch] = field(default_factory=dict)

    def as_pass(self) -> Pass:
        return Pass("select_kernels", frozenset({*_REQUESTS, *_WITHOUT_KERNELS}), self._select, once=True)

    def _select(self, op: Op, b: Builder) -> Value | None:
        kind = _WITHOUT_KERNELS.get(op.name, op.name.removeprefix("anychip."))
        request = _REQUESTS[op.name](op, b) if op.name in _REQUESTS else Declined(f"no {kind} kernel yet")
        answer = request if isinstance(request, Declined) else kernels.offer(request.site, self.target)
        if isinstance(answer, Declined):
            self.choices.append(SiteChoice(kind, op.origin.module, None, answer.reason))
            return None
        assert isinstance(request, _Request)
        buffers = dict(request.buffers)
        for name, layout in answer.layouts.items():
            transposed = isinstance(request.site, sites.Linear) and request.site.transposed
            buffers[name] = _packed(b, tensors.transposed(b, buffers[name]) if transposed else buffers[name], layout)
        result = request.finish(native.launch(b, answer, buffers, request.sizes, request.result))
        self.choices.append(SiteChoice(kind, op.origin.module, answer.kernel, answer.config))
        self.launches[answer.name] = answer
        return result


def _packed(b: Builder, matrix: Value, layout: Layout) -> Value:
    rows, columns = matrix.shape
    assert isinstance(rows, int) and isinstance(columns, int)
    panels, _, width = layout.shape((rows, columns))
    if matrix.weight:
        return b.anychip("weight", result=matrix.type.shaped(panels, columns, width), key=matrix.weight, panel=width)
    if padding := panels * width - rows:
        matrix = b.aten(
            "constant_pad_nd", matrix, [0, 0, 0, padding], 0.0, result=matrix.type.shaped(rows + padding, columns)
        )
    return tensors.permute(b, tensors.view(b, matrix, panels, width, columns), 0, 2, 1)


def _describe(sizes: Mapping[str, Dim]) -> dict[str, sites.Size]:
    return {
        name: sites.Size(dim) if isinstance(dim, int) else sites.Size(None, parts(dim)[0])
        for name, dim in sizes.items()
    }


def _present(**buffers: Value | None) -> dict[str, Value]:
    return {name: value for name, value in buffers.items() if value is not None}


def _linear(op: Op, b: Builder) -> _Request | Declined:
    x, weight, bias, residual = op.args
    if not weight.type.is_static:
        return Declined("the matrix has a dynamic size")
    sizes = {"rows": product(x.shape[:-1])}
    outputs, inputs = weight.shape
    as_given = untransposed(weight)  # the right side of a plain `a @ b`
    epilogue = bias is not None, op.attribute("activation"), residual is not None
    site = sites.Linear(x.dtype, _describe(sizes), inputs, outputs, *epilogue, transposed=as_given is not None)
    return _Request(site, _present(x=x, weight=as_given or weight, bias=bias, residual=residual), sizes, op.result.type)


def _norm(op: Op, b: Builder) -> _Request | Declined:
    x, weight, bias = op.args
    if not isinstance(x.shape[-1], int):
        return Declined("the normalised axis has a dynamic size")
    buffers, sizes = _present(x=x, weight=weight, bias=bias), {"rows": product(x.shape[:-1])}
    if any(value.dtype != x.dtype for value in buffers.values()):
        return Declined("the weight's type differs from the input's")
    options = op.attribute("epsilon"), op.attribute("centered"), weight is not None, bias is not None
    return _Request(sites.Norm(x.dtype, _describe(sizes), x.shape[-1], *options), buffers, sizes, op.result.type)


def _attention(op: Op, b: Builder) -> _Request | Declined:
    q, k, v, mask = op.args
    (batch, heads, queries, head_size), (_, kv_heads, keys, value_size) = q.shape, v.shape
    if not all(isinstance(size, int) for size in (heads, kv_heads, head_size, value_size)):
        return Declined("the number or the size of the heads is dynamic")
    sizes, buffers = {"batch": batch, "queries": queries, "keys": keys}, {}

    def place(name: str, offset: Dim, shape: tuple[Dim, ...], steps: tuple[Dim, ...]) -> None:
        axes = zip(("batch", "head", "row", "column")[: 4 if name == "mask" else 3], shape, steps, strict=False)
        sizes.update(
            {f"{name}_offset": offset} | {f"{name}_{axis}": 0 if size == 1 else step for axis, size, step in axes}
        )

    for name, value in _present(q=q, k=k, v=v, mask=mask).items():
        window = strides.window(value)
        if name != "mask" and window.strides[3] != 1:
            window = strides.dense(value)
        place(name, window.offset, value.shape, window.strides)
        buffers[name] = tensors.cast(b, window.base, "i8") if value.dtype == "bool" else window.base
    # Nearly every model moves the heads inside the rows next, so the kernel writes them there.
    moved = all(user.name == "aten.permute" and user.args[1] == [0, 2, 1, 3] for user in op.result.users)
    order = (0, 2, 1, 3) if moved else (0, 1, 2, 3)
    result = op.result.type.shaped(*(op.result.shape[axis] for axis in order))
    steps = strides.dense_strides(result.shape)
    place("out", 0, (0, 0, 0), tuple(steps[axis] for axis in order))
    options = {name: op.attribute(name) for name in ("scale", "causal", "empty_rows")}
    site = sites.Attention(
        q.dtype, _describe(sizes), heads, kv_heads, head_size, value_size, mask=mask and mask.dtype, **options
    )
    return _Request(site, buffers, sizes, result, lambda value: tensors.permute(b, value, *order))


_REQUESTS = {"anychip.linear": _linear, "anychip.attention": _attention, "anychip.norm": _norm}

"""A linear layer, with the bias, activation, gate and residual that follow it."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from anychip.core.records import replace
from anychip.core.shapes import Dim, TensorType, product
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Activation
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, functional
from anychip.ops.base.request import Operand, Request, Stage, describe
from anychip.ops.quick_gelu import QUICK_GELU
from anychip.ops.round import on_codes

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op, Value


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None,
    *, activation: Activation | None = None, gated: bool = False,
) -> Tensor:  # fmt: skip
    """A GEMM with its epilogue.

    If it is `gated`, the weight and the bias have twice the outputs, and there is no residual.
    """
    y = functional.linear(x, weight)
    y = y if bias is None else y + bias
    if gated:
        return _gate(activation, y)
    y = activate(activation, y)
    return y if residual is None else y + residual


def activate(activation: Activation | None, x: Tensor) -> Tensor:
    match activation:
        case None:
            return x
        case "tanh":
            return x.tanh()
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "quick_gelu":
            return QUICK_GELU(x)  # type: ignore[no-any-return]
    return getattr(functional, activation)(x)  # type: ignore[no-any-return]


def _gate(activation: Activation | None, both: Tensor) -> Tensor:
    first, second = both.chunk(2, -1)
    return activate(activation, first) * second


def _after_unpacking(request: Request) -> Iterator[Request]:
    """The same, with a launch that first unpacks the whole weight if there are many rows.

    A scale for a whole row is applied to the sums instead, so only weights in groups have the same values either way.
    """
    site: Any = request.site
    rows, packing = site.sizes["rows"].value, site.packing
    if packing and packing.group and not site.transposed and (rows is None or rows > sites.MANY_ROWS):
        shape, band = (site.inputs, site.outputs * (1 + site.gated)), None if rows else sites.Band(sites.MANY_ROWS)
        first = replace(request, site=sites.Unpacking(site.dtype, site.sizes, *shape, packing, band))
        stage = Stage(first, TensorType((1,), "i32"), ("nothing", "unpacked"))
        yield replace(request, site=replace(site, unpacked=True), before=(stage,))


class Linear(Operator):
    """The operator `anychip.linear`."""

    types = "T[*rows, inputs], T[sums, inputs], T[sums], T[*rows, outputs] -> float[*rows, outputs]"
    label, widens = "linear", True

    def requests(
        self, op: "Op", x: Operand, weight: Operand, bias: Operand, residual: Operand,
        *, activation: Activation | None, gated: bool,
    ) -> Iterator[Request | Declined]:  # fmt: skip
        if not weight.value.type.is_static:
            yield Declined("the matrix has a dynamic size")
            return
        sizes, outputs = {"rows": product(x.shape[:-1])}, weight.shape[0] // (2 if gated else 1)
        transposed = bool(self.absorbs(op))
        site = sites.Linear(
            x.dtype,
            describe(sizes),
            weight.shape[1],
            outputs,
            bias=bias is not None,
            activation=activation,
            residual=residual is not None,
            transposed=transposed,
            gated=gated,
            wide_result=op.result.dtype != x.dtype,
        )
        matrix = weight.of(weight.value.op.operands[0]) if transposed else weight
        buffers = {"x": x, "weight": matrix, "bias": bias, "residual": residual}
        request = Request(site, buffers, sizes, repacked={"weight": weight} if transposed else {})
        for each in on_codes(request, x, weight):
            yield from _after_unpacking(each)
            yield each

    def split(
        self, op: "Op", offer: Callable[..., Operand], x: Operand, weight: Operand, bias: Operand, residual: Operand,
        *, activation: Activation | None, gated: bool,
    ) -> Any:  # fmt: skip
        if not gated:
            return None
        both = TensorType((*x.shape[:-1], weight.shape[0]), x.dtype)
        return _gate(activation, offer(x, weight, bias, None, result=both, gated=None, activation=None))

    def absorbs(self, op: "Op") -> list["Value"]:
        """The transposition of the weight, which is there if it is the right side of a plain `a @ b`."""
        permute = op.operands[1].made_by("aten.permute")
        return [permute.result] if permute and permute.args[1][0] % 2 else []

    def cost(self, op: "Op") -> Dim:
        return 2 * op.operands[1].shape[1]


LINEAR = Linear("anychip.linear", linear)

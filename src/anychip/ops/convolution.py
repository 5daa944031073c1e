"""A convolution of images, with the bias, activation and residual that follow it. Axes are in PyTorch's order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from anychip.core.shapes import Dim, product
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.kernels.sites import Activation
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, functional, torch
from anychip.ops.base.request import Operand, Request, describe
from anychip.ops.linear import activate
from anychip.ops.round import on_codes

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op

Pair = tuple[int, int]  # for the height, and for the width


def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None,
    *, stride: Pair = (1, 1), dilation: Pair = (1, 1), before: Pair = (0, 0), after: Pair = (0, 0), groups: int = 1,
    activation: Activation | None = None, residual_first: bool = False,
) -> Tensor:  # fmt: skip
    """A 2D convolution with its epilogue.

    `before` and `after` are the padding. With `residual_first`, the activation follows the residual.
    """
    x, padding = (x, before) if before == after else (padded(x, before, after, 0.0), (0, 0))
    y = functional.conv2d(x, weight, bias, stride, padding, dilation, groups)
    if residual is None:
        return activate(activation, y)
    return activate(activation, y + residual) if residual_first else activate(activation, y) + residual


def padded(x: Tensor, before: Pair, after: Pair, fill: float) -> Tensor:
    return functional.pad(x, (before[1], after[1], before[0], after[0]), value=fill) if any(before + after) else x


@dataclass(frozen=True)
class SlidingWindow:
    """How the window of a convolution or a pooling moves."""

    taps: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)

    @property
    def slides(self) -> list[sites.Slide]:
        return [sites.Slide(*axis) for axis in zip(self.taps, self.stride, self.dilation, self.before, strict=True)]

    def places(self, axis: int, size: Any) -> Any:
        """How many windows fit along an axis. `size` may be a symbol."""
        margin = self.before[axis] + self.after[axis] - (self.taps[axis] - 1) * self.dilation[axis] - 1
        return (size + margin) // self.stride[axis] + 1

    def request(self, op: "Op", site: Callable[..., sites.Site], x: Operand, **others: Operand) -> Request:
        """The request for an op with this window. `site` makes the site from its sizes."""
        (batch, _, height, width), (out_height, out_width) = x.shape, op.result.shape[2:]
        sizes = {"batch": batch, "height": height, "width": width, "out_height": out_height, "out_width": out_width}
        formulas = {"out_height": ("height", partial(self.places, 0)), "out_width": ("width", partial(self.places, 1))}
        return Request(site(describe(sizes)), {"x": x.permute(0, 2, 3, 1), **others}, sizes, formulas=formulas)


class Convolution(Operator):
    """The operator `anychip.convolution`."""

    types = "T[batch, _, _, _], T[n, _, _, _], T[n], T[batch, n, height, width] -> T[batch, n, height, width]"
    label, widens, channels_last = "convolution", True, True

    def sliding(self, op: "Op") -> SlidingWindow:
        attributes = self.attributes(op)
        taps: Any = op.operands[1].shape[2:]
        return SlidingWindow(taps, *(attributes[name] for name in ("stride", "dilation", "before", "after")))

    def requests(
        self, op: "Op", x: Operand, weight: Operand, bias: Operand, residual: Operand,
        *, groups: int, activation: Activation | None, residual_first: bool, **_: Pair,
    ) -> Iterator[Request]:  # fmt: skip
        (outputs, channels), sliding = weight.shape[:2], self.sliding(op)
        down, across = sliding.slides

        def site(sizes: Mapping[str, sites.Size]) -> sites.Convolution:
            return sites.Convolution(
                x.dtype,
                sizes,
                channels * groups,
                outputs,
                down,
                across,
                groups=groups,
                bias=bias is not None,
                activation=activation,
                residual=residual is not None,
                residual_first=residual_first,
                unpadded=not any(sliding.before + sliding.after),
            )

        residual = None if residual is None else residual.permute(0, 2, 3, 1)
        yield from on_codes(sliding.request(op, site, x, weight=weight, bias=bias, residual=residual), x, weight)

    def cost(self, op: "Op") -> Dim:
        return 2 * product(op.operands[1].shape[1:])


class UnfusedConvolution(Convolution):
    """PyTorch's op, where it did not become ours. IREE compiles it."""

    channels_last = False

    def requests(self, op: "Op", *operands: Any, **attributes: Any) -> Iterator[Any]:
        yield Declined("it was not fused, or its weight has a dynamic size")

    def expand(self, op: "Op", *operands: Any, **attributes: Any) -> None:
        return None


CONVOLUTION = Convolution("anychip.convolution", convolution)
UNFUSED = UnfusedConvolution("aten.convolution", lambda *operands: torch.convolution(*operands))

"""Scaled dot-product attention, on tensors of [batch, heads, length, size]."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from anychip.core.shapes import Dim, dense_strides
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor, functional, torch
from anychip.ops.base.request import AXES, Operand, Request, describe, strided

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None,
    *, scale: float, causal: bool = False, window: int = 0, softcap: float = 0.0, fill: float = 0.0,
    empty_rows: Literal["zero", "nan"] = "zero",
) -> Tensor:  # fmt: skip
    """`softmax(q @ k.T * scale + mask) @ v`.

    `k` and `v` may have fewer heads than `q`. A `window`, `softcap` or `fill` of zero is none.

    The mask broadcasts. A bool one keeps the scores where it is true, and a float one is added. A `fill` replaces each
    score where the mask is false, or has the `fill_marker`, as `masked_fill` does. `empty_rows` is what a query that
    sees no key gives: zero in PyTorch's fused op, and NaN in a plain softmax.
    """
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * scale
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None and mask.dtype != torch.bool:
        scores = scores + mask
        mask = mask != sites.fill_marker(fill) if fill else None
    if mask is not None:
        scores = torch.where(mask, scores, fill or -math.inf)
    queries, keys = torch.arange(q.shape[2], device=q.device).unsqueeze(1), torch.arange(k.shape[2], device=q.device)
    if window:
        scores = torch.where(keys + window > queries, scores, -math.inf)
    if causal:
        scores = torch.where(keys <= queries, scores, -math.inf)
    peak = scores.amax(-1, keepdim=True)
    empty = peak == -math.inf
    weights = (scores - torch.where(empty, 0.0, peak)).exp()
    result = weights @ v / torch.where(empty, 1.0, weights.sum(-1, keepdim=True))  # 0 / 0 would spoil the gradient
    return torch.where(empty, 0.0 if empty_rows == "zero" else math.nan, result)


class Attention(Operator):
    """The operator `anychip.attention`."""

    types = "T[b, h, queries, d], T[b, kv, keys, d], T[b, kv, keys, dv], any[_, _, _, _] -> T[b, h, queries, dv]"
    label, widens, strided = "attention", True, True

    def simulate(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
        """Run PyTorch's SDPA where that applies, since it never holds all the scores of a long prompt."""
        if options["window"] or options["softcap"] or (mask is not None and options["fill"]):
            return attention(q, k, v, mask, **options)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -math.inf)
        if mask is not None and options["causal"]:
            mask = mask + torch.full((q.shape[2], k.shape[2]), -math.inf).triu(1)
        mask, causal = (None, options["causal"]) if mask is None else (mask.to(q.dtype), False)
        result = functional.scaled_dot_product_attention(
            q, k, v, mask, 0.0, causal, scale=options["scale"], enable_gqa=True
        )
        if mask is None or options["empty_rows"] == "zero":
            return result
        return result.masked_fill((mask == -math.inf).all(-1, keepdim=True), math.nan)

    def requests(
        self, op: "Op", q: Operand, k: Operand, v: Operand, mask: Operand, *, softcap: float, **options: Any
    ) -> Iterator[Request | Declined]:
        (batch, heads, queries, head_size), (_, kv_heads, keys, value_size) = q.shape, v.shape
        if not all(isinstance(size, int) for size in (heads, kv_heads, head_size, value_size)):
            yield Declined("the number or the size of the heads is dynamic")
            return
        if softcap:
            yield Declined("only paged attention has kernels that cap the scores")
            return
        sizes = {"batch": batch, "queries": queries, "keys": keys}
        buffers = {name: strided(name, x, sizes) for name, x in {"q": q, "k": k, "v": v}.items()}
        buffers["mask"] = None if mask is None else strided("mask", mask, sizes, gaps=True)
        order = self.layout(op)
        steps = dense_strides(tuple(op.result.shape[axis] for axis in order))
        sizes |= {"out_offset": 0} | {f"out_{name}": steps[order.index(n)] for n, name in enumerate(AXES[:3])}
        options["mask"] = None if mask is None else mask.dtype
        site = sites.Attention(q.dtype, describe(sizes), heads, kv_heads, head_size, value_size, **options)
        yield Request(site, buffers, sizes)

    def layout(self, op: "Op") -> tuple[int, ...]:
        """The result's layout.

        Nearly every model moves the heads inside the rows next, so the kernel writes them there.
        """
        moved = all(user.name == "aten.permute" and user.args[1] == [0, 2, 1, 3] for user in op.result.users)
        return (0, 2, 1, 3) if moved else (0, 1, 2, 3)

    def cost(self, op: "Op") -> Dim:
        return 4 * op.operands[1].shape[2]


ATTENTION = Attention("anychip.attention", attention)

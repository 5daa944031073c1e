"""Offer each heavy op to the target's kernels, and record what runs it."""

import math
from dataclasses import dataclass, field

from anychip import kernels
from anychip.artifact.manifest import KernelSite, SiteChoice
from anychip.core.records import replace
from anychip.core.shapes import TensorType
from anychip.core.sizes import ceil_div
from anychip.core.target import IreeTarget
from anychip.kernels import sites
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.table import Table
from anychip.lowering import native
from anychip.lowering.ir import tensors
from anychip.lowering.ir.generics import packed_weight
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.lowering.iree import executables
from anychip.lowering.native import Scratch
from anychip.lowering.passes.legalize.expand_fused_ops import gate
from anychip.lowering.requests import REQUESTS, Request, roundings, with_residual
from anychip.lowering.step_requests import STEP_REQUESTS
from anychip.weights.layouts import Layout

_REQUESTS = REQUESTS | STEP_REQUESTS
_PRODUCTS = sites.Banded | sites.Batched
_Buffers = dict[str, Value | Scratch]
_Kernels = list[tuple[sites.Site, Launch]]  # for each band of a site


@dataclass
class Selection:
    """The pass for one target, and what it chose."""

    target: IreeTarget
    tuning: Table = field(default_factory=Table)
    tf32: bool = False
    choices: list[SiteChoice] = field(default_factory=list)
    launches: dict[str, Launch] = field(default_factory=dict)
    _taken: dict[str, KernelSite] = field(default_factory=dict)

    @property
    def kernel_sites(self) -> tuple[KernelSite, ...]:
        return tuple(self._taken.values())

    def as_pass(self) -> Pass:
        return Pass("select_kernels", frozenset(_REQUESTS), self._select, once=True)

    def _select(self, op: Op, b: Builder) -> Value | None:
        kind, describe = _REQUESTS[op.name]
        request = describe(op, b)
        before: _Buffers = {}
        if isinstance(request, Declined):
            answer: _Kernels | Declined = request
        elif rounded := self._rounded(op, b, request):
            request, answer, before = rounded
        elif (fused := with_residual(op, request)) and not isinstance(answer := self._offer(fused.site), Declined):
            request = fused
        else:
            answer = self._offer(request.site)
        if isinstance(answer, Declined) and op.attribute("gated"):
            return self._without_gate(op, b)
        if isinstance(answer, Declined):
            self.choices.append(SiteChoice(kind, op.origin.module, None, answer.reason))
            return None
        assert isinstance(request, Request)
        add = op.operands[0].op if isinstance(request.site, sites.Norm) and request.site.keeps_sum else None
        (result, *total), _ = self._launch(b, answer, request, before, *([add.result.type] if add else []))
        if add:
            b.replace(add, total[0])
        self.choices.append(_choice(kind, op.origin.module, answer))
        formulas = {name: str(dim) for name, dim in request.sizes.items()}
        for site in self._bands(request.site):
            taken = KernelSite(sites.encode(site), formulas)
            self._taken[repr(taken)] = taken
        return request.finish(result)

    def _rounded(self, op: Op, b: Builder, request: Request) -> tuple[Request, _Kernels, _Buffers] | None:
        """The request on the codes of its input, its kernels and those codes, if the target can multiply them."""
        site, steps = request.site, roundings(op, b)
        if not steps or not isinstance(site, sites.Linear | sites.Convolution) or site.packing is None:
            return None
        rounded = replace(request, site=replace(site, packing=replace(site.packing, rounds=True)))
        answers = [answer for step in steps if not isinstance(answer := self._offer(step.site), Declined)]
        if len(answers) < len(steps) or isinstance(product := self._offer(rounded.site), Declined):
            return None
        made: _Buffers = {}
        for answer, step in zip(answers, steps, strict=True):
            (scales,), codes = self._launch(b, answer, step, made)
            made = {"row_scales": scales, **({"x": codes} if codes else {})}
        return rounded, product, made

    def _launch(
        self, b: Builder, chosen: _Kernels, request: Request, made: _Buffers, *others: TensorType
    ) -> tuple[list[Value], Scratch | None]:
        buffers = dict(request.buffers)
        for name, layout in chosen[0][1].layouts.items():
            transposed = isinstance(request.site, sites.Linear) and request.site.transposed
            buffers[name] = _packed(b, tensors.transposed(b, buffers[name]) if transposed else buffers[name], layout)
        for _, kernel in chosen:
            self.launches[kernel.name] = kernel
            b.declare(kernel.name, executables.declare(kernel, True, self.target.loops.translation))
        return native.launch(b, chosen, {**buffers, **made}, request.sizes, [request.result, *others], request.into)

    def _offer(self, whole: sites.Site) -> _Kernels | Declined:
        chosen = []
        for site in self._bands(whole):
            for part, choice in self.tuning.choices(site, self.target):
                if isinstance(answer := kernels.offer(site, self.target, choice), Declined):
                    return answer
                chosen.append((part, answer))
        return chosen

    def _bands(self, whole: sites.Site) -> list[sites.Site]:
        if self.tf32 and self.target.triton and whole.dtype == "f32" and isinstance(whole, _PRODUCTS):
            whole = replace(whole, tf32=True)
        return kernels.bands(whole, self.target)

    def _without_gate(self, op: Op, b: Builder) -> Value:
        x, weight, bias, _ = op.args
        both = b.amend(op, x, weight, bias, None, result=x.type.shaped(*x.shape[:-1], weight.shape[0]), **_UNGATED)
        assert both.op is not None
        return gate(b, op.attribute("activation"), self._select(both.op, b) or both)


_UNGATED = dict.fromkeys(("gated", "activation"))


def _choice(kind: str, module: str, chosen: _Kernels) -> SiteChoice:
    *smaller, (_, last) = chosen
    details = [
        f"up to {site.band.most}: {kernel.config}"
        for site, kernel in smaller
        if isinstance(site, sites.Banded) and site.band
    ]
    symbols = tuple(kernel.name for _, kernel in smaller)
    return SiteChoice(kind, module, last.kernel, "; ".join([last.config, *details]), last.name, symbols)


def _packed(b: Builder, weight: Value, layout: Layout) -> Value:
    if weight.weight:
        return packed_weight(b, weight, layout)
    rows, *others = (size for size in weight.shape if isinstance(size, int))
    panels, columns = ceil_div(rows, layout.panel), math.prod(others)
    matrix = tensors.view(b, tensors.channels_last(b, weight), rows, columns)
    if padding := panels * layout.panel - rows:
        matrix = tensors.pad(b, matrix, [(0, padding), (0, 0)], 0.0)
    grouped = tensors.view(b, matrix, panels, layout.panel, columns // layout.group, layout.group)
    return tensors.view(b, tensors.permute(b, grouped, 0, 2, 1, 3), *layout.shape((rows, *others)))

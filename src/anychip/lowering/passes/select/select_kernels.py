"""Offer each heavy op to the target's kernels, and record what runs it. The op's `Operator` says what to ask for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anychip import kernels
from anychip.artifact.manifest import KernelCost, KernelSite, SiteChoice
from anychip.core.records import replace
from anychip.core.shapes import Dim, Product, TensorType, product
from anychip.core.sizes import ceil_div
from anychip.core.target import IreeTarget
from anychip.kernels import sites
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.tuning_table import TuningTable
from anychip.lowering import costs
from anychip.lowering.custom.user_kernels import UserKernels
from anychip.lowering.ir import tensors
from anychip.lowering.ir.generics import packed_weight
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.lowering.ir.tracing import tracing, unwrap, wrap
from anychip.lowering.iree import executables, native
from anychip.lowering.iree.native import Scratch
from anychip.lowering.passes.select.select_gemv import gemv_request
from anychip.lowering.placeholders import Heavy, Kernels, Placeholders
from anychip.ops.base.operator import Operator
from anychip.ops.base.registry import heavy_ops, operators
from anychip.ops.base.request import Request
from anychip.ops.custom import CUSTOM
from anychip.ops.linear import LINEAR
from anychip.weights.layouts import Layout

_Buffers = Mapping[str, Value | Scratch]
_Kernels = Sequence[tuple[sites.Site | None, Launch]]  # for each band of a site
_HOSTS = (sites.Linear, sites.Convolution, sites.Pooling, sites.Attention)
_ONE_ROW, _MORE_ROWS = sites.Band(0, 1), sites.Band(1)


@dataclass
class Selection:
    """The passes for one target, and what they chose."""

    target: IreeTarget
    tuning: TuningTable = field(default_factory=TuningTable)
    tf32: bool = False
    user_kernels: UserKernels = field(default_factory=UserKernels)
    placeholders: Placeholders | None = None  # for launches that may yet get a prologue or an epilogue
    choices: list[SiteChoice] = field(default_factory=list)
    launches: dict[str, Launch] = field(default_factory=dict)
    costs: list[KernelCost] = field(default_factory=list)
    _taken: dict[str, KernelSite] = field(default_factory=dict)
    _idle_in_one_row: set[Op] = field(default_factory=set)

    @property
    def kernel_sites(self) -> tuple[KernelSite, ...]:
        return tuple(self._taken.values())

    def as_pass(self) -> Pass:
        return Pass("select_kernels", heavy_ops(), self._select, once=True)

    def for_users_ops(self) -> Pass:
        """The pass for users' ops.

        It comes first, since a user's kernel makes the heavy ops of its fallback unnecessary.
        """
        return Pass("select_user_kernels", frozenset({CUSTOM.name}), self._select, once=True)

    def for_one_row(self) -> Pass:
        """The pass for a step, which often has one token. It comes while a layer's norm can still be seen."""
        return Pass("select_gemv", frozenset({LINEAR.name}), self._select_gemv, once=True)

    def _select_gemv(self, op: Op, b: Builder) -> list[Value] | None:
        """The layer stays, for more rows. A launch for one row then writes into its result."""
        if (found := gemv_request(op)) is None:
            return None
        site, buffers, norm = found
        if isinstance(kernel := kernels.offer(site, self.target), Declined):
            return None
        layer, chosen = b.amend(op, *op.args), [(site, kernel)]
        self._idle_in_one_row |= {each for each in (layer.op, norm) if each}
        request = Request(site, {}, {"rows": product(layer.shape[:-1])}, wrap(b, layer), rows=_ONE_ROW)
        self.choices.append(_choice("gemv", op.origin.module, chosen))
        self._add_cost(site, chosen, [*(x.type for x in buffers.values()), layer.type], _operations(op))
        return self._launch(b, chosen, request, buffers, [layer.type])[0]

    def _select(self, op: Op, b: Builder) -> list[Value] | None:
        operator = operators()[op.name]
        operands, attributes, label = wrap(b, op.args), operator.attributes(op), operator.label

        def offer(*args: Any, result: TensorType, **changes: Any) -> Any:
            simpler = b.amend(op, *unwrap(args), result=result, **changes)
            assert simpler.op is not None
            return wrap(b, (self._select(simpler.op, b) or [simpler])[0])

        with tracing(b):
            for request in operator.requests(op, *operands, **attributes):
                if isinstance(request, Declined):
                    declined = request
                    continue
                label = label or request.site.op
                request = _above_one_row(request) if op in self._idle_in_one_row else request
                answers = self._answers(request, operator)
                if not isinstance(answers, Declined):
                    results = self._replace(op, b, request, answers)
                    self.choices.append(_choice(label, op.origin.module, answers[-1]))
                    return results
                declined = answers
            if (result := operator.split(op, offer, *operands, **attributes)) is not None:
                return [result.value]
        self.choices.append(
            SiteChoice(str(label), op.origin.module, None, declined.reason, needs=operator.fallback_needs)
        )
        return None

    def _answers(self, request: Request, operator: Operator) -> list[_Kernels] | Declined:
        """The kernels for the stages before a request, and then for the request itself."""
        answers = []
        for each in (*(stage.request for stage in request.before), request):
            if isinstance(answer := self._offer(each.site, operator), Declined):
                return answer
            answers.append(answer)
        return answers

    def _offer(self, whole: sites.Site | sites.Call, operator: Operator) -> _Kernels | Declined:
        if isinstance(whole, sites.Call):
            if operator is CUSTOM:
                answer = self.user_kernels.offer(whole, self.target)
            else:
                answer = kernels.offer(whole, self.target, given=operator.kernels)
            return answer if isinstance(answer, Declined) else [(None, answer)]
        chosen = []
        for site in self._bands(whole):
            for part, choice in self.tuning.choices(site, self.target):
                if isinstance(answer := kernels.offer(site, self.target, choice), Declined):
                    return answer
                chosen.append((part, answer))
        return chosen

    def _bands(self, whole: sites.Site) -> list[sites.Site]:
        if self.tf32 and self.target.triton and whole.dtype == "f32" and "tf32" in whole.__struct_fields__:
            whole = replace(whole, tf32=True)  # type: ignore[call-arg]
        return kernels.bands(whole, self.target)

    def _replace(self, op: Op, b: Builder, request: Request, answers: Sequence[_Kernels]) -> list[Value]:
        """The op's results, from launches of the kernels that answered."""
        made: _Buffers = {}
        for stage, answer in zip(request.before, answers, strict=False):
            given = {**_buffers(b, answer, stage.request), **made}
            (result,), scratch = self._launch(b, answer, stage.request, given, [stage.result])
            made = {name: each for name, each in zip(stage.provides, (result, scratch), strict=True) if each}
        order, others = operators()[op.name].layout(op), [*op.results[1:], *(other.result for other in request.also)]
        types = [op.result.type.shaped(*(op.result.shape[axis] for axis in order)), *(value.type for value in others)]
        buffers = _buffers(b, answers[-1], request)
        if self.placeholders and isinstance(request.site, _HOSTS) and not made and not b.indices:
            first, *rest = self.placeholders.make(
                b, self._heavy(op, request, answers[-1]), buffers, types, request.sizes.values()
            )
        else:
            (first, *rest), _ = self._launch(b, answers[-1], request, {**buffers, **made}, types)
            read = {x.value: x.value.type for x in request.buffers.values() if x is not None}
            self._add_cost(request.site, answers[-1], [*read.values(), *types], _operations(op))
        for other, value in zip(request.also, rest[len(op.results) - 1 :], strict=True):
            b.replace(other, value)
        formulas = {name: str(dim) for name, dim in request.sizes.items()}
        for site in () if isinstance(request.site, sites.Call) else self._bands(request.site):
            taken = KernelSite(sites.encode(site), formulas)
            self._taken[repr(taken)] = taken
        return [tensors.permute(b, first, *map(order.index, range(len(order)))), *rest[: len(op.results) - 1]]

    def _heavy(self, op: Op, request: Request, chosen: _Kernels) -> Heavy:
        position, operations = len(self.choices), _operations(op)

        def launch(
            b: Builder, final: Kernels, buffers: Mapping[str, Value], types: Sequence[TensorType]
        ) -> list[Value]:
            self.choices[position] = _choice(self.choices[position].op, self.choices[position].module, final)
            self._add_cost(
                request.site, final, [*(x.type for x in dict.fromkeys(buffers.values())), *types], operations
            )
            return self._launch(b, final, request, buffers, types)[0]

        return Heavy([(site, kernel) for site, kernel in chosen if site], request.sizes, launch)

    def _launch(
        self, b: Builder, chosen: _Kernels, request: Request, buffers: _Buffers, types: Sequence[TensorType]
    ) -> tuple[list[Value], Scratch | None]:
        for _, kernel in chosen:
            self.launches[kernel.name] = kernel
            b.declare(kernel.name, executables.declare(kernel, True, self.target.loops.translation))
        return native.launch(b, chosen, buffers, request.sizes, types, unwrap(request.into), request.rows)

    def _add_cost(
        self, site: sites.Site | sites.Call, chosen: _Kernels, moved: list[TensorType], operations: Dim
    ) -> None:
        if not isinstance(site, sites.Call):
            packing, is_tf32 = getattr(site, "packing", None), getattr(self._bands(site)[0], "tf32", False)
            arithmetic = packing.element if packing and packing.rounds else "tf32" if is_tf32 else site.dtype
            self.costs.append(costs.of_op((kernel.name for _, kernel in chosen), moved, operations, arithmetic))


def _above_one_row(request: Request) -> Request:
    stages = tuple(replace(stage, request=_above_one_row(stage.request)) for stage in request.before)
    return replace(request, before=stages, rows=_MORE_ROWS)


def _operations(op: Op) -> Dim:
    return operators()[op.name].cost(op) * product(op.result.shape)


def _buffers(b: Builder, chosen: _Kernels, request: Request) -> dict[str, Value]:
    """In the layouts that the kernels want. The sizes that only a formula gives are computed too."""
    buffers = {name: x.value for name, x in request.buffers.items() if x is not None}
    for name, layout in chosen[0][1].layouts.items():
        buffers[name] = _packed(b, unwrap(request.repacked.get(name, buffers[name])), layout)
    for name, (source, formula) in request.formulas.items():
        if isinstance(size := request.sizes[name], Product) and size != request.sizes[source]:
            b.indices[size] = formula(native.Index(b, native.index(b, request.sizes[source]))).value
    return buffers


def _choice(kind: str, module: str, chosen: _Kernels) -> SiteChoice:
    *smaller, (_, last) = chosen
    details = [
        f"up to {site.band.max_work}: {kernel.config}"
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

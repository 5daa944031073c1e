"""PyTorch's answers to a series of calls, each with a tolerance that allows for PyTorch's own rounding error."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from anychip.artifact.reference import Answer, ReferenceCall
from anychip.core.dtypes import Array, is_float, short_name
from anychip.core.records import replace
from anychip.core.tolerances import SIXTEEN_BITS, TOLERANCES, difference, tolerance_for
from anychip.frontend.capture import Capture
from anychip.frontend.module.copying import named_tensors
from anychip.frontend.reference.eager import EagerRunner, GraphRunner

_MANY = 256  # elements, whose error is not large by chance
_UNMEASURED = {"f32": 10, "f16": 3, "bf16": 3}  # times the tolerance, for a made-up call whose noise is not known
_Outputs = list[Array]


class Kind(Enum):
    """The role of a series in the reference."""

    EXAMPLE = auto()  # it must be right
    ODD = auto()  # made up, so that a sound model may be noisy on it
    LARGE = auto()


@dataclass(frozen=True)
class Series:
    """Calls in a row. For a model with state, the first one starts from `state`, or else from the model's own."""

    inputs: Sequence[list[Array]]
    kind: Kind = Kind.ODD
    work: int = 0  # as in a `Case`
    state: list[Array] | None = None
    unrounded: list[Array] | None = None  # the first call's inputs, as the user gave them


class ReferenceRunner:
    """The runner of a method in PyTorch, which gives answers with their tolerances.

    `module` is the user's model, and `sources` are those of its tensors that were not captured.

    `dtype` is the type that the compile was asked for.
    """

    def __init__(
        self, captured: Capture, module: nn.Module, sources: Mapping[str, Tensor], dtype: str | None, has_jumps: bool
    ):
        program, self._module, self._has_jumps = captured.program, module, has_jumps
        self._example, self._signature, self._precision = captured.example, program.signature, program.precision
        self._run_graph = functools.partial(captured.run_graph, sources=sources)
        tensors = [*dict(named_tensors(module)).values(), *pytree.tree_leaves(captured.example.unrounded)]
        given = {short_name(x.dtype) for x in tensors if isinstance(x, Tensor) and x.is_floating_point()}
        self._narrow, converted = self._precision in SIXTEEN_BITS, bool(dtype and given - {dtype})
        self._narrowed = (converted and "f64" in given) or (dtype in SIXTEEN_BITS and given != {dtype})
        self._plain = torch.float32 if converted and not self._narrowed else None
        self._wide = torch.float32 if self._narrow and "f64" not in given else torch.float64
        self._kept: dict[bool, EagerRunner] = {}
        self.last_module = module  # the copy that ran last
        self.too_noisy: str | None = None  # words for an answer that PyTorch itself misses in the compiled types

    def calls(self, series: Series, lazy: bool = False) -> list[ReferenceCall]:
        """The reference calls for a series.

        Raises what the model raises. With `lazy`, the noise is measured only if compiled code then disagrees.
        """
        first, wide = self.first(series)
        measured = functools.cache(lambda: self._measured(series, first, wide))
        calls = []
        for number, inputs in enumerate(series.inputs):
            call = ReferenceCall(inputs, None, number > 0 and bool(self._signature.state), series.work)
            call.state = series.state if number == 0 else None
            call.answers = self._unmeasured(series, first[number]) if lazy else measured()[number]
            call.refine = functools.partial(lambda n: measured()[n], number) if lazy else None
            calls.append(call)
        return calls

    def first(self, series: Series) -> tuple[list[_Outputs], bool]:
        """The model's answers, and whether they were computed in a wider type than was compiled."""
        if self._narrowed:
            return self._eager(series, wide=True), True
        if self._narrow:
            with suppress(Exception):  # the model may insist on its type
                return self._eager(series, wide=True), True
        return self._eager(series, wide=False), False

    def trace_holds(self, inputs: list[Array]) -> bool | None:
        """Whether the exported graph computes what the model does. `None` if the model refuses these inputs."""
        try:
            (expected,), wide = self.first(series := Series([inputs]))
        except Exception:
            return None
        try:
            (traced,) = self._traced(series, wide)
        except Exception:
            return False
        return all(map(self._alike, traced, expected))

    def _alike(self, traced: Array, expected: Array) -> bool:
        return difference(traced, expected).within(4 * tolerance_for(expected.dtype, self._precision))

    def _traced(self, series: Series, wide: bool = False, jitter: int | None = None) -> list[_Outputs]:
        if wide:
            with suppress(NotImplementedError):
                return self._run(GraphRunner(self._run_graph, self._signature, self._wide), series.state, series.inputs)
        return self._run(GraphRunner(self._run_graph, self._signature, None, jitter), series.state, series.inputs)

    def _eager(self, series: Series, wide: bool, jitter: int | None = None) -> list[_Outputs]:
        """The eager model's outputs.

        A model without state is not copied again. So if it does keep something, its later answers show that.
        """
        if jitter is not None or self._signature.state or not (eager := self._kept.get(wide)):
            eager = EagerRunner(
                self._module, self._example, self._signature, self._wide if wide else self._plain, jitter
            )
            self._kept |= {wide: eager} if jitter is None else {}
        self.last_module = eager.module
        first = series.unrounded if wide and series.unrounded else series.inputs[0]
        return self._run(eager, series.state, [first, *series.inputs[1:]])

    @staticmethod
    def _run(
        model: EagerRunner | GraphRunner, state: list[Array] | None, inputs: Sequence[list[Array]]
    ) -> list[_Outputs]:
        if state:
            model.set_state(state)
        return list(map(model, inputs))

    def _own(self, series: Series, jitter: int | None = None) -> list[_Outputs]:
        """The outputs in the types that were compiled."""
        return self._traced(series, False, jitter) if self._narrowed else self._eager(series, False, jitter)

    def _measured(self, series: Series, first: list[_Outputs], is_wide: bool) -> list[list[Answer]]:
        exact = own = first
        with suppress(Exception):  # the model may insist on its type, and PyTorch lacks some ops in 16 bits
            if is_wide:
                own = self._own(series)
            elif self._precision in ("f32", "tf32"):
                exact = self._eager(series, wide=True)
        jittered = []
        if self._has_jumps and series.kind is not Kind.EXAMPLE:
            with suppress(Exception):
                jittered = [self._own(series, seed) for seed in (1, 2)]
        if _shapes(exact) != _shapes(own):
            exact = own = first
        elif self._narrowed and not all(map(self._alike, _flat(own), _flat(exact))):
            with suppress(Exception):  # what a wider type does not cure is no noise, but a fault of the graph
                cured = all(map(self._alike, _flat(self._traced(series, wide=True)), _flat(exact)))
                own, jittered = (own, jittered) if cured else (exact, [])
        return [
            [self._answer(series, *output) for output in zip(self._signature.result_names, *results, strict=True)]
            for results in zip(exact, own, *jittered, strict=True)
        ]

    def _unmeasured(self, series: Series, outputs: _Outputs) -> list[Answer]:
        factor = 1 if series.kind is Kind.EXAMPLE else _UNMEASURED.get(self._precision, 1)
        answers = []
        for name, value in zip(self._signature.result_names, outputs, strict=True):
            tolerance = factor * tolerance_for(value.dtype, self._precision)
            answers.append(Answer(name, value.shape, value, tolerance, self._outliers(series, value)))
        return answers

    def _outliers(self, series: Series, value: Array) -> float:
        """The share of elements that may be far off.

        Among very many elements, rounding takes some across a threshold, such as a `floor`'s or an `argmax`'s.
        """
        if series.kind is not Kind.LARGE or not self._has_jumps:
            return 0.0
        return min(max(5 * TOLERANCES[self._precision], 1e-3), 0.02)

    def _answer(self, series: Series, name: str, exact: Array, own: Array, *jittered: Array) -> Answer:
        """One output with its tolerance.

        `own` was computed in the compiled types, and so is as noisy as compiled code. `exact` is the yardstick.
        """
        precision = self._precision
        with np.errstate(over="ignore"):
            exact = exact.astype(np.float32 if own.itemsize == 2 and is_float(own.dtype) else own.dtype)
        answer = Answer(name, exact.shape, exact, TOLERANCES[precision], self._outliers(series, own))
        noise = answer.sampled().measure(own)
        # A type that we narrowed must hold up on a long input too, where positions and sums have grown.
        narrowed = series.kind is Kind.LARGE and self._narrow and self._narrowed and not self._has_jumps
        binding = series.kind is Kind.EXAMPLE or (
            narrowed and is_float(own.dtype) and own.size >= _MANY and not noise.misplaced
        )
        answer = replace(answer, tolerance=tolerance_for(own.dtype, precision, noise.relative, binding))
        if not noise.within(answer.tolerance):
            if not binding:
                return answer.sampled(0)
            if not self._narrow and not self._narrowed:  # in f64 the model computes something else
                return Answer(name, own.shape, own, tolerance_for(own.dtype, precision))
            self.too_noisy = self.too_noisy or f"{name} has {noise}, where {answer.tolerance:.2g} is allowed"
        disturbed = map(answer.sampled().measure, jittered)
        if not all(each.within(answer.tolerance * (4 if is_float(own.dtype) else 1)) for each in disturbed):
            return answer.sampled(0)  # a value is so near a threshold that either side is right
        return answer


def _flat(results: list[_Outputs]) -> list[Array]:
    return [output for outputs in results for output in outputs]


def _shapes(results: list[_Outputs]) -> list[list[tuple[int, ...]]]:
    return [[output.shape for output in outputs] for outputs in results]

"""Ask PyTorch what the compiled model should answer: to the example, to later calls, and to other values and sizes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from anychip.artifact.reference import STATE_BYTES, ReferenceCall, storable
from anychip.core import sizes
from anychip.core.dtypes import NUMPY, Array, is_float, to_numpy, to_torch
from anychip.core.program import Signature
from anychip.core.records import replace
from anychip.core.tolerances import SIXTEEN_BITS
from anychip.errors import CompileError, RefusalError
from anychip.frontend.capture import Capture
from anychip.frontend.fx import origins
from anychip.frontend.module.copying import on_cpu, private_copy
from anychip.frontend.reference import synthetic
from anychip.frontend.reference.answers import Kind, ReferenceRunner, Series
from anychip.frontend.reference.workloads import Sizes, Workloads
from anychip.weights import seeded

# Each is work, in floating-point operations.
_MODEST = 5e7  # a call with every size grown
_CHEAP = 3e9  # a call whose noise is measured before it is known to matter
_COSTLY = 3e10  # a call that is made only where no other can take its place
_LARGE, _FOR_EACH_WEIGHT, _TIMES_EXAMPLE = 1e9, 300, 3.6  # the large call may take the greatest of these


@dataclass(frozen=True)
class Reference:
    """A method's reference calls, for its own weights and for seeded ones."""

    signature: Signature  # narrowed, if the trace is wrong at size 1
    calls: list[ReferenceCall]  # the first is the example's. They have no answers if the model has no weights.
    seeded: list[ReferenceCall]  # with seeded weights
    unrounded: list[Array]  # the first call's inputs, in the types that the user gave
    workloads: Workloads
    too_noisy: str | None  # as for `ReferenceRunner`


class Oracle:
    """The maker of one method's reference. `keep_example` lets a file store calls that hold the example's values."""

    def __init__(self, captured: Capture, dtype: str | None, keep_example: bool):
        self._captured, self._dtype, self._keep_example = captured, dtype, keep_example
        program, example = captured.program, captured.example
        self._signature = signature = program.signature
        self._example, self._unrounded = _tensors((example.args, example.kwargs)), _tensors(example.unrounded)
        given = sizes.solve([(spec.shape, x.shape) for spec, x in zip(signature.inputs, self._example, strict=True)])
        self._workloads = Workloads(signature, given, captured.graph, captured.symbols)
        self._weights = sum(derivation.size for derivation in program.weights.values())
        fills = {each.tree.value: each.fill for each in signature.parameters if each.fill is not None}
        self._makers = [
            synthetic.InputGenerator(spec.name, array, fills.get(position))
            for position, (spec, array) in enumerate(zip(signature.inputs, self._example, strict=True))
        ]
        self._random, self._finite = np.random.default_rng(0x616E79), True
        self._has_weights = captured.has_weights
        own = ReferenceRunner(captured, captured.original, {}, dtype, self._workloads.has_jumps)
        self._answerer = own if self._has_weights else self._seeded_answerer()

    def consult(self, with_seeded: bool, max_length: int | None) -> Reference:
        """Make the reference. `max_length` is the most tokens that the model generates with, if it does."""
        typical = self._workloads.typical()
        if self._has_weights:
            calls = self._calls(max_length)
        else:
            self._exclude_misread_ones(typical)
            self._admit_misread_sizes(typical)
            calls = self._made_up(typical, 2 if self._signature.state else 1) + self._at_least(typical)
            calls = [call for call in calls if call.stored]
        stored = [call for call in calls if call.stored and not call.work]
        seeded_calls = stored[:2] if not self._has_weights else self._seeded_calls(stored) if with_seeded else []
        if not self._has_weights:
            calls = [ReferenceCall(call.inputs, None, call.continues) for call in calls]
        if not stored:  # the model refuses whatever was made up, so the file can only show its inputs' shapes
            calls = [
                *(replace(call, stored=False) for call in calls),
                ReferenceCall(storable(self._synthetic(typical, 0)), None),
            ]
        too_noisy = self._answerer.too_noisy if self._has_weights else None
        return Reference(self._signature, calls, seeded_calls, self._unrounded, self._workloads, too_noisy)

    def with_call_from(self, reference: Reference, states: Sequence[list[Array]]) -> Reference:
        """With one more stored call, from the first of `states` that the model takes. No state may hold the example.

        A file cannot call one method after another, and the model's first state may hide a wrong kernel, as zeros do.
        """
        inputs, found = next(call.inputs for call in reference.calls if call.stored), None
        noisy = (list(map(self._other_state, state, self._signature.state)) for state in states)
        lazy = self._has_weights and self._lazy(self._workloads.typical(), narrow_too=False)
        for state in itertools.chain(noisy, states):
            series = Series([inputs], state=storable(state, STATE_BYTES))
            with suppress(Exception):
                (call,) = self._answerer.calls(series, lazy)
                telling = _is_finite(call) and not any(answer.is_void for answer in call.answers or ())
                found = (series, call) if telling or found is None else found
                if telling:
                    break
        if found is None:
            return reference
        (series, call), seeded_calls = found, reference.seeded
        if not self._has_weights:
            call, seeded_calls = replace(call, answers=None), [*seeded_calls, call]
        elif seeded_calls:
            with suppress(Exception):
                seeded_calls = [*seeded_calls, *self._seeded_answerer().calls(series)]
        calls = sorted([*reference.calls, call], key=lambda each: bool(each.work))
        return replace(reference, calls=calls, seeded=seeded_calls)

    def _calls(self, max_length: int | None) -> list[ReferenceCall]:
        workloads, (typical, first) = self._workloads, self._first()
        self._finite = _is_finite(first)
        calls = [first, *(self._with_state(typical, first) if self._signature.state else self._made_up(typical))]
        if not self._signature.state and first.stored and not self._is_constant():
            calls[1:] = [replace(call, stored=False) for call in calls[1:]]
        self._exclude_misread_ones(typical)
        calls += self._at_least(typical)
        admitted = (call for values in self._admit_misread_sizes(typical) for call in self._made_up(values))
        calls += [replace(call, stored=False) for call in admitted]
        if not self._signature.state:
            self._call_again(first, typical)
        work = workloads.work(typical)
        whole = workloads.work(workloads.example)
        if workloads.example != typical and whole <= _COSTLY:
            series = Series([self._example], Kind.EXAMPLE, whole, unrounded=_tensors(self._captured.example.unrounded))
            calls += [replace(call, stored=False) for call in self._answerer.calls(series, whole > _CHEAP)]
        modest = workloads.affordable(_MODEST, batches=True) or workloads.affordable(_CHEAP, batches=True)[:1]
        budget = max(_LARGE, _FOR_EACH_WEIGHT * self._weights, _TIMES_EXAMPLE * max(work, min(whole, _CHEAP)))
        far = [each for each in workloads.affordable(budget, batches=False) if each not in modest[-1:]]
        usable = [each for each in far if not max_length or max(each.values()) <= max_length]
        large = [*self._largest(modest), *self._largest(far), *(self._largest(usable) if usable != far else ())]
        for call in [call for call in large if call.stored][:-1]:
            call.stored = False
        return [*calls, *large]

    def _is_constant(self) -> bool:
        """Whether an example input has only one value. An example of zeros or ones would let most faults through."""
        floats = [array for array in self._example if is_float(array.dtype)]
        return any(array.size > 1 and (array == array.flat[0]).all() for array in floats or self._example[:1])

    def _first(self) -> tuple[Sizes, ReferenceCall]:
        """The example, cut down to a typical size if the model takes that."""
        for values in (self._workloads.typical(), self._workloads.example):
            inputs, unrounded = self._resized(self._example, values), self._resized(self._unrounded, values)
            stored = self._keep_example and all(map(_same, inputs, storable(inputs)))
            try:
                series = Series([inputs], Kind.EXAMPLE, unrounded=unrounded)
                (call,) = self._answerer.calls(series, self._lazy(values, narrow_too=False))
            except Exception as error:
                failure = error
                continue
            self._unrounded = unrounded
            return values, replace(call, stored=stored)
        where = origins.of_error(failure, self._answerer.last_module)
        raise CompileError(f"The model fails in PyTorch on the example inputs {where}: {failure}") from failure

    def _at_least(self, typical: Sizes) -> list[ReferenceCall]:
        return self._made_up(minimum) if (minimum := self._workloads.min_size()) != typical else []

    def _lazy(self, values: Mapping[str, int], narrow_too: bool) -> bool:
        """Whether to measure the noise only on a mismatch.

        Noise in 16 bits is often beyond the usual tolerance, and so is not left unmeasured in a small call.
        """
        narrow = self._captured.program.precision in SIXTEEN_BITS
        return self._workloads.work(values) + 20 * self._weights > _CHEAP and (narrow_too or not narrow)

    def _with_state(self, values: Sizes, first: ReferenceCall) -> list[ReferenceCall]:
        """A second and a third call after the example, three with made-up inputs, and one from another state."""
        later, lazy = [], self._lazy(values, narrow_too=False)
        for count in (3, 2):  # the state may have no room for more
            with suppress(Exception):
                later = self._answerer.calls(Series([first.inputs] * count), lazy)[1:]
                break
        made_up = self._made_up(values, 3) or self._made_up(values, 2) or self._made_up(values)
        after = [answer.values for answer in first.answers or ()][-len(self._signature.state) :]
        state = list(map(self._other_state, after, self._signature.state))
        other = []
        with suppress(Exception):
            other = self._answerer.calls(Series([(made_up or [first])[0].inputs], state=state), lazy)
        for call in (*later, *made_up[2:], *other):
            call.stored = False
        return [*later, *made_up, *other]

    def _other_state(self, value: Array, name: str) -> Array:
        """A disturbed copy of some state.

        Integers stay as a call left them, since they are mostly positions, which must be valid.
        """
        noise = self._random.random(value.shape, np.float32) if is_float(value.dtype) else False
        return np.asarray(value + noise).astype(NUMPY[self._captured.program.weights[name].dtype])

    def _call_again(self, first: ReferenceCall, values: Sizes) -> None:
        """Refuse a model whose answer to the first call has changed.

        The same copy of the model has made the other calls in between.
        """
        work = self._workloads.work(values)
        for _ in range((work < _CHEAP) + (work < _COSTLY)):
            try:
                (outputs,), _ = self._answerer.first(Series([first.inputs], unrounded=self._unrounded))
                mismatch = first.mismatch(outputs)
            except Exception as error:
                mismatch = f"it raises {error!r:.100}"
            if mismatch:
                raise RefusalError(
                    f"The model gives other results when it is called again with the same inputs: {mismatch}.\n"
                    "It draws random numbers outside PyTorch, or keeps state outside its buffers. Draw them with"
                    " PyTorch, or keep the state with register_buffer."
                )

    def _largest(self, choices: Sequence[Sizes]) -> list[ReferenceCall]:
        """A call at the largest of `choices` that works. PyTorch may refuse sizes that export did not rule out."""
        for count in dict.fromkeys(len(choices) >> halvings for halvings in range(3)):
            if count and (found := self._made_up(choices[count - 1], kind=Kind.LARGE)):
                return found
        return []

    def _made_up(self, values: Sizes, count: int = 1, kind: Kind = Kind.ODD) -> list[ReferenceCall]:
        """`count` calls in a row, or none if PyTorch refuses. Finite answers that rounding cannot change are best."""
        if not self._workloads.allows(values):
            return []
        large, found = kind is Kind.LARGE, list[ReferenceCall]()
        work = self._workloads.work(values) if large else 0
        costly = self._workloads.work(values) > 4 * _COSTLY
        lazy = costly or (self._has_weights and self._lazy(values, narrow_too=large))
        for inputs, stored in self._candidates(values, count, large):
            try:
                calls = [
                    replace(call, stored=stored) for call in self._answerer.calls(Series(inputs, kind, work), lazy)
                ]
            except Exception:
                continue
            void = any(answer.is_void for call in calls for answer in call.answers or ())
            if (not self._finite or all(map(_is_finite, calls))) and (large or not void):
                return calls if stored or large else [*found, *calls]
            found = found or calls
        return found

    def _candidates(self, values: Sizes, count: int, large: bool) -> Iterator[tuple[list[list[Array]], bool]]:
        """Inputs for `count` calls, and whether a file may hold them."""
        for attempt in range(synthetic.ATTEMPTS):
            series = [self._synthetic(values, attempt) for _ in range(count)]
            tiled = list(map(storable, series))
            kept = zip(self._makers, series[0], tiled[0], strict=True)
            spoilt = large and any(maker.structured and not _same(a, b) for maker, a, b in kept)
            yield (series, False) if spoilt else (tiled, True)
        resized = self._resized(self._example, values)
        yield [storable(resized) if self._keep_example else resized] * count, self._keep_example

    def _synthetic(self, values: Sizes, attempt: int) -> list[Array]:
        shapes = [tuple(sizes.evaluate(size, values) for size in spec.shape) for spec in self._signature.inputs]
        return [make(shape, self._random, attempt) for make, shape in zip(self._makers, shapes, strict=True)]

    def _resized(self, example: Sequence[Array], values: Mapping[str, int]) -> list[Array]:
        inputs = []
        for spec, array in zip(self._signature.inputs, example, strict=True):
            for axis, size in enumerate(spec.shape):
                array = array.take(np.arange(sizes.evaluate(size, values)), axis, mode="wrap") if array.size else array
            inputs.append(array)
        return inputs

    def _seeded_calls(self, stored: Sequence[ReferenceCall]) -> list[ReferenceCall]:
        if not stored or all(source.constant for source in self._captured.program.sources.values()):
            return []
        series = Series([stored[0].inputs] + [call.inputs for call in stored[1:2] if call.continues])
        try:
            return self._seeded_answerer().calls(series, self._workloads.work(self._workloads.typical()) > 4 * _COSTLY)
        except Exception:  # it checks its weights' values
            return []

    def _seeded_answerer(self) -> ReferenceRunner:
        captured = self._captured
        module, (traced,) = with_seeded_weights([captured])
        dtype = captured.program.precision if captured.program.precision in SIXTEEN_BITS else self._dtype
        return ReferenceRunner(captured, module, traced, dtype, self._workloads.has_jumps)

    def _exclude_misread_ones(self, typical: Sizes) -> None:
        """Rule out a size of 1 where the graph is wrong for it.

        Export assumes that a dynamic size is not 1, which `squeeze()` or an `if` in the model may depend on.
        """
        suspects = [symbol for symbol in self._signature.symbols if symbol.min_size == 1]
        if not suspects or (at_ones := self._trace_holds(typical | {symbol.name: 1 for symbol in suspects})):
            return
        wrong = [symbol for symbol in suspects if not self._trace_holds(typical | {symbol.name: 1})]
        if not wrong and at_ones is not None:  # unless PyTorch itself refuses them, as an instance norm does
            wrong = suspects
        if self._trace_holds(typical):  # otherwise size 1 is not the cause, and the check will say what is
            narrowed = tuple(replace(each, min_size=2) if each in wrong else each for each in self._signature.symbols)
            self._signature = self._workloads.signature = replace(self._signature, symbols=narrowed)

    def _admit_misread_sizes(self, typical: Sizes) -> list[Sizes]:
        """Drop each doubtful condition, if the graph is right where it does not hold. Returns those places.

        Export makes those as it works out strides, such as that no inner axis of a small image shrinks to 1.
        """
        doubtful = list(filter(self._captured.symbols.is_doubtful, self._signature.conditions))
        signature, tried = self._signature, list[tuple[Sizes, bool | None]]()
        sure = tuple(each for each in signature.conditions if each not in doubtful)
        self._workloads.signature = replace(signature, conditions=sure)
        for condition in doubtful:
            is_new = all(sizes.holds(condition, values) for values, _ in tried)
            if is_new and (values := self._workloads.breaking(condition, typical)):
                tried.append((values, self._trace_holds(values)))

        def is_needless(condition: str) -> bool:
            verdicts = {holds for values, holds in tried if not sizes.holds(condition, values)}
            return condition in doubtful and verdicts == {True}

        kept = tuple(itertools.filterfalse(is_needless, signature.conditions))
        self._signature = self._workloads.signature = replace(signature, conditions=kept)
        return [values for values, holds in tried if holds]

    def _trace_holds(self, values: Sizes) -> bool | None:
        """Whether the graph matches the model. `None` if PyTorch refuses these sizes."""
        if not self._workloads.allows(values):
            return True
        inputs = self._resized(self._example, values)
        for position, array in enumerate(inputs):  # an example of zeros or ones would hide most differences
            if is_float(array.dtype) and array.size > 1 and (array == array.flat[0]).all():
                inputs[position] = self._makers[position](array.shape, self._random, 0)
        if (holds := self._answerer.trace_holds(inputs)) is not None:
            return holds
        return self._answerer.trace_holds([x.clip(None, 1) if x.dtype.kind == "i" else x for x in inputs])  # lengths


def with_seeded_weights(captures: Sequence[Capture]) -> tuple[nn.Module, list[dict[str, Tensor]]]:
    """A copy of the model that these are methods of, and the sources of each one's graph.

    Seeded values fit every float type, so each side gets them in the one that it computes in, with no copy.
    """
    values, eager, traced = seeded.Sources(), dict[str, Tensor](), [dict[str, Tensor]() for _ in captures]
    narrow = any(captured.program.precision in SIXTEEN_BITS for captured in captures)
    for captured, sources in zip(captures, traced, strict=True):
        for name, source in captured.program.sources.items():
            if not source.constant:
                wide = replace(source, dtype="f32") if narrow and source.dtype in SIXTEEN_BITS else source
                eager |= dict.fromkeys(source.names, to_torch(values(wide)))
                sources[name] = to_torch(values(replace(source, dtype=captured.program.weights[name].dtype)))
    return private_copy(captures[0].original, lambda name, x: eager[name] if name in eager else on_cpu(x)), traced


def _tensors(arguments: object) -> list[Array]:
    return [to_numpy(leaf) for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _same(a: Array, b: Array) -> bool:
    return a.tobytes() == b.tobytes()


def _is_finite(call: ReferenceCall) -> bool:
    floats = (answer.values for answer in call.answers or () if is_float(answer.values.dtype))
    return all(np.isfinite(values).all() for values in floats)

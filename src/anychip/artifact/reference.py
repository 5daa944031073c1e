"""The reference: a few calls, with a sample of what PyTorch answered. Those of a model take at most 1 MB.

An entry has up to two sets of them: for the file's own weights, and for seeded weights.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from anychip.artifact.artifact import REFERENCE, Artifact
from anychip.artifact.manifest import Case, Entry, ExpectedOutput
from anychip.artifact.storage.container import Section
from anychip.core.dtypes import NUMPY, Array, short_name
from anychip.core.program import Signature, TensorSpec
from anychip.core.records import replace
from anychip.core.tolerances import Difference, difference, without_worst
from anychip.weights import seeded

SEEDED = REFERENCE + "seeded/"  # sections
_COMPARED = 1 << 18  # elements of an output of a large call
INPUT_BYTES = 80_000  # for each of up to seven calls
STATE_BYTES = 16_000  # for the one call of a set that brings its own state
_OUTPUT_BYTES, _SEEDED_BYTES, _OPS_BYTES = 380_000, 60_000, 200_000  # for the outputs of all the calls of a set


@dataclass(frozen=True)
class Answer:
    """One output of PyTorch: whole, or flat and sampled."""

    name: str
    shape: tuple[int, ...]
    values: Array
    tolerance: float
    outliers: float = 0.0  # as in `ExpectedOutput`

    @property
    def is_void(self) -> bool:
        """Whether only its shape is compared, since rounding alone may change its values."""
        return self.values.size == 0 < math.prod(self.shape)

    def measure(self, actual: Array) -> Difference:
        if actual.shape == self.shape and self.values.shape != self.shape:
            actual = actual.reshape(-1)[sample_positions(actual.size, self.values.size)]
        if self.outliers and actual.shape == self.values.shape:
            actual = without_worst(actual, self.values, self.outliers)
        return difference(actual, self.values)

    def sampled(self, count: int = _COMPARED) -> "Answer":
        """A copy with at most `count` elements. A sample stays as it is."""
        if count >= self.values.size or self.values.shape != self.shape:
            return self
        return replace(self, values=self.values.reshape(-1)[sample_positions(self.values.size, count)])


@dataclass
class ReferenceCall:
    """One reference call: its inputs, and PyTorch's answers to them."""

    inputs: list[Array]
    answers: list[Answer] | None
    continues: bool = False  # as in `Case`
    work: int = 0  # as in `Case`
    state: list[Array] | None = None  # to start from, in place of the model's own
    stored: bool = True  # a file may hold it
    refine: Callable[[], list[Answer]] | None = None  # measures PyTorch's own rounding error, if that has not been done
    adapted: Answer | None = None  # as in `Case`
    gains: Sequence[float] = ()  # as in `Case`

    def mismatch(self, outputs: Sequence[Array]) -> str | None:
        """Words for the first output that is out of tolerance."""
        if (found := self._mismatch(outputs)) and self.refine:
            self.answers, self.refine = self.refine(), None
            return self._mismatch(outputs)
        return found

    def _mismatch(self, outputs: Sequence[Array]) -> str | None:
        for answer, actual in zip(self.answers or (), outputs, strict=False):
            if actual.shape != answer.shape:
                return f"{answer.name} has shape {list(actual.shape)} instead of {list(answer.shape)}"
            if not (found := (answer.sampled() if self.work else answer).measure(actual)).within(answer.tolerance):
                return f"{answer.name} has {found}, where {answer.tolerance:.2g} is allowed"
        return None


class Turn(NamedTuple):
    """A call of one entry, in a series that passes the file's state from entry to entry."""

    entry: str
    call: ReferenceCall


def sample_positions(size: int, samples: int) -> Array:
    """The flat positions that a sample keeps.

    They are spread over the whole tensor, its last element included, with a jitter so as not to fall in step with a
    row.
    """
    index = np.arange(samples, dtype=np.int64)
    positions: Array = (index + 1) * size // max(samples, 1) - 1
    return positions - (samples - 1 - index) * 2654435761 % 4294967291 % max(size // max(samples, 1), 1)


def storable(inputs: Sequence[Array], budget: int = INPUT_BYTES) -> list[Array]:
    """`inputs`, with those that are too large to store replaced by a repetition of their first elements."""
    return [np.resize(run, array.shape) for run, array in zip(_runs(inputs, budget), inputs, strict=True)]


def _runs(inputs: Sequence[Array], budget: int = INPUT_BYTES) -> list[Array]:
    lengths = _share(budget, inputs)
    # A length with no small factor keeps the rows of a repeated input different from each other.
    for position, array in enumerate(inputs):
        while 1 < lengths[position] < array.size and math.gcd(lengths[position], 2 * 3 * 5 * 7 * array.size) > 1:
            lengths[position] -= 1
    return [array.reshape(-1)[:length] for array, length in zip(inputs, lengths, strict=True)]


def _share(budget: int, arrays: Sequence[Array]) -> list[int]:
    """How many elements of each array fit. Small arrays are kept whole, and large ones share what is left."""
    counts = [0] * len(arrays)
    for done, position in enumerate(sorted(range(len(arrays)), key=lambda position: arrays[position].nbytes)):
        array = arrays[position]
        counts[position] = min(array.size, max(1, budget // (len(arrays) - done) // array.itemsize))
        budget -= counts[position] * array.itemsize
    return counts


def store(
    signature: Signature, calls: Sequence[ReferenceCall], prefix: str = REFERENCE, inputs: bool = True
) -> tuple[tuple[Case, ...], dict[str, Section]]:
    """The cases and sections for the calls that may be stored.

    Their inputs must be whole and `storable`, or else seeded and left out.
    """
    calls = [call for call in calls if call.stored]
    budget = _SEEDED_BYTES if prefix == SEEDED else _OUTPUT_BYTES if inputs else _OPS_BYTES
    counts = iter(_share(budget, [answer.values for call in calls for answer in call.answers or ()]))
    cases, sections = [], {}
    for number, call in enumerate(calls):
        for position, run in enumerate(_runs(call.inputs) if inputs else ()):
            sections[f"{prefix}{number}/input/{position}"] = Section.of(run.copy())
        for position, run in enumerate(_runs(call.state or (), STATE_BYTES)):
            sections[f"{prefix}{number}/state/{position}"] = Section.of(run.copy())
        outputs = []
        for position, answer in enumerate(call.answers or ()):
            output, sections[f"{prefix}{number}/output/{position}"] = _stored(answer.sampled(next(counts)))
            outputs.append(output)
        given = zip(signature.inputs, call.inputs, strict=True)
        specs = tuple(TensorSpec(spec.name, spec.dtype, array.shape) for spec, array in given)
        named = zip(signature.state, call.state or (), strict=False)
        state = tuple(TensorSpec(name, str(short_name(array.dtype)), array.shape) for name, array in named)
        cases.append(Case(specs, None if call.answers is None else tuple(outputs), call.continues, call.work, state))
    return tuple(cases), sections


def _stored(answer: Answer) -> tuple[ExpectedOutput, Section]:
    spec = TensorSpec(answer.name, str(short_name(answer.values.dtype)), answer.shape)
    return ExpectedOutput(spec, answer.values.size, answer.tolerance, answer.outliers), Section.of(answer.values.copy())


def with_adapted(artifact: Artifact, logits: Answer, gains: Sequence[float], is_seeded: bool) -> Artifact:
    """A copy in which the first call of one of `forward`'s two sets has these `adapted` logits."""
    entry, (output, section) = artifact.forward(), _stored(logits)
    first, *others = (entry.seeded_cases or ()) if is_seeded else entry.cases
    cases = replace(first, adapted=output, gains=tuple(gains)), *others
    entry = replace(entry, seeded_cases=cases) if is_seeded else replace(entry, cases=cases)
    return artifact.with_entry(entry, {f"{SEEDED if is_seeded else REFERENCE}0/adapted": section})


def stored_calls(artifact: Artifact, entry: Entry, large: bool = False) -> list[ReferenceCall]:
    """The reference calls for the file's own weights. The first is typical, and any that is `large` comes last."""
    return _read(artifact, [case for case in entry.cases if large or not case.work], entry.section(REFERENCE))


def seeded_calls(artifact: Artifact, entry: Entry) -> list[ReferenceCall]:
    return _read(artifact, entry.seeded_cases or (), entry.section(SEEDED))


def op_calls(artifact: Artifact, ops: Entry) -> list[ReferenceCall]:
    """The reference calls of an entry of isolated ops, whose inputs are seeded and so not stored."""
    calls = []
    for number, case in enumerate(ops.cases):
        inputs = [seeded.operand(spec.name, spec.dtype, _shape(spec)) for spec in case.inputs]
        calls.append(
            ReferenceCall(inputs, _answers(artifact, ops.section(f"{REFERENCE}{number}/"), case), work=case.work)
        )
    return calls


def _read(artifact: Artifact, cases: Sequence[Case], prefix: str) -> list[ReferenceCall]:
    calls = []
    for number, case in enumerate(cases):
        start = f"{prefix}{number}/"
        inputs = [_repeated(artifact, f"{start}input/{position}", spec) for position, spec in enumerate(case.inputs)]
        state = [_repeated(artifact, f"{start}state/{position}", spec) for position, spec in enumerate(case.state)]
        call = ReferenceCall(inputs, _answers(artifact, start, case), case.continues, case.work, state or None)
        if case.adapted:
            call.adapted, call.gains = _answer(artifact, f"{start}adapted", case.adapted), case.gains
        calls.append(call)
    return calls


def _answers(artifact: Artifact, start: str, case: Case) -> list[Answer] | None:
    if case.outputs is None:
        return None
    return [_answer(artifact, f"{start}output/{position}", output) for position, output in enumerate(case.outputs)]


def _answer(artifact: Artifact, section: str, output: ExpectedOutput) -> Answer:
    shape = _shape(output.spec)
    values = artifact.tensor(
        section, output.spec.dtype, shape if output.samples == math.prod(shape) else (output.samples,)
    )
    return Answer(output.spec.name, shape, values, output.tolerance, output.outliers)


def _repeated(artifact: Artifact, name: str, spec: TensorSpec) -> Array:
    length = artifact.read(name, verify=False).size // NUMPY[spec.dtype].itemsize
    return np.resize(artifact.tensor(name, spec.dtype, (length,)), _shape(spec))


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(map(int, spec.shape))

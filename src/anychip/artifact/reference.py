"""The reference: a few small calls, with a sample of what PyTorch answered. At most 1 MB in all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anychip.artifact.artifact import REFERENCE, Artifact
from anychip.artifact.container import Section
from anychip.artifact.manifest import Case, Expected
from anychip.dtypes import NUMPY, Array, short_name
from anychip.numerics import Difference, difference
from anychip.program import Signature, TensorSpec

MOST_CASES = 2
_INPUT_BYTES, _OUTPUT_BYTES = 200_000, 280_000  # for each case


@dataclass(frozen=True)
class Answer:
    """One output of PyTorch: whole, or flat and sampled."""

    name: str
    shape: tuple[int, ...]
    values: Array
    tolerance: float

    def measure(self, actual: Array) -> Difference:
        if actual.shape == self.shape and self.values.shape != self.shape:
            actual = actual.reshape(-1)[sample_positions(actual.size, self.values.size)]
        return difference(actual, self.values)


@dataclass(frozen=True)
class Call:
    inputs: list[Array]
    answers: list[Answer] | None

    def mismatch(self, outputs: Sequence[Array]) -> str | None:
        """Words for the first output that is out of tolerance."""
        for answer, actual in zip(self.answers or (), outputs, strict=False):
            if actual.shape != answer.shape:
                return f"{answer.name} has shape {list(actual.shape)} instead of {list(answer.shape)}"
            if not (found := answer.measure(actual)).within(answer.tolerance):
                return f"{answer.name} has {found}, where {answer.tolerance:.2g} is allowed"
        return None


def sample_positions(size: int, samples: int) -> Array:
    """Spread over the whole tensor, its last element included, with a jitter so as not to fall in step with a row."""
    index = np.arange(samples, dtype=np.int64)
    positions: Array = (index + 1) * size // max(samples, 1) - 1
    return positions - (samples - 1 - index) * 2654435761 % 4294967291 % max(size // max(samples, 1), 1)


def storable(inputs: Sequence[Array]) -> list[Array]:
    """`inputs`, with those that are too large to store replaced by a repetition of their first elements."""
    return [np.resize(run, array.shape) for run, array in zip(_runs(inputs), inputs, strict=True)]


def _runs(inputs: Sequence[Array]) -> list[Array]:
    lengths = _share(_INPUT_BYTES, inputs)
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


def store(signature: Signature, calls: Sequence[Call]) -> tuple[tuple[Case, ...], dict[str, Section]]:
    """The inputs of `calls` must be `storable`."""
    cases, sections = [], {}
    for number, call in enumerate(calls[:MOST_CASES]):
        for position, run in enumerate(_runs(call.inputs)):
            sections[f"{REFERENCE}{number}/input/{position}"] = Section.of(run.copy())
        answers, outputs = call.answers or [], []
        counts = _share(_OUTPUT_BYTES, [answer.values for answer in answers])
        for position, (answer, count) in enumerate(zip(answers, counts, strict=True)):
            sample = answer.values.reshape(-1)[sample_positions(answer.values.size, count)]
            sections[f"{REFERENCE}{number}/output/{position}"] = Section.of(sample)
            spec = TensorSpec(answer.name, str(short_name(sample.dtype)), answer.shape)
            outputs.append(Expected(spec, count, answer.tolerance))
        inputs = zip(signature.inputs, call.inputs, strict=True)
        specs = tuple(TensorSpec(spec.name, spec.dtype, array.shape) for spec, array in inputs)
        cases.append(Case(specs, None if call.answers is None else tuple(outputs)))
    return tuple(cases), sections


def stored_calls(artifact: Artifact) -> list[Call]:
    calls = []
    for number, case in enumerate(artifact.manifest.cases):
        inputs = [
            _repeated(artifact, f"{REFERENCE}{number}/input/{position}", spec)
            for position, spec in enumerate(case.inputs)
        ]
        answers = []
        for position, output in enumerate(case.outputs or ()):
            shape = _shape(output.spec)
            stored = shape if output.samples == math.prod(shape) else (output.samples,)
            values = artifact.tensor(f"{REFERENCE}{number}/output/{position}", output.spec.dtype, stored)
            answers.append(Answer(output.spec.name, shape, values, output.tolerance))
        calls.append(Call(inputs, None if case.outputs is None else answers))
    return calls


def _repeated(artifact: Artifact, name: str, spec: TensorSpec) -> Array:
    length = artifact.read(name, verify=False).size // NUMPY[spec.dtype].itemsize
    return np.resize(artifact.tensor(name, spec.dtype, (length,)), _shape(spec))


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    return tuple(map(int, spec.shape))

"""Give a file a program of its heavy ops, one by one, where a check of the whole model could pass a wrong kernel."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from anychip.artifact import Artifact, reference
from anychip.artifact.manifest import Entry
from anychip.artifact.reference import Answer, ReferenceCall
from anychip.compiler import assembly
from anychip.core.dtypes import Array
from anychip.core.program import Program
from anychip.core.records import replace
from anychip.core.sizes import evaluate
from anychip.core.tolerances import OP_TOLERANCES, is_wide
from anychip.errors import CompileError
from anychip.frontend.reference.workloads import Sizes, Workloads
from anychip.lowering.instrumentation.isolated_ops import IsolatedOps, isolate
from anychip.ops.grouped_linear import GROUPED_LINEAR
from anychip.quantization.simulation import SeededSimulation, SimulatedCall
from anychip.weights import seeded

_LARGEST_F16 = 60_000
_JUMPS = 1e-3  # the share of a user's op's elements that a rounding may decide
_MAX_WORK, _MAX_ELEMENTS = 4e9, 1 << 23  # of the largest call, and of one result in it


def are_needed(program: Program, calls: Sequence[ReferenceCall], seeded_calls: Sequence[ReferenceCall]) -> bool:
    """Whether the heavy ops have to be checked one by one. `calls` are the reference's."""
    answers = _usual_answers([*calls, *seeded_calls])
    if not answers or (program.takes_other_weights and not seeded_calls):
        return True
    if (
        f'"{GROUPED_LINEAR.name}"' in program.mlir
    ):  # seeded experts are so small that a model's outputs hardly show them
        return True
    return any(_tells_little(answer) or is_wide(answer.tolerance, program.precision) for answer in answers)


def _usual_answers(calls: Sequence[ReferenceCall]) -> list[Answer]:
    return [answer for call in calls if call.stored and not call.work for answer in call.answers or ()]


def checks_every_output(calls: Sequence[ReferenceCall]) -> bool:
    """Whether these calls of the whole model would show a grossly wrong op, whichever output it feeds."""
    answers = _usual_answers(calls)
    return bool(answers) and {x.name for x in answers} == {x.name for x in answers if not _tells_little(x)}


def _tells_little(answer: Answer) -> bool:
    """Whether an answer is void or mostly NaN.

    A seeded weight may be negative where the model takes its root, and the NaN then hides all that follows.
    """
    return answer.is_void or 2 * int(np.isnan(answer.values).sum()) > answer.values.size


def add_ops(artifact: Artifact, method: Entry, workloads: Workloads) -> tuple[Artifact, list[CompileError]]:
    """Add an entry of the heavy ops of `method`, if it has any. That has its reference, and no code yet.

    An op that cannot be simulated is left out, and its failure is returned.
    """
    program = artifact.program(method)
    known = workloads.named(workloads.typical()).keys()
    if (isolated := isolate(program, known)) is None:
        return artifact, []
    try:
        return _with_entry(artifact, method, isolated, _calls(isolated, workloads)), []
    except CompileError:
        failures = {}
    for number in isolated.ops:
        try:
            alone = isolate(program, known, {number})
            assert alone is not None
            _calls(alone, workloads)
        except CompileError as error:
            failures[number] = error
    if others := isolate(program, known, {*isolated.ops} - {*failures}):
        artifact = _with_entry(artifact, method, others, _calls(others, workloads))
    return artifact, list(failures.values())


def _calls(isolated: IsolatedOps, workloads: Workloads) -> list[ReferenceCall]:
    ops = isolated.program
    simulation, calls = SeededSimulation(ops, {}), []
    tolerance = max(OP_TOLERANCES[kind] for kind in ops.arithmetic)
    of_users = [position for position, spec in enumerate(ops.signature.outputs) if spec.name in isolated.of_users]
    for values, work in _sizes(isolated, workloads):
        shapes = [tuple(evaluate(size, values) for size in spec.shape) for spec in ops.signature.inputs]
        inputs = [seeded.operand(s.name, s.dtype, shape) for s, shape in zip(ops.signature.inputs, shapes, strict=True)]
        with torch.no_grad():
            (outputs,) = simulation.results([SimulatedCall(inputs)])
            rounded = simulation.results([SimulatedCall(inputs, narrow=1.0)], of_users)[0] if of_users else []
        answers = []
        for spec, value in zip(ops.signature.outputs, outputs, strict=True):
            overflows = spec.dtype == "f16" and np.abs(value).max() > _LARGEST_F16  # a very long product may
            answers.append(Answer(spec.name, value.shape, value, tolerance).sampled(0 if overflows else value.size))
        for position, value in zip(of_users, rounded, strict=True):
            answers[position] = _for_users_op(answers[position], value)
        calls.append(ReferenceCall(inputs, answers, work=work))
    return calls


def _for_users_op(exact: Answer, rounded: Array) -> Answer:
    """Its definition may round at every step, may jump, and may not be defined for seeded inputs."""
    if exact.is_void or not np.isfinite(exact.values).all():
        return exact.sampled(0)
    noise = exact.measure(rounded)
    answer = replace(exact, tolerance=max(exact.tolerance, 3 * noise.relative), outliers=_JUMPS)
    return answer if noise.within(min(answer.tolerance, 4 * exact.tolerance) / 2) else exact.sampled(0)


def _with_entry(artifact: Artifact, method: Entry, isolated: IsolatedOps, calls: Sequence[ReferenceCall]) -> Artifact:
    ops = isolated.program
    cases, sections = reference.store(ops.signature, calls, inputs=False)
    entry = Entry(f"{method.name}-ops", "ops", ops, of=method.name, cases=cases)
    artifact, _ = assembly.with_program(artifact, entry, {}, {})
    return artifact.with_entry(artifact.entries[entry.name], sections)


def _sizes(isolated: IsolatedOps, workloads: Workloads) -> Iterator[tuple[Sizes, int]]:
    """The sizes to check the ops at.

    A GPU has other kernels for few rows than for many. All but the first two have their work, as in a `Case`.
    """
    typical, minimum = workloads.typical(), workloads.min_size()
    small = [typical] + [minimum] * (minimum != typical and workloads.allows(minimum))
    yield from ((workloads.named(values), 0) for values in small)
    larger: list[tuple[Sizes, int]] = []
    for values in map(workloads.named, workloads.growing(batches=True)):
        work, elements = isolated.work(values)
        if work > _MAX_WORK or elements > _MAX_ELEMENTS or len(larger) == 8:
            break
        larger.append((values, work))
    yield from larger[-1:]

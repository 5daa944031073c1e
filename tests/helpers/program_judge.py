"""Compile random programs with the compile's check off, and compare them with eager PyTorch.

A compile has a fixed cost, so many programs share one. Where that fails as a whole, they are tried in parts.
"""

import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from cases.programs import CALLS, TOLERANCES, error
from torch import nn

import anychip
from anychip.artifact.manifest import Entry
from anychip.compiler import assembly
from anychip.frontend.capture import capture
from anychip.frontend.subject import Subject
from anychip.lowering import pipeline
from anychip.lowering.iree import driver
from anychip.targets import parse_targets
from helpers.harness import CPU, dynamic

_BATCH = 16
_LAVAPIPES_LIMIT = "ends a thread's loops"


@dataclass(frozen=True)
class Verdict:
    numbers: tuple[int, ...]  # several, if the programs failed together
    outcome: str  # "right", "refused" or "wrong". A crash is wrong
    reason: str = ""


class Batch(nn.Module):
    def __init__(self, programs):
        super().__init__()
        self.programs = programs
        for program in programs:
            for name, value in program.state.items():
                self.register_buffer(f"{program.name}_{name}", value.clone())
            for name, value in program.weights.items():
                self.register_parameter(f"{program.name}_{name}", nn.Parameter(value.clone()))

    def forward(self, *inputs):
        feed = iter(inputs)
        return [
            program.function(
                *(next(feed) for _ in program.inputs),
                *(getattr(self, f"{program.name}_{name}") for name in (*program.state, *program.weights)),
            )
            for program in self.programs
        ]


def batches(programs):
    """A batch has one float type, since that decides which passes a model gets."""
    alike = defaultdict(list)
    for program in programs:
        alike[program.dtype, any(program.dynamic_axes)].append(program)
    return [some[start : start + _BATCH] for some in alike.values() for start in range(0, len(some), _BATCH)]


def _unchecked(module, example, shapes, target):
    """The steps of `anychip.compile`, with neither a check nor a fallback."""
    captured = capture(Subject("random programs", module, example, {}, shapes))
    return assemble(pipeline.optimise(captured.program, pipeline.SHARED), captured.values, target)


def assemble(program, values, target):
    """An artifact with code for `target`, and no reference."""
    artifact, pack = assembly.with_program(
        assembly.empty("random programs"), Entry("forward", "method", program), values, {}
    )
    built = driver.compile_module(pipeline.lower(program, parse_targets(target)[0]))
    return assembly.with_code(artifact, "forward", [built], pack)


def _calls(programs, device):
    """For each program and call, the results and then the inputs. They are read only after the last call."""
    inputs = [[[calls[n].clone() for calls in program.inputs.values()] for program in programs] for n in range(CALLS)]
    flat = [tuple(x for some in call for x in some) for call in inputs]
    shapes = dynamic(*(axes for program in programs for axes in program.dynamic_axes))
    artifact = _unchecked(Batch(programs), flat[0], shapes, CPU if device == "cpu" else device)
    with anychip.load(artifact, device, check=False) as model:
        results = [model(*call) for call in flat]
    return [[[*results[n][k], *inputs[n][k]] for n in range(CALLS)] for k in range(len(programs))]


def _compared(program, calls):
    expected = zip(calls, program.run(program.dtype), program.run(torch.float64), strict=True)
    for number, call in enumerate(expected, 1):
        for name, ours, eager, exact in zip((*program.results, *program.inputs), *call, strict=True):
            if (ours.dtype, ours.shape) != (eager.dtype, eager.shape):
                fault = f"is {ours.dtype} {list(ours.shape)}, not {eager.dtype} {list(eager.shape)}"
            elif (found := error(ours, exact)) > TOLERANCES[program.dtype]:
                fault = f"is off by {found:.2g}"
            else:
                continue
            return Verdict((program.number,), "wrong", f"in call {number}, {name} {fault}")
    return Verdict((program.number,), "right")


def judge(programs, device):
    """A verdict for each program, or one for all if they cannot be compiled and called."""
    try:
        calls = _calls(programs, device)
    except Exception as failure:
        refused = isinstance(failure, anychip.CompileError | anychip.InputError) or _LAVAPIPES_LIMIT in str(failure)
        numbers = tuple(program.number for program in programs)
        return [Verdict(numbers, "refused" if refused else "wrong", f"{failure!r:.600}")]
    return list(map(_compared, programs, calls))


def _suspects(programs, reason):
    """The program whose line or input the error names, or else the first half."""
    owners = [program for program in programs for _ in program.inputs]
    named = [program for program in programs if f"{program.name}.py" in reason]
    named += [owners[int(position)] for position in re.findall(r"\binputs_(\d+)", reason)]
    return named[:1] or programs[: len(programs) // 2]


def settle(programs, attempt):
    """`attempt` is as `judge`. A batch that fails as a whole is split, until each failure has its program."""
    first, *others = attempt(programs)
    if len(first.numbers) == 1:
        return [first, *others]
    some = _suspects(programs, first.reason)
    rest = [program for program in programs if program not in some]
    verdicts = [*settle(some, attempt), *settle(rest, attempt)]
    return [first] if all(verdict.outcome == "right" for verdict in verdicts) else verdicts

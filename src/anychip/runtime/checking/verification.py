"""Check code on a device, against the answers that its file stores. A load does that once for each file and device."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from anychip.artifact import Artifact, reference
from anychip.artifact.manifest import Entry, Module
from anychip.artifact.reference import Answer, ReferenceCall, Turn
from anychip.core.records import replace
from anychip.core.tolerances import rounding_noise, tolerance_for
from anychip.errors import DeviceError, InputError, MismatchError
from anychip.runtime.checking import lora_check, step_check
from anychip.runtime.device import Device, DeviceLost
from anychip.runtime.executor import Executor, again_if_lost
from anychip.runtime.state_store import StateStore
from anychip.runtime.stepper import Stepper
from anychip.runtime.weight_store import SeededWeights, Weights, WeightStore
from anychip.support.checksums import checksum
from anychip.support.files import cache_folder
from anychip.support.progress import announce, log

Runner = TypeVar("Runner", Executor, Stepper)
STATUSES = (  # from the weakest
    "unchecked",
    "checked with other weights",
    "checked against the CPU",
    "checked against PyTorch's reference",
    "checked when compiled",
)
UNCHECKED, _OTHER_WEIGHTS, _AGAINST_CPU, _AGAINST_REFERENCE, _WHEN_COMPILED = STATUSES
_CHEAP_ELEMENTS = 500_000_000  # of weights, for which running the CPU module as well is a matter of seconds
_EMULATED_WORK = 1e8  # the most that a large call may take on a GPU that a CPU stands in for


def can_afford(device: Device, call: ReferenceCall) -> bool:
    return call.work <= _EMULATED_WORK or not device.emulated


def first_mismatch(runner: Executor | Stepper, artifact: Artifact, calls: Sequence[ReferenceCall]) -> str | None:
    """Words for the first of `calls` that `runner` gets wrong."""
    calls = [call for call in calls if call.answers is not None]
    calls = [call for call in calls if can_afford(runner.device, call)]
    if isinstance(runner, Stepper):
        return step_check.first_mismatch(runner, artifact, calls) or lora_check.first_mismatch(runner, artifact, calls)
    for call in calls * 2 if len(calls) == 1 else calls:  # code can be right only the first time
        try:
            found = call.mismatch(runner.trial(call))
        except InputError as error:
            found = f"it reports a fault where PyTorch has none ({error})"
        except DeviceError as error:
            if not call.work or isinstance(error, DeviceLost):
                raise
            continue  # the device refuses a call of that size, as it will the user's
        if found:
            shapes = ", ".join(str(list(array.shape)) for array in call.inputs)
            when = " after an earlier call" if call.continues else " on another state" if call.state else ""
            return f"{found}, for inputs of shape {shapes}{when}"
    runner.reset()
    return None


def check_calls(
    artifact: Artifact, entry: Entry, device: Device, module: Module, weights: Weights, calls: Sequence[ReferenceCall]
) -> str | None:
    """`first_mismatch`, on a runner of its own."""
    runner = (Stepper if entry.kind == "step" else Executor)(artifact, entry, device, module, weights, None)
    return first_mismatch(runner, artifact, calls)


def mismatch_in_turn(
    artifact: Artifact, device: Device, target: str, weights: Weights, turns: Sequence[Turn]
) -> str | None:
    """Words for the first of `turns` that the file's methods get wrong, when they run on one state store."""

    def start() -> dict[str, Executor]:
        with device.guard(target):
            state = StateStore(code := [(x, x.module(target)) for x in artifact.methods], device, weights, None)
        return {x.name: Executor(artifact, x, device, module, weights, None, state) for x, module in code}

    executors = again_if_lost(start)
    for number, (name, call) in enumerate(turns):
        try:
            found = call.mismatch(executors[name].trial(call))
        except InputError as error:
            found = f"it reports a fault where PyTorch has none ({error})"
        if found:
            return f"in {name}{f', called after {turns[number - 1].entry}' * call.continues}, {found}"
    return None


def wrong_op(artifact: Artifact, entry: Entry, device: Device, target: str) -> str | None:
    """Words for the first of the entry's isolated ops that is wrong, if it has those."""
    if (ops := artifact.derived(entry, "ops")) is None or target not in ops.targets:
        return None
    calls = reference.op_calls(artifact, ops)
    found = check_calls(artifact, ops, device, ops.module(target), SeededWeights(artifact), calls)
    return found and f"on seeded inputs, the {found.partition(', for inputs of shape')[0]}"


def started(
    artifact: Artifact,
    entry: Entry,
    device: Device,
    module: Module,
    parameters: WeightStore,
    start: Callable[[], Runner],
    check: bool,
    host: Callable[[], Device],
) -> tuple[Runner, str]:
    """The runner that `start` makes of `module`, and how it was checked. Raises `MismatchError`."""
    finish = begun(artifact, entry, device, module, parameters, check, host)
    return (runner := start()), finish(runner)


def begun(
    artifact: Artifact,
    entry: Entry,
    device: Device,
    module: Module,
    parameters: WeightStore,
    check: bool,
    host: Callable[[], Device],
) -> Callable[[Executor | Stepper], str]:
    """Makes the checks that come before the weights are loaded. The function makes the others, and gives the status.

    `host` finds the CPU, whose answers stand in for PyTorch's with other weights.
    """
    if not check:
        return lambda _: UNCHECKED
    method = artifact.method_of(entry)
    fingerprint = parameters.fingerprint(method)
    own_weights = fingerprint is not None and fingerprint == method.fingerprint
    if own_weights and device.description in module.checked_on:
        return lambda _: _WHEN_COMPILED
    checks = Checks(artifact, entry, device, module)

    def finish(status: str, calls: Callable[[], Sequence[ReferenceCall]], runner: Executor | Stepper) -> str:
        checks.once(fingerprint, lambda: first_mismatch(runner, artifact, calls()))
        return status

    if own_weights and checks.has_answers:
        checks.ops()
        return partial(finish, _AGAINST_REFERENCE, partial(reference.stored_calls, artifact, method, large=True))
    status = _OTHER_WEIGHTS if checks.with_other_weights() else UNCHECKED
    if (cpu := _stand_in(method, device, host())) is None or not (checks.has_answers or method.fingerprint is None):
        return lambda _: status
    return partial(finish, _AGAINST_CPU, partial(_cpu_calls, artifact, method, parameters, *cpu))


class Checks:
    """The checks of one module on one device.

    Those that need no weights of the user's come first, so that the device never holds two sets.
    """

    def __init__(self, artifact: Artifact, entry: Entry, device: Device, module: Module):
        self._artifact, self._entry, self._device, self._module = artifact, entry, device, module
        self._method = artifact.method_of(entry)
        self._compiled_here = device.description in module.checked_on
        self.has_answers = any(case.outputs is not None for case in self._method.cases)

    def once(self, weights: str | None, check: Callable[[], str | None]) -> None:
        artifact, device, target = self._artifact, self._device, self._module.target
        marker = checksum(repr([artifact.identity, weights, target, device.description, self._entry.name]).encode())
        with suppress(OSError):
            if (cache_folder("checked") / marker).exists():
                return
        with announce(f"Checking {target} on {device}"):
            mismatch = check()
        if mismatch:
            raise MismatchError(
                f"{artifact} gives wrong results on {device}: {mismatch}.\n"
                "Use another device, or update this one's driver. check=False (--no-check) runs it anyway."
            )
        with suppress(OSError):  # with a read-only home, the check runs on every load
            (cache_folder("checked") / marker).touch()

    def ops(self) -> bool:
        """Whether the file has isolated ops, which are then right."""
        ops = self._artifact.derived(self._method, "ops")
        if not ops or all(module.target != self._module.target for module in ops.modules):
            return False
        if not self._compiled_here:
            self.once("ops", partial(wrong_op, self._artifact, self._method, self._device, self._module.target))
        return True

    def with_other_weights(self) -> bool:
        """Whether the file lets the code be checked without the user's weights. Only an older file may not."""
        artifact, method = self._artifact, self._method
        checked = self.ops() or self._compiled_here
        if method.seeded_cases:
            if not (self._compiled_here and method.fingerprint is None):  # the compile had these very weights
                self.once(
                    "seeded",
                    lambda: self._check_calls(SeededWeights(artifact), reference.seeded_calls(artifact, method)),
                )
            return True
        if self.has_answers and artifact.has_weights and not self._compiled_here:
            calls = reference.stored_calls(artifact, method, large=True)
            self.once(method.fingerprint, lambda: self._check_calls(WeightStore(artifact), calls))
            return True
        if not checked and method.seeded_cases is not None:
            raise MismatchError(
                f"{artifact} cannot be checked on {self._device}: its model refused every input that was made up for"
                " that.\nCompile it with keep_example=True (--keep-example). check=False (--no-check) runs it anyway."
            )
        if not checked:
            log.info("%s has no reference for these weights. To add one, compile the model again.", artifact)
        return checked

    def _check_calls(self, weights: Weights, calls: Sequence[ReferenceCall]) -> str | None:
        return check_calls(self._artifact, self._entry, self._device, self._module, weights, calls)


def _stand_in(entry: Entry, device: Device, cpu: Device) -> tuple[Device, Module] | None:
    """The CPU and its code, if they can answer in PyTorch's place."""
    module, elements = cpu.best_module(entry), sum(each.size for each in entry.program.weights.values())
    return None if device == cpu or module is None or elements > _CHEAP_ELEMENTS else (cpu, module)


def _cpu_calls(
    artifact: Artifact, entry: Entry, parameters: WeightStore, cpu: Device, module: Module
) -> list[ReferenceCall]:
    """The reference's inputs, with the CPU's answers."""
    program, executor, calls = entry.program, Executor(artifact, entry, cpu, module, parameters, None), []
    for call in reference.stored_calls(artifact, entry):
        answers = []
        for position, value in enumerate(executor.trial(call)):
            tolerance = tolerance_for(value.dtype, program.precision) + rounding_noise(program.rounds) / 2
            tolerance = max(tolerance, call.answers[position].tolerance if call.answers else 0)
            # Both sides round, so they may be twice as far apart as either is from the exact result.
            answers.append(Answer(program.signature.result_names[position], value.shape, value, 2 * tolerance))
        calls.append(replace(call, answers=answers, adapted=None))
    return calls

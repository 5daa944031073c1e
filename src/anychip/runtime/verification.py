"""Replay the file's reference on a device that the compile did not check, once for each file and device."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from anychip.artifact import Artifact
from anychip.artifact.manifest import Module
from anychip.artifact.reference import Answer, Call, stored_calls
from anychip.errors import InputError, MismatchError
from anychip.files import cache_folder
from anychip.numerics import rounding_noise, tolerance_for
from anychip.progress import log, step
from anychip.runtime import devices, step_check
from anychip.runtime.executor import Executor
from anychip.runtime.parameters import Parameters
from anychip.runtime.stepper import Stepper
from anychip.weights.recipes import checksum

Runner = TypeVar("Runner", Executor, Stepper)
Check = Callable[[Sequence[Call]], str | None]  # gives words for the first mismatch
_CHEAP_ELEMENTS = 500_000_000  # of weights, for which running the CPU module as well is a matter of seconds


def first_mismatch(executor: Executor, calls: Sequence[Call]) -> str | None:
    for call in [*calls] * 2 if len(calls) == 1 else calls:  # code can be right only the first time
        try:
            found = call.mismatch(executor.trial(call.inputs))
        except InputError as error:
            found = f"it reports a fault where PyTorch has none ({error})"
        if found:
            return f"{found}, for inputs of shape {', '.join(str(list(array.shape)) for array in call.inputs)}"
    return None


def started(
    artifact: Artifact,
    device: devices.Device,
    module: Module,
    parameters: Parameters,
    start: Callable[[], Runner],
    check: bool,
) -> tuple[Runner, str]:
    """What `start` makes of `module`, and how that was checked. `parameters` are those of the file's `main`."""
    runner = start()
    if not check:
        return runner, "unchecked"
    if isinstance(runner, Stepper):
        replay = partial(step_check.first_mismatch, runner, artifact.manifest.program.signature)
    else:
        replay = partial(first_mismatch, runner)
    return runner, verify(artifact, device, module, parameters, replay)


def verify(artifact: Artifact, device: devices.Device, module: Module, parameters: Parameters, check: Check) -> str:
    """Returns how the device was checked, or "unchecked". Raises `MismatchError`."""
    manifest = artifact.manifest
    fingerprint = parameters.fingerprint()
    own_weights = fingerprint is not None and fingerprint == manifest.fingerprint
    if own_weights and device.description in module.checked_on:
        return "checked when compiled"
    verdict = "checked against PyTorch's reference" if own_weights else "checked against the CPU"
    key = [artifact.identity, fingerprint, module.target, device.description, module in manifest.modules]
    marker = checksum(repr(key).encode())
    with suppress(OSError):
        if (cache_folder("checked") / marker).exists():
            return verdict
    calls = stored_calls(artifact) if own_weights else cpu_calls(artifact, parameters, device)
    if not calls:
        log.info("%s is unchecked on %s: it has no reference for these weights", artifact, device)
        return "unchecked"
    with step(f"Checking {module.target} on {device}"):
        mismatch = check(calls)
    if mismatch:
        raise MismatchError(
            f"{artifact} gives wrong results on {device}: {mismatch}.\n"
            "Use another device, or update this one's driver. check=False (--no-check) runs it anyway."
        )
    with suppress(OSError):  # with a read-only home, the check runs on every load
        (cache_folder("checked") / marker).touch()
    return verdict


def cpu_calls(artifact: Artifact, parameters: Parameters, device: devices.Device) -> list[Call]:
    """The reference's inputs, answered by the file's CPU module. Empty if that cannot stand in for PyTorch."""
    program, cpu = artifact.manifest.program, devices.find("cpu")[0]
    assert isinstance(cpu, devices.Device)
    module = cpu.best_module(artifact)
    if device == cpu or module is None or sum(recipe.size for recipe in program.weights.values()) > _CHEAP_ELEMENTS:
        return []
    executor, calls = Executor(artifact, cpu, module, parameters, None), []
    for call in stored_calls(artifact):
        # Both sides round, so they may be twice as far apart as either is from the exact result.
        answers = [
            Answer(
                name,
                value.shape,
                value,
                2 * tolerance_for(value.dtype, program.precision) + rounding_noise(program.rounds),
            )
            for name, value in zip(program.signature.result_names, executor.trial(call.inputs), strict=True)
        ]
        calls.append(replace(call, answers=answers))
    return calls

"""Check that a file's methods share their state as the model's do, by calling them in turn."""

from collections.abc import Mapping

from anychip.artifact import Artifact
from anychip.artifact.reference import Turn
from anychip.artifact.storage import spilling
from anychip.compiler.targets import checked_weights
from anychip.core.dtypes import Array, is_float
from anychip.core.records import replace
from anychip.core.tolerances import rounding_noise
from anychip.errors import DeviceError, MismatchError
from anychip.frontend.reference.turns import TurnReference, in_turn
from anychip.quantization import QuantizedModel
from anychip.quantization.simulation import SeededSimulation, SimulatedCall, Simulation
from anychip.runtime.checking.verification import mismatch_in_turn
from anychip.support.progress import announce, log
from anychip.targets import devices


def check_turns(
    artifact: Artifact, expected: TurnReference, outcome: QuantizedModel, values: Mapping[str, Mapping[str, Array]]
) -> None:
    """Call the methods in turn on each device that has checked every method by itself.

    `values` has each method's sources.
    """
    turns = _quantized(expected, outcome, values) if outcome.cost else expected.turns
    for target in artifact.targets:
        modules = [method.module(target) for method in artifact.methods]
        for description, device in {each.description: each for each in devices.usable(modules[0].backend)}.items():
            if not all(description in module.checked_on for module in modules):
                continue
            try:
                with announce(f"Checking {target}'s methods in turn"), spilling.bounded(artifact.sections.values()):
                    mismatch = mismatch_in_turn(artifact, device, target, checked_weights(artifact), turns)
            except DeviceError as error:  # it may only be too small for all of them together
                log.warning("%s", error)
                continue
            if mismatch:
                raise MismatchError(
                    f"The code for {target} disagrees with PyTorch on {device}: {mismatch}.\nLeave that target out."
                )


def _quantized(
    expected: TurnReference, outcome: QuantizedModel, values: Mapping[str, Mapping[str, Array]]
) -> list[Turn]:
    """The same calls, with the quantized model's answers."""
    kind = Simulation if expected.has_weights else SeededSimulation
    simulations = {name: kind(each, {**values[name], **outcome.weights}) for name, each in outcome.programs.items()}
    noise = rounding_noise(element for program in outcome.programs.values() for element in program.rounds)

    def call(method: str, inputs: list[Array], state: list[Array]) -> list[Array]:
        return simulations[method].results([SimulatedCall(inputs, state=state)])[0]

    signatures, turns = {name: program.signature for name, program in outcome.programs.items()}, []
    for turn, results in zip(expected.turns, in_turn(expected.turns, signatures, expected.first, call), strict=True):
        answers = []
        for old, new in zip(turn.call.answers or (), results, strict=True):
            answer = replace(old, shape=new.shape, values=new, tolerance=old.tolerance + noise)
            answers.append(answer if is_float(new.dtype) and not old.is_void else answer.sampled(0))
        turns.append(Turn(turn.entry, replace(turn.call, answers=answers)))
    return turns

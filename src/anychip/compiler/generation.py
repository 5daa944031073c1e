"""Give a language model's file its second entry point: one step of generation, on the same weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from anychip.artifact import Artifact
from anychip.artifact.manifest import Generation, Module
from anychip.artifact.reference import Call
from anychip.compiler import assembly
from anychip.compiler.targets import Options, add_targets, calls_to_check, checked_weights, summary
from anychip.core.program import Program
from anychip.errors import CompileError
from anychip.runtime.devices import Device
from anychip.runtime.stepper import Stepper
from anychip.runtime.verification import first_mismatch
from anychip.support.progress import log, step
from anychip.targets import TARGETS, Target

if TYPE_CHECKING:
    from anychip.frontend.subject import Subject


def add_generation(
    artifact: Artifact, subject: "Subject", dtype: str | None, shared: Callable[..., Program], options: Options
) -> Artifact:
    """`shared` is the stage that the file's program went through. A model that cannot generate gets the reason."""
    from anychip.models import is_transformers

    if not is_transformers(subject.model):
        return assembly.without_step(artifact, "it is not a transformers model")
    from anychip.frontend.capture import capture
    from anychip.models.huggingface import decoder, preprocessing

    if reason := decoder.refusal(subject):
        return assembly.without_step(artifact, reason)
    main = artifact.manifest.program
    try:
        with step("Exporting a step of generation"):
            captured = capture(decoder.as_step(subject, dtype), dtype)
            decoder.check_sizes(captured.program.signature)
            program = shared(captured.program, dump=options.dump and options.dump / "step" / "shared")
        program = replace(program, precision=main.precision, rounds=main.rounds)
        if program.signature.state:
            raise CompileError(f"it changes {program.signature.state[0]}, which all sequences would share")
        for name, recipe in program.weights.items():
            if not program.is_constant(name) and main.weights.get(name) != recipe:
                raise CompileError(f"its steps would need a second copy of {name}")
        constants = {name: captured.values[name] for name, source in program.sources.items() if source.constant}
        bare, _ = assembly.begin(subject.name, program, constants, {})
        generation = Generation(bare.manifest, decoder.longest(subject), **preprocessing.for_generation(subject))
        whole = assembly.with_step(artifact, generation, bare)
        return add_step_targets(whole, [TARGETS[name] for name in artifact.targets], options)
    except Exception as failure:  # the model's own code may fail in any way, and its logits are still of use
        log.debug("The step failed", exc_info=True)
        if options.strict:
            raise CompileError(
                f"{subject.name} cannot generate: {summary(failure)}\nFor its logits alone, pass --no-generate."
            ) from failure
        log.warning("%s gives logits, but cannot generate: %s", subject.name, failure)
        return assembly.without_step(artifact, summary(failure).rstrip("."))


def add_step_targets(artifact: Artifact, targets: Sequence[Target], options: Options) -> Artifact:
    """The steps must give the logits of the file's reference."""

    def check(view: Artifact, device: Device, module: Module, calls: Sequence[Call]) -> str | None:
        return first_mismatch(Stepper(view, device, module, checked_weights(view), None), artifact.manifest, calls)

    assert artifact.manifest.generation is not None
    options = replace(options, dump=options.dump and options.dump / "step", check=check)
    view = artifact.step()
    built = add_targets(view, targets, None, calls_to_check(artifact), options)
    return assembly.with_step(artifact, artifact.manifest.generation, built)

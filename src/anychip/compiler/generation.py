"""Give a language model's file the entry that takes one step of generation, on the same weights."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from anychip.artifact import Artifact
from anychip.artifact.manifest import GENERATION_STEP, Entry, GenerationSettings
from anychip.compiler import assembly
from anychip.compiler.options import Options
from anychip.compiler.targets import add_targets, calls_to_check, summary
from anychip.core.methods import FORWARD, failed_method
from anychip.core.program import Program
from anychip.core.records import replace
from anychip.errors import CompileError, MismatchError
from anychip.support.progress import announce, log
from anychip.targets import TARGETS

if TYPE_CHECKING:
    from anychip.compiler.lora import RoomMaker
    from anychip.frontend.subject import Subject

_NO_ENCODER = "its encoder does not compile alone, apart from its decoder. To see why, compile it with --strict"


def with_encoders(subjects: list["Subject"], strict: bool) -> list["Subject"]:
    """The methods to compile, with one that makes embeddings for the step if the model needs that."""
    from anychip.models.huggingface import is_transformers

    if not is_transformers(subjects[0].model):
        return subjects
    from anychip.models.huggingface import encoders, vision

    return vision.with_tower(encoders.with_encoder(subjects), strict)


def encoders_optional(
    create: Callable[[list["Subject"]], Artifact], subjects: list["Subject"], strict: bool
) -> Artifact:
    """What `create` makes of the subjects. If the method from `with_encoders` fails, the file goes without it."""
    from anychip.models.huggingface import is_transformers

    try:
        return _images_optional(create, subjects, strict)
    except (CompileError, MismatchError) as failure:
        if strict or not is_transformers(subjects[0].model):
            raise
        from anychip.models.huggingface import encoders

        if failed_method(failure) != encoders.METHOD:
            raise
        log.debug("The encoder failed", exc_info=True)
    artifact = create([each for each in subjects if each.method != encoders.METHOD])
    log.warning("%s gives logits, but cannot generate: %s.", subjects[0].name, _NO_ENCODER)
    return artifact.with_manifest(cannot_generate=_NO_ENCODER)


def _images_optional(
    create: Callable[[list["Subject"]], Artifact], subjects: list["Subject"], strict: bool
) -> Artifact:
    try:
        return create(subjects)
    except (CompileError, MismatchError) as failure:
        if strict or not hasattr(type(subjects[0].model), "anychip_vision"):
            raise
        from anychip.models.huggingface import vision, vision_towers

        if not (sight := vision.of(subjects[0])).settings or failed_method(failure) not in (vision_towers.METHOD, None):
            raise
        sight.settings, sight.refusal = None, f"its vision tower does not compile. {summary(failure).rstrip('.')}"
    artifact = create([each for each in subjects if each.method != vision_towers.METHOD])
    sight.refuse(subjects[0].name, sight.refusal, False)
    return artifact


def add_generation(
    artifact: Artifact, subject: "Subject", shared: Callable[..., Program], options: Options,
    adapters: "RoomMaker | None" = None,
) -> Artifact:  # fmt: skip
    """Add the generation step.

    `shared` is the stage that `subject` went through. A model that cannot generate gets the reason.
    """
    from anychip.models.huggingface import is_transformers

    if not options.generate:
        return artifact.with_manifest(cannot_generate="it was compiled with --no-generate")
    if subject.method != FORWARD:
        return artifact.with_manifest(cannot_generate="it was compiled without forward")
    if not is_transformers(subject.model):
        return artifact.with_manifest(cannot_generate="it is not a transformers model")
    from anychip.frontend.capture import capture
    from anychip.models.huggingface import causal_lm, encoders, preprocessing, vision, vision_towers

    if reason := causal_lm.refusal(subject):
        return artifact.with_manifest(cannot_generate=reason)
    main, dtype = artifact.forward().program, options.stored_dtype
    encoder, sight = artifact.entries.get(encoders.METHOD), vision.of(subject)
    if encoder is None and encoders.is_needed(subject):
        return artifact.with_manifest(cannot_generate=_NO_ENCODER)
    tower = artifact.entries[vision_towers.METHOD] if sight.settings else None
    try:
        with announce("Exporting a step of generation"):
            encoding = encoders.encoding(subject, encoder.signature) if encoder else None
            step, groups = causal_lm.as_step(subject, dtype, encoding, sight.inputs(tower.signature) if tower else None)
            captured = capture(step, dtype)
            causal_lm.check_sizes(captured.program.signature, causal_lm.max_model_len(subject))
            program = shared(captured.program, dump=options.dump and options.dump / "step" / "shared")
        program = replace(program, precision=main.precision, rounds=main.rounds)
        if state := [*program.signature.state, *(name for name in program.sources if name in artifact.state)]:
            raise CompileError(f"calls change {state[0]}, which all sequences would share")
        for name, derivation in program.weights.items():
            if not program.is_constant(name) and main.weights.get(name) != derivation:
                raise CompileError(f"its steps would need a second copy of {name}")
        constants = {name: captured.values[name] for name, source in program.sources.items() if source.constant}
        whole, program, room = adapters.add_to(artifact, program) if adapters else (artifact, program, None)
        entry = Entry(GENERATION_STEP, "step", program, of=FORWARD)
        whole, _ = assembly.with_program(whole, entry, constants, {})
        settings = GenerationSettings(causal_lm.max_model_len(subject), **preprocessing.for_generation(subject))
        whole = whole.with_manifest(
            generation=replace(settings, groups=groups, encoder=encoder.name if encoder else None, lora=room)
        )
        targets, dump = [TARGETS[name] for name in artifact.targets], options.dump and options.dump / "step"
        whole = add_targets(whole, entry.name, targets, None, calls_to_check(whole, entry), replace(options, dump=dump))
    except Exception as failure:  # the model's own code may fail in any way, and its logits are still of use
        log.debug("The step failed", exc_info=True)
        if tower and not options.strict:
            sight.settings, sight.refusal = None, f"a step with images fails ({summary(failure)})"
            if (whole := add_generation(artifact, subject, shared, options, adapters)).manifest.generation:
                sight.refuse(subject.name, sight.refusal, False)
            return whole
        if options.strict:
            raise CompileError(
                f"{subject.name} cannot generate: {summary(failure)}\nFor its logits alone, pass --no-generate."
            ) from failure
        if not adapters:  # with those it is an error
            log.warning("%s gives logits, but cannot generate: %s", subject.name, failure)
        return artifact.with_manifest(cannot_generate=summary(failure).rstrip("."))
    if not (tower or sight.refusal):
        return whole
    from anychip.compiler.images import add_images

    return add_images(whole, subject, step, options.strict)

"""The order of a compile's steps, and what is tried when they fail. Adding a target needs no PyTorch."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from anychip.artifact import Artifact
from anychip.artifact.manifest import FORWARD, Entry
from anychip.compiler import assembly
from anychip.compiler.generation import add_generation
from anychip.compiler.targets import Options, add_targets, calls_to_check, summary
from anychip.core.program import Program
from anychip.core.records import replace
from anychip.errors import CompileError, MismatchError, RefusalError, WeightsError
from anychip.lowering.ir.rewriter import Pass
from anychip.lowering.pipeline import LAYERS, PLAIN, SHARED, optimise
from anychip.runtime.parameters import Parameters
from anychip.support.progress import log, step
from anychip.targets import Target, parse_targets
from anychip.weights.schemes import Quantization

if TYPE_CHECKING:
    from anychip.frontend.subject import Subject


def create(
    subject: "Subject",
    dtype: str | None,
    names: Sequence[str],
    options: Options,
    recipe: Quantization | None,
    calibration: Any,
    generate: bool,
    keep_example: bool,
) -> Artifact:
    from anychip.compiler.checks import Checks
    from anychip.compiler.preprocessing import add_preprocessing
    from anychip.frontend.capture import capture
    from anychip.models.huggingface import provenance
    from anychip.quantization import Outcome, Quantizer

    dump, stored_dtype = options.dump, "f32" if dtype == "tf32" else dtype
    with step("Exporting"):
        captured = capture(subject, stored_dtype)
        if dtype == "tf32" and captured.program.precision == "f32":
            captured = replace(captured, program=replace(captured.program, precision=dtype))
    with step("Running PyTorch for the reference"):
        checks = Checks(subject, captured, stored_dtype, keep_example)
    exported, calls = checks.exported, checks.calls
    quantizer = Quantizer(recipe, calibration, subject, exported, captured.values) if recipe or subject.packed else None
    kinds, frozen = (quantizer.kinds, quantizer.frozen) if quantizer else (None, frozenset())

    def finish(program: Program, passes: Sequence[Pass]) -> Artifact:
        checks.check_passes(program, bool(quantizer))
        outcome = Outcome(program, calls, {}, None)
        if quantizer:
            with step("Quantizing"):
                outcome = quantizer.apply(program, calls, dump and dump / "quantized", options.strict)
        program = outcome.program
        artifact, pack = assembly.with_program(
            assembly.empty(subject.name), Entry(FORWARD, "method", program), captured.values, outcome.weights
        )
        seeded = checks.seeded_calls(program, outcome.cost is not None)
        artifact = assembly.with_reference(artifact, FORWARD, outcome.calls, seeded)
        artifact = checks.with_ops(artifact, FORWARD, outcome.calls, seeded, options.strict)
        artifact = artifact.with_manifest(quantization=outcome.cost)
        artifact = add_preprocessing(artifact, subject, options.strict)
        artifact = artifact.with_metadata(provenance=provenance.of(subject, program))
        targets = parse_targets(names, *program.arithmetic)
        artifact = add_targets(artifact, FORWARD, targets, pack, outcome.calls if pack else seeded, options)
        checks.check_type(artifact.entries[FORWARD])
        artifact = assembly.with_reference(
            artifact, FORWARD, outcome.calls, seeded
        )  # the check may have measured their noise
        if not generate:
            return artifact.with_manifest(cannot_generate="it was compiled with --no-generate")
        shared = partial(optimise, passes=[*passes, *outcome.passes], kinds=kinds, frozen=frozen)
        return add_generation(artifact, subject, stored_dtype, shared, options)

    optimised, passes = None, (*options.extensions.passes, *SHARED)
    try:
        with step("Optimising"):
            optimised = optimise(exported, passes, dump and dump / "shared", kinds, frozen)
        return finish(optimised, passes)
    except RefusalError:
        raise
    except (CompileError, MismatchError, WeightsError) as failure:
        if options.strict:
            raise
        fewest = PLAIN + LAYERS * bool(quantizer)
        plain = optimise(exported, fewest, dump and dump / "shared-plain", kinds, frozen)
        if plain == optimised:
            raise
        log.warning("%s\nTrying again without the passes that fuse ops.", summary(failure))
        note = f"built without the passes that fuse ops. {summary(failure)}"
    artifact = finish(plain, fewest)
    for module in artifact.main.modules:
        artifact = assembly.with_module(artifact, FORWARD, module.noted(note))
    return artifact


def extend(old: Artifact, targets: Sequence[Target], options: Options) -> Artifact:
    old.verify()  # damage must not be copied into a new file
    parameters = Parameters(old, verify=False) if old.has_weights else None
    new, targets = old, list(dict.fromkeys(targets))
    for name, entry in old.entries.items():
        if entry.kind != "ops":  # those are built with their method
            pack = partial(parameters.get, entry) if parameters and entry.kind == "method" else None
            dump = options.dump and options.dump / (
                "" if entry is old.main else "step" if entry.kind == "step" else name
            )
            new = add_targets(new, name, targets, pack, calls_to_check(old, entry), replace(options, dump=dump))
    return new

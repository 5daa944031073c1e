"""The order of a compile's steps, and what is tried when they fail. Adding a target needs no PyTorch."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.compiler import assembly
from anychip.compiler.generation import add_generation
from anychip.compiler.options import Options
from anychip.compiler.shared_stage import Programs, SharedStage, dump_folder
from anychip.compiler.targets import add_targets, calls_to_check, packed_layouts, summary
from anychip.core.methods import FORWARD, failed_method, in_method
from anychip.core.records import replace
from anychip.core.target import Target
from anychip.errors import CompileError, MismatchError, RefusalError, WeightsError
from anychip.lowering.ir.rewriter import Pass
from anychip.lowering.pipeline import LAYERS, PLAIN, SHARED, SHARED_FOR_ADAPTERS
from anychip.runtime.weight_store import WeightStore
from anychip.support.progress import announce, log
from anychip.targets import parse_targets

if TYPE_CHECKING:
    from anychip.frontend.subject import Subject
    from anychip.quantization import QuantizedModel


def create(subjects: Sequence["Subject"], options: Options, keep_example: bool) -> Artifact:
    """A method that fails is tried again without the passes that fuse ops. The others keep those."""
    compilation = _Compilation(subjects, options, keep_example)
    usual = SHARED_FOR_ADAPTERS if options.max_lora_rank else SHARED
    passes: dict[str, Sequence[Pass]] = {each.method: (*options.extensions.passes, *usual) for each in subjects}
    notes, programs = dict[str, str](), None
    while True:
        try:
            if programs is None:
                with announce("Optimising"):
                    programs = compilation.shared.of_methods(passes, options.dump, "shared")
            artifact = compilation.finish(programs, passes)
            break
        except RefusalError:
            raise
        except (CompileError, MismatchError, WeightsError) as failure:
            due = [name for name in passes if failed_method(failure) in (name, None) and name not in notes]
            if options.strict or not due:
                raise
            passes |= dict.fromkeys(due, PLAIN + LAYERS * bool(compilation.quantizer or options.max_lora_rank))
            tried, programs = programs, compilation.shared.of_methods(passes, options.dump, "shared-plain")
            if programs == tried:
                raise
            log.warning("%s\nTrying again without the passes that fuse ops.", summary(failure))
            notes |= dict.fromkeys(due, f"built without the passes that fuse ops. {summary(failure)}")
    for name, note in notes.items():
        for module in artifact.entries[name].modules:
            artifact = assembly.with_module(artifact, name, module.noted(note))
    return artifact


class _Compilation:
    """One compile in progress.

    Making one takes the steps that no fallback repeats: the export, and PyTorch's answers.
    """

    def __init__(self, subjects: Sequence["Subject"], options: Options, keep_example: bool):
        from anychip.compiler.checking.checks import Checks
        from anychip.frontend.capture import capture_methods
        from anychip.frontend.reference.turns import TurnReference
        from anychip.quantization import Quantizer

        self._subject, self._options, dtype = subjects[0], options, options.stored_dtype
        with announce("Exporting"):
            captures = dict(zip((each.method for each in subjects), capture_methods(subjects, dtype), strict=True))
        for name, captured in captures.items():
            if options.dtype == "tf32" and captured.program.precision == "f32":
                captures[name] = replace(captured, program=replace(captured.program, precision="tf32"))
        self._captured = captures[self._subject.method] if options.max_lora_rank else None
        self._values, self._checks, self._turns = {name: each.values for name, each in captures.items()}, {}, None
        with announce("Running PyTorch for the reference"):
            for subject in subjects:
                with in_method(subject.method):
                    self._checks[subject.method] = Checks(subject, captures[subject.method], dtype, keep_example)
            if len(captures) > 1 and any(each.program.signature.state for each in captures.values()):
                self._turns = TurnReference(captures, {name: each.reference for name, each in self._checks.items()})
                for name, checks in self._checks.items():
                    checks.add_call_from(self._turns.states(name))
        exported = {name: each.exported for name, each in self._checks.items()}
        self.quantizer = None
        if options.quantize or self._subject.packed:
            self.quantizer = Quantizer(options.quantize, options.calibration, subjects, exported, self._values)
        kinds, frozen = (self.quantizer.kinds, self.quantizer.frozen) if self.quantizer else ({}, frozenset[str]())
        self.shared = SharedStage(exported, self._values, kinds, frozen)

    def finish(self, programs: Programs, passes: Mapping[str, Sequence[Pass]]) -> Artifact:
        """Quantize, build and check what the shared stage made with `passes`."""
        from anychip.compiler.checking.turns import check_turns
        from anychip.quantization import QuantizedModel

        options, subject = self._options, self._subject
        for name, checks in self._checks.items():
            with in_method(name):
                checks.check_passes(programs[name], bool(self.quantizer))
        outcome = QuantizedModel(programs, {name: checks.calls for name, checks in self._checks.items()})
        if self.quantizer:
            with announce("Quantizing"):
                dumps = {
                    name: (folder := dump_folder(options.dump, name)) and folder / "quantized" for name in programs
                }
                outcome = self.quantizer.apply(programs, outcome.calls, dumps, options.strict)
        targets = parse_targets(
            options.targets, *(kind for each in outcome.programs.values() for kind in each.arithmetic)
        )
        artifact = assembly.empty(subject.name).with_manifest(quantization=outcome.cost)
        for name in programs:
            with in_method(name):
                artifact = self._with_method(artifact, name, outcome, targets)
        artifact = _in_one_layout(artifact, targets, options)
        if self._turns:
            check_turns(artifact, self._turns, outcome, self._values)
        shared = partial(self.shared.optimise, passes=[*passes[subject.method], *outcome.passes])
        if not (options.max_lora_rank and self._captured):
            return add_generation(artifact, subject, shared, options)
        from anychip.compiler.lora import RoomMaker

        maker = RoomMaker(options.max_lora_rank, self._captured, programs[subject.method], outcome.weights)
        artifact = add_generation(artifact, subject, shared, options, maker)
        if reason := artifact.manifest.cannot_generate:
            raise RefusalError(
                f"{subject.name} cannot generate with LoRA adapters: {reason}.\nLeave out max_lora_rank."
            )
        return artifact

    def _with_method(
        self, artifact: Artifact, name: str, outcome: "QuantizedModel", targets: Sequence[Target]
    ) -> Artifact:
        from anychip.compiler.preprocessing import add_preprocessing
        from anychip.models.huggingface import provenance

        program, calls, checks, options = outcome.programs[name], outcome.calls[name], self._checks[name], self._options
        entry = Entry(name, "method", program)
        artifact, pack = assembly.with_program(artifact, entry, self._values[name], outcome.weights)
        seeded = checks.seeded_calls(program, name in outcome.quantized)
        artifact = assembly.with_reference(artifact, name, calls, seeded)
        artifact = checks.with_ops(artifact, name, calls, seeded, options.strict)
        if name == FORWARD:
            artifact = add_preprocessing(artifact, self._subject, options.strict, options.task)
        if name == self._subject.method:
            artifact = artifact.with_metadata(provenance=provenance.of(self._subject, *outcome.programs.values()))
        artifact = add_targets(artifact, name, targets, pack, calls if pack else seeded, _for_entry(options, entry))
        checks.check_type(artifact.entries[name])
        return assembly.with_reference(artifact, name, calls, seeded)  # the check may have measured their noise


def extend(old: Artifact, targets: Sequence[Target], options: Options) -> Artifact:
    old.verify()  # damage must not be copied into a new file
    new, targets = old, list(dict.fromkeys(targets))
    for entry in old.entries.values():
        if entry.kind in ("method", "step"):  # the others are built with these
            new = _built_again(new, entry, targets, options)
    return _in_one_layout(new, targets, options)


def _built_again(artifact: Artifact, entry: Entry, targets: Sequence[Target], options: Options) -> Artifact:
    packs = artifact.has_weights and entry.kind == "method"
    pack = partial(WeightStore(artifact, verify=False).get, entry) if packs else None
    with in_method(artifact.method_of(entry).name):
        return add_targets(
            artifact, entry.name, targets, pack, calls_to_check(artifact, entry), _for_entry(options, entry)
        )


def _in_one_layout(artifact: Artifact, targets: Sequence[Target], options: Options) -> Artifact:
    """A method that only looks up rows of a table is built again if a later method's kernel reads that in panels."""
    for entry in artifact.methods[:-1]:
        due = []
        for target in targets:
            module = entry.module(target.name)
            row_major = {each.weight for each in module.bindings} - {
                x.weight for x in module.bindings if x.layout.panel
            }
            if not module.plain and row_major.intersection(packed_layouts(artifact, entry, target)):
                due.append(target)
        if due and "aten.embedding" in artifact.program(entry).mlir:
            artifact = _built_again(artifact, entry, due, options)
    return artifact


def _for_entry(options: Options, entry: Entry) -> Options:
    return replace(options, dump=dump_folder(options.dump, "step" if entry.kind == "step" else entry.name))

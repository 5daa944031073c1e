"""Keep a file's tuning and its users' kernels through a rebuild."""

import zlib
from collections.abc import Iterator, Sequence

from anychip import kernels
from anychip.artifact import Artifact
from anychip.artifact.manifest import Module
from anychip.artifact.selection import selected
from anychip.artifact.storage.sections import Section
from anychip.compiler import stages
from anychip.compiler.options import Options
from anychip.core.records import replace
from anychip.core.target import Target
from anychip.errors import RefusalError
from anychip.kernels import sites
from anychip.kernels.tuning_table import USUAL, TuningRecord, TuningTable
from anychip.lowering.custom.customization import SECTION, Customization
from anychip.lowering.custom.user_kernels import UserKernels
from anychip.support import codec
from anychip.targets import TARGETS


def recorded(artifact: Artifact, options: Options, others: Sequence[TuningRecord] = ()) -> Artifact:
    """`artifact` with those of the tuning and the kernels in `options` that its code uses, and with `others`."""
    used = [record for record in options.tuning.records if _is_used(record, artifact)]
    tuning = (*others, *(replace(record, measured={}) for record in used))
    symbols = {site.symbol for module in _modules(artifact) for site in module.sites}
    compiled = {key: each for key, each in options.extensions.operators.compiled.items() if each.name in symbols}
    sections = {name: section for name, section in artifact.sections.items() if name != SECTION}
    if tuning or compiled:
        sections[SECTION] = Section.of(zlib.compress(codec.encode(Customization(tuning, compiled))))
    return replace(artifact, sections=sections)


def extend(old: Artifact, targets: Sequence[Target], options: Options) -> Artifact:
    """`stages.extend`, with what `old` has kept beneath what `options` gives. Refuses to lose any of it."""
    kept, names = Customization.of(old), [target.name for target in targets]
    earlier, given = kept.table(targets).records, options.tuning.records
    current = [record for record in given if any(map(record.is_current, targets))]
    tuning = TuningTable([*given, *earlier, *current])  # an outdated record is warned about, but displaces nothing
    operators = UserKernels(options.extensions.operators.given, dict(kept.kernels))
    options = replace(options, tuning=tuning, extensions=replace(options.extensions, operators=operators))
    new = stages.extend(old, targets, options)
    retuned = {record.target for record in current}
    for record in earlier:
        if record.config != USUAL and record.target not in retuned and not _is_used(record, new):
            raise RefusalError(
                f"The new code for {record.target} would lose the tuned configuration {record.config!r} of a"
                f" {record.encoded_site.get('op')} site.\nTune the file again, and compile it with --tuning."
            )
    for target, op, _ in sorted(_user_sites(old) - _user_sites(new)):
        if op not in operators.given:
            raise RefusalError(
                f"The new code for {target} would lose the kernel for {op}.\nCompile the file with its --extension."
            )
    others = [record for record in kept.tuning if record.target not in names]
    options = replace(options, tuning=TuningTable(record for record in tuning.records if record.target in names))
    return replace(recorded(new, options, others), origin=old.origin)


def _modules(artifact: Artifact) -> Iterator[Module]:
    return (module for entry in selected(artifact) for module in entry.modules)


def _user_sites(artifact: Artifact) -> set[tuple[str, str, str]]:
    """The target, the op and the PyTorch module wherever a user's kernel runs. Only their ops have a namespace."""
    found = ((module.target, site) for module in _modules(artifact) for site in module.sites)
    return {(target, site.op, site.module) for target, site in found if site.kernel and "::" in site.op}


def _is_used(record: TuningRecord, artifact: Artifact) -> bool:
    target = TARGETS.get(record.target)
    if target is None or not record.is_current(target):
        return False
    modules = [module for module in _modules(artifact) if module.target == record.target]
    taken = (sites.decode(each.site) for module in modules for each in module.kernel_sites)
    alike = [site for site in taken if site and sites.unbanded(site) == sites.unbanded(record.site)]
    return any(record.config in (USUAL, *kernels.candidates(site, target)) for site in alike)

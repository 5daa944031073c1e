"""Keep a file's tuning and its users' kernels through a rebuild."""

import json
import zlib
from collections.abc import Iterator, Sequence

from anychip import kernels
from anychip.artifact import Artifact
from anychip.artifact.manifest import Module
from anychip.artifact.sections import Section
from anychip.compiler import stages
from anychip.compiler.targets import Options
from anychip.core.records import replace
from anychip.errors import RefusalError
from anychip.kernels import sites
from anychip.kernels.table import USUAL, Entry, Table, source_hash
from anychip.lowering.customization import SECTION, Choice, Customization
from anychip.lowering.user_kernels import UserKernels
from anychip.support import codec
from anychip.targets import TARGETS, Target


def recorded(artifact: Artifact, options: Options, others: Sequence[Choice] = ()) -> Artifact:
    """`artifact` with those of the tuning and the kernels in `options` that its code uses, and with `others`."""
    used = [entry for entry in options.tuning.entries if _is_used(entry, artifact)]
    tuning = (*others, *(Choice(x.chip, x.site, x.config, tuple(x.reach or ())) for x in used))
    symbols = {site.symbol for module in _modules(artifact) for site in module.sites}
    compiled = {key: each for key, each in options.extensions.operators.compiled.items() if each.name in symbols}
    sections = {name: section for name, section in artifact.sections.items() if name != SECTION}
    if tuning or compiled:
        sections[SECTION] = Section.of(zlib.compress(codec.encode(Customization(tuning, compiled))))
    return replace(artifact, sections=sections)


def extend(old: Artifact, targets: Sequence[Target], options: Options) -> Artifact:
    """`stages.extend`, with what `old` has kept beneath what `options` gives. Refuses to lose any of it."""
    kept, names = Customization.of(old), [target.name for target in targets]
    earlier, retuned = kept.table(names).entries, {entry.chip for entry in options.tuning.entries}
    operators = UserKernels(options.extensions.operators.given, dict(kept.kernels))
    tuning = Table([*earlier, *(entry for entry in options.tuning.entries if entry.chip in names)])
    options = replace(options, tuning=tuning, extensions=replace(options.extensions, operators=operators))
    new = stages.extend(old, targets, options)
    for entry in earlier:
        if entry.config != USUAL and entry.chip not in retuned and not _is_used(entry, new):
            raise RefusalError(
                f"The new code for {entry.chip} would lose the tuned configuration {entry.config!r} of a"
                f" {entry.site.get('op')} site.\nTune the file again, and compile it with --tuning."
            )
    for target, op, _ in sorted(_user_sites(old) - _user_sites(new)):
        if op not in operators.given:
            raise RefusalError(
                f"The new code for {target} would lose the kernel for {op}.\nCompile the file with its --extension."
            )
    others = [choice for choice in kept.tuning if choice.chip not in names]
    return replace(recorded(new, options, others), origin=old.origin)


def _modules(artifact: Artifact) -> Iterator[Module]:
    return (module for entry in artifact.entries.values() if entry.kind != "ops" for module in entry.modules)


def _user_sites(artifact: Artifact) -> set[tuple[str, str, str]]:
    """The target, the op and the PyTorch module wherever a user's kernel runs. Only their ops have a namespace."""
    found = ((module.target, site) for module in _modules(artifact) for site in module.sites)
    return {(target, site.op, site.module) for target, site in found if site.kernel and "::" in site.op}


def _is_used(entry: Entry, artifact: Artifact) -> bool:
    target = TARGETS.get(entry.chip)
    if target is None or entry.source != source_hash(target):
        return False
    modules = [module for module in _modules(artifact) if module.target == entry.chip]
    taken = (site for module in modules for site, _ in json.loads(module.kernel_sites))
    alike = [site for site in taken if site | {"band": None} == entry.site | {"band": None}]
    return any(entry.config in (USUAL, *kernels.candidates(sites.decode(site), target)) for site in alike)

"""Take the paths of the machine that built it out of an artifact."""

import re
import zlib

from anychip.artifact import Artifact
from anychip.artifact.artifact import PROGRAM
from anychip.artifact.manifest import Entry, Manifest, Module, Probe
from anychip.artifact.storage.sections import Section
from anychip.core.records import replace
from anychip.support.paths import source_name, without_folders

# The folder of a source line, as earlier releases wrote it in a message and in a program.
_IN_MESSAGE = re.compile(r"(?<= \()/[^\n:]*/(?=[^/\n]+:\d+\))")
_IN_PROGRAM = re.compile(r'(?<=")/[^"\n]*/(?=[^/"\n]+":\d+:\d+)')


def anonymized(artifact: Artifact) -> Artifact:
    """The same artifact, in which no program or message names a folder."""
    sections = dict(artifact.sections)
    for name in (name for name in artifact.sections if name.endswith(PROGRAM)):
        text, count = _IN_PROGRAM.subn("", artifact.text(name))
        if count:
            sections[name] = Section.of(zlib.compress(text.encode()))
    return replace(artifact, manifest=_manifest(artifact.manifest), sections=sections)


def _manifest(manifest: Manifest) -> Manifest:
    return replace(
        manifest,
        name=without_folders(manifest.name),
        entries={name: _entry(entry) for name, entry in manifest.entries.items()},
        cannot_generate=_message(manifest.cannot_generate),
    )


def _entry(entry: Entry) -> Entry:
    signature = replace(entry.signature, faults=tuple(map(_message, entry.signature.faults)))
    program = replace(entry.program, signature=signature)
    entry = replace(entry, unbuilt={target: _message(reason) for target, reason in entry.unbuilt.items()})
    return replace(
        entry, program=program, modules=tuple(map(_module, entry.modules)), probes=tuple(map(_probe, entry.probes))
    )


def _probe(probe: Probe) -> Probe:
    origin = probe.origin
    return replace(probe, origin=replace(origin, file=source_name(origin.file))) if origin.file[:1] == "/" else probe


def _module(module: Module) -> Module:
    return replace(module, notes=tuple(map(_message, module.notes)))


def _message(text: str) -> str:
    return without_folders(_IN_MESSAGE.sub("", text))

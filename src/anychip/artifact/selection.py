"""Select the entries that a tool works on, given the user's `entry=` (`--entry`)."""

from anychip.artifact.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.core.methods import FORWARD
from anychip.errors import InputError


def selected(artifact: Artifact, name: str | None = None) -> list[Entry]:
    """The entry of that name, or else every method and the generation step. The other kinds only check those."""
    entries = [entry for entry in artifact.entries.values() if entry.kind in ("method", "step")]
    if found := [entry for entry in entries if name in (None, entry.name)]:
        return found
    raise InputError(f"{artifact} has no entry {name!r:.60}. It has {', '.join(entry.name for entry in entries)}.")


def method(artifact: Artifact, name: str | None = None) -> Entry:
    """The one method that takes the user's inputs: that of `name`, or else `forward`, or else the only one."""
    methods = [entry for entry in selected(artifact, name) if entry.kind == "method"]
    if not methods:
        raise InputError(f"{name} takes no inputs of yours. `anychip generate` runs it on a prompt.")
    if len(methods) > 1 and FORWARD not in artifact.entries:
        names = ", ".join(entry.name for entry in methods)
        raise InputError(f"{artifact} has no forward. Choose one of {names} with --entry (entry=).")
    return artifact.entries[FORWARD] if len(methods) > 1 else methods[0]

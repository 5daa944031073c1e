"""Every target, and the names that users may give them."""

import difflib
from collections.abc import Iterable, Sequence

from anychip.core.target import Target
from anychip.errors import CompileError
from anychip.targets import cpu, cuda, portable, rocm

__all__ = ["TARGETS", "Target", "parse_targets"]

TARGETS = {target.name: target for target in (*cpu.TARGETS, *cuda.TARGETS, *rocm.TARGETS, *portable.TARGETS)}


def _groups(arithmetic: Sequence[str]) -> dict[str, list[str]]:
    native = [target for target in cpu.TARGETS if cpu.architecture() in target.requires]
    return {
        "cpu": [target.name for target in native if target.only_for in (None, *arithmetic)],
        "cuda": ["cuda:sm_80", "cuda:sm_90"],
        "rocm": ["rocm:gfx942"],
    }


def parse_targets(names: str | Iterable[str], *arithmetic: str) -> tuple[Target, ...]:
    """Targets from a list of names, or one string with commas. A backend's bare name stands for its usual chips.

    `arithmetic` has the types that the model multiplies in, for which some chips have instructions.
    """
    groups = _groups(arithmetic)
    chosen: dict[str, Target] = {}
    for written in ",".join([names] if isinstance(names, str) else map(str, names)).split(","):
        name = written.strip().lower()
        if not name:
            continue
        if not groups.get(name) and name not in TARGETS:
            valid = [*groups, *TARGETS]
            guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, valid, 1))
            raise CompileError(f"There is no target {written.strip()!r}.{guess} Valid targets: {', '.join(valid)}.")
        chosen |= {member: TARGETS[member] for member in groups.get(name, [name])}
    if not chosen:
        raise CompileError('No target was given. Name at least one, such as "cpu".')
    return tuple(chosen.values())

"""The backends, each in a folder; the registry that finds them; and the names that users give targets.

Nothing outside this package tests a backend's name. It asks the `Backend`, the `Target` or the `Device`.
"""

import difflib
from collections.abc import Iterable, Sequence

from anychip.core.target import Target
from anychip.errors import CompileError
from anychip.targets.registry import (
    TARGETS,
    BackendError,
    backend,
    backend_names,
    backends,
    find_backend,
    how_to_install,
    is_installed,
)

__all__ = ["HOST", "TARGETS", "backend", "backend_names", "backends", "find_backend", "parse_targets"]

HOST = "cpu"  # the backend that every machine has, and the default target


def parse_targets(names: str | Iterable[str], *arithmetic: str) -> tuple[Target, ...]:
    """Targets from a list of names, or one string with commas. A backend's bare name stands for its usual chips.

    `arithmetic` has the types that the model multiplies in, for which some chips have instructions.
    """
    chosen: dict[str, Target] = {}
    for written in ",".join([names] if isinstance(names, str) else map(str, names)).split(","):
        if written.strip():
            chosen |= {target.name: target for target in _named(written.strip(), arithmetic)}
    if not chosen:
        raise CompileError(f'No target was given. Name at least one, such as "{HOST}".')
    return tuple(chosen.values())


def _named(written: str, arithmetic: Sequence[str]) -> Sequence[Target]:
    name = written.lower()
    if is_installed(family := name.partition(":")[0]) or how_to_install(family):
        try:
            found = backend(family)
        except BackendError as error:
            raise CompileError(str(error)) from None
        if name == found.name and (usual := found.default_targets(arithmetic)):
            return usual
        if name in TARGETS:
            return [TARGETS[name]]
    valid = list(dict.fromkeys([*sorted(each.name for each in backends()), *TARGETS]))
    guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, valid, 1))
    raise CompileError(f"There is no target {written!r}.{guess} Valid targets: {', '.join(valid)}.")

"""Guard against overwrites.

An output may replace an earlier output of its own kind, but never an input of the same work.

The kind matters because inputs cannot all be known. A model's folder, its external data and its Python lead to others.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from anychip.errors import ArtifactError

Location = str | os.PathLike[str]

# For each kind of output, its usual suffix and how such a file begins.
_BEGINNINGS = {
    ".anychip": rb"\x89ANYCHIP",
    ".results": rb"\x89ANYRSLT",
    ".npz": rb"PK\x03\x04.{26}[^\0]+\.npy",  # PyTorch's files are zip archives too
    ".png": rb"\x89PNG",
    ".html": rb"<!doctype html>",
    ".json": rb'{"format": ',
}


def check_outputs(inputs: Iterable[object], *outputs: tuple[Location | None, str]) -> None:
    """Refuses, before any work, outputs that cannot or must not be written.

    Each output comes with its usual suffix. Inputs that are not paths are passed over.
    """
    taken = {each: f"the input {each}" for each in inputs if isinstance(each, str | os.PathLike)}
    for output, suffix in outputs:
        if output is None:
            continue
        folder = os.path.dirname(os.path.realpath(output))
        if os.path.isdir(output) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
            raise ArtifactError(f"Cannot write {output}: name a file in a folder that exists and is writable.")
        for other, role in taken.items():
            if is_same_file(output, other):
                raise ArtifactError(f"Cannot write {output}: it is {role}. Choose another name.")
        check_kind(output, suffix)
        taken[output] = "another output"


def check_kind(output: Location, suffix: str) -> None:
    """Refuses to replace a file that has neither the name nor the contents of the kind that `suffix` stands for."""
    if not os.path.isfile(output) or os.path.realpath(output).lower().endswith(suffix):
        return
    with suppress(OSError), open(output, "rb") as file:
        if not (beginning := file.read(1024)) or re.match(_BEGINNINGS[suffix], beginning, re.DOTALL):
            return
    raise ArtifactError(
        f"Cannot write {output}: that would replace a file of another kind than {suffix}."
        " Choose another name, or delete it first."
    )


def is_same_file(first: Location, second: Location) -> bool:
    """Whether two paths name one file. Neither has to exist."""
    try:
        return os.path.samefile(first, second)
    except FileNotFoundError:
        return os.path.realpath(first) == os.path.realpath(second)
    except (OSError, ValueError):
        return False

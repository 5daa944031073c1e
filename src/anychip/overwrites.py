"""The rule that no output replaces an input of the same work, or another of its outputs."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from anychip.errors import ArtifactError

Location = str | os.PathLike[str]
MAGIC = b"\x89ANY"  # how model files and result files begin


@dataclass(frozen=True)
class Inputs:
    """The files and folders that a command or a function reads."""

    paths: tuple[Path, ...] = ()  # absolute, since the working folder may change
    compiled: Path | None = None  # an .anychip file, which a new version of itself may replace

    @staticmethod
    def of(*given: object) -> "Inputs":
        """From arguments, of which those that are not paths are passed over."""
        return Inputs(absolute(*given))

    def files(self) -> Iterator[tuple[Path, Path | None]]:
        """Each file, and the folder through which it is an input if it was not named itself."""
        for path in self.paths:
            if os.path.isdir(path):
                yield from ((file, path) for file in _within(path))
            else:
                yield path, None

    def stamp(self) -> list[object]:
        """A value that changes whenever one of the files is written to or replaced."""
        found: list[object] = []
        for file, _ in self.files():
            with suppress(OSError):
                status = os.stat(file)
                found.append((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return found

    def protect(self, output: Location, suffix: str = ".anychip") -> None:
        """Raises `ArtifactError` if `output` is an input.

        A folder's files all count, except for earlier outputs: those in our formats, and those named with `suffix`.
        """
        if (replaced := identity(output)) is None:
            return
        earlier = is_output(output, suffix)
        for file, folder in self.files() if not earlier else ((path, None) for path in self.paths):
            if identity(file) == replaced:
                what = f"a file of the input {folder}" if folder else f"the input {file}"
                raise ArtifactError(f"Cannot write {output}: it is {what}. Choose another name.")


def check_outputs(inputs: Inputs, *outputs: tuple[Location | None, str]) -> None:
    """Refuses, before any work, outputs that cannot or must not be written. Each comes with its usual suffix."""
    taken = set()
    for output, suffix in outputs:
        if output is None:
            continue
        path = Path(os.path.realpath(output))
        if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
            raise ArtifactError(f"Cannot write {output}: name a file in a folder that exists and is writable.")
        inputs.protect(output, suffix)
        if (key := identity(path) or path) in taken:
            raise ArtifactError(f"Cannot write {output}: two outputs have that file. Choose another name for one.")
        taken.add(key)


def absolute(*given: object) -> tuple[Path, ...]:
    """Those of `given` that name something that exists, without links."""
    found = [each for each in given if isinstance(each, str | os.PathLike) and os.path.exists(each)]
    return tuple(Path(os.path.realpath(each)) for each in found)


def identity(path: Location) -> tuple[int, int] | None:
    """A value that all the names of one file share, or `None` if there is no such file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def is_output(path: Location, suffix: str) -> bool:
    """Whether an existing file is in one of our formats, or is named with `suffix`."""
    path = Path(os.path.realpath(path))
    with suppress(OSError):
        if path.suffix.lower() == suffix and path.stat().st_nlink == 1:  # a hard link can give any file such a name
            return True
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def _within(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, inner, names in os.walk(root, followlinks=True):
        if identity(folder) in seen:
            inner.clear()
            continue
        seen.add(identity(folder))
        yield from (Path(folder, name) for name in names)

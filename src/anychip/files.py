"""Write a file whole or not at all, and find the folder for caches."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from anychip.errors import AnychipError, ArtifactError


def cache_folder(part: str) -> Path:
    """Raises `OSError`. Only its owner may enter it, since it holds native code and weights."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "anychip")
    root.mkdir(0o700, parents=True, exist_ok=True)
    (root / part).mkdir(0o700, exist_ok=True)
    return root / part


def check_writable(path: Path, source: Path | None = None) -> None:
    """Before minutes of work. `source` is a file that must not be written over."""
    folder = path.resolve().parent
    if source is not None and path.resolve() == source.resolve():
        raise ArtifactError(f"Cannot write {path}: it is the model's own file. Choose another name.")
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ArtifactError(f"Cannot write {path}: name a file in a folder that exists and is writable.")


@contextmanager
def replacing(path: Path, failure: type[AnychipError] = ArtifactError) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename: a failure leaves the old file whole, and so do models that have it mapped."""
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".anychip-{secrets.token_hex(6)}.tmp")
    try:
        if path.exists() and not path.is_file():
            raise failure(f"Cannot write {path}: it is not a regular file. Choose another name.")
        unnamed = _unnamed(path.parent)
        with unnamed or draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:  # given a descriptor, Python follows the link; it is not read, since the path is absolute
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
        with suppress(OSError):
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        draft.replace(path)
    except OSError as error:
        raise failure(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _unnamed(folder: Path) -> BinaryIO | None:
    """A file that vanishes if the process is killed, where the system has those and can name them later."""
    try:
        with open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600), "wb") as probe:
            name = folder / f".anychip-{secrets.token_hex(6)}.tmp"
            os.link(f"/proc/self/fd/{probe.fileno()}", name, src_dir_fd=probe.fileno())
            name.unlink()
        return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except (OSError, AttributeError):
        return None

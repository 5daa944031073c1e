"""Write a file whole or not at all, tell when one has changed, and find the folder for caches."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from anychip.errors import AnychipError, ArtifactError
from anychip.support import windows

_ACL = "system.posix_acl_access"


def cache_folder(part: str) -> Path:
    """The folder for one kind of cache.

    Raises `OSError`. Only its owner may enter it, since it holds native code and weights.
    """
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "anychip")
    root.mkdir(0o700, parents=True, exist_ok=True)
    (root / part).mkdir(0o700, exist_ok=True)
    return root / part


def stamp(file: Path | int) -> tuple[int, ...] | None:
    """A value that changes when a file is written to or replaced. `file` is a path or a descriptor."""
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@contextmanager
def replacing(path: Path, failure: type[AnychipError] = ArtifactError) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename: a failure leaves the old file whole."""
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".anychip-{os.urandom(6).hex()}.tmp")
    try:
        if path.exists() and not path.is_file():
            raise failure(f"Cannot write {path}: it is not a regular file. Choose another name.")
        unnamed, on_windows = _unnamed(path.parent), sys.platform == "win32"
        with unnamed or draft.open("xb") as file:
            if path.exists() and not on_windows and not _inherit_access(file.fileno(), path):
                raise failure(
                    f"Cannot write {path}: only root can give a new file its owner and group, who would lose access."
                    " Choose another name."
                )
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:  # given a descriptor, Python follows the link; it is not read, since the path is absolute
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
        if on_windows and path.exists():
            windows.replace(draft, path)
        else:
            draft.replace(path)
    except OSError as error:
        raise failure(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def _inherit_access(descriptor: int, path: Path) -> bool:
    """Gives a new file the owner, group, mode and ACL of `path`. False if someone could then not read it."""
    old = path.stat()
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):  # a user may be allowed the first alone
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(OSError):  # some file systems have no modes
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
    with suppress(OSError, AttributeError):
        os.setxattr(descriptor, _ACL, os.getxattr(path, _ACL))
    new = os.fstat(descriptor)
    if old.st_mode & stat.S_IROTH:
        return True
    return new.st_gid == old.st_gid if old.st_mode & stat.S_IRGRP else new.st_uid == old.st_uid


def _unnamed(folder: Path) -> BinaryIO | None:
    """A file that vanishes if the process is killed, where the system has those and can name them later."""
    try:
        with open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600), "wb") as probe:
            name = folder / f".anychip-{os.urandom(6).hex()}.tmp"
            os.link(f"/proc/self/fd/{probe.fileno()}", name, src_dir_fd=probe.fileno())
            name.unlink()
        return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except (OSError, AttributeError):
        return None

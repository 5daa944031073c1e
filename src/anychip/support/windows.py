"""The calls that give files on Windows the behaviour that they have elsewhere."""

import ctypes
import functools
import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

_GENERIC_READ, _SHARE_ALL = 0x80000000, 7  # others may read, write and delete
_INVALID_HANDLE = ctypes.c_void_p(-1).value
_IGNORE_MERGE_ERRORS = 2  # on a file system without ACLs, for one
_ctypes: Any = ctypes  # whose names for Windows exist only there


@functools.cache
def kernel32() -> Any:
    library = _ctypes.WinDLL("kernel32", use_last_error=True)
    library.ReOpenFile.restype = ctypes.c_void_p
    library.ReOpenFile.argtypes = [ctypes.c_void_p, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint32]
    return library


def reopen(descriptor: int) -> int:
    """Another descriptor for reading a file. Unlike Python's own, it lets the file be renamed and deleted."""
    runtime: Any = import_module("msvcrt")
    handle = kernel32().ReOpenFile(runtime.get_osfhandle(descriptor), _GENERIC_READ, _SHARE_ALL, 0)
    if handle == _INVALID_HANDLE:
        raise _ctypes.WinError(_ctypes.get_last_error())
    return int(runtime.open_osfhandle(handle, os.O_RDONLY))


def replace(draft: Path, path: Path) -> None:
    """Put `draft` in the place of the file `path`. Unlike `os.replace`, it keeps the ACL, and the file may be open."""
    backup = draft.with_suffix(".old")  # without one, a failure may leave neither file under the name
    if not kernel32().ReplaceFileW(str(path), str(draft), str(backup), _IGNORE_MERGE_ERRORS, None, None):
        error = _ctypes.WinError(_ctypes.get_last_error())
        if backup.exists() and not path.exists():
            backup.rename(path)
        raise error
    with suppress(OSError):
        backup.unlink()

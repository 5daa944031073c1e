"""The bytes of a file's sections, which never change once they have been handed out.

A user's file is never mapped. Whoever copies over a mapped file changes the pages of every process that has it, even
those mapped privately, and whoever truncates it kills them. So sections are read into memory of our own, which forked
children still share. A large file's weights are read when they are needed, so it can be inspected and copied cheaply.
"""

import mmap
import os
import shutil
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from anychip.core.dtypes import Array, as_bytes
from anychip.errors import ArtifactError
from anychip.support import windows
from anychip.support.checksums import checksum
from anychip.support.files import cache_folder, stamp
from anychip.support.memory import usable_bytes
from anychip.support.threads import map_in_threads
from anychip.weights.layouts import ALIGNMENT

_PIECE, _MAX_THREADS = 1 << 22, 4  # bytes for one read, and reads at a time


class Section:
    """Bytes, with the checksum that they should have."""

    def __init__(self, data: Array, checksum: str):
        self._data, self.size, self.checksum = data, data.size, checksum

    @staticmethod
    def of(data: Array | bytes) -> "Section":
        flat = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else as_bytes(data)
        return Section(flat, checksum(flat))

    @property
    def data(self) -> Array:
        return self._data

    @property
    def mapping(self) -> mmap.mmap | None:
        """The temporary file that holds the bytes, if one does. Its pages may be handed back at any time."""
        return _mapping(self._data)

    def __reduce__(self) -> tuple[Any, ...]:
        return Section, (self.data, self.checksum)


class OpenFile:
    """A file that stays readable when it is renamed or deleted, and tells when it has been written to."""

    def __init__(self, file: BinaryIO, path: Path):
        self.path, self._descriptor = path, (windows.reopen if sys.platform == "win32" else os.dup)(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._stamp, self.size = stamp(self._descriptor), os.fstat(self._descriptor).st_size
        self.copy: Array | None = None
        self._lock, self._seeking, self._considered = threading.Lock(), threading.Lock(), False

    @property
    def is_untouched(self) -> bool:
        return stamp(self._descriptor) == self._stamp

    def read(self, offset: int, size: int) -> Array:
        """Read bytes into an aligned, read-only array."""
        data = _aligned(np.empty(size + ALIGNMENT, np.uint8), size)

        def fill(start: int) -> int:
            done, end = start, min(start + _PIECE, size)
            while done < end and (count := self._read_into(data[done:end].data, offset + done)):
                done += count
            return done - start

        try:
            threads = min(size // _PIECE, os.cpu_count() or 1, _MAX_THREADS)
            filled = sum(map_in_threads(fill, range(0, size, _PIECE), threads))
        except OSError as error:
            raise ArtifactError(f"Cannot read {self.path}: {error.strerror}.") from error
        if filled < size:
            raise self.changed()
        data.flags.writeable = False
        return data

    def _read_into(self, target: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self._descriptor, [target], offset)
        with self._seeking, open(self._descriptor, "rb", buffering=0, closefd=False) as file:  # on Windows
            file.seek(offset)
            return file.readinto(target) or 0

    def copy_if_too_large(self) -> None:
        """A file that would crowd memory is copied to one without a name, whose pages the system can drop."""
        if self._considered:
            return
        with self._lock, suppress(OSError):  # with no room on the disk, memory may still do
            if not self._considered and 2 * self.size > (usable_bytes() or 2 * self.size):
                self.copy = self._copied()
        self._considered = True

    def _copied(self) -> Array:
        with tempfile.TemporaryFile(dir=cache_folder("weights")) as copy:
            if shutil.disk_usage(cache_folder("weights")).free < self.size:
                raise OSError("the disk is too full")
            for start in range(0, self.size, _PIECE):
                copy.write(self.read(start, min(_PIECE, self.size - start)).data)
            copy.flush()
            return np.frombuffer(mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def changed(self) -> ArtifactError:
        return ArtifactError(f"{self.path} has been written over since it was opened. Open it again.")


class LazySection(Section):
    """A section that is read when it is asked for, and stays in memory while someone uses it."""

    def __init__(self, file: OpenFile, offset: int, size: int, checksum: str):
        self._file, self._offset, self.size, self.checksum = file, offset, size, checksum
        self._memory: weakref.ref[Array] | None = None

    @property
    def data(self) -> Array:
        if self._memory and (memory := self._memory()) is not None:
            data = _aligned(memory, self.size)
            data.flags.writeable = False
            return data
        file = self._file
        file.copy_if_too_large()
        if file.copy is None:
            data = file.read(self._offset, self.size)
        else:
            data = file.copy[self._offset : self._offset + self.size]
        if not file.is_untouched and checksum(data) != self.checksum:
            raise file.changed()
        if file.copy is None and isinstance(data.base, np.ndarray):
            self._memory = weakref.ref(data.base)
        return data

    @property
    def mapping(self) -> mmap.mmap | None:
        return _mapping(self._file.copy)


def _aligned(memory: Array, size: int) -> Array:
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def _mapping(data: Any) -> mmap.mmap | None:
    while isinstance(data, np.ndarray):
        data = data.base
    return data.obj if isinstance(data, memoryview) and data.readonly and isinstance(data.obj, mmap.mmap) else None

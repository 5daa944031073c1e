"""Results of earlier compiles, in a folder that processes share. A missing or damaged entry is made again."""

import functools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import anychip
from anychip.artifact import Artifact
from anychip.errors import ArtifactError
from anychip.support.checksums import checksum
from anychip.support.files import cache_folder, replacing
from anychip.support.progress import log

LIMIT = 8 << 30  # bytes, above which the entries that were used longest ago are deleted
_PACKAGES = ("iree-base-compiler", "torch", "torch-mlir", "triton", "transformers", "tokenizers", "onnx", "numpy")
_CHECKSUM = len(checksum(b""))


def key(*parts: object) -> str:
    """The cache key of plain values, together with the releases of everything that compiles."""
    return checksum(json.dumps([_releases(), *parts]).encode())


def read(name: str) -> bytes | None:
    with _optional():
        data = _used(name).read_bytes()
        if checksum(name.encode() + data[_CHECKSUM:]).encode() == data[:_CHECKSUM]:
            return data[_CHECKSUM:]
    return None


def write(name: str, data: bytes) -> None:
    with _optional():
        with replacing(_path(name)) as file:
            file.write(checksum(name.encode() + data).encode() + data)
        _trim()


def read_artifact(name: str) -> Artifact | None:
    with _optional():
        stored = Artifact.open(_used(f"{name}.anychip"))
        stored.verify()
        return Artifact(stored.manifest, stored.sections)
    return None


def write_artifact(name: str, artifact: Artifact) -> None:
    with _optional():
        artifact.save(_path(f"{name}.anychip"))
        _trim()


@functools.cache
def _releases() -> list[str]:
    """The releases of everything that compiles.

    Our own is the source itself, which an editable install changes without a new version.
    """
    root = Path(anychip.__file__).parent
    ours = b"".join(file.read_bytes() for kind in ("*.py", "*.json") for file in sorted(root.rglob(kind)))
    found = [checksum(ours)]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return found


def _path(name: str) -> Path:
    return cache_folder("compiled") / name


def _used(name: str) -> Path:
    os.utime(path := _path(name))
    return path


def _trim() -> None:
    entries = []
    for path in cache_folder("compiled").iterdir():
        with suppress(FileNotFoundError):  # another process trims too
            entries.append(((status := path.stat()).st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        if (total := total + size) > LIMIT:
            path.unlink(missing_ok=True)


@contextmanager
def _optional() -> Iterator[None]:
    """Ignore a failure of the cache. A full disk or a read-only home costs time, and nothing else."""
    try:
        yield
    except (OSError, ArtifactError) as error:
        log.debug("Not cached: %s", error)

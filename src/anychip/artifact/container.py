"""The bytes of a file: a header, sections aligned to 64 bytes, and a JSON table at the end."""

import mmap
import os
import secrets
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from anychip.artifact import codec
from anychip.artifact.manifest import Manifest
from anychip.dtypes import Array
from anychip.errors import ArtifactError
from anychip.weights.layouts import ALIGNMENT
from anychip.weights.recipes import as_bytes, checksum

FORMAT = 1
_MAGIC = b"\x89ANYCHIP"
_HEADER = struct.Struct("<8sQQQ32s")  # magic, format, the table's offset, size and checksum


@dataclass(frozen=True)
class Section:
    """Bytes, with the checksum that they should have."""

    data: Array
    checksum: str

    @staticmethod
    def of(data: Array | bytes) -> "Section":
        flat = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else as_bytes(data)
        return Section(flat, checksum(flat))


@dataclass(frozen=True)
class _Extent:
    offset: int
    size: int
    checksum: str


@dataclass(frozen=True)
class _Table:
    manifest: Manifest
    sections: dict[str, _Extent]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, then rename: a failure leaves the old file whole, and so do models that have it mapped."""
    path = path.resolve()
    draft = path.with_name(f".anychip-{secrets.token_hex(6)}.tmp")
    try:
        if path.exists() and not path.is_file():
            raise ArtifactError(f"Cannot write {path}: it is not a regular file. Choose another name.")
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise ArtifactError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()


def write(path: Path, manifest: Manifest, sections: Iterable[tuple[str, Section]]) -> None:
    with replacing(path) as file:
        file.write(bytes(_HEADER.size))
        extents = {}
        for name, section in sections:
            file.write(bytes(-file.tell() % ALIGNMENT))
            extents[name] = _Extent(file.tell(), section.data.size, section.checksum)
            file.write(section.data.data)
        table, offset = codec.encode(_Table(manifest, extents)), file.tell()
        file.write(table)
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, FORMAT, offset, len(table), checksum(table).encode()))


def read(path: Path) -> tuple[Manifest, Mapping[str, Section]]:
    """Map the file. Only the table is read and checked here."""
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            if not header.startswith(_MAGIC):
                raise ArtifactError(f"{path} is not an anychip file. Make one with `anychip compile`.")
            whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise ArtifactError(f"Cannot read {path}: {error.strerror}.") from error
    if len(header) < _HEADER.size:
        raise damaged(path, "it is cut short")
    _, version, offset, size, expected = _HEADER.unpack(header)
    if version > FORMAT:
        raise ArtifactError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade anychip.")
    if offset + size != whole.size:
        raise damaged(path, f"it has {whole.size} bytes where {offset + size} are expected")
    if version < 1 or checksum(whole[offset:]).encode() != expected:
        raise damaged(path, "its manifest fails its checksum")
    try:
        table = codec.decode(_Table, whole[offset:].tobytes())
    except ValueError as error:
        raise damaged(path, f"its manifest is malformed: {error}") from error
    sections = {}
    for name, extent in table.sections.items():
        if not 0 <= extent.offset <= extent.offset + extent.size <= offset or extent.offset % ALIGNMENT:
            raise damaged(path, f"{name} is out of place")
        sections[name] = Section(whole[extent.offset : extent.offset + extent.size], extent.checksum)
    return table.manifest, sections


def damaged(path: object, how: str) -> ArtifactError:
    return ArtifactError(f"{path} is damaged: {how}. Copy it again, or compile it again.")

"""The bytes of a file: a header, sections aligned to 64 bytes, and a JSON table at the end."""

import mmap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from anychip.artifact import codec, validation
from anychip.artifact.header import Header
from anychip.artifact.manifest import Manifest
from anychip.dtypes import Array
from anychip.errors import ArtifactError
from anychip.files import replacing
from anychip.weights.layouts import ALIGNMENT
from anychip.weights.recipes import as_bytes, checksum

FORMAT = 1
_AT_ONCE = 1 << 26  # bytes
# The table's offset, size and checksum.
_HEADER = Header("an anychip file", b"\x89ANYCHIP", FORMAT, "QQ32s", "anychip compile", "compile it again")
damaged = _HEADER.damaged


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


def write(path: Path, manifest: Manifest, sections: Iterable[tuple[str, Section]]) -> None:
    with replacing(path) as file:
        file.write(bytes(_HEADER.size))
        extents = {}
        for name, section in sections:
            file.write(bytes(-file.tell() % ALIGNMENT))
            extents[name] = _Extent(file.tell(), section.data.size, section.checksum)
            for start in range(0, section.data.size, _AT_ONCE):
                file.write(section.data[start : start + _AT_ONCE].data)
        table, offset = codec.encode(_Table(manifest, extents)), file.tell()
        file.write(table)
        file.seek(0)
        file.write(_HEADER.pack(offset, len(table), checksum(table).encode()))


def read(path: Path) -> tuple[Manifest, Mapping[str, Section]]:
    """Map the file. Only the table is read and checked here."""
    try:
        if path.is_fifo():  # opening it would wait for a writer
            raise ArtifactError(f"{path} is a pipe, which cannot be mapped. Save it to a file first.")
        with path.open("rb") as file:
            offset, size, expected = _HEADER.read(file, path)
            whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    except OSError as error:
        raise ArtifactError(f"Cannot read {path}: {error.strerror}.") from error
    if offset + size != whole.size:
        raise damaged(path, f"it has {whole.size} bytes where {offset + size} are expected")
    if checksum(whole[offset:]).encode() != expected:
        raise damaged(path, "its manifest fails its checksum")
    try:
        table = codec.decode(_Table, whole[offset:].tobytes())
        validation.check(table.manifest)
    except ValueError as error:
        raise damaged(path, f"its manifest is malformed: {error}") from error
    sections = {}
    for name, extent in table.sections.items():
        if not 0 <= extent.offset <= extent.offset + extent.size <= offset or extent.offset % ALIGNMENT:
            raise damaged(path, f"{name} is out of place")
        sections[name] = Section(whole[extent.offset : extent.offset + extent.size], extent.checksum)
    return table.manifest, sections

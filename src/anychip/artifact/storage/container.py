"""The bytes of a file: a header, sections aligned to 64 bytes, and a JSON table at the end."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import Struct, field

from anychip.artifact import migrations, validation
from anychip.artifact.manifest import Manifest
from anychip.artifact.storage.header import Header
from anychip.artifact.storage.sections import LazySection, OpenFile
from anychip.artifact.storage.sections import Section as Section
from anychip.errors import ArtifactError
from anychip.support import codec
from anychip.support.checksums import checksum
from anychip.support.files import replacing
from anychip.weights.layouts import ALIGNMENT

FORMAT = 2
_AT_ONCE = 1 << 26  # bytes
LARGE = 1 << 28  # bytes of a file whose weights are not read until they are needed
WEIGHT = "weight/"
# The table's offset, size and checksum.
_HEADER = Header("an anychip file", b"\x89ANYCHIP", FORMAT, "QQ32s", "anychip compile", "compile it again")
damaged = _HEADER.damaged


class _Extent(Struct, frozen=True):
    offset: int = field(name="offset")
    size: int = field(name="size")
    checksum: str = field(name="checksum")


class _Table(Struct, frozen=True):
    manifest: Manifest = field(name="manifest")
    sections: dict[str, _Extent] = field(name="sections")


def write(path: Path, manifest: Manifest, sections: Iterable[tuple[str, Section]]) -> None:
    with replacing(path) as file:
        file.write(bytes(_HEADER.size))
        extents, written = {}, dict[str, _Extent]()
        for name, section in sections:
            if not name.startswith(WEIGHT) and section.checksum in written:  # such as a table that two entries read
                extents[name] = written[section.checksum]
                continue
            file.write(bytes(-file.tell() % ALIGNMENT))
            extents[name] = _Extent(file.tell(), section.size, section.checksum)
            written |= {} if name.startswith(WEIGHT) else {section.checksum: extents[name]}
            data = section.data
            for start in range(0, data.size, _AT_ONCE):
                file.write(data[start : start + _AT_ONCE].data)
        table, offset = codec.encode(_Table(manifest, extents)), file.tell()
        file.write(table)
        file.seek(0)
        file.write(_HEADER.pack(offset, len(table), checksum(table).encode()))


def read(path: Path) -> tuple[Manifest, Mapping[str, Section]]:
    """Open a file, and return its manifest and its sections. Only the table is checked here."""
    try:
        if path.is_fifo():  # opening it would wait for a writer
            raise ArtifactError(f"{path} is a pipe, which cannot be read out of order. Save it to a file first.")
        with path.open("rb") as stream:
            file = OpenFile(stream, path)
            version, offset, size, expected = _HEADER.read(stream, path)
    except OSError as error:
        raise ArtifactError(f"Cannot read {path}: {error.strerror}.") from error
    if offset + size != file.size:
        raise damaged(path, f"it has {file.size} bytes where {offset + size} are expected")
    if checksum(listing := file.read(offset, size)).encode() != expected:
        raise damaged(path, "its manifest fails its checksum")

    def section(extent: migrations.Table) -> bytes:
        start, length = extent["offset"], extent["size"]
        if (
            not 0 <= start <= start + length <= offset
            or checksum(data := file.read(start, length)) != extent["checksum"]
        ):
            raise damaged(path, "a section fails its checksum")
        return data.tobytes()

    try:
        table = codec.convert(_Table, migrations.migrated(codec.parse(listing.tobytes()), version, section))
        validation.check(table.manifest)
    except ValueError as error:
        raise damaged(path, f"its manifest is malformed: {error}") from error
    for name, extent in table.sections.items():
        if not 0 <= extent.offset <= extent.offset + extent.size <= offset or extent.offset % ALIGNMENT:
            raise damaged(path, f"{name} is out of place")
    lazy = {name for name in table.sections if name.startswith(WEIGHT)} if file.size >= LARGE else set()
    whole = None if lazy else file.read(0, offset)
    sections: dict[str, Section] = {}
    for name, extent in table.sections.items():
        if name in lazy:
            sections[name] = LazySection(file, extent.offset, extent.size, extent.checksum)
        elif whole is None:
            sections[name] = Section(file.read(extent.offset, extent.size), extent.checksum)
        else:
            sections[name] = Section(whole[extent.offset : extent.offset + extent.size], extent.checksum)
    copied = [section for name, section in sections.items() if name not in lazy]
    if not file.is_untouched and any(checksum(section.data) != section.checksum for section in copied):
        raise file.changed()
    return table.manifest, sections

"""The first bytes of each kind of file that we write: what it is, its format, and that kind's own fields."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from anychip.errors import ArtifactError


@dataclass(frozen=True)
class Header:
    """The header of one kind of file: its magic bytes, its format and the layout of its fields."""

    kind: str  # "an anychip file"
    magic: bytes  # eight of them
    format: int
    fields: str  # as for `struct`
    command: str  # that makes such a file
    remedy: str  # for a damaged one

    @property
    def _layout(self) -> struct.Struct:
        return struct.Struct(f"<8sQ{self.fields}")

    @property
    def size(self) -> int:
        return self._layout.size

    def pack(self, *fields: object) -> bytes:
        return self._layout.pack(self.magic, self.format, *fields)

    def read(self, file: BinaryIO, path: Path) -> list[Any]:
        """The format and then the fields, if this release can read what follows them."""
        data = file.read(self.size)
        if not data.startswith(self.magic):
            raise ArtifactError(f"{path} is not {self.kind}. Make one with `{self.command}`.")
        if len(data) < self.size:
            raise self.damaged(path, "it is cut short")
        _, version, *fields = self._layout.unpack(data)
        if version > self.format:
            raise ArtifactError(
                f"{path} has format {version}, and this release reads up to {self.format}. Upgrade anychip."
            )
        if version < 1:
            raise self.damaged(path, "it names no format")
        return [version, *fields]

    def damaged(self, path: object, how: str) -> ArtifactError:
        return ArtifactError(f"{path} is damaged: {how}. Copy it again, or {self.remedy}.")

"""What the backends answered, and the file that carries it between processes and machines.

These classes are the file's schema: a field may be added, with a default, but not changed. See docs/compare.md.
"""

import json
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anychip.artifact import codec
from anychip.artifact.tracing import Probe
from anychip.comparison.digests import Output, Sketch
from anychip.errors import ArtifactError
from anychip.files import replacing
from anychip.weights.recipes import checksum

FORMAT = 1
_MAGIC = b"\x89ANYRSLT"
_HEADER = struct.Struct("<8sQQ32s")  # magic, format, the table's size, and the checksum of all that follows
WITNESS = "cpu:plain"  # CPU code without our kernels. It exists only traced, as a second opinion.


@dataclass(frozen=True)
class Trace:
    """What the traced code answered."""

    probes: tuple[Probe, ...] = ()
    sketches: tuple[tuple[Sketch, ...], ...] = ()  # by call, then by probe
    faithful: bool = True  # its outputs are those of the ordinary code
    same_kernels: bool = True
    failure: str | None = None


@dataclass(frozen=True)
class Run:
    """The code for one target, on one device."""

    device: str
    description: str
    target: str
    code: str = ""  # the checksum of that code
    outputs: tuple[tuple[Output, ...], ...] = ()  # by call, then by `Signature.result_names`
    failure: str | None = None
    rejected: bool = False  # the failure is that the model refused the given inputs
    trace: Trace | None = None
    source: str = ""  # the result file that it was loaded from

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"


@dataclass(frozen=True)
class Results:
    name: str
    anychip: str  # the release that wrote it
    program: str  # checksums of what was run
    weights: str
    reference: str
    inputs: str | None  # `None` if none were given
    runs: tuple[Run, ...] = ()


def write(path: Path, results: Results) -> None:
    data = bytearray()

    def plain(value: Any) -> Any:
        if not isinstance(value, bytes):
            return vars(value)
        data.extend(value)
        return {"offset": len(data) - len(value), "bytes": len(value)}

    table = json.dumps(results, default=plain, separators=(",", ":")).encode()
    body = table + data
    with replacing(path) as file:
        file.write(_HEADER.pack(_MAGIC, FORMAT, len(table), checksum(body).encode()))
        file.write(body)


def read(path: Path) -> Results:
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            if not header.startswith(_MAGIC):
                raise ArtifactError(f"{path} is not a result file. Make one with `anychip compare FILE --save R`.")
            body = file.read()
    except OSError as error:
        raise ArtifactError(f"Cannot read {path}: {error.strerror}.") from error
    if len(header) < _HEADER.size:
        raise damaged(path, "it is cut short")
    _, version, size, expected = _HEADER.unpack(header)
    if version > FORMAT:
        raise ArtifactError(f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade anychip.")
    if version < 1 or checksum(body).encode() != expected:
        raise damaged(path, "it fails its checksum")

    def resolve(item: dict[str, Any]) -> Any:
        if item.keys() != {"offset", "bytes"}:
            return item
        return body[size + item["offset"] : size + item["offset"] + item["bytes"]]

    try:
        return codec.decode(Results, body[:size], resolve)
    except ValueError as error:
        raise damaged(path, f"its table is malformed: {error}") from error


def damaged(path: Path, how: str) -> ArtifactError:
    return ArtifactError(f"{path} is damaged: {how}. Copy it again, or save the results again.")

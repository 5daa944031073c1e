"""What the backends answered, and the file that carries it between processes and machines.

These classes are the file's schema: a field may be added, with a default, but not changed. See docs/compare.md.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from anychip.artifact.header import Header
from anychip.artifact.tracing import Probe
from anychip.comparison.digests import Output, Sketch
from anychip.errors import ArtifactError
from anychip.support import codec
from anychip.support.checksums import checksum
from anychip.support.files import replacing

FORMAT = 1
# The table's size, and the checksum of all that follows.
_HEADER = Header(
    "a result file", b"\x89ANYRSLT", FORMAT, "Q32s", "anychip compare FILE --save R", "save the results again"
)
damaged = _HEADER.damaged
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

    def place(value: bytes) -> dict[str, int]:
        data.extend(value)
        return {"offset": len(data) - len(value), "bytes": len(value)}

    table = json.dumps(msgspec.to_builtins(results, builtin_types=(bytes,)), default=place).encode()
    body = table + data
    with replacing(path) as file:
        file.write(_HEADER.pack(len(table), checksum(body).encode()))
        file.write(body)


def read(path: Path) -> Results:
    try:
        with path.open("rb") as file:
            _, size, expected = _HEADER.read(file, path)
            body = file.read()
    except OSError as error:
        raise ArtifactError(f"Cannot read {path}: {error.strerror}.") from error
    if checksum(body).encode() != expected:
        raise damaged(path, "it fails its checksum")

    def resolve(item: dict[str, Any]) -> Any:
        if item.keys() != {"offset", "bytes"}:
            return item
        return body[size + item["offset"] : size + item["offset"] + item["bytes"]]

    try:
        return codec.convert(Results, codec.parse(body[:size], object_hook=resolve))
    except (ValueError, TypeError) as error:
        raise damaged(path, f"its table is malformed: {error}") from error

"""The backends' results, and the file that carries them between processes and machines.

These classes are the file's schema. Each field has a wire name, which is fixed whatever it is called here.
"""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from anychip.artifact.manifest import Probe
from anychip.artifact.storage.header import Header
from anychip.comparison.digests import Output, Sketch
from anychip.core.methods import FORWARD
from anychip.core.records import replace
from anychip.errors import ArtifactError
from anychip.profiling.timing import Timing
from anychip.support import codec
from anychip.support.checksums import checksum
from anychip.support.files import replacing
from anychip.targets import HOST, find_backend

FORMAT = 2
# The table's size, and the checksum of all that follows.
_HEADER = Header(
    "a result file", b"\x89ANYRSLT", FORMAT, "Q32s", "anychip compare FILE --save R", "save the results again"
)
damaged = _HEADER.damaged
WITNESS = f"{HOST}:plain"  # CPU code without our kernels. It exists only traced, as a second opinion.


def is_host(target: str) -> bool:
    """Whether a target's or a device's backend runs on the host's own processor."""
    backend = find_backend(target.partition(":")[0])
    return backend is not None and backend.on_host


class Trace(Struct, frozen=True):
    """The probes' values that an entry's traced code returned."""

    probes: tuple[Probe, ...] = field(name="probes", default=())
    sketches: tuple[tuple[Sketch, ...], ...] = field(name="sketches", default=())  # by call, then by probe
    faithful: bool = field(name="faithful", default=True)  # its outputs are those of the ordinary code
    same_kernels: bool = field(name="same_kernels", default=True)
    failure: str | None = field(name="failure", default=None)


class Outcome(Struct, frozen=True):
    """The outputs and times of one entry on one device."""

    code: str = field(name="code", default="")  # the checksum of the code that ran
    # By call, then by `Workload.result_names`. A large call that was left out has none.
    outputs: tuple[tuple[Output, ...], ...] = field(name="outputs", default=())
    failure: str | None = field(name="failure", default=None)  # why there are no outputs
    rejected: bool = field(name="rejected", default=False)  # the failure is that the model refused the given inputs
    # What is wrong beside the outputs, such as the tokens that a step sampled from its logits.
    mismatch: str | None = field(name="mismatch", default=None)
    timings: tuple[Timing, ...] = field(name="timings", default=())
    trace: Trace | None = field(name="trace", default=None)


class Run(Struct, frozen=True):
    """The code for one target, on one device."""

    device: str = field(name="device")
    description: str = field(name="description")
    target: str = field(name="target")
    entries: dict[str, Outcome] = field(name="entries", default_factory=dict)
    source: str = field(name="source", default="")  # the result file that it was loaded from

    def with_outcome(self, entry: str, outcome: Outcome) -> "Run":
        return replace(self, entries={**self.entries, entry: outcome})


class RunChecksums(Struct, frozen=True):
    """Checksums of what an entry was run on."""

    program: str = field(name="program")
    weights: str = field(name="weights")
    reference: str = field(name="reference")
    inputs: str | None = field(name="inputs")  # `None` if none were given


class Results(Struct, frozen=True):
    """The contents of a result file."""

    name: str = field(name="name")
    anychip: str = field(name="anychip")  # the release that wrote it
    entries: dict[str, RunChecksums] = field(name="entries")
    runs: tuple[Run, ...] = field(name="runs", default=())


def write(path: Path, results: Results) -> None:
    data = bytearray()

    def place(value: bytes) -> dict[str, int]:
        data.extend(value)
        return {"offset": len(data) - len(value), "bytes": len(value)}

    plain = msgspec.to_builtins(results, builtin_types=(bytes,))
    table = json.dumps(plain, default=place, separators=(",", ":")).encode()
    body = table + data
    with replacing(path) as file:
        file.write(_HEADER.pack(len(table), checksum(body).encode()))
        file.write(body)


def read(path: Path) -> Results:
    try:
        with path.open("rb") as file:
            version, size, expected = _HEADER.read(file, path)
            body = file.read()
    except OSError as error:
        raise ArtifactError(f"Cannot read {path}: {error.strerror}.") from error
    if checksum(body).encode() != expected:
        raise damaged(path, "it fails its checksum")

    def resolve(item: dict[str, Any]) -> Any:
        if item.keys() != {"offset", "bytes"} or isinstance(item["offset"], dict):  # entries may have those names
            return item
        return body[size + item["offset"] : size + item["offset"] + item["bytes"]]

    try:
        table = codec.parse(body[:size], object_hook=resolve)
        return codec.convert(Results, _from_format_1(table) if version == 1 else table)
    except (ValueError, TypeError, AttributeError) as error:
        raise damaged(path, f"its table is malformed: {error}") from error


def _from_format_1(table: dict[str, Any]) -> dict[str, Any]:
    """Convert a table.

    Format 1 is about `forward` alone: its table is also that entry's question, and each run is also its outcome.
    """
    runs = [run | {"entries": {FORWARD: run}} for run in table.get("runs", ())]
    return table | {"entries": {FORWARD: table}, "runs": runs}

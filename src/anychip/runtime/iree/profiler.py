"""Time each dispatch of a module. IREE 3.14's Python bindings cannot, so its command-line tools run the module."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from anychip.core.dtypes import Array, as_bytes, short_name
from anychip.errors import DeviceError
from anychip.runtime.device import Timings
from anychip.runtime.iree import api
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.iree.weights import parameter_index
from anychip.support import processes


def profile(
    executable: IreeExecutable, operands: Sequence[Array], seconds: float, device_flags: Sequence[str], events: str
) -> list[Timings]:
    """As `Executable.profile`. `device_flags` name the device to the tools, and `events` is its profiling mode."""
    workspace = executable.workspace.size if executable.workspace else None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _tool(
            folder,
            "iree-benchmark-module",
            *write_call(folder, executable.code, executable.weights, operands, workspace),
            *device_flags,
            f"--benchmark_min_time={seconds}s",
            f"--device_profiling_mode={events},executable-metadata",
            "--device_profiling_output=profile",
        )
        rows = _tool(folder, "iree-profile", "export", "--format=ireeperf-jsonl", "profile")
    return _calls([json.loads(row) for row in rows.splitlines()])


def write_call(
    folder: Path, code: Array, weights: Mapping[str, Array], operands: Sequence[Array], workspace: int | None
) -> list[str]:
    """Write the files for one call, and give the arguments with which IREE's tools make it from within `folder`."""
    (folder / "code.vmfb").write_bytes(code.data)
    parameter_index(weights).create_archive_file(str(folder / "weights.irpa"))
    arguments = ["--module=code.vmfb", "--parameters=model=weights.irpa", "--function=main"]
    for position, array in enumerate(operands):
        (folder / f"{position}.bin").write_bytes(as_bytes(array).data)
        dtype = str(short_name(array.dtype))
        element = {"bool": "i1", "u8": "i8", "c64": "complex64"}.get(dtype, dtype)
        arguments.append(f"--input={'x'.join([*map(str, array.shape), element])}=@{position}.bin")
    return arguments if workspace is None else [*arguments, f"--input=&{max(workspace, 64)}xi8"]


def _tool(folder: Path, name: str, *arguments: str) -> str:
    process = processes.run([api.tool(name), *arguments], folder=folder)
    if process.returncode:
        report = process.stderr[:300].decode(errors="replace")
        raise DeviceError(f"Cannot profile: {name} failed with status {process.returncode}. {report}")
    return process.stdout.decode()


def _calls(rows: Sequence[dict[str, Any]]) -> list[Timings]:
    events = [row for row in rows if row["record_type"] == "host_execution_event" and row["op"] == "dispatch"]
    for row in (row for row in rows if row["record_type"] == "dispatch_event"):  # on a GPU
        events.append(
            row | {f"{edge}_host_time_ns": row[f"{edge}_driver_host_cpu_time_ns"] for edge in ("start", "end")}
        )
    events.sort(key=lambda event: (event["submission_id"], event["command_index"]))
    places = [(event["key"], event["command_index"]) for event in events]
    length = next((n for n in range(1, len(places)) if places[n:] == places[:-n]), len(places) or 1)
    return [_timed(events[start : start + length]) for start in range(0, len(events) - length + 1, length)]


def _timed(events: Sequence[dict[str, Any]]) -> Timings:
    """The dispatches' times.

    Each gets the time since the last one ended, so that waits count, and work done side by side counts once.
    """
    clock, dispatches = events[0]["start_host_time_ns"], []
    for event in events:
        end = max(event["end_host_time_ns"], clock)
        dispatches.append((event["key"], (end - clock) / 1e6))
        clock = end
    return dispatches

"""Time each dispatch. IREE 3.14's Python bindings cannot, so except on CUDA its command-line tools run the module."""

import json
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from anychip.core.dtypes import as_bytes, short_name
from anychip.errors import DeviceError
from anychip.runtime import devices, hardware, opening
from anychip.runtime.model import Inspection, Model
from anychip.runtime.parameters import Parameters
from anychip.support import processes


@dataclass(frozen=True)
class Dispatch:
    symbol: str
    ms: float


def record(
    model: Model, parameters: Parameters, inputs: Mapping[str, Any], threads: int | None, seconds: float
) -> list[list[Dispatch]]:
    """The dispatches of several calls, each in the order of the program."""
    if model.device.startswith("cuda"):
        return _replayed(model, inputs, seconds)
    if model.device == "cpu":
        workers = f"--task_topology_group_count={threads or hardware.usable_cores()}"
        flags = ["--device=local-task", workers, *opening.WORKER_FLAGS, f"--device_allocator={opening.CPU_CACHE}"]
    elif model.device.startswith("vulkan"):
        device, _ = devices.candidates(model.artifact, model.artifact.main, model.device)[0]
        flags = [f"--device=vulkan://{devices.path(device)}"]
    else:
        raise DeviceError(f"Profiling works on the CPU, CUDA and Vulkan, not on {model.device}. Pass another --device.")
    events = "host-execution" if model.device == "cpu" else "dispatch-events"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = write_call(model, model.target, parameters, inputs, folder)
        _tool(
            folder,
            "iree-benchmark-module",
            *arguments,
            *flags,
            f"--benchmark_min_time={seconds}s",
            f"--device_profiling_mode={events},executable-metadata",
            "--device_profiling_output=profile",
        )
        rows = _tool(folder, "iree-profile", "export", "--format=ireeperf-jsonl", "profile")
    return _calls([json.loads(row) for row in rows.splitlines()])


def _replayed(model: Model, inputs: Mapping[str, Any], seconds: float) -> list[list[Dispatch]]:
    inspection = Inspection(model, inputs)
    calls, end = list[list[Dispatch]](), time.monotonic() + seconds
    while len(calls) < 3 or time.monotonic() < end:
        if (times := inspection.timed_launches()) is None:
            raise DeviceError(
                f"On {model.device}, a model cannot be profiled if it has state or a product that no kernel took, or if"
                f" an earlier release built it. In that case, run `anychip compile FILE -t {model.target} -o FILE`."
            )
        calls.append([Dispatch(*each) for each in times])
    return calls


def write_call(model: Model, target: str, parameters: Parameters, inputs: Mapping[str, Any], folder: Path) -> list[str]:
    """The files for one call, and the arguments with which IREE's tools make it from within `folder`."""
    entry = model.artifact.main
    module = entry.module(target)
    (folder / "code.vmfb").write_bytes(model.artifact.code(entry, target).data)
    parameters.index(entry, module).create_archive_file(str(folder / "weights.irpa"))
    arguments = ["--module=code.vmfb", "--parameters=model=weights.irpa", "--function=main"]
    call = Inspection(model, inputs)
    for position, array in enumerate(
        [*call.operands, *(parameters.get(entry, name) for name in model.signature.state)]
    ):
        (folder / f"{position}.bin").write_bytes(as_bytes(array).data)
        dtype = str(short_name(array.dtype))
        element = {"bool": "i1", "u8": "i8", "c64": "complex64"}.get(dtype, dtype)
        arguments.append(f"--input={'x'.join([*map(str, array.shape), element])}=@{position}.bin")
    return [*arguments, f"--input=&{call.workspace_bytes}xi8"] if module.workspace else arguments


def _tool(folder: Path, name: str, *arguments: str) -> str:
    path = Path(*import_module("iree._runtime_libs").__path__, name)
    process = processes.run([path, *arguments], folder=folder)
    if process.returncode:
        report = process.stderr[:300].decode(errors="replace")
        raise DeviceError(f"Cannot profile: {name} failed with status {process.returncode}. {report}")
    return process.stdout.decode()


def _calls(rows: Sequence[dict[str, Any]]) -> list[list[Dispatch]]:
    events = [row for row in rows if row["record_type"] == "host_execution_event" and row["op"] == "dispatch"]
    for row in (row for row in rows if row["record_type"] == "dispatch_event"):  # on a GPU
        events.append(
            row | {f"{edge}_host_time_ns": row[f"{edge}_driver_host_cpu_time_ns"] for edge in ("start", "end")}
        )
    events.sort(key=lambda event: (event["submission_id"], event["command_index"]))
    places = [(event["key"], event["command_index"]) for event in events]
    length = next((n for n in range(1, len(places)) if places[n:] == places[:-n]), len(places) or 1)
    return [_timed(events[start : start + length]) for start in range(0, len(events) - length + 1, length)]


def _timed(events: Sequence[dict[str, Any]]) -> list[Dispatch]:
    """Each gets the time since the last one ended, so that waits count, and work done side by side counts once."""
    clock, dispatches = events[0]["start_host_time_ns"], []
    for event in events:
        end = max(event["end_host_time_ns"], clock)
        dispatches.append(Dispatch(event["key"], (end - clock) / 1e6))
        clock = end
    return dispatches

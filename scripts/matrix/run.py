"""The second half of the matrix: run the files beside PyTorch, with seeded weights. Needs no compiler.

python scripts/matrix/run.py large families -i DIR --devices cuda,vulkan [--time] [--json FILE]
python scripts/matrix/run.py race -i DIR --devices cuda --time --compile reduce-overhead max-autotune

torch.compile is slow to build, so keep TORCHINDUCTOR_CACHE_DIR from one run to the next.
"""

import argparse
import copy
import json
import multiprocessing.connection
import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import suites
import timing
import torch
from torch.utils import _pytree as pytree

import anychip
from anychip.core.dtypes import NUMPY, to_numpy
from anychip.core.tolerances import difference, tolerance_for
from anychip.profiling import profile


class Job(NamedTuple):
    suite: str
    name: str
    entry: suites.Entry
    dtype: str
    path: Path
    device: str
    timed: bool
    peers: list[str]
    profiled: bool


def moved(call: suites.Call, device: str, dtype: torch.dtype | None) -> suites.Call:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    return pytree.tree_map_only(torch.Tensor, move, call)


def converted(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """As transformers loads it: the rotary frequencies stay in f32."""
    twin = copy.deepcopy(module).to(dtype)
    for name, buffer in module.named_buffers():
        if name.endswith("inv_freq"):
            twin.get_buffer(name).data = buffer
    return twin


def flat(output: Any) -> list[Any]:
    leaves = suites.families.tensors(output).values() if hasattr(output, "to_tuple") else pytree.tree_leaves(output)
    return [to_numpy(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]


def explain(call: int, output: int, found: np.ndarray, wanted: np.ndarray) -> str:
    text = f"\n  call {call}, output {output}: {difference(found, wanted)}"
    if found.shape == wanted.shape:
        ours, theirs = (array.astype(np.complex128 if array.dtype.kind == "c" else float) for array in (found, wanted))
        for place in map(tuple, np.argwhere(~np.isclose(ours, theirs, 0.05, 0.01, equal_nan=True))[:3].tolist()):
            text += f"; {ours[place]:.4g} for {theirs[place]:.4g} at {list(place)}"
    return text


@torch.no_grad()
def measure(job: Job, wait_for_turn: Callable[[], Any]) -> dict[str, Any]:
    """The error is against PyTorch in f32, on inputs that were rounded to the job's dtype."""
    _, _, entry, dtype, path, device, timed, peers, profiled = job
    home = "cuda" if entry.large and torch.cuda.is_available() else "cpu"
    torch.backends.mkldnn.enabled = False  # in torch 2.11 it gets some bf16 convolutions wrong
    torch.backends.mha.set_fastpath_enabled(False)
    with torch.device(home):
        case = suites.make(entry)
    model = anychip.load(path, device, weights=case.module.state_dict(), check=False)
    narrow = None if dtype == "f32" else getattr(torch, NUMPY[dtype].name)
    twin = converted(case.module, narrow) if narrow and timed else None
    if hasattr(twin, "config") and not any("attention_mask" in kwargs for _, kwargs in case.calls):
        timing.without_masks(twin)
    module = copy.deepcopy(case.module).float() if narrow and not entry.large else case.module
    row: dict[str, Any] = {"error": 0.0, "right": True, "times": []}
    races = []
    for position, call in enumerate(case.calls):
        call = moved(call, home, narrow)
        wide = moved(call, home, narrow and torch.float32)
        ours = moved(call, "cuda" if device.startswith("cuda") else "cpu", None)
        try:
            outputs = model(*ours[0], **ours[1])
        except anychip.DeviceError as error:
            if "32-bit indices" not in str(error):
                raise
            row["refused"] = f"; call {position} is refused: {error}"
            continue
        actual, expected = flat(outputs), flat(module(*wide[0], **wide[1]))
        if device.startswith("cuda") and not model.signature.state:  # later calls of a shape are replayed
            copies = [moved(call, "cuda", None) for _ in range(4 if sum(x.nbytes for x in actual) < 1 << 26 else 1)]
            for again in [model(*args, **kwargs) for args, kwargs in copies]:
                if [x.tobytes() for x in flat(again)] != [x.tobytes() for x in actual]:
                    row |= {"right": False, "detail": f"call {position} gives other results when it is repeated"}
        if model.signature.mutated_inputs:  # they count as further outputs
            actual, expected = actual + flat(ours), expected + flat(wide)
        for line in entry.mismatches(outputs, module, wide[0]) if entry.mismatches else ():
            row |= {"right": False, "detail": f"{row.get('detail', '')}\n  call {position}: {line}"}
        for number, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
            gap = difference(found, wanted)
            row["error"] = max(row["error"], gap.relative)
            tolerance = tolerance_for(found.dtype, model.artifact.main.program.precision)
            if not entry.mismatches and not gap.within(tolerance):
                row |= {"right": False, "detail": row.get("detail", "") + explain(position, number, found, wanted)}
        if timed and position in case.timed:
            race = timing.Race(partial(model, *ours[0], **ours[1]), twin or case.module, call, peers)
            races.append((race, ours[1]))
    if races:
        wait_for_turn()
    for race, inputs in races:
        row["times"].append(race.run())
        if profiled and inputs:
            arrays = {name: to_numpy(value) for name, value in inputs.items()}
            row["times"][-1]["profile"] = asdict(profile(model, arrays, seconds=0))
    return row


def report(pipe: Any, job: Job) -> None:
    try:
        pipe.send(measure(job, lambda: (pipe.send(None), pipe.recv())))
    except Exception as error:
        pipe.send({"right": False, "detail": f"{type(error).__name__}: {error}"[:400]})


def receive(pipe: Any) -> dict[str, Any] | None:
    """`None` if the job is ready to be timed."""
    try:
        return pipe.recv() if pipe.poll() else {"right": False, "detail": "timed out"}
    except (EOFError, OSError):
        return {"right": False, "detail": "crashed"}


def finish(job: Job, row: dict[str, Any]) -> dict[str, Any]:
    row = {"suite": Path(job.suite).stem, "case": job.name, "dtype": job.dtype, "device": job.device, **row}
    verdict = f"error {row['error']:.1e}{row.get('refused', '')}" if row["right"] else f"WRONG: {row['detail']}"
    times = (f"\n  {timing.describe(each)}" for each in row.get("times", ()))
    print(f"{job.name} {job.dtype} {job.device}: {verdict}{''.join(times)}", flush=True)
    return row


def run_all(jobs: list[Job], at_once: int, timeout: float) -> list[dict[str, Any]]:
    """Each in a process of its own, so that a crash or a hang is one result. Forked, so that imports are paid once.

    Jobs are prepared side by side, and each is timed while the others wait.
    """
    context, rows = multiprocessing.get_context("fork"), []
    waiting, running, ready = jobs[::-1], {}, {}
    while waiting or running or ready:
        while waiting and not ready and len(running) < at_once:
            job = waiting.pop()
            ours, theirs = context.Pipe()
            process = context.Process(target=report, args=(theirs, job))
            process.start()
            theirs.close()
            running[ours] = job, process, time.monotonic() + timeout
        if not running:
            pipe, (job, process) = ready.popitem()
            running[pipe] = job, process, time.monotonic() + timeout
            pipe.send(None)
        answered = multiprocessing.connection.wait(running, 1)
        for pipe, (job, process, deadline) in list(running.items()):
            if pipe in answered or time.monotonic() > deadline:
                del running[pipe]
                if (row := receive(pipe)) is None:
                    ready[pipe] = job, process
                    continue
                rows.append(finish(job, row))
                process.kill()
                process.join()
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+")
    parser.add_argument("-i", "--input", type=Path, required=True, help="the folder that build.py wrote")
    parser.add_argument("--devices", default="cuda,vulkan")
    parser.add_argument("--only", nargs="+", help="names of cases")
    parser.add_argument("--time", action="store_true", help="also time the large cases, one at a time")
    parser.add_argument("--compile", nargs="+", default=[], choices=timing.MODES, help="and time torch.compile so")
    parser.add_argument("--profile", action="store_true", help="and write where our time goes to the JSON file")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one case")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # nor does CUDA, which the usual check would start
    jobs = []
    for suite in options.suites:
        for name, entry in suites.entries(suite).items():
            paths = {dtype: options.input / suites.file_name(suite, name, dtype) for dtype in entry.dtypes}
            built = {dtype: path for dtype, path in paths.items() if path.exists() and name in (options.only or [name])}
            if built:
                with torch.device("meta") if entry.large else nullcontext():
                    suites.make(entry)  # imports its model's code
            for dtype, path in built.items():
                backends = {module.backend for module in anychip.Artifact.open(path).main.modules}
                devices = [device for device in options.devices.split(",") if device.partition(":")[0] in backends]
                jobs += [
                    Job(suite, name, entry, dtype, path, device, options.time, options.compile, options.profile)
                    for device in devices
                ]
    rows = run_all(jobs, options.jobs, options.timeout)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    print(timing.summary([each for row in rows for each in row.get("times", ())]), end="")
    right = sum(row["right"] for row in rows)
    print(f"{right} of {len(rows)} right")
    return int(right < len(rows) or not rows)


if __name__ == "__main__":
    sys.exit(main())

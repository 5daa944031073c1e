"""The second half of the matrix: run the files beside PyTorch, with seeded weights. Needs no compiler.

python scripts/matrix/run.py large families -i DIR --devices cuda,vulkan [--time] [--json FILE]
"""

import argparse
import copy
import json
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import suites
import torch
from torch.utils import _pytree as pytree

import anychip
from anychip.dtypes import NUMPY, to_numpy
from anychip.numerics import difference, tolerance_for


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


def race(contenders: dict[str, Any], call: suites.Call, seconds: float = 1.5) -> dict[str, float]:
    """Median milliseconds for each, taking turns, with the device synchronised inside the timed region."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    end = time.perf_counter() + seconds
    while min(map(len, times.values())) < 10 or time.perf_counter() < end:
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender(*call[0], **call[1])
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(values[3:]) for name, values in times.items()}


@torch.no_grad()
def measure(suite: str, name: str, dtype: str, path: Path, device: str, timed: bool) -> dict[str, Any]:
    """The error is against PyTorch in f32, on inputs that were rounded to `dtype`."""
    entry = suites.entries(suite)[name]
    home = "cuda" if entry.large and torch.cuda.is_available() else "cpu"
    torch.backends.mha.set_fastpath_enabled(False)
    with torch.device(home):
        case = suites.make(entry)
    model = anychip.load(path, device, weights=case.module.state_dict(), check=False)
    narrow = None if dtype == "f32" else getattr(torch, NUMPY[dtype].name)
    twin = converted(case.module, narrow) if narrow else None
    row: dict[str, Any] = {"error": 0.0, "right": True, "times": []}
    for position, call in enumerate(case.calls):
        call = moved(call, home, narrow)
        wide = moved(call, home, narrow and torch.float32)
        ours = moved(call, "cuda" if device.startswith("cuda") else "cpu", None)
        actual, expected = flat(model(*ours[0], **ours[1])), flat(case.module(*wide[0], **wide[1]))
        for found, wanted in zip(actual, expected, strict=True):
            gap = difference(found, wanted)
            row["error"] = max(row["error"], gap.relative)
            if not gap.within(tolerance_for(found.dtype, model.artifact.manifest.program.precision)):
                row |= {"right": False, "detail": f"call {position}: {gap}"}
        if timed and position in case.timed:
            eager = twin or case.module
            shape = list(pytree.tree_leaves(call)[0].shape)
            contenders = {"anychip": lambda *_, ours=ours, **__: model(*ours[0], **ours[1]), "eager": eager}
            row["times"].append({"shape": shape, **race(contenders, call)})
    return row


def report(pipe: Any, *job: Any) -> None:
    torch.set_num_threads(2)
    try:
        pipe.send(measure(*job))
    except Exception as error:
        pipe.send({"right": False, "detail": f"{type(error).__name__}: {error}"[:400]})


def isolated(job: tuple[Any, ...], timeout: float) -> dict[str, Any]:
    """In a process of its own, so that a crash or a hang is one result."""
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=report, args=(theirs, *job))
    process.start()
    theirs.close()
    try:
        row = ours.recv() if ours.poll(timeout) else {"right": False, "detail": "timed out"}
    except EOFError:
        row = {"right": False, "detail": "crashed"}
    process.join(5)
    process.kill()
    suite, name, dtype, _, device, _ = job
    row = {"suite": Path(suite).stem, "case": name, "dtype": dtype, "device": device, **row}
    verdict = f"error {row['error']:.1e}" if row["right"] else f"WRONG: {row['detail']}"
    times = (
        f"; {t['shape']}: {t['anychip']:.3f} ms, eager {t['eager']:.3f} ms, {t['anychip'] / t['eager']:.2f}x its time"
        for t in row.get("times", ())
    )
    print(f"{name} {dtype} {device}: {verdict}{''.join(times)}", flush=True)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+")
    parser.add_argument("-i", "--input", type=Path, required=True, help="the folder that build.py wrote")
    parser.add_argument("--devices", default="cuda,vulkan")
    parser.add_argument("--only", nargs="+", help="names of cases")
    parser.add_argument("--time", action="store_true", help="also time the large cases, one at a time")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=180, help="seconds for one case")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["__main__", "transformers.modeling_utils"])
    jobs = [
        (suite, name, dtype, path, device, options.time)
        for suite in options.suites
        for name, entry in suites.entries(suite).items()
        for dtype in entry.dtypes
        if name in (options.only or [name]) and (path := options.input / suites.file_name(suite, name, dtype)).exists()
        for device in options.devices.split(",")
        if any(target.startswith(device.partition(":")[0]) for target in anychip.Artifact.open(path).targets)
    ]
    with ThreadPoolExecutor(1 if options.time else options.jobs) as pool:
        rows = list(pool.map(lambda job: isolated(job, options.timeout), jobs))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    right = sum(row["right"] for row in rows)
    print(f"{right} of {len(rows)} right")
    return int(right < len(rows) or not rows)


if __name__ == "__main__":
    sys.exit(main())

"""The second half of the comparison across backends: each file's error and time on each device. Needs no compiler.

python scripts/matrix/run.py families tests/cases/operators.py -i DIR --devices cpu,cuda,vulkan [--time]
"""

import argparse
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2]))
sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

import torch
from cases import suites
from helpers import isolation, matrix

import anychip
from benchmarks import gpu, harness


@torch.no_grad()
def measure(options: argparse.Namespace, suite: str, name: str, dtype: str, device: str) -> dict[str, Any]:
    """PyTorch is timed where the tensors are: on the card for CUDA, and otherwise on one thread of the CPU."""
    recipe, place, times = suites.recipes(suite)[name], suites.place(device), []
    case, model = matrix.load(recipe, options.input / suites.file_name(suite, name, dtype), device)
    verdict, narrow = matrix.judge(recipe, case, model, dtype), suites.NARROW.get(dtype)
    for position in (case.timed or [0]) if options.time and not verdict.faults else ():
        twin = (suites.narrowed(case.module, narrow) if narrow else case.module).to(place)
        args, kwargs = call = suites.moved(case.calls[position], place, narrow)
        contenders = {"anychip": harness.timed(model, *args, **kwargs)}
        contenders |= {who: harness.timed(peer) for who, peer in gpu.peers(twin, call, options.compile).items()}
        times.append(harness.medians(harness.race(contenders, harness.GPU)))
    return asdict(verdict) | {"ms": times}


def report(options: argparse.Namespace, job: tuple[str, str, str, str]) -> dict[str, Any]:
    """Each job has a process of its own, so that a crash or a hang is one result."""
    try:
        row = isolation.forked(partial(measure, options, *job), options.timeout)
    except (isolation.Crash, isolation.Failure) as error:
        row = {"faults": [str(error).strip()], "refusals": [], "ms": []}
    lines = [f"{' '.join(job[1:])}: {'WRONG' if row['faults'] else 'error ' + format(row['error'], '.1e')}"]
    lines += [*row["faults"], *(f"refused in {refusal}" for refusal in row["refusals"])]
    lines += [", ".join(f"{who} {ms:.3f} ms" for who, ms in times.items()) for times in row["ms"]]
    print("\n  ".join(lines), flush=True)
    return dict(zip(("suite", "case", "dtype", "device"), job, strict=True)) | {"right": not row["faults"]} | row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+", type=suites.named)
    parser.add_argument("-i", "--input", type=Path, required=True, help="the folder that build.py wrote")
    parser.add_argument("--devices", default="cuda,vulkan")
    parser.add_argument("--only", nargs="+", help="names of cases")
    parser.add_argument("--time", action="store_true", help="also time each case beside PyTorch, one at a time")
    parser.add_argument("--compile", nargs="+", default=[], choices=gpu.MODES, help="and time torch.compile so")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one case")
    parser.add_argument("--json", type=Path)
    options, jobs = parser.parse_args(), []
    isolation.prepare()
    for case in suites.select(options.suites, options.only):
        if (path := options.input / suites.file_name(*case)).exists():
            backends = {module.backend for module in anychip.Artifact.open(path).main.modules}
            jobs += [(*case, device) for device in options.devices.split(",") if device.partition(":")[0] in backends]
    if not jobs:
        parser.error(f"{options.input} has no file of those cases with code for {options.devices}")
    with ProcessPoolExecutor(1 if options.time else max(options.jobs, 1), multiprocessing.get_context("fork")) as pool:
        rows = list(pool.map(partial(report, options), jobs))
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    print(f"{(right := sum(row['right'] for row in rows))} of {len(rows)} right")
    return int(right < len(rows))


if __name__ == "__main__":
    sys.exit(main())

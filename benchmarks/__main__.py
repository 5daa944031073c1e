"""Run benchmarks, print their tables, and write their results as JSON.

python -m benchmarks cpu generation                      # beside the peers, which need the `bench` extra
python -m benchmarks cpu:resnet-50,vit-base --no-peers --baseline ../other/src
python -m benchmarks gpu --targets cuda:sm_90 --build    # then the same without --build, where there is no compiler
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import anychip
from benchmarks import ROOT, results
from benchmarks.catalog import BENCHMARKS, run_case
from benchmarks.checkout import Checkout
from benchmarks.run import BASELINE, OURS


def selection(text: str) -> tuple[str, list[str]]:
    name, _, cases = text.partition(":")
    if name not in BENCHMARKS:
        raise argparse.ArgumentTypeError(f"there is no benchmark {name!r}, only {', '.join(BENCHMARKS)}")
    known = list(BENCHMARKS[name].cases)
    if unknown := [case for case in cases.split(",") if cases and case not in known]:
        raise argparse.ArgumentTypeError(f"{name} has no case {unknown[0]!r}, only {', '.join(known)}")
    return name, cases.split(",") if cases else known


def source(text: str) -> Path:
    if not Path(text, "anychip/__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} has no package anychip; give a checkout's src folder")
    return Path(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    listing = "\n".join(f"  {name}: {', '.join(each.cases)}" for name, each in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, f"benchmarks:\n{listing}", [], argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("benchmarks", nargs="+", type=selection, metavar="NAME[:CASE,...]")
    add("--baseline", type=source, metavar="SRC", help="another checkout's source, as a contender")
    add("--no-peers", dest="peers", action="store_false", help="leave out every contender but the checkouts")
    add("--device", help="by default, each benchmark's own")
    add("--targets", help="by default, the device's backend")
    add("--threads", type=positive, default=2)
    add("--jobs", type=positive, default=1, help="cases that are built or prepared at once; for the wide benchmarks")
    add("--rounds", type=positive, help="by default, each benchmark's own")
    add("--files", type=Path, default=ROOT / "build/benchmarks", metavar="DIR", help="keeps what is slow to build")
    add("--build", action="store_true", help="only build anychip's files")
    add("--output", type=Path, metavar="DIR", help="for the results; by default the folder of --files")
    add("--model", help="another id or folder, for embeddings, endurance, quantization, generation and serving")
    add("--texts", nargs=4, type=Path, metavar=("CALIBRATION", "WIKITEXT", "MANUAL", "CODE"), help="for quantization")
    add("--stsb", type=Path, metavar="CSV", help="for embeddings, the STS Benchmark's test set")
    add("--tuning", type=Path, help="for tuning, a file from `anychip tune`; by default it tunes here")
    return parser.parse_args(arguments)


def in_waves(function: Callable[[str], dict], cases: list[str], jobs: int) -> Iterator[dict]:
    """No case starts until the last wave has ended, since it would hold up those that wait to be timed."""
    if jobs == 1:
        yield from map(function, cases)
        return
    for wave in (cases[first : first + jobs] for first in range(0, len(cases), jobs)):
        with ExitStack() as stack:
            pools = [stack.enter_context(ProcessPoolExecutor(1, get_context("fork"))) for _ in wave]
            futures = [pool.submit(function, case) for pool, case in zip(pools, wave, strict=True)]
            yield from ({} if future.exception() else future.result() for future in futures)


def run_benchmark(name: str, cases: list[str], given: argparse.Namespace, checkouts: dict[str, Checkout]) -> dict:
    """A case that fails is printed and listed, and the others go on."""
    benchmark, options = BENCHMARKS[name], argparse.Namespace(**vars(given))
    options.device = given.device or benchmark.device
    options.targets = given.targets or options.device.partition(":")[0]
    result = {"benchmark": name, "rows": {}, "medians_ms": {}, "against_baseline": {}, "failed": []}
    jobs = options.jobs if options.build or benchmark.worst_first else 1
    for case, outcome in zip(cases, in_waves(partial(run_case, name, options, checkouts), cases, jobs), strict=True):
        result["failed"] += [] if outcome else [case]
        for key, figures in outcome.items():
            result[key] |= figures
    if not options.build:
        result["rows"] = dict(sorted(result["rows"].items(), key=lambda row: row[1].get(benchmark.worst_first, 0)))
        result["rows"] |= results.means(result["rows"]) if benchmark.mean else {}
        result |= results.setting(benchmark, options) | {"sources": {who: x.digest for who, x in checkouts.items()}}
        (folder := options.output or options.files).mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(result, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
        if result["rows"]:  # most figures are ratios to a peer
            print(f"\n{results.table(benchmark, result)}", flush=True)
    return result


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    sources = {OURS: Path(anychip.__file__).parents[1], BASELINE: options.baseline}
    with tempfile.TemporaryDirectory() as scratch:
        checkouts = {who: Checkout(x, Path(scratch, who), options.files / who) for who, x in sources.items() if x}
        found = [run_benchmark(name, cases, options, checkouts) for name, cases in options.benchmarks]
    if options.baseline and not options.build:
        print(results.baseline_table(found))
    if failed := [f"{result['benchmark']}:{case}" for result in found for case in result["failed"]]:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

"""A benchmark's results, which are JSON values, and their tables in Markdown."""

import argparse
import platform
import re
import statistics
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import anychip
from benchmarks.run import Benchmark, Rows

NOISE = 0.03  # a checkout is called slower or faster if it differs by more in three rounds of four


def setting(benchmark: Benchmark, options: argparse.Namespace) -> dict[str, Any]:
    """The machine and the versions."""
    processor, versions = platform.machine(), {"anychip": anychip.__version__}
    with suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    machine = f"{options.threads} threads of {processor}"
    if options.device != "cpu":
        machine = f"{options.device} beside {processor}"
        with suppress(OSError, subprocess.CalledProcessError):
            query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
            machine = subprocess.check_output(query, text=True).splitlines()[0].replace(", ", ", driver ")
    for package in ("iree-base-runtime", *benchmark.packages):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"machine": machine, "versions": versions}


def means(rows: Rows) -> Rows:
    figures = list(rows.values())
    shared = (
        [name for name in figures[0] if all(isinstance(row.get(name), float) and row[name] for row in figures)]
        if len(rows) > 1
        else []
    )
    found = {name: statistics.geometric_mean(row[name] for row in figures) for name in shared}
    return {"geometric mean": found} if found else {}


def _cell(template: str, figures: dict[str, Any]) -> str:
    try:
        return re.sub(r"(?<=\de-)0", "", template.format(**figures))
    except KeyError:
        return ""


def _markdown(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [head, ["---"] * len(head), *rows])


def table(benchmark: Benchmark, result: dict[str, Any]) -> str:
    """Without the columns that no row has."""
    rows = result["rows"]
    columns = {name: [_cell(template, row) for row in rows.values()] for name, template in benchmark.columns.items()}
    columns = {benchmark.heading: list(rows)} | {name: cells for name, cells in columns.items() if any(cells)}
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    text = _markdown(list(columns), [list(line) for line in zip(*columns.values(), strict=True)])
    return f"{text}\nOn {result['machine']}, with {versions}.\n"


def baseline_table(results: list[dict[str, Any]]) -> str:
    rows = []
    for result in results:
        for label, (low, middle, high) in result["against_baseline"].items():
            verdict = "WORSE" if low > 1 + NOISE else "better" if high < 1 - NOISE else "level"
            rows.append([f"{result['benchmark']}: {label}", f"{middle:.3f}", f"{low:.3f} to {high:.3f}", verdict])
    return _markdown(["Measure", "Ours over the baseline's", "The middle half of the rounds", "Verdict"], rows)

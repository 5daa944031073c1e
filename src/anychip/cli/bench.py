import argparse
import json
import statistics
import time
from dataclasses import asdict
from typing import Any

from anychip.cli import options as shared

_LINES = 20  # of each table
HELP = "Time calls of a compiled model, with NumPy in and out."
EXAMPLES = ("bench model.anychip --device cuda --inputs in.npz", "bench model.anychip --profile")


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("--seconds", type=float, default=2.0, metavar="S", help="how long to measure (default: 2)")
    parser.add_argument("--profile", action="store_true", help="also show the time by kernel and by PyTorch module")
    shared.add_json(parser)


def run(options: argparse.Namespace) -> int:
    model, inputs = shared.load_model(options)
    for _ in range(2):
        model.run(inputs)
    times: list[float] = []
    end = time.perf_counter() + options.seconds
    while len(times) < 5 or time.perf_counter() < end:
        start = time.perf_counter()
        model.run(inputs)
        times.append(1e3 * (time.perf_counter() - start))
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    figures = {
        "median_ms": statistics.median(times),
        "min_ms": min(times),
        "p90_ms": statistics.quantiles(times, n=10)[-1],
    }
    report: dict[str, Any] = {
        "device": model.device,
        "target": model.target,
        "inputs": shapes,
        "calls": len(times),
        **figures,
    }
    if options.profile:
        from anychip.profiling import profile

        report["profile"] = asdict(profile(model, inputs, options.seconds))
    if options.json:
        print(json.dumps(report))
        return 0
    print(f"{model.target} on {model.device}, {', '.join(f'{name} {shape}' for name, shape in shapes.items())}")
    print(", ".join(f"{key[:-3]} {value:.3f} ms" for key, value in figures.items()), f"({len(times)} calls)")
    for title in ("kernel", "module") if options.profile else ():
        lines = report["profile"][f"by_{title}"]
        print(f"\n{'ms':>9} {'share':>6} {'calls':>6}  {title}")
        for line in lines[:_LINES]:
            print(f"{line['ms']:9.3f} {line['share']:6.1%} {line['calls']:6}  {line['name']}")
        if rest := lines[_LINES:]:
            print(f"{sum(line['ms'] for line in rest):9.3f} {'':13}  {len(rest)} more, which --json lists")
    return 0

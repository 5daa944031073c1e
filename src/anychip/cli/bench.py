import argparse
import json
import statistics
import time

from anychip.cli import options as shared

HELP = "Time calls of a compiled model, with NumPy in and out."


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("--seconds", type=float, default=2.0, metavar="S", help="how long to measure (default: 2)")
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
    if options.json:
        print(
            json.dumps(
                {"device": model.device, "target": model.target, "inputs": shapes, "calls": len(times), **figures}
            )
        )
    else:
        print(f"{model.target} on {model.device}, {', '.join(f'{name} {shape}' for name, shape in shapes.items())}")
        print(
            ", ".join(f"{name.removesuffix('_ms')} {value:.3f} ms" for name, value in figures.items()),
            f"({len(times)} calls)",
        )
    return 0

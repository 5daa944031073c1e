"""Race anychip against ONNX Runtime, OpenVINO and PyTorch on the CPU. Needs the `bench` extra.

python scripts/bench/cpu.py [WORKLOAD ...] [--races f32 torch bf16 exact int8] [--chart docs/cpu.svg]
"""

import argparse
import gc
import json
import statistics
import time
from pathlib import Path

import chart
import torch
import workloads
from contenders import Call, Contenders, Fail
from peak import peak
from torch.utils.flop_counter import FlopCounterMode

from anychip.core.tolerances import TOLERANCES, difference

_FUSED = ", transformer optimiser"
_TURN = 0.15  # seconds


def entrants(contenders: Contenders, races: list[str]) -> dict[str, Call]:
    calls = {"anychip": contenders.anychip("f32")} if races != ["bf16"] else {}
    for dtype in sorted({"f32", "int8"} & {*races}):
        suffix, int8 = " int8" * (dtype == "int8"), dtype == "int8"
        calls |= {"anychip int8": contenders.anychip("w8a8")} if int8 else {}
        calls |= {
            f"OpenVINO{suffix}": contenders.openvino(dtype),
            f"ONNX Runtime{suffix}": contenders.onnx_runtime(int8=int8),
        }
        try:
            calls |= (
                {f"ONNX Runtime{suffix}{_FUSED}": contenders.onnx_runtime(True, int8)}
                if contenders.workload.fusions
                else {}
            )
        except Fail:
            print(f"{contenders.folder.name}: ONNX Runtime cannot load what its transformer optimiser wrote")
    if "torch" in races:
        calls |= {"torch.compile": contenders.torch_compile(), "PyTorch eager": contenders.eager()}
    if "bf16" in races:
        calls |= {"anychip bf16": contenders.anychip("bf16"), "OpenVINO bf16": contenders.openvino("bf16")}
    if "exact" in races:
        calls["anychip exact"] = contenders.anychip("f32", exact=True)
    return calls


def race(calls: dict[str, Call], rounds: int) -> dict[str, float]:
    """Median milliseconds. Each turn is a pause, so that the last one's threads stop spinning, and then calls."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.1)
            turn: list[float] = []
            while sum(turn) < _TURN:
                start = time.perf_counter()
                call()
                turn.append(time.perf_counter() - start)
            times[name] += turn[1:] or turn  # the first warms the caches, unless it is too long for that to matter
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def operations(contenders: Contenders) -> int:
    """Of the products and convolutions as PyTorch defines them, whatever a contender manages to skip."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        contenders.eager()()
    return counter.get_total_flops()


def measure(name: str, options: argparse.Namespace) -> dict:
    contenders = Contenders(workloads.make(name), options.cache / name, options.threads)
    calls, expected = entrants(contenders, options.races), contenders.eager()()
    errors = {entrant: difference(call(), expected).relative for entrant, call in calls.items()}
    for entrant, error in errors.items():
        if (
            "bf16" not in entrant
            and "int8" not in entrant
            and not error <= (1 if "anychip" in entrant else 100) * TOLERANCES["f32"]
        ):
            raise SystemExit(f"{entrant} is wrong on {name}: its relative error is {error:.2g}")
    times = race(calls, options.rounds)
    for fused in [entrant for entrant in times if entrant.endswith(_FUSED)]:
        times[fused.removesuffix(_FUSED)] = min(times[fused.removesuffix(_FUSED)], times.pop(fused))
    print(f"{name}: {', '.join(f'{entrant} {ms:.2f} ms' for entrant, ms in times.items())}", flush=True)
    return {"ms": times, "errors": errors, "operations": operations(contenders)}


def ratios(result: dict, rate: float) -> dict[str, float]:
    """Above 1 where anychip is faster, but for the errors and the exact shape, which are above 1 where it is worse."""
    ms, errors, row = result["ms"], result["errors"], {}
    peers = ("ONNX Runtime", "OpenVINO", "torch.compile", "PyTorch eager")
    row |= {peer: ms[peer] / ms["anychip"] for peer in peers if peer in ms}
    if "OpenVINO" in ms:
        row["the faster of the first two"] = min(row["ONNX Runtime"], row["OpenVINO"])
    if "anychip" in ms:
        row["share of the FMA peak"] = result["operations"] / ms["anychip"] * 1e3 / rate
    if "anychip bf16" in ms:
        row["OpenVINO, both in bf16"] = ms["OpenVINO bf16"] / ms["anychip bf16"]
        row["bf16 error over OpenVINO's"] = errors["anychip bf16"] / errors["OpenVINO bf16"]
    if "anychip int8" in ms:
        row["w8a8 over our f32"] = ms["anychip"] / ms["anychip int8"]
        for peer in peers[:2]:
            row[f"{peer}, both in int8"] = ms[f"{peer} int8"] / ms["anychip int8"]
            row[f"int8 error over {peer}'s"] = errors["anychip int8"] / errors[f"{peer} int8"]
    if "anychip exact" in ms:
        row["time over the exact shape's"] = ms["anychip"] / ms["anychip exact"]
    return row


def table(rows: dict[str, dict[str, float]]) -> str:
    columns = list(next(iter(rows.values())))
    rows = rows | {"geometric mean": {c: statistics.geometric_mean(row[c] for row in rows.values()) for c in columns}}
    lines = [["Model", *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *(f"{row[column]:.2f}" for column in columns)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(workloads.WORKLOADS), help=", ".join(workloads.WORKLOADS))
    every = ["f32", "torch", "bf16", "exact"]
    parser.add_argument("--races", nargs="+", choices=[*every, "int8"], default=every)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[2] / "build/bench")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path, help="an SVG file")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rate, results = peak(options.threads), {}
    print(f"The FMA peak on {options.threads} threads is {rate / 1e9:.0f} GOP/s", flush=True)
    for name in options.workloads:
        results[name] = measure(name, options)
        gc.collect()
    print(table({name: ratios(result, rate) for name, result in results.items()}))
    if options.json:
        options.json.write_text(json.dumps({"peak": rate, "results": results}, indent=1))
    if options.chart:
        times = {name: result["ms"] for name, result in results.items()}
        chart.draw(times, f"f32 on {options.threads} CPU threads; higher is faster", options.chart)


if __name__ == "__main__":
    main()

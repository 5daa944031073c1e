"""Run PyTorch's OpInfo samples for the Core ATen operators through anychip, and write the table in docs/operators.md.

    python scripts/sweep_operators.py --targets cpu,vulkan        # what has no saved result yet
    python scripts/sweep_operators.py --targets cpu sort topk     # these again, with each failing sample

A sample is right, refused (a `CompileError`), or wrong (other values than eager PyTorch's, or a crash).
The exit status is 1 if any is wrong.
"""

import argparse
import json
import logging
import multiprocessing
import re
import sys
import time
import warnings
from collections import Counter, defaultdict
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from operator_samples import RANDOM, Sample, core_operators, samples
from torch import Tensor, nn

import anychip
from anychip.errors import CompileError

ROOT = Path(__file__).parent.parent
_TABLE = re.compile(r"(?<=<!-- sweep -->\n).*(?=<!-- /sweep -->)", re.DOTALL)
_TOLERANCES = {torch.float32: 1e-4, torch.complex64: 1e-4, torch.float64: 1e-4, torch.half: 5e-3, torch.bfloat16: 3e-2}
_BATCH = 48
_PATIENCE = 300  # seconds

Verdict = tuple[str, str]  # and the reason
Results = dict[str, list[list[str]]]  # for each operator: the type, the call, the verdict and the reason


class Batch(nn.Module):
    """Its weight has no value. So the compile checks nothing, and every wrong value reaches our own comparison."""

    def __init__(self, batch: list[Sample]):
        super().__init__()
        self.batch, self.weight = batch, nn.Parameter(torch.empty(1, device="meta"))

    def forward(self, shift: Tensor, *tensors: Tensor) -> Any:
        feed = iter(tensors)
        return [sample(feed) for sample in self.batch], self.weight + shift


def _alike(x: Tensor, y: Tensor) -> bool:
    return x.is_floating_point() and (x.dtype, x.shape) == (y.dtype, y.shape)


def expected(sample: Sample, results: list[Tensor]) -> list[Tensor]:
    """PyTorch's result. Where its own rounding or overflow shows, as in gelu(inf), its result in f64 counts too."""
    eager = sample(iter(sample.inputs()))
    with suppress(RuntimeError, ValueError):
        wide = sample(x.double() if x.is_floating_point() else x for x in sample.inputs())
        return [
            torch.where(ours == exact.to(x.dtype), exact.to(x.dtype), x) if _alike(ours, x) else x
            for ours, x, exact in zip(results, eager, wide, strict=True)
        ]
    return eager


def judge(sample: Sample, results: list[Tensor], exact_near_zero: bool) -> Verdict:
    try:
        for ours, theirs in zip(results, expected(sample, results), strict=True):
            tolerance = _TOLERANCES.get(theirs.dtype, 0)
            # Terms of a sum cancel, so its error follows the size of the typical result and not its own.
            sizes = theirs[theirs.isfinite()].abs().double() if tolerance else torch.zeros(0)
            scale = 1e-2 if exact_near_zero or not sizes.numel() else max(float(sizes.median()), 0.1)
            torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    except (AssertionError, ValueError) as error:
        return "wrong", " ".join(str(error).split())[:300]
    return "right", ""


def _attempt(batch: list[Sample], target: str, pointwise: bool, pipe: Connection) -> None:
    inputs = (torch.zeros(1), *(x for sample in batch for x in sample.inputs()))
    try:
        artifact = anychip.compile(Batch(batch), inputs, targets=target)
        model = anychip.load(artifact, target.partition(":")[0], {"weight": torch.zeros(1)}, threads=1, check=False)
        outputs, _ = model(*inputs)
        pipe.send([judge(sample, results, pointwise) for sample, results in zip(batch, outputs, strict=True)])
    except Exception as error:
        pipe.send([("refused" if isinstance(error, CompileError) else "wrong", repr(error)[:400])])


def run(batch: list[Sample], target: str, pointwise: bool) -> list[Verdict]:
    """In a process of its own, so that a crash is a result. A batch that fails as a whole is halved."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_attempt, args=(batch, target, pointwise, writer))
    process.start()
    writer.close()
    try:
        verdicts: list[Verdict] = reader.recv() if reader.poll(_PATIENCE) else [("wrong", "it hangs")]
    except EOFError:
        verdicts = [("wrong", "it crashes")]
    process.kill()
    process.join()
    if len(verdicts) == len(batch):
        return verdicts
    half = len(batch) // 2
    return run(batch[:half], target, pointwise) + run(batch[half:], target, pointwise)


def sweep(operator: str, target: str, most: int) -> list[list[str]]:
    chosen = samples(operator, 2 if operator in (*RANDOM, "nonzero") or "backward" in operator else most)
    packet = getattr(torch.ops.aten, operator, None)
    pointwise = (
        any(torch.Tag.pointwise in getattr(packet, name).tags for name in packet.overloads()) if packet else False
    )
    batches = [chosen[start : start + _BATCH] for start in range(0, len(chosen), _BATCH)]
    verdicts = [verdict for batch in batches for verdict in run(batch, target, pointwise)]
    return [[sample.dtype, str(sample), *verdict] for sample, verdict in zip(chosen, verdicts, strict=True)]


def verdict_of(rows: list[list[str]]) -> str:
    """An operator is right only if every one of its samples is."""
    found = {row[2] for row in rows}
    return "wrong" if "wrong" in found else "partly refused" if len(found) > 1 else next(iter(found), "no samples")


def table(results: dict[str, Results]) -> str:
    lines = ["| Target | Operators | Right | Refused, or partly | Wrong | Samples | Right | Refused | Wrong |"]
    lines.append("|---" * 9 + "|")
    lists = []
    for target, operators in results.items():
        names = defaultdict(list)
        for operator, rows in operators.items():
            counts = Counter(row[2] for row in rows)
            note = f" ({len(rows) - counts['right']} of {len(rows)})" if len(counts) > 1 else ""
            names[verdict_of(rows)].append(f"`{operator}`{note}")
        right, wrong, total = len(names["right"]), len(names["wrong"]), len(operators)
        counts = Counter(row[2] for rows in operators.values() for row in rows)
        cells = [target, total, f"{right} ({right / total:.1%})", total - right - wrong, wrong, counts.total()]
        lines.append(f"| {' | '.join(map(str, [*cells, counts['right'], counts['refused'], counts['wrong']]))} |")
        lists += [f"- {target}, {kind}: {', '.join(some)}" for kind, some in names.items() if some and kind != "right"]
    return "\n".join([*lines, "", *lists, ""])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operators", nargs="*", help="run these even if they have results; any OpInfo's name will do")
    parser.add_argument("--targets", default="cpu")
    parser.add_argument("--samples", type=int, default=4, help="in f32, for each OpInfo")
    parser.add_argument("--results", type=Path, default=ROOT / "build/sweep", help="delete it to start afresh")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    anychip.compile(
        Batch([]), (torch.zeros(1),), targets=options.targets.split(",")[0]
    )  # so that no child repeats the imports

    core, wrong = core_operators(), False
    for target in options.targets.split(","):
        folder = options.results / target.replace(":", "-")
        folder.mkdir(parents=True, exist_ok=True)
        for operator in options.operators or core:
            path, start = folder / f"{operator}.json", time.monotonic()
            if options.operators or not path.exists():
                rows = sweep(operator, target, options.samples)
                path.write_text(json.dumps({"target": target, "rows": rows}))
                print(f"{target} {operator}: {verdict_of(rows)}, {len(rows)} samples, {time.monotonic() - start:.0f} s")
                print(*(f"  {' '.join(row[1:])}\n" for row in rows if row[2] != "right"), sep="", end="", flush=True)
            wrong |= verdict_of(json.loads(path.read_text())["rows"]) == "wrong"

    results: dict[str, Results] = defaultdict(dict)
    for path in sorted(options.results.glob("*/*.json")):
        if path.stem in core:
            saved = json.loads(path.read_text())
            results[saved["target"]][path.stem] = saved["rows"]
    if complete := {target: found for target, found in results.items() if len(found) == len(core)}:
        page = ROOT / "docs/operators.md"
        page.write_text(_TABLE.sub(lambda _: table(complete), page.read_text()))
        print(table(complete))
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())

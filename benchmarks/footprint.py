"""What a model costs on Linux apart from its arithmetic: a call, the start, and memory."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cases import suites

import anychip
from benchmarks import cpu, harness, workloads
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

_IDS = """import numpy as np; ids = np.arange({0} * {1}).reshape({0}, {1})
given = dict(input_ids=ids, attention_mask=np.ones_like(ids))"""
_OURS = "import anychip; out = anychip.load({0!r}, {1!r}, threads={2})(**given)['last_hidden_state']"
_THEIRS = """import onnxruntime as ort; options = ort.SessionOptions(); options.intra_op_num_threads = {1}
out = ort.InferenceSession({0!r}, options).run(None, given)[0]"""
_MEMORY = """import re, anychip, iree.runtime; anychip.load
def status(key): return 1024 * int(re.search(key + r':\\s*(\\d+)', open('/proc/self/status').read())[1])
{0}
before = status('VmRSS')
{1}
print(before, status('VmHWM'))"""


class Negation(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return -x


class Total(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return -self.total.add_(x)


TRIVIAL = {"call": (Negation, "A call that does next to nothing"), "call-with-state": (Total, "The same, with state")}


def build(case: str, targets: str) -> anychip.Artifact:
    if case in TRIVIAL:
        return anychip.compile(TRIVIAL[case][0](), torch.randn(4), targets=targets)
    module = suites.Function(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    return anychip.compile(module, torch.randn(1, 12, 70, 64), None, (({2: torch.export.Dim.DYNAMIC},),), targets)


def files(case: str, options: argparse.Namespace) -> dict[str, File]:
    if case in ("start", "memory"):
        return cpu.file("minilm-1x16", "f32", options)
    return {f"{case}.{options.device}": File(partial(build, case, options.targets))}


def python(code: str, environment: dict[str, str] | None = None) -> bytes:
    return subprocess.check_output([sys.executable, "-P", "-c", code], env=environment)


def trivial_call(path: Path, device: str, threads: int) -> Callable[[], Any]:
    x = torch.ones(4, device="cuda") if suites.place(device) == "cuda" else np.ones(4, np.float32)
    return partial(anychip.load(path, device, threads=threads), x)


def on_host(result: Any) -> np.ndarray:
    return np.array(result.tolist())


def fixed_cost(case: str, run: Run, paths: dict[str, Path]) -> Rows:
    workers = run.start(paths, trivial_call, run.options.device, run.options.threads)
    for who, worker in workers.items():
        harness.checked_error(who, worker.call(then=on_host), -np.ones(4), 0)
    ms = run.race(case, {who: worker.timed() for who, worker in workers.items()}, harness.Pace(21, 0.05, 0.02))
    return {TRIVIAL[case][1]: {"value": 1e3 * ms[OURS], "unit": "µs"}}


@torch.no_grad()
def first_result(case: str, run: Run, paths: dict[str, Path]) -> Rows:
    options, workload, ids = run.options, workloads.make("minilm-1x16"), torch.arange(16)[None]
    codes = {who: _OURS.format(str(path), options.device, options.threads) for who, path in paths.items()}
    if options.peers:
        from benchmarks.cpu_peers import Peers

        graph = Peers(workload, options.files / "peers/minilm-1x16", options.threads).onnx_file()
        codes["ONNX Runtime"] = _THEIRS.format(str(graph), options.threads)
    expected, starts = workload.model(ids).last_hidden_state.numpy().ravel(), {}
    for who, code in codes.items():
        script = f"{_IDS.format(1, 16)}\n{code}\nimport sys; sys.stdout.buffer.write(out.tobytes())"
        starts[who] = partial(python, script, run.checkouts[who].environment if who in paths else None)
        harness.checked_error(who, np.frombuffer(starts[who](), np.float32), expected, cpu.TOLERANCE)
    ms = run.race(case, {who: harness.timed(start) for who, start in starts.items()}, harness.Pace(15, 0))
    row = {"value": ms[OURS] / ms["ONNX Runtime"], "unit": "times ONNX Runtime's time"} if options.peers else None
    return {"From process start to MiniLM's first result": row or {"value": ms[OURS], "unit": "ms"}}


def added_bytes(label: str, run: Run, scripts: dict[str, tuple[str, str]]) -> float:
    """The most resident memory that our second piece of code adds to the first. Checkouts are compared by totals."""
    found = {
        who: python(_MEMORY.format(*code), run.checkouts[who].environment).split() for who, code in scripts.items()
    }
    return run.ours(label, {who: int(peak) for who, (_, peak) in found.items()}) - int(found[OURS][0])


def resident(case: str, run: Run, paths: dict[str, Path]) -> Rows:
    weights, rows = anychip.Artifact.open(paths[OURS]).size("weight/"), {}
    calls = {who: _OURS.format(str(path), run.options.device, run.options.threads) for who, path in paths.items()}
    for shape in ((1, 16), (8, 128)):
        label = "Resident memory for loading MiniLM and running {}x{}".format(*shape)
        added = added_bytes(label, run, {who: (_IDS.format(*shape), call) for who, call in calls.items()})
        rows[label] = {"value": added / weights, "unit": "times its weights, activations included"}
    return rows


def attention(case: str, run: Run, paths: dict[str, Path]) -> Rows:
    rows = {}
    for tokens in (1024, 10240):
        start = f"import numpy as np; x = np.random.default_rng(0).standard_normal((1, 12, {tokens}, 64), np.float32)"
        start += f"; model = anychip.load({{0!r}}, {run.options.device!r}, threads={run.options.threads})"
        label = f"Memory for attention with 12 heads of 64, on {tokens:,} tokens"
        added = added_bytes(label, run, {who: (start.format(str(path)), "model(x)") for who, path in paths.items()})
        rows[label] = {"value": added / 1e6, "unit": "MB"}
    return rows


CASES = dict.fromkeys(TRIVIAL, fixed_cost) | {"start": first_result, "memory": resident, "attention": attention}
BENCHMARK = Benchmark(
    CASES,
    lambda case, run: CASES[case](case, run, *run.paths.values()),
    "Measure",
    {"Figure": "{value:.3g} {unit}"},
    files,
    packages=("onnxruntime",),
)

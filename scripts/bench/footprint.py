"""What a model costs on a Linux CPU apart from its arithmetic. Needs the `bench` extra.

python scripts/bench/footprint.py
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import workloads
from contenders import Contenders

import anychip
from anychip.artifact.artifact import WEIGHT

_IDS = """import numpy as np; ids = np.arange({0} * {1}).reshape({0}, {1})
given = dict(input_ids=ids, attention_mask=np.ones_like(ids))"""
_OURS = "import anychip; model = anychip.load({0!r}, threads={1}); model(**given)"
_THEIRS = """import onnxruntime as ort; options = ort.SessionOptions(); options.intra_op_num_threads = {1}
ort.InferenceSession({0!r}, options).run(None, given)"""
_MEMORY = """import re, anychip; anychip.load
def status(key): return 1024 * int(re.search(key + r':\\s*(\\d+)', open('/proc/self/status').read())[1])
{0}
before = status('VmRSS')
{1}
print(status('VmHWM') - before)"""


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.function(x)


def python(code: str) -> str:
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


def fixed_cost(threads: int) -> None:
    model = anychip.load(anychip.compile(Function(torch.neg), torch.randn(4)), threads=threads)
    x, times = np.ones(4, np.float32), []
    for _ in range(20000):
        start = time.perf_counter()
        model(x)
        times.append(time.perf_counter() - start)
    print(f"A call that does next to nothing: {1e6 * statistics.median(times):.0f} µs")


def first_result(contenders: Contenders) -> None:
    files = {_OURS: contenders.anychip_file("f32"), _THEIRS: contenders.onnx_file()}
    times: dict[str, list[float]] = {code: [] for code in files}
    for _ in range(9):
        for code, path in files.items():
            start = time.perf_counter()
            python(f"{_IDS.format(1, 16)}\n{code.format(str(path), contenders.threads)}")
            times[code].append(time.perf_counter() - start)
    ours, theirs = map(statistics.median, times.values())
    print(f"From process start to MiniLM's first result: {ours:.3f} s, {ours / theirs:.2f}x ONNX Runtime's time")


def resident(contenders: Contenders) -> None:
    path = contenders.anychip_file("f32")
    weights = anychip.Artifact.open(path).size(WEIGHT)
    for shape in ((1, 16), (8, 128)):
        added = int(python(_MEMORY.format(_IDS.format(*shape), _OURS.format(str(path), contenders.threads))))
        print(f"Loading MiniLM and running {shape}: {added / weights:.2f}x its weights, activations included")


def attention(threads: int) -> None:
    module = Function(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "attention.anychip"))
        anychip.compile(module, torch.randn(1, 12, 70, 64), None, ({2: torch.export.Dim.DYNAMIC},)).save(path)
        for tokens in (1024, 10240):
            start = f"import numpy as np; model = anychip.load({path!r}, threads={threads})"
            start += f"; x = np.random.default_rng(0).standard_normal((1, 12, {tokens}, 64), np.float32)"
            added = int(python(_MEMORY.format(start, "model(x)")))
            print(f"Attention with 12 heads of 64, on {tokens} tokens: {added / 1e6:.1f} MB")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cache", type=Path, default=Path(__file__).parents[2] / "build/bench")
    options = parser.parse_args()
    contenders = Contenders(workloads.make("minilm-1x16"), options.cache / "minilm-1x16", options.threads)
    fixed_cost(options.threads)
    first_result(contenders)
    resident(contenders)
    attention(options.threads)


if __name__ == "__main__":
    main()

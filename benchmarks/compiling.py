"""What `anychip compile` costs as a model grows, on Linux. The largest case needs 15 GB in the temporary folder."""

import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch
import transformers as hf

from benchmarks import calls, cpu, harness
from benchmarks.run import OURS, Benchmark, Rows, Run

LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 19, "num_key_value_heads": 8}
MODELS = {
    "4-layers": ("BERT-base with 4 layers", lambda: hf.BertModel(hf.BertConfig(num_hidden_layers=4))),
    "40-layers": ("With 40 layers", lambda: hf.BertModel(hf.BertConfig(num_hidden_layers=40))),
    "5-gb": (
        "A Llama with 19 layers of 2048, and its code for generating",
        lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)),
    ),
}
PACE = harness.Pace(3, 0, warm_up=0)


def resident(process: int) -> int:
    """Of a process and all that it has started. Pages that they share count for each."""
    with suppress(OSError, TypeError):
        own = int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) * 1024
        lists = Path(f"/proc/{process}/task").glob("*/children")
        return own + sum(resident(int(child)) for each in lists for child in each.read_text().split())
    return 0


class Command:
    """One checkout's compile of a model's folder. It notes the most bytes that were resident."""

    def __init__(self, model: Path, folder: Path, targets: str, environment: dict[str, str]):
        self.output, self.peak, self._cache = folder.with_suffix(".anychip"), 0, folder
        self._line = [sys.executable, "-P", "-m", "anychip", "compile", model, "-t", targets, "-o", self.output]
        self._environment = environment | {"XDG_CACHE_HOME": str(folder)}

    def __call__(self) -> None:
        with subprocess.Popen(self._line, env=self._environment, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                self.peak = max(self.peak, resident(process.pid))
                time.sleep(0.02)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, self._line)

    def cold_turn(self, seconds: float) -> list[float]:
        shutil.rmtree(self._cache, ignore_errors=True)
        return harness.turn(self, seconds)


@torch.no_grad()
def measure(case: str, run: Run) -> Rows:
    torch.manual_seed(0)
    (label, make), options, ids = MODELS[case], run.options, torch.randint(1000, (2, 33))
    model, scratch = make().eval(), Path(run.enter_context(tempfile.TemporaryDirectory()))
    model.save_pretrained(folder := scratch / "model")
    (output, expected), size = next(iter(model(ids).items())), sum(x.nbytes for x in model.parameters())
    del model
    commands = {who: Command(folder, scratch / who, options.targets, x.environment) for who, x in run.checkouts.items()}
    first = run.race(case, {who: command.cold_turn for who, command in commands.items()}, PACE)
    again = run.race(f"{case}, again", {who: harness.timed(command) for who, command in commands.items()}, PACE)
    peak = run.ours(f"{case}, memory", {who: command.peak for who, command in commands.items()})
    paths, inputs = {who: command.output for who, command in commands.items()}, {"input_ids": ids.numpy()}
    for who, worker in run.start(paths, calls.forward, options.device, options.threads, inputs, output).items():
        harness.checked_error(who, worker.call(), expected.numpy(), cpu.TOLERANCE)
    seconds = {"first_s": first[OURS] / 1e3, "again_s": again[OURS] / 1e3}
    return {label: seconds | {"weights_gb": size / 1e9, "memory_gb": peak / 1e9, "over_weights": peak / size}}


BENCHMARK = Benchmark(
    MODELS,
    measure,
    "Model",
    {
        "Weights": "{weights_gb:.2f} GB",
        "The first compile": "{first_s:.0f} s",
        "A repeat": "{again_s:.3g} s",
        "Memory": "{memory_gb:.2f} GB",
        "Over the weights": "{over_weights:.3g}",
    },
    packages=("torch",),
)

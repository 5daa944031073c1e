"""Race anychip against ONNX Runtime and eager PyTorch on the CPU. Needs the `bench` extra.

python scripts/bench_cpu.py [--model ID] [--batch 8] [--length 128] [--threads 2]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.transformers import optimizer

import anychip
from anychip.numerics import difference


class Encoder(torch.nn.Module):
    def __init__(self, model: torch.nn.Module):
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def onnx_sessions(model: torch.nn.Module, inputs: dict, threads: int) -> dict[str, onnxruntime.InferenceSession]:
    """The export for this exact shape, with every graph optimisation, and with the transformer optimiser on top."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        plain, fused = str(Path(folder, "plain.onnx")), str(Path(folder, "fused.onnx"))
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        torch.onnx.export(Encoder(model).eval(), (), plain, kwargs=tensors, external_data=False, verbose=False)
        optimizer.optimize_model(plain, "bert").save_model_to_file(fused)
        paths = {"ONNX Runtime": plain, "ONNX Runtime, transformer optimiser": fused}
        return {name: onnxruntime.InferenceSession(path, options) for name, path in paths.items()}


def race(contenders: dict[str, Callable[[], np.ndarray]], rounds: int) -> dict[str, float]:
    """Median milliseconds. Each turn is a pause, so that the last one's threads stop spinning, and then warm calls."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(0.1)
            call()
            for _ in range(2):
                start = time.perf_counter()
                call()
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    for name, default in {"batch": 8, "length": 128, "threads": 2, "rounds": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = transformers.AutoModel.from_pretrained(options.model).eval()
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(options.batch, options.length))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}

    ours = anychip.load(anychip.compile(options.model), "cpu", threads=options.threads)
    contenders = {"anychip": lambda: ours(**inputs)["last_hidden_state"]}
    for name, session in onnx_sessions(model, inputs, options.threads).items():
        contenders[name] = lambda session=session: session.run(None, inputs)[0]
    contenders["PyTorch eager"] = lambda: Encoder(model)(*map(torch.from_numpy, inputs.values())).numpy()

    expected, medians = contenders["PyTorch eager"](), race(contenders, options.rounds)
    for name, call in contenders.items():
        error = difference(call(), expected).relative
        ratio = medians[name] / medians["anychip"]
        print(f"{name:36} {medians[name]:7.1f} ms  {ratio:.2f}x anychip's time  error {error:.0e}")


if __name__ == "__main__":
    main()

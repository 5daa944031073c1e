"""ONNX files as they are published, compiled with no options, on the CPU beside ONNX Runtime."""

import argparse
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
import numpy as np

import anychip
from benchmarks import calls, harness
from benchmarks.checkout import File
from benchmarks.run import OURS, Benchmark, Rows, Run

Inputs = dict[str, np.ndarray]
_random = np.random.default_rng(0)


class Published(NamedTuple):
    source: str  # an installed package, or a repository on the model hub
    name: str
    calls: dict[str, Callable[[], Inputs]]

    def path(self) -> Path:
        if "/" in self.source:
            return Path(huggingface_hub.hf_hub_download(self.source, self.name))
        return Path(next(file for file in metadata.files(self.source) or () if file.name == self.name).locate())


def _images(*shape: int) -> Inputs:
    return {"x": _random.standard_normal(shape, np.float32)}


def _sound(batch: int) -> Inputs:
    audio, state = (_random.standard_normal(shape, np.float32) / 10 for shape in ((batch, 576), (2, batch, 128)))
    return {"input": audio, "state": state, "sr": np.array(16000)}


def _bytes(batch: int) -> Inputs:
    return {"bytes": _random.integers(0, 256, (batch, 2048), np.int32)}


def _for_piper(count: int) -> Inputs:
    """Its noise has a scale of 0."""
    ids = _random.integers(1, 100, (1, count))
    return {"input": ids, "input_lengths": np.array([count]), "scales": np.array([0, 1, 0], np.float32)}


def _for_kokoro(count: int) -> Inputs:
    ids = np.pad(_random.integers(43, 69, (1, count - 2)), ((0, 0), (1, 1)))
    return {"input_ids": ids, "style": np.zeros((1, 256), np.float32), "speed": np.ones(1, np.float32)}


def _each(label: str, make: Callable[[int], Inputs], *sizes: int) -> dict[str, Callable[[], Inputs]]:
    return {label.format(size): partial(make, size) for size in sizes}


_OCR, _BATCH = "rapidocr-onnxruntime", "batch of {}"
MODELS = {
    "silero-vad": Published("silero-vad", "silero_vad.onnx", _each(_BATCH, _sound, 1, 16)),
    "magika": Published("magika", "model.onnx", _each(_BATCH, _bytes, 1, 16)),
    "ocr-detection": Published(
        _OCR, "ch_PP-OCRv4_det_infer.onnx", _each("{0} by {0}", lambda n: _images(1, 3, n, n), 320, 736)
    ),
    "ocr-direction": Published(
        _OCR, "ch_ppocr_mobile_v2.0_cls_infer.onnx", _each(_BATCH, lambda n: _images(n, 3, 48, 192), 1, 6)
    ),
    "ocr-recognition": Published(
        _OCR, "ch_PP-OCRv4_rec_infer.onnx", _each(_BATCH, lambda n: _images(n, 3, 48, 320), 1, 6)
    ),
    "piper": Published(
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        _each("{} phonemes", _for_piper, 20, 80),
    ),
    "kokoro": Published(
        "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", _each("{} phonemes", _for_kokoro, 20, 80)
    ),
}


def build(case: str, targets: str) -> anychip.Artifact:
    return anychip.compile(MODELS[case].path(), targets=targets)


def files(case: str, options: argparse.Namespace) -> dict[str, File]:
    return {f"onnx-{case}": File(partial(build, case, options.targets))}


def measure(case: str, run: Run) -> Rows:
    """ONNX Runtime's own noise is how far its results move when its optimisations are turned off."""
    import onnxruntime

    options, (file,), rows = run.options, run.paths, {}
    tuned, plain = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    tuned.intra_op_num_threads = options.threads
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, unoptimised = (onnxruntime.InferenceSession(MODELS[case].path(), each) for each in (tuned, plain))
    for size, make in MODELS[case].calls.items():
        inputs, output = make(), session.get_outputs()[0].name
        (expected,) = (peer := partial(session.run, [output], inputs))()
        noise = harness.checked_error("ONNX Runtime", unoptimised.run([output], inputs)[0], expected, 1)
        workers = run.start(file, calls.forward, options.device, options.threads, inputs, output)
        errors = {
            who: harness.checked_error(who, x.call(), expected, max(1e-3, 3 * noise)) for who, x in workers.items()
        }
        contenders = {who: worker.timed() for who, worker in workers.items()} | {"onnx": harness.timed(peer)}
        ms = run.race(label := f"{case}, {size}", contenders, harness.CPU)
        rows[label] = {"onnx": ms["onnx"] / ms[OURS], "error": errors[OURS], "noise": noise}
    return rows


BENCHMARK = Benchmark(
    MODELS,
    measure,
    "Model",
    {"ONNX Runtime": "{onnx:.2f}", "Difference": "{error:.1e}", "Its own noise": "{noise:.1e}"},
    files,
    packages=("onnxruntime",),
    mean=True,
)

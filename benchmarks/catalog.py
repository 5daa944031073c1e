"""Every benchmark, by the name of its command, its results and its table."""

import argparse
import traceback

from benchmarks import (
    compiling,
    cpu,
    embeddings,
    endurance,
    footprint,
    generation,
    gpu,
    gpu_experts,
    gpu_generation,
    gpu_throughput,
    onnx_files,
    quantization,
    recurrent,
    scheduling,
    serving,
    speculation,
    speech,
    structured_output,
    triton_kernels,
    tuning,
    vulkan,
    wide,
)
from benchmarks.checkout import Checkout
from benchmarks.run import Run

BENCHMARKS = {
    "wide-gpu": wide.GPU,
    "wide-gpu-f32": wide.GPU_F32,
    "wide-cpu": wide.CPU,
    "cpu": cpu.FLOAT,
    "cpu-int8": cpu.INT8,
    "lstm-cpu": recurrent.CPU,
    "onnx-cpu": onnx_files.BENCHMARK,
    "embeddings": embeddings.BENCHMARK,
    "footprint": footprint.BENCHMARK,
    "endurance": endurance.BENCHMARK,
    "compiling": compiling.BENCHMARK,
    "quantization": quantization.BENCHMARK,
    "generation": generation.BENCHMARK,
    "speculation": speculation.BENCHMARK,
    "scheduling": scheduling.BENCHMARK,
    "speech": speech.BENCHMARK,
    "serving": serving.BENCHMARK,
    "gpu": gpu.MODELS,
    "gpu-ops": gpu.OPS,
    "lstm-gpu": recurrent.GPU,
    "lstm-gpu-f32": recurrent.GPU_F32,
    "triton-kernels": triton_kernels.BENCHMARK,
    "tuning": tuning.BENCHMARK,
    "gpu-generation": gpu_generation.BENCHMARK,
    "gpu-throughput": gpu_throughput.SATURATED,
    "gpu-adapters": gpu_throughput.WITH_ADAPTERS,
    "gpu-structured": structured_output.BENCHMARK,
    "gpu-experts": gpu_experts.BENCHMARK,
    "vulkan": vulkan.BENCHMARK,
}


def run_case(name: str, options: argparse.Namespace, checkouts: dict[str, Checkout], case: str) -> dict[str, dict]:
    """Its part of the benchmark's result, or nothing if it fails."""
    try:
        with Run(options, checkouts, BENCHMARKS[name].files(case, options)) as run:
            rows = {} if options.build else BENCHMARKS[name].measure(case, run)
    except Exception:
        traceback.print_exc()
        return {}
    return {"rows": rows, "medians_ms": run.medians, "against_baseline": run.against_baseline}

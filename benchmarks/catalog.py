"""Every benchmark, by the name of its command, its results and its table."""

from benchmarks import (
    compiling,
    cpu,
    endurance,
    footprint,
    generation,
    gpu,
    gpu_generation,
    quantization,
    serving,
    triton_kernels,
    tuning,
    vulkan,
)

BENCHMARKS = {
    "cpu": cpu.FLOAT,
    "cpu-int8": cpu.INT8,
    "footprint": footprint.BENCHMARK,
    "endurance": endurance.BENCHMARK,
    "compiling": compiling.BENCHMARK,
    "quantization": quantization.BENCHMARK,
    "generation": generation.BENCHMARK,
    "serving": serving.BENCHMARK,
    "gpu": gpu.MODELS,
    "gpu-ops": gpu.OPS,
    "triton-kernels": triton_kernels.BENCHMARK,
    "tuning": tuning.BENCHMARK,
    "gpu-generation": gpu_generation.BENCHMARK,
    "vulkan": vulkan.BENCHMARK,
}

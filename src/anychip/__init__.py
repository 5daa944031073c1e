"""Compile a PyTorch model once, into one file that runs on CPU, CUDA, ROCm and Vulkan without PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from anychip.errors import (
    AnychipError,
    ArtifactError,
    CompileError,
    DeviceError,
    InputError,
    MismatchError,
    WeightsError,
)

if TYPE_CHECKING:
    from anychip.artifact import Artifact
    from anychip.comparison import compare
    from anychip.compiler import compile
    from anychip.generation import LLM, Completion
    from anychip.loading import load
    from anychip.pipelines import Pipeline
    from anychip.runtime.interop.device_array import DeviceArray
    from anychip.runtime.model import Model
    from anychip.tuning import tune
    from anychip.weights.schemes import Quantization

__version__ = "0.2.0.dev0"
__all__ = [
    "LLM",
    "AnychipError",
    "Artifact",
    "ArtifactError",
    "CompileError",
    "Completion",
    "DeviceArray",
    "DeviceError",
    "InputError",
    "MismatchError",
    "Model",
    "Pipeline",
    "Quantization",
    "WeightsError",
    "compare",
    "compile",
    "load",
    "tune",
]

# Imported on first use, so that `anychip.kernels` works on a machine that has Triton and no IREE.
_HOMES = {
    "Artifact": "artifact",
    "compile": "compiler",
    "compare": "comparison",
    "Completion": "generation",
    "DeviceArray": "runtime.interop.device_array",
    "LLM": "generation",
    "Model": "runtime.model",
    "Pipeline": "pipelines",
    "Quantization": "weights.schemes",
    "load": "loading",
    "tune": "tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'anychip' has no attribute {name!r}")
    return getattr(importlib.import_module(f"anychip.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

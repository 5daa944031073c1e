"""The compile checks against the translated module, so the translation is checked against ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime
import torch

from anychip.dtypes import short_name, to_numpy
from anychip.errors import CompileError
from anychip.numerics import difference, tolerance_for
from anychip.progress import log


def compare(path: Path, module: Any, inputs: Mapping[str, torch.Tensor]) -> None:
    """`inputs` go by the graph's names, in its order."""
    with torch.no_grad():
        ours = module(*inputs.values())
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        theirs = session.run(list(ours), {name: to_numpy(value) for name, value in inputs.items()})
    except Exception as error:  # it has kinds of its own
        reason = str(error).strip().partition("\n")[0][:200]
        log.warning("ONNX Runtime cannot run %s, so its translation to PyTorch is unchecked: %s", path, reason)
        return
    types = {short_name(weight.dtype) for weight in (*module.parameters(), *inputs.values())}
    precision = next((name for name in ("bf16", "f16") if name in types), "f32")
    for (name, value), expected in zip(ours.items(), theirs, strict=True):
        actual = to_numpy(value)
        found = difference(actual, expected) if actual.shape == expected.shape else None
        if found is None or not found.within(2 * tolerance_for(expected.dtype, precision)):
            raise CompileError(
                f"Translated to PyTorch, {path} disagrees with ONNX Runtime: {name} has {found or 'another shape'}.\n"
                "Compile the model that it was exported from."
            )

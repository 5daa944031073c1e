"""Check the translated module against ONNX Runtime, since the compile checks only against that module.

Where the two differ, rounding may be the cause. Then both the module and the graph are run again in f64.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from anychip.core.dtypes import Array, is_float, short_name, to_numpy
from anychip.core.tolerances import TOLERANCES, difference, tolerance_for
from anychip.errors import CompileError
from anychip.models.onnx import amplifiers, noise, rounding
from anychip.models.onnx.checkable import checkable
from anychip.models.onnx.widening import widened
from anychip.support.progress import log

_Inputs = Mapping[str, torch.Tensor]
_Outputs = dict[str, Array]
_MAX_NOISE = 0.1  # the relative error that is put down to rounding
_NOISIER = 16  # how many times ONNX Runtime's noise the module may have. On a few values, that ratio is luck.


def compare(path: Path, module: Any, inputs: _Inputs) -> None:
    """Check the module against ONNX Runtime. `inputs` go by the graph's names, in its order."""
    types = {short_name(weight.dtype) for weight in (*module.parameters(), *inputs.values())}
    precision = next((name for name in ("bf16", "f16") if name in types), "f32")
    ours, nodes = _translated(module, inputs), rounding.rounding_nodes(module)
    watched = {name for node in nodes for name in (node.reads[0], node.writes[0])}
    try:
        theirs = _onnx_runtime(path, inputs, checkable(path, watched))
    except Exception as error:  # it has kinds of its own
        if _exact(path, module, inputs) is None:
            reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
            raise CompileError(
                f"ONNX Runtime cannot run {path}, and onnx's reference does not confirm its translation to PyTorch:"
                f" {reason}.\nCompile the model that it was exported from."
            ) from error
        return
    allowed = {name: 2 * tolerance_for(value.dtype, precision) for name, value in theirs.items()}
    if nodes:
        theirs |= {name: to_numpy(value) for name, value in inputs.items()}
        with rounding.pinned(module, theirs, 2 * TOLERANCES[precision], precision) as faults:
            ours = _translated(module, inputs)
        if faults:
            raise _disagreement(path, faults[0])
        if any(theirs.keys().isdisjoint([node.reads[0], node.writes[0]]) for node in nodes):  # in a branch or a loop
            extra = rounding.extra_tolerances(module, list(map(to_numpy, inputs.values())), precision)
            allowed = {name: allowed[name] + more for name, more in zip(ours, extra, strict=True)}
    doubtful = [name for name in ours if not difference(ours[name], theirs[name]).within(allowed[name])]
    if doubtful and not nodes and (changed := checkable(path, (), exact_sigmoids=True)):
        closer = _onnx_runtime(path, inputs, changed)
        doubtful = [name for name in doubtful if not difference(ours[name], closer[name]).within(allowed[name])]
    if doubtful and not nodes and _agrees_when_pinned(path, module, inputs, allowed, 2 * TOLERANCES[precision]):
        return
    exact = _exact(path, module, inputs) if doubtful else None
    for name in doubtful:
        if exact is None or not _is_noise(ours[name], theirs[name], exact[name], allowed[name]):
            found = difference(ours[name], theirs[name]) if ours[name].shape == theirs[name].shape else "another shape"
            raise _disagreement(path, f"{name} has {found}")


def _agrees_when_pinned(path: Path, module: Any, inputs: _Inputs, allowed: Mapping[str, float], inner: float) -> bool:
    """Whether each stretch between the nodes that amplify rounding errors agrees, given ONNX Runtime's values."""
    if not (names := amplifiers.sensitive_names(module, lambda: _translated(module, inputs))):
        return False
    theirs = _onnx_runtime(path, inputs, checkable(path, names))
    with amplifiers.pinned(module, names, theirs, inner) as faults:
        ours = _translated(module, inputs)
    log.debug("Between the values that amplify rounding errors: %s.", "; ".join(faults) or "no fault")
    return not faults and all(difference(ours[name], theirs[name]).within(allowed[name]) for name in ours)


def _disagreement(path: Path, words: str) -> CompileError:
    return CompileError(
        f"Translated to PyTorch, {path} disagrees with ONNX Runtime: {words}.\n"
        "Compile the model that it was exported from."
    )


def _is_noise(ours: Array, theirs: Array, exact: Array, tolerance: float) -> bool:
    if not is_float(exact.dtype):  # such as an argmax, where ONNX Runtime may break a near tie wrongly
        return ours.shape == theirs.shape and np.array_equal(ours, exact)
    error = difference(theirs, exact)
    allowed = max(tolerance, min(_NOISIER * error.relative, _MAX_NOISE))
    return error.within(_MAX_NOISE) and difference(ours, exact).within(allowed)


def _exact(path: Path, module: Any, inputs: _Inputs) -> _Outputs | None:
    """The graph's results in f64, if the module gives them too."""
    wide = {name: value.double() if value.is_floating_point() else value for name, value in inputs.items()}
    try:
        model, ours = widened(path), _translated(copy.deepcopy(module).double(), wide)
    except CompileError:  # it has codes, or reads the bits of a float
        return None
    for run in (lambda: _onnx_runtime(model.SerializeToString(), wide), lambda: _reference(model, wide)):
        try:
            theirs = run()  # type: ignore[no-untyped-call]
        except Exception:  # ONNX Runtime has few ops in f64, and the reference has its gaps too
            continue
        pairs = ((ours[name], value) for name, value in theirs.items())
        agree = all(difference(a, b).within(TOLERANCES["f32"] if is_float(b.dtype) else 0) for a, b in pairs)
        return theirs if agree else None
    return None


def _translated(module: Any, inputs: _Inputs) -> _Outputs:
    with torch.no_grad(), noise.fixed():
        return {name: to_numpy(value) for name, value in module(*inputs.values()).items()}


def largest_result(path: Path) -> Callable[[_Inputs], float | None]:
    """The largest magnitude among ONNX Runtime's float results for some inputs, or `None` if it refuses them."""
    opened = functools.cache(lambda: session(path, checkable(path, ())))

    def run(inputs: _Inputs) -> float | None:
        try:
            results = opened().run(None, {name: to_numpy(value) for name, value in inputs.items()})
        except Exception:  # it has kinds of its own
            return None
        floats = (x for x in results if isinstance(x, np.ndarray) and is_float(x.dtype))
        return max((float(np.abs(x).max(initial=0)) for x in floats), default=0.0)

    return run


def session(model: Path | bytes, changed: bytes | None) -> Any:
    onnxruntime.disable_telemetry_events()  # in case the caller's program loaded it before anychip
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    if changed and isinstance(model, Path):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(model.parent))
    return onnxruntime.InferenceSession(changed or model, options, providers=["CPUExecutionProvider"])


def _onnx_runtime(model: Path | bytes, inputs: _Inputs, changed: bytes | None = None) -> _Outputs:
    opened = session(model, changed)
    results = opened.run(None, {name: to_numpy(value) for name, value in inputs.items()})
    return {output.name: result for output, result in zip(opened.get_outputs(), results, strict=True)}


def _reference(model: Any, inputs: _Inputs) -> _Outputs:
    from onnx.reference import ReferenceEvaluator

    with warnings.catch_warnings(action="ignore"):  # NumPy's, of values that the graph masks
        results = ReferenceEvaluator(model).run(None, {name: to_numpy(value) for name, value in inputs.items()})
    return {output.name: np.asarray(result) for output, result in zip(model.graph.output, results, strict=True)}

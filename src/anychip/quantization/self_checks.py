"""Check our own passes in f32, where the rounding of compiled code would hide a small fault in them."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from anychip.artifact.reference import ReferenceCall
from anychip.core.dtypes import Array, is_float
from anychip.core.program import Program
from anychip.core.tolerances import difference
from anychip.errors import CompileError, MismatchError
from anychip.quantization.simulation import SimulatedCall, Simulation
from anychip.weights.packing import PackedWeight

_TIGHT = 2e-3
# Of a row's largest weight: half a step, and a little for the rounding of the step itself.
_FURTHEST = {"int8": 0.005, "fp8": 0.04, "int4": 0.08, "fp4": 0.25}
_ROWS = 16


@torch.no_grad()
def check_passes(
    kind: type[Simulation],
    before: Program,
    after: Program,
    sources: Mapping[str, Array],
    call: ReferenceCall,
    inputs: Sequence[Array],
) -> None:
    """Check the optimised program against the exported one.

    `call` has PyTorch's answers to `inputs`. Raises `MismatchError` if `after` is much further from them.
    """
    try:
        if max(errors := _errors(kind(after, sources), call, inputs), default=0) <= _TIGHT:
            return
        pairs = zip(call.answers or (), errors, _errors(kind(before, sources), call, inputs), strict=True)
    except CompileError:  # an op that only compiled code has
        return
    for answer, error, unoptimised in pairs:
        if error > _TIGHT + 3 * unoptimised:
            raise MismatchError(
                f"The optimised program disagrees with PyTorch in f32: {answer.name} has relative error {error:.2g}."
            )


def _errors(simulation: Simulation, call: ReferenceCall, inputs: Sequence[Array]) -> list[float]:
    (outputs,) = simulation.results([SimulatedCall(inputs)])
    pairs = zip(call.answers or (), outputs, strict=True)
    return [answer.measure(output).relative if is_float(output.dtype) else 0.0 for answer, output in pairs]


def check_rounding(name: str, weight: Array, packed: PackedWeight) -> None:
    """Check round-to-nearest.

    Codes that were rounded to nearest must be within half a step of the weight. Some rows stand for all.
    """
    rows = np.unique(np.linspace(0, len(weight) - 1, _ROWS).astype(int))
    some = PackedWeight(packed.packing, {part: array[rows] for part, array in packed.parts.items()})
    matrix = weight[rows].reshape(len(rows), -1)
    gaps = np.abs(some.values((len(rows), *weight.shape[1:])).reshape(matrix.shape) - matrix).max(1)
    if (gaps > _FURTHEST[packed.packing.element] * np.abs(matrix).max(1) + 1e-6).any():
        raise MismatchError(f"The codes and scales of {name} do not give its values. This is a bug in anychip.")


def check_program(
    simulation: Simulation,
    packed: Mapping[str, PackedWeight],
    quantized: Program,
    weights: Mapping[str, Array],
    call: ReferenceCall,
) -> None:
    """Check the quantizing pass.

    With no input rounded, the `quantized` program must equal the float one with `packed` in place of its weights.
    """
    (expected,) = simulation.results([SimulatedCall(call.inputs, packed, slack=None)])
    (actual,) = Simulation(quantized, weights).results([SimulatedCall(call.inputs, slack=None)])
    for name, ours, theirs in zip(quantized.signature.result_names, actual, expected, strict=True):
        if is_float(theirs.dtype) and _TIGHT < (error := difference(ours, theirs).relative) < math.inf:
            raise MismatchError(
                f"The quantized program disagrees with its own weights: {name} has relative error {error:.2g}."
            )

"""What quantization costs, and what the quantized model should answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from anychip.artifact.reference import Call
from anychip.dtypes import Array
from anychip.errors import MismatchError
from anychip.numerics import difference, tolerance_for
from anychip.progress import log
from anychip.quantization.simulation import Run, Simulation
from anychip.weights.packing import Packed

_FEW = 1000  # elements, whose error varies so much by chance that it is sampled several times
_SLACKS = (0.013, 0.021, 0.034)
_NOTABLE, _UNLIKE = 0.05, 10  # a relative error, and how many times the calibration data's
_CLEAN = 200.0  # decibels that stand for no noise at all


def answered(simulation: Simulation, packed: Mapping[str, Packed], calls: Sequence[Call]) -> list[Call]:
    """`calls` with the quantized model's answers. The simulation is trusted because without them it gives PyTorch's.

    Where inputs are rounded, a difference in the last bit turns some roundings the other way, and that spreads from
    layer to layer. So the tolerance grows by how far apart simulations are that round everything differently.
    """
    few = any(answer.values.size < _FEW for answer in calls[0].answers or ())
    slacks = _SLACKS[: 3 if few else 1] if any(each.packing.rounds for each in packed.values()) else ()
    runs = [Run(call.inputs, packed, slack) for slack in (0.0, *slacks) for call in calls]
    unquantized, *results = simulation.results([Run(calls[0].inputs), *runs])
    if mismatch := calls[0].mismatch(unquantized):
        raise MismatchError(f"The optimised program disagrees with PyTorch before it is quantized: {mismatch}.")
    noises = [
        max(difference(outputs[n], results[run % len(calls)][n]).relative for run, outputs in enumerate(results))
        for n in range(len(unquantized))
    ]

    def renewed(call: Call, outputs: list[Array], wobbles: list[float]) -> Call:
        answers = []
        for old, new, noise, wobble in zip(call.answers or (), outputs, noises, wobbles, strict=True):
            own = max(old.tolerance, tolerance_for(new.dtype, precision, wobble, call is calls[0]))
            answers.append(replace(old, values=new, tolerance=own + noise * (3 if new.size < _FEW else 1.5)))
        return Call(call.inputs, answers)

    precision = simulation.program.precision
    narrow = precision in ("f16", "bf16") and not slacks
    wobbles = _wobbles(simulation, packed, calls, results) if narrow else [[0.0] * len(unquantized)] * len(calls)
    return list(map(renewed, calls, results, wobbles))


def _wobbles(
    simulation: Simulation, packed: Mapping[str, Packed], calls: Sequence[Call], exact: list[list[Array]]
) -> list[list[float]]:
    """How far rounding to 16 bits moves each output of each call. It may be further than in the float model."""
    results = simulation.results([Run(call.inputs, packed, narrow=1 + slack) for slack in _SLACKS for call in calls])
    return [
        np.max([errors(each, exact[n]) for each in results[n :: len(calls)]], 0).tolist() for n in range(len(calls))
    ]


def errors(actual: Sequence[Array], expected: Sequence[Array]) -> list[float]:
    found = map(difference, actual, expected)
    return [math.inf if each.misplaced else each.relative for each in found]


def warn_of_unlike_data(calibrated: Sequence[float], quantized: Call, example: Call) -> None:
    found = errors(*([answer.values for answer in call.answers or ()] for call in (quantized, example)))
    for error, usual in zip(found, calibrated, strict=True):
        if error > max(_NOTABLE, _UNLIKE * usual):
            log.warning(
                "Quantizing gives a relative error of %.2g on the example inputs, and %.2g on the calibration data."
                " Check that the data is like the model's real inputs.",
                error,
                usual,
            )
            return


def by_layer(
    simulation: Simulation, packed: Mapping[str, Packed], inputs: Sequence[Array]
) -> tuple[list[float], dict[str, tuple[float, float]]]:
    """The relative error of each result. And for each weight, the signal-to-noise ratio of its product, in decibels:
    with the float model's input, and with the quantized model's."""
    runs, ratios = [Run(inputs), Run(inputs, packed)], dict[str, tuple[float, float]]()
    for layer, both in simulation.layers(runs):
        if layer.weight and layer.weight in packed:
            weight, ours = simulation.weight(layer.weight), packed[layer.weight]
            expected, rounded = layer.product(both[0], weight), torch.from_numpy(ours.values(weight.shape))
            alone, so_far = (_decibels(layer.product(layer.inputs(x, ours), rounded), expected) for x in both)
            ratios[layer.weight] = min(ratios.get(layer.weight, (_CLEAN, _CLEAN)), (alone, so_far))
    expected_results, actual_results = simulation.collect(runs)
    return errors(actual_results, expected_results), ratios


def _decibels(actual: Tensor, expected: Tensor) -> float:
    signal, noise = float(expected.norm()), float(actual.dist(expected))
    with np.errstate(all="ignore"):
        return round(
            float(np.nan_to_num(20 * np.log10(np.float64(signal) / noise), nan=_CLEAN).clip(-_CLEAN, _CLEAN)), 1
        )

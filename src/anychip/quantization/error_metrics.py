"""Measure quantization's error, and make the quantized model's reference."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from anychip.artifact.reference import ReferenceCall
from anychip.core.dtypes import Array
from anychip.core.records import replace
from anychip.core.tolerances import MAX_TOLERANCE, SIXTEEN_BITS, difference, tolerance_for
from anychip.errors import MismatchError
from anychip.ops.route import ROUTE
from anychip.quantization.simulation import SeededSimulation, SimulatedCall, Simulation
from anychip.support.progress import log
from anychip.weights.packing import PackedWeight

_FEW = 1000  # elements, whose error varies so much by chance that it is sampled several times
_SLACKS = (0.013, 0.021, 0.034)
_NOTABLE, _UNLIKE = 0.05, 10  # a relative error, and how many times the calibration data's
_CLEAN = 200.0  # decibels that stand for no noise at all


def answered(
    simulation: Simulation, packed: Mapping[str, PackedWeight], calls: Sequence[ReferenceCall]
) -> list[ReferenceCall]:
    """`calls` with the quantized model's answers. The simulation is trusted because without them it gives PyTorch's."""
    if mismatch := calls[0].mismatch(simulation.results([SimulatedCall(calls[0].inputs)])[0]):
        raise MismatchError(f"The optimised program disagrees with PyTorch before it is quantized: {mismatch}.")
    return reanswered(simulation, packed, calls, any(each.packing.rounds for each in packed.values()))


def reanswered(
    simulation: Simulation, packed: Mapping[str, PackedWeight], calls: Sequence[ReferenceCall], rounds: bool
) -> list[ReferenceCall]:
    """`calls` with new answers from the simulation. `rounds` says that some layers round their inputs.

    Then a difference in the last bit turns some roundings the other way, and that spreads from layer to layer. So the
    tolerance grows by how far apart simulations are that round everything differently. Rounding to 16 bits may also
    move an output further than in the float model. Both are measured on the small calls alone.
    """
    precision, answered = simulation.program.precision, [call for call in calls if call.answers is not None]
    small = [call for call in answered if not call.work]
    few = any(answer.values.size < _FEW for answer in calls[0].answers or ())
    if rounds:
        ways = [SimulatedCall((), packed, slack) for slack in _SLACKS[: 3 if few else 1]]
    else:
        ways = [SimulatedCall((), packed, narrow=1 + slack) for slack in _SLACKS if precision in SIXTEEN_BITS]
    jobs = [(call, SimulatedCall((), packed)) for call in answered] + [(call, way) for way in ways for call in small]
    results = _results(simulation, jobs)
    exact = {id(call): outputs for call, outputs in zip(answered, results, strict=False)}
    moved = {id(call): np.zeros(len(results[0])) for call in small}
    for (call, _), outputs in zip(jobs[len(answered) :], results[len(answered) :], strict=True):
        errors = [difference(ours, theirs).relative for ours, theirs in zip(outputs, exact[id(call)], strict=True)]
        moved[id(call)] = np.maximum(moved[id(call)], errors)
    maximum = np.max(list(moved.values()), 0)
    # Seeded routers have no favourites, so rounding often picks other experts. That says nothing of the real model.
    is_odd = isinstance(simulation, SeededSimulation) and f'"{ROUTE.name}"' in simulation.program.mlir

    def renewed(call: ReferenceCall) -> ReferenceCall:
        answers = []
        for old, new, noise in zip(
            call.answers or (), exact[id(call)], maximum if rounds else moved.get(id(call), maximum), strict=True
        ):
            if rounds:
                tolerance = old.tolerance + noise * (3 if new.size < _FEW else 1.5)
            else:
                tolerance = max(
                    old.tolerance, tolerance_for(new.dtype, precision, noise, call is calls[0] and not is_odd)
                )
            answer = replace(old, shape=new.shape, values=new, tolerance=float(tolerance))
            is_void = old.is_void or not math.isfinite(tolerance) or (is_odd and 2 * noise > MAX_TOLERANCE)
            answers.append(answer.sampled(0) if is_void else answer)
        return replace(call, answers=answers, refine=None)

    return [call if call.answers is None else renewed(call) for call in calls]


def _results(simulation: Simulation, jobs: Sequence[tuple[ReferenceCall, SimulatedCall]]) -> list[list[Array]]:
    """The results of each call, made in the way of its run.

    All go together, but for those that wait for the last one's state.
    """
    results: dict[int, list[Array]] = {}
    count = len(simulation.program.signature.state)
    while due := [
        n for n, (call, _) in enumerate(jobs) if n not in results and (not call.continues or n - 1 in results)
    ]:
        states = [results[n - 1][-count:] if jobs[n][0].continues else jobs[n][0].state for n in due]
        runs = [
            replace(jobs[n][1], inputs=jobs[n][0].inputs, state=state) for n, state in zip(due, states, strict=True)
        ]
        results |= zip(due, simulation.results(runs), strict=True)
    return [results[n] for n in range(len(jobs))]


def errors(actual: Sequence[Array], expected: Sequence[Array]) -> list[float]:
    found = map(difference, actual, expected)
    return [math.inf if each.misplaced else each.relative for each in found]


def between(quantized: ReferenceCall, original: ReferenceCall) -> list[float]:
    """The relative error of each answer."""
    pairs = zip(quantized.answers or (), original.answers or (), strict=True)
    found = (None if new.is_void or old.is_void else old.measure(new.values) for new, old in pairs)
    return [0.0 if each is None else math.inf if each.misplaced else each.relative for each in found]


def warn_of_unlike_data(calibrated: Sequence[float], on_example: Sequence[float]) -> None:
    for error, usual in zip(on_example, calibrated, strict=True):
        if error > max(_NOTABLE, _UNLIKE * usual):
            log.warning(
                "Quantizing gives a relative error of %.2g on the example inputs, and %.2g on the calibration data."
                " Check that the data is like the model's real inputs.",
                error,
                usual,
            )
            return


def by_layer(
    simulation: Simulation, packed: Mapping[str, PackedWeight], inputs: Sequence[Array]
) -> tuple[list[float], dict[str, tuple[float, float]]]:
    """The relative error of each result. And for each weight, the signal-to-noise ratio of its product, in decibels:
    with the float model's input, and with the quantized model's."""
    runs, ratios = [SimulatedCall(inputs), SimulatedCall(inputs, packed)], dict[str, tuple[float, float]]()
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

"""Widen the layers that add the most error for their size, until the model's error is within a budget."""

import math
from collections.abc import Iterable, Sequence

from anychip.core.dtypes import NUMPY, Array
from anychip.core.records import replace
from anychip.errors import RefusalError
from anychip.quantization.calibration import shrunk
from anychip.quantization.error_metrics import errors
from anychip.quantization.simulation import SimulatedCall, Simulation
from anychip.support.progress import bar, log
from anychip.weights.packing import PackedWeight, nearest
from anychip.weights.schemes import FLOAT, WIDER, Quantization

_AT_ONCE = 8  # runs
_AIM = 0.95  # of the budget, since errors do not quite add up
_RUINOUS, _USABLE = 0.5, 0.25  # relative errors. Unrelated values are off by 1 or more.


def avert_ruin(
    simulation: Simulation,
    recipe: Quantization | None,
    schemes: dict[str, str],
    packed: dict[str, PackedWeight],
    measured: Iterable[tuple[float, Sequence[Array]]],
    strict: bool,
) -> bool:
    """Widen layers if quantization has ruined the model.

    `measured` has errors, each with its inputs. Returns whether `schemes` and `packed` were changed.
    """
    error, inputs = max(measured, key=lambda each: each[0])
    if error <= max(_RUINOUS, (recipe and recipe.max_error) or 0):
        return False
    ruin, before = f"Quantizing gives a relative error of {error:.2g}, which ruins the model.", dict(schemes)
    if recipe is None or not schemes:
        raise RefusalError(f"{ruin} Compile the float checkpoint.")
    if strict:
        raise RefusalError(f"{ruin} Use a wider scheme, or say what is allowed with --max-error.")
    widen(simulation, replace(recipe, max_error=recipe.max_error or _USABLE), schemes, packed, inputs)
    if widened := sum(schemes.get(name) != scheme for name, scheme in before.items()):
        log.warning("%s So %d of %d layers are widened. --max-error sets another limit.", ruin, widened, len(before))
    return bool(widened)


def widen(
    simulation: Simulation,
    recipe: Quantization,
    schemes: dict[str, str],
    packed: dict[str, PackedWeight],
    inputs: Sequence[Array],
) -> None:
    """Widen layers until the error is within `max_error`. Changes `schemes` and `packed`."""
    assert recipe.max_error is not None
    weights, probe = simulation.program.weights, shrunk(inputs, simulation.program.signature)
    expected, expected_on_probe = simulation.results([SimulatedCall(inputs), SimulatedCall(probe)])
    alone: dict[str, float] = {}  # the square of the error that one weight causes

    def added_bytes(name: str) -> int:
        wider, weight = WIDER[schemes[name]], weights[name]
        size = (
            NUMPY[weight.dtype].itemsize * weight.size if wider == FLOAT else recipe.packing(wider).size(weight.shape)
        )
        return max(size - packed[name].packing.size(weight.shape), weight.size // 4, 1)  # w8a8 costs time, not bytes

    while (error := max(errors(simulation.results([SimulatedCall(inputs, packed)])[0], expected))) > recipe.max_error:
        if not schemes:
            raise RefusalError(
                f"The error is {error:.2g} with no layer left to widen. Allow more than {recipe.max_error}."
            )
        unknown = [name for name in schemes if name not in alone]
        for start in bar(range(0, len(unknown), _AT_ONCE), "Finding the sensitive layers"):
            names = unknown[start : start + _AT_ONCE]
            results = simulation.results([SimulatedCall(probe, {name: packed[name]}) for name in names])
            for name, outputs in zip(names, results, strict=True):
                alone[name] = min(max(errors(outputs, expected_on_probe)), 1e6) ** 2
        excess = sum(alone.values()) * (1 - (_AIM * recipe.max_error / error) ** 2) if error < math.inf else 0
        widened = 0
        for name in sorted(schemes, key=lambda name: -alone[name] / added_bytes(name)):
            excess, widened, schemes[name] = excess - alone.pop(name), widened + 1, WIDER[schemes[name]]
            if schemes[name] == FLOAT:
                del schemes[name], packed[name]
            else:
                packed[name] = nearest(simulation.weight(name).numpy(), recipe.packing(schemes[name]))
            if excess < 0:
                break
        log.info("The error is %.2g, so %d layers are widened", error, widened)

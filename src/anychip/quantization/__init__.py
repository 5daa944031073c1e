"""From an optimised float program to a quantized one, with its weights, its reference and its cost."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch

from anychip.artifact.manifest import Cost, LayerCost
from anychip.artifact.reference import Call
from anychip.core.dtypes import NUMPY, Array, is_float, short_name
from anychip.core.program import STORED, Derivation, Program
from anychip.core.records import replace
from anychip.core.tolerances import difference
from anychip.errors import RefusalError, WeightsError
from anychip.frontend.subject import Subject
from anychip.lowering.ir.rewriter import Pass
from anychip.lowering.passes.precision.pad_channels import pad_channels
from anychip.lowering.passes.precision.quantize_weights import Replacement, part_name, quantize_weights
from anychip.lowering.pipeline import optimise
from anychip.quantization import budget, calibration, checking, measuring
from anychip.quantization.gptq import compensated
from anychip.quantization.planning import Plan
from anychip.quantization.simulation import Run, Simulation
from anychip.quantization.smoothquant import smoothed
from anychip.support.progress import bar, log, step
from anychip.weights import derivations
from anychip.weights.packing import Packed, Packing, nearest
from anychip.weights.schemes import Quantization

_ENOUGH_TO_SPARE_ONE = 8  # calibration calls
_HELD_OUT, _SEEN, _REFERENCE = "calibration data that was held out", "the calibration data", "the reference inputs"
_CALIBRATED, _GIVEN = "were rounded with calibration", "come from a quantized checkpoint"


@dataclass(frozen=True)
class Outcome:
    program: Program
    calls: Sequence[Call]
    weights: Mapping[str, Array]  # those that have been made already
    cost: Cost | None
    passes: Sequence[Pass] = ()  # which quantize another program that reads the same weights


class Quantizer:
    """Making one finds the mistakes in what the user gave."""

    def __init__(
        self, recipe: Quantization | None, given: Any, subject: Subject, exported: Program, values: Mapping[str, Array]
    ):
        self._plan, self._recipe, self._values = Plan.of(recipe, exported, subject.packed), recipe, values
        self.kinds: Mapping[str, Hashable] = self._plan.kinds(exported)
        self.frozen = frozenset(self._plan.given)
        self._has_weights = exported.sources.keys() <= values.keys()
        if not self._has_weights and (given is not None or (recipe and recipe.max_error)):
            raise RefusalError("Calibration and max_error need the model's weights, and it has none. Leave them out.")
        self._samples = []
        if recipe and given is not None:
            with step("Reading the calibration"):
                self._samples = calibration.calls_from(given, subject, exported.signature, recipe.samples)

    @torch.no_grad()
    def apply(self, program: Program, calls: Sequence[Call], dump: Path | None, strict: bool) -> Outcome:
        float_bytes, program = _bytes(program), optimise(program, [pad_channels(self._plan.schemes(program))])
        schemes, packed, recipe = self._plan.schemes(program), self._plan.taken_over(program), self._recipe
        if not schemes and not packed:
            log.warning("Nothing was quantized: the model has no layer that the recipe covers.")
            return Outcome(program, calls, {}, None)
        stored, errors, ratios = dict.fromkeys(packed, _GIVEN), list[float](), dict[str, tuple[float, float]]()
        measured_on = _REFERENCE
        if self._has_weights:
            simulation, samples = Simulation(program, self._values), list(self._samples)
            self._check_samples(simulation)
            trial, measured_on = self._trial(simulation, samples, calls)
            fitted = self._round(simulation, schemes, packed, samples)
            if fitted and measured_on == _SEEN:
                log.warning(
                    "Measured on data that the weights were fitted to, the error looks too low. Give more data."
                )
            if recipe and recipe.max_error:
                budget.widen(simulation, recipe, schemes, packed, trial)
            unquantized, example, widened = calls, calls[0], True
            while widened:
                with step("Measuring the quantized model"):
                    calls = measuring.answered(simulation, packed, unquantized)
                    errors, ratios = measuring.by_layer(simulation, packed, trial)
                on_example = measuring.between(calls[0], example)
                measured = (max(errors, default=0), trial), (max(on_example, default=0), example.inputs)
                widened = budget.avert_ruin(simulation, recipe, schemes, packed, measured, strict)
            stored |= {name: _CALIBRATED for name, each in fitted.items() if packed.get(name) is each}
            if fitted:
                measuring.warn_of_unlike_data(errors, on_example)
        packings = {name: recipe.packing(scheme) for name, scheme in schemes.items() if recipe}
        packings |= {name: each.packing for name, each in packed.items()}
        new = {
            name: _replacement(program, name, how, packed.get(name), stored.get(name)) for name, how in packings.items()
        }
        rounds = {how.element for how in packings.values() if how.rounds}
        quantized = replace(optimise(program, passes := [quantize_weights(new)], dump), rounds=tuple(sorted(rounds)))
        layers = [_layer_cost(program, name, packings[name], ratios.get(name)) for name in ratios or packings]
        cost = Cost(
            recipe.scheme if recipe else "as in the checkpoint",
            _CALIBRATED in stored.values(),
            float_bytes,
            _bytes(quantized),
            measured_on,
            {name: min(error, 1e30) for name, error in zip(program.signature.result_names, errors, strict=False)},
            tuple(layers),
        )
        made = {part_name(name, part): array for name, each in packed.items() for part, array in each.arrays.items()}
        if self._has_weights and rounds:
            checking.check_program(simulation, packed, quantized, {**self._values, **made}, calls[0])
        return Outcome(quantized, calls, made, cost, passes)

    def _trial(
        self, simulation: Simulation, samples: list[list[Array]], calls: Sequence[Call]
    ) -> tuple[list[Array], str]:
        """The call that measures the error, and words for it. It is taken out of `samples`, if it can be spared."""
        budgeted, options = (
            bool(self._recipe and self._recipe.max_error),
            samples or [c.inputs for c in calls if not c.work],
        )
        middle = len(samples) // 2
        for n in (*range(middle, len(options)), *range(middle)):
            (outputs,) = simulation.results([Run(options[n])])
            if any(difference(output, output).scale or not is_float(output.dtype) for output in outputs):
                break
        else:
            if samples or budgeted:
                raise RefusalError("The model's results are all zero, infinite or NaN. Calibrate on real inputs.")
        if len(samples) >= (2 if budgeted else _ENOUGH_TO_SPARE_ONE):
            return samples.pop(n), _HELD_OUT
        return options[n], _SEEN if samples else _REFERENCE

    def _check_samples(self, simulation: Simulation) -> None:
        signature = simulation.program.signature
        if signature.faults and self._samples:
            for (flags,) in simulation.results(list(map(Run, self._samples)), [len(signature.result_names)]):
                if flags.any():
                    raise RefusalError(
                        f"The calibration does not fit the model. {signature.faults[flags.nonzero()[0][0]]}"
                    )

    def _round(
        self, simulation: Simulation, schemes: Mapping[str, str], packed: dict[str, Packed], samples: list[list[Array]]
    ) -> dict[str, Packed]:
        """Fills `packed`, and returns what was fitted to `samples`. A layer sees what the quantized ones give it."""
        if self._recipe is None:
            return {}
        tables = simulation.tables
        to_fit = [
            name for name, scheme in schemes.items() if samples and scheme in ("int4", "w8a8") and name not in tables
        ]
        for name in schemes:
            try:
                derivations.require_finite(
                    weight := simulation.weight(name).numpy(), simulation.program.weights[name].source_names()
                )
            except WeightsError as error:
                raise RefusalError(str(error)) from None
            if name not in to_fit:
                packed[name] = nearest(weight, self._recipe.packing(schemes[name]))
                checking.check_rounding(name, weight, packed[name])
        layers = simulation.layers([Run(inputs, packed) for inputs in samples])
        for name in bar(to_fit, "Calibrating"):
            layer, batches = next(found for found in layers if found[0].weight == name)
            if not all(x.isfinite().all() for x in batches):
                raise RefusalError(f"On the calibration data, the input of {layer.module} has NaN or infinite values.")
            matrix, packing = simulation.weight(name), self._recipe.packing(schemes[name])
            if packing.rounds:
                packed[name] = smoothed(layer, matrix, batches, packing)
            else:
                packed[name] = compensated(matrix, [layer.rows(x) for x in batches], packing)
        return {name: packed[name] for name in to_fit}


def _replacement(program: Program, name: str, packing: Packing, packed: Packed | None, why: str | None) -> Replacement:
    source = derivations.in_f32(program.weights[name])
    if why and packed:
        kinds = {part: (str(short_name(array.dtype)), array.shape) for part, array in packed.arrays.items()}
        return Replacement(
            packing, {part: Derivation(STORED, *kind, (source,), {"why": why}) for part, kind in kinds.items()}
        )
    parts = packing.parts(source.shape).items()
    return Replacement(
        packing,
        {
            part: Derivation("quantize", *kind, (source,), {"part": part, **msgspec.to_builtins(packing)})
            for part, kind in parts
        },
    )


def _layer_cost(program: Program, name: str, packing: Packing, ratios: tuple[float, float] | None) -> LayerCost:
    recipe = program.weights[name]
    matrices = (source for source in recipe.source_names() if len(program.sources[source].shape) > 1)
    modules = tuple(source.removesuffix(".weight") for source in matrices)
    scheme = "w8a8" if packing.rounds and packing.element == "int8" else packing.element
    return LayerCost(modules, scheme, packing.size(recipe.shape), *ratios or ())


def _bytes(program: Program) -> int:
    return sum(NUMPY[recipe.dtype].itemsize * recipe.size for recipe in program.weights.values())

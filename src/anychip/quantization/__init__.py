"""From an optimised float program to a quantized one, with its weights, its reference and its cost."""

from collections import ChainMap
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch

from anychip.artifact.manifest import LayerCost, QuantizationCost
from anychip.artifact.reference import ReferenceCall
from anychip.core.dtypes import NUMPY, Array, is_float, short_name
from anychip.core.methods import FORWARD, in_method
from anychip.core.program import STORED, Derivation, Program
from anychip.core.records import replace
from anychip.core.tolerances import difference
from anychip.errors import RefusalError, WeightsError
from anychip.frontend.subject import Subject
from anychip.lowering.ir.rewriter import Pass
from anychip.lowering.passes.precision.pad_channels import pad_channels
from anychip.lowering.passes.precision.quantize_weights import Replacement, part_name, quantize_weights
from anychip.lowering.pipeline import optimise
from anychip.quantization import calibration, error_budget, error_metrics, self_checks
from anychip.quantization.gptq import gptq_quantize
from anychip.quantization.planning import QuantizationPlan, joined
from anychip.quantization.simulation import SimulatedCall, Simulation
from anychip.quantization.smoothquant import smoothquant_quantize
from anychip.support.progress import announce, bar, log
from anychip.weights import derivations
from anychip.weights.packing import PackedWeight, Packing, nearest
from anychip.weights.schemes import Quantization

T = TypeVar("T")
_ENOUGH_TO_SPARE_ONE = 8  # calibration calls
_HELD_OUT, _SEEN, _REFERENCE = "calibration data that was held out", "the calibration data", "the reference inputs"
_CALIBRATED, _GIVEN = "were rounded with calibration", "come from a quantized checkpoint"


@dataclass(frozen=True)
class QuantizedModel:
    """A model after quantization, with its reference and its cost. `programs` and `calls` are by method."""

    programs: Mapping[str, Program]
    calls: Mapping[str, Sequence[ReferenceCall]]
    weights: Mapping[str, Array] = field(default_factory=dict)  # those that have been made already
    cost: QuantizationCost | None = None
    passes: Sequence[Pass] = ()  # which quantize another program that reads the same weights
    quantized: Collection[str] = ()  # the methods that read a quantized weight


@dataclass
class _Method:
    """The measurements of one method."""

    simulation: Simulation
    trial: list[Array]  # the inputs that its error is measured on
    measured_on: str
    calls: Sequence[ReferenceCall]  # with the quantized model's answers
    errors: Sequence[float] = ()  # of each result, on `trial`
    on_example: Sequence[float] = ()
    ratios: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def own(self, by_weight: Mapping[str, T]) -> dict[str, T]:
        return {name: each for name, each in by_weight.items() if name in self.simulation.program.weights}

    @contextmanager
    def changing(self, schemes: dict[str, str], packed: dict[str, PackedWeight]) -> Iterator[tuple[Any, Any]]:
        """Its own part of each, whose changes then count for all methods."""
        yield (parts := (self.own(schemes), self.own(packed)))
        for name in self.own(schemes).keys() - parts[0].keys():  # it stays in floating point
            del schemes[name], packed[name]
        schemes |= parts[0]
        packed |= parts[1]


class Quantizer:
    """The quantization of one model. A weight is quantized once, for all the methods that read it.

    Making one finds the mistakes in what the user gave. `exported` and `values` are by method.
    """

    def __init__(
        self,
        recipe: Quantization | None,
        given: Any,
        subjects: Sequence[Subject],
        exported: Mapping[str, Program],
        values: Mapping[str, Mapping[str, Array]],
    ):
        self._plan, self._recipe, self._values = (
            QuantizationPlan.of(recipe, exported.values(), subjects[0].packed),
            recipe,
            values,
        )
        self.kinds: Mapping[str, Hashable] = self._plan.kinds(exported.values())
        self.frozen = frozenset(self._plan.given)
        self._has_weights = all(each.sources.keys() <= values[name].keys() for name, each in exported.items())
        if not self._has_weights and (given is not None or (recipe and recipe.max_error)):
            raise RefusalError("Calibration and max_error need the model's weights, and it has none. Leave them out.")
        self._samples: dict[str, list[list[Array]]] = {}
        if recipe and given is not None:
            with announce("Reading the calibration"):
                signatures = {name: program.signature for name, program in exported.items()}
                self._samples = calibration.by_method(given, subjects, signatures, recipe.samples)

    @torch.no_grad()
    def apply(
        self,
        programs: Mapping[str, Program],
        calls: Mapping[str, Sequence[ReferenceCall]],
        dumps: Mapping[str, Path | None],
        strict: bool,
    ) -> QuantizedModel:
        plan, recipe, float_bytes = self._plan, self._recipe, _bytes(joined(programs.values()))
        padding = pad_channels(plan.schemes(programs.values()))
        programs = {name: optimise(program, [padding]) for name, program in programs.items()}
        # A weight is fitted to the data of the first method that has any.
        ordered = {name: programs[name] for name in sorted(programs, key=lambda name: name not in self._samples)}
        schemes, packed = plan.schemes(ordered.values()), plan.taken_over(ordered.values())
        if not schemes and not packed:
            log.warning("Nothing was quantized: the model has no layer that the recipe covers.")
            return QuantizedModel(programs, calls)
        readers = {name: each for name, each in ordered.items() if each.weights.keys() & {*schemes, *packed}}
        stored, methods = dict.fromkeys(packed, _GIVEN), dict[str, _Method]()
        if self._has_weights:
            methods, fitted = self._fit(readers, calls, schemes, packed, strict)
            stored |= {name: _CALIBRATED for name, each in fitted.items() if packed.get(name) is each}
        whole = joined(ordered.values())
        packings = {name: recipe.packing(scheme) for name, scheme in schemes.items() if recipe}
        packings |= {name: each.packing for name, each in packed.items()}
        new = {
            name: _replacement(whole, name, how, packed.get(name), stored.get(name)) for name, how in packings.items()
        }
        made = {part_name(name, part): array for name, each in packed.items() for part, array in each.arrays.items()}
        quantized, passes = dict(programs), [quantize_weights(new)]
        for name, program in readers.items():
            rounds = {how.element for weight, how in packings.items() if how.rounds and weight in program.weights}
            with in_method(name):
                quantized[name] = replace(optimise(program, passes, dumps[name]), rounds=tuple(sorted(rounds)))
                if rounds and (method := methods.get(name)):
                    weights = {**self._values[name], **made}
                    self_checks.check_program(method.simulation, packed, quantized[name], weights, method.calls[0])
        ratios = ChainMap(*(dict(method.ratios) for method in reversed(methods.values())))
        cost = QuantizationCost(
            recipe.scheme if recipe else "as in the checkpoint",
            _CALIBRATED in stored.values(),
            float_bytes,
            _bytes(joined(quantized.values())),
            " and ".join(dict.fromkeys(method.measured_on for method in methods.values())) or _REFERENCE,
            {
                result if name == FORWARD else f"{name}.{result}": min(error, 1e30)
                for name, method in methods.items()
                for result, error in zip(programs[name].signature.result_names, method.errors, strict=False)
            },
            tuple(_layer_cost(whole, name, packings[name], ratios.get(name)) for name in ratios or packings),
        )
        answered = {**calls, **{name: method.calls for name, method in methods.items()}}
        return QuantizedModel(quantized, answered, made, cost, passes, set(readers))

    def _fit(
        self,
        programs: Mapping[str, Program],
        calls: Mapping[str, Sequence[ReferenceCall]],
        schemes: dict[str, str],
        packed: dict[str, PackedWeight],
        strict: bool,
    ) -> tuple[dict[str, _Method], dict[str, PackedWeight]]:
        """Fills `packed`, and widens `schemes` where it must. Also returns the weights that were fitted to data."""
        recipe, methods, fitted = self._recipe, dict[str, _Method](), dict[str, PackedWeight]()
        for name, program in programs.items():
            with in_method(name):
                simulation, samples = Simulation(program, self._values[name]), list(self._samples.get(name, ()))
                _check_samples(simulation, samples)
                method = methods[name] = _Method(simulation, *self._trial(simulation, samples, calls[name]), ())
                due = {weight: scheme for weight, scheme in method.own(schemes).items() if weight not in packed}
                fitted |= (its := self._round(simulation, due, packed, samples))
            if its and method.measured_on == _SEEN:
                log.warning(
                    "Measured on data that the weights were fitted to, the error looks too low. Give more data."
                )
        for name, method in methods.items():
            if recipe and recipe.max_error:
                with in_method(name), method.changing(schemes, packed) as own:
                    error_budget.widen(method.simulation, recipe, *own, method.trial)
        pending = list(methods)
        while pending:
            method, example = methods[name := pending.pop(0)], calls[name][0]
            with in_method(name), method.changing(schemes, packed) as own:
                with announce("Measuring the quantized model"):
                    method.calls = error_metrics.answered(method.simulation, own[1], calls[name])
                    method.errors, method.ratios = error_metrics.by_layer(method.simulation, own[1], method.trial)
                method.on_example = error_metrics.between(method.calls[0], example)
                worst = (
                    (max(method.errors, default=0), method.trial),
                    (max(method.on_example, default=0), example.inputs),
                )
                if error_budget.avert_ruin(method.simulation, recipe, *own, worst, strict):
                    pending = list(methods)
        for name, method in methods.items():
            if name in self._samples and method.own(fitted):
                error_metrics.warn_of_unlike_data(method.errors, method.on_example)
        return methods, fitted

    def _trial(
        self, simulation: Simulation, samples: list[list[Array]], calls: Sequence[ReferenceCall]
    ) -> tuple[list[Array], str]:
        """The call that measures the error, and words for it. It is taken out of `samples`, if it can be spared."""
        budgeted, options = (
            bool(self._recipe and self._recipe.max_error),
            samples or [c.inputs for c in calls if not c.work],
        )
        middle = len(samples) // 2
        for n in (*range(middle, len(options)), *range(middle)):
            (outputs,) = simulation.results([SimulatedCall(options[n])])
            if any(difference(output, output).scale or not is_float(output.dtype) for output in outputs):
                break
        else:
            if samples or budgeted:
                raise RefusalError("The model's results are all zero, infinite or NaN. Calibrate on real inputs.")
        if len(samples) >= (2 if budgeted else _ENOUGH_TO_SPARE_ONE):
            return samples.pop(n), _HELD_OUT
        return options[n], _SEEN if samples else _REFERENCE

    def _round(
        self,
        simulation: Simulation,
        schemes: Mapping[str, str],
        packed: dict[str, PackedWeight],
        samples: list[list[Array]],
    ) -> dict[str, PackedWeight]:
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
                self_checks.check_rounding(name, weight, packed[name])
        layers = simulation.layers([SimulatedCall(inputs, packed) for inputs in samples])
        for name in bar(to_fit, "Calibrating"):
            layer, batches = next(found for found in layers if found[0].weight == name)
            if not all(x.isfinite().all() for x in batches):
                raise RefusalError(f"On the calibration data, the input of {layer.module} has NaN or infinite values.")
            matrix, packing = simulation.weight(name), self._recipe.packing(schemes[name])
            if packing.rounds:
                packed[name] = smoothquant_quantize(layer, matrix, batches, packing)
            else:
                packed[name] = gptq_quantize(matrix, [layer.rows(x) for x in batches], packing)
        return {name: packed[name] for name in to_fit}


def _check_samples(simulation: Simulation, samples: Sequence[Sequence[Array]]) -> None:
    signature = simulation.program.signature
    if signature.faults and samples:
        for (flags,) in simulation.results(list(map(SimulatedCall, samples)), [len(signature.result_names)]):
            if flags.any():
                raise RefusalError(f"The calibration does not fit the model. {signature.faults[flags.nonzero()[0][0]]}")


def _replacement(
    program: Program, name: str, packing: Packing, packed: PackedWeight | None, why: str | None
) -> Replacement:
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
    derivation = program.weights[name]
    matrices = (source for source in derivation.source_names() if len(program.sources[source].shape) > 1)
    modules = tuple(source.removesuffix(".weight") for source in matrices)
    scheme = "w8a8" if packing.rounds and packing.element == "int8" else packing.element.replace("fp4", "mxfp4")
    return LayerCost(modules, scheme, packing.size(derivation.shape), *ratios or ())


def _bytes(program: Program) -> int:
    return sum(NUMPY[derivation.dtype].itemsize * derivation.size for derivation in program.weights.values())

"""Run a program in PyTorch, in f32: a quantized one, or a float one with some weights replaced by quantized ones.

All the calls advance together, one op at a time. So memory holds one layer's weights and the live values of each call,
however deep the model is.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from anychip.core.dtypes import NUMPY, Array, to_numpy
from anychip.core.program import STORED, Origin, Program
from anychip.errors import CompileError
from anychip.lowering.ir.graph import Module
from anychip.lowering.passes.precision.quantize_weights import READERS
from anychip.ops.dequantize import DEQUANTIZE
from anychip.ops.round import ROUND
from anychip.quantization.layers import Layer
from anychip.quantization.torch_ops import function_of
from anychip.weights import derivations, seeded
from anychip.weights.packing import PackedWeight

_NARROW = {"f16": torch.float16, "bf16": torch.bfloat16}


@dataclass
class SimulatedCall:
    """The inputs and the options of one simulated call."""

    inputs: Sequence[Array]
    packed: Mapping[str, PackedWeight] = field(default_factory=dict)  # by weight. It may be filled as the run goes on.
    slack: float | None = 0.0  # as for `Layer.inputs`
    narrow: float = 0.0  # if given, 16-bit results are rounded as a backend might, on a grid that is stretched by this
    values: dict[int, Any] = field(default_factory=dict)
    state: Sequence[Array] | None = None  # in place of the program's first state


@dataclass(frozen=True)
class _Instruction:
    function: Callable[..., Any]
    operands: list[int]
    results: list[int]
    origin: Origin
    layer: Layer | None
    narrow: torch.dtype | None  # the type of its one result, if that has 16 bits
    rounds: bool  # it is an `anychip.round`


class Simulation:
    """An interpreter of a program, in PyTorch."""

    def __init__(self, program: Program, sources: Mapping[str, Array]):
        """For a quantized program, `sources` also has the weights that quantization made."""
        self.program, self._sources = program, sources
        self._quantized: dict[str, tuple[Callable[..., Tensor], list[str | None]]] = {}  # by the name of its codes
        module, self._steps, self._weights = Module(program.mlir), list[_Instruction](), dict[int, str]()
        numbers = {value: number for number, value in enumerate(module.arguments)}
        *ops, last = module.main.ops()
        for op in ops:
            results = [numbers.setdefault(value, len(numbers)) for value in op.results]
            operands, layer = [numbers[x] for x in op.operands], Layer.of(op) if op.name in READERS else None
            if op.name == "anychip.weight":
                self._weights[results[0]] = op.attribute("key")
            elif op.name == DEQUANTIZE.name:  # it is made when a layer reads it, as other weights are
                names = [part and part.weight for part in op.args]
                self._weights[results[0]] = names[0]
                self._quantized[names[0]] = function_of(op), names
            elif results:
                function = function_of(op)
                if op.name == "aten.embedding":  # every layer has its weight second
                    function, operands = functional.embedding, operands[1::-1]
                narrow = _NARROW.get(op.result.dtype) if len(results) == 1 and op.result.is_tensor else None
                self._steps.append(
                    _Instruction(function, operands, results, op.origin, layer, narrow, op.name == ROUND.name)
                )
        self._results = [numbers[value] for value in last.operands]

    @property
    def tables(self) -> set[str | None]:
        return {step.layer.weight for step in self._steps if step.layer and step.layer.kind == "embedding"}

    def weight(self, name: str) -> Tensor:
        if name not in self._quantized:
            return _tensor(self._array(name))
        dequantize, parts = self._quantized[name]
        return dequantize(*(part and _tensor(self._array(part)) for part in parts))

    def _array(self, name: str) -> Array:
        derivation = self.program.weights[name]
        if derivation.transform in ("quantize", STORED):
            return self._sources[name]
        return derivations.WeightBuilder(self._sources.__getitem__)(derivations.in_f32(derivation))

    def results(self, runs: Sequence[SimulatedCall], positions: Iterable[int] | None = None) -> list[list[Array]]:
        """For each run, those results of the function: by default, all that the signature names."""
        wanted = [self._results[n] for n in positions or range(len(self.program.signature.result_names))]
        for _ in self._walk(runs, wanted):
            pass
        return self.collect(runs, wanted)

    def collect(self, runs: Sequence[SimulatedCall], wanted: Sequence[int] | None = None) -> list[list[Array]]:
        """The results, once `layers` has ended."""
        wanted = self._results[: len(self.program.signature.result_names)] if wanted is None else wanted
        return [[to_numpy(self._get(run, number, {})) for number in wanted] for run in runs]

    def layers(self, runs: Sequence[SimulatedCall]) -> Iterator[tuple[Layer, list[Tensor]]]:
        """Stops before each layer, with its input in each run."""
        return self._walk(runs, self._results[: len(self.program.signature.result_names)])

    def _walk(self, runs: Sequence[SimulatedCall], wanted: Sequence[int]) -> Iterator[tuple[Layer, list[Tensor]]]:
        state = [self.weight(name) for name in self.program.signature.state]
        for run in runs:
            run.values = dict(
                enumerate([*map(_tensor, run.inputs), *(map(_tensor, run.state) if run.state else state)])
            )
        for step, dying in self._needed(wanted):
            cache: dict[object, Tensor] = {}
            if step.layer:
                yield step.layer, [self._get(run, step.operands[0], cache) for run in runs]
            for run in runs:
                try:
                    made = self._compute(step, run, cache)
                except (RuntimeError, IndexError) as error:
                    cause = str(error).partition("\n")[0][:200]
                    raise CompileError(f"The model fails {step.origin} while being simulated: {cause}") from error
                made = (made / run.narrow).to(step.narrow).float() * run.narrow if run.narrow and step.narrow else made
                run.values.update(zip(step.results, made if len(step.results) > 1 else [made], strict=True))
                for number in dying:
                    run.values.pop(number, None)

    def _needed(self, wanted: Sequence[int]) -> list[tuple[_Instruction, set[int]]]:
        """The steps behind `wanted`, each with the values that it is the last to read."""
        live, steps = set(wanted), []
        for step in reversed(self._steps):
            if live.intersection(step.results):
                steps.append((step, set(step.operands) - live))
                live.update(step.operands)
        return steps[::-1]

    def _compute(self, step: _Instruction, run: SimulatedCall, cache: dict[object, Tensor]) -> Any:
        if step.layer is None:
            operands = (self._get(run, number, cache) for number in step.operands)
            return step.function(*operands, slack=run.slack) if step.rounds else step.function(*operands)
        x, *others = (self._get(run, number, cache) for number in (step.operands[0], *step.operands[2:]))
        packed = run.packed.get(step.layer.weight or "")
        if packed is None:
            return step.function(x, self._get(run, step.operands[1], cache), *others)
        if packed not in cache:
            cache[packed] = torch.from_numpy(packed.values(self.program.weights[str(step.layer.weight)].shape))
        return step.function(step.layer.inputs(x, packed, run.slack), cache[packed], *others)

    def _get(self, run: SimulatedCall, number: int, cache: dict[object, Tensor]) -> Any:
        if number in self._weights and number not in cache:
            cache[number] = self.weight(self._weights[number])
        return cache[number] if number in self._weights else run.values[number]


class SeededSimulation(Simulation):
    """A simulation on seeded weights. The repeats of a layer share theirs, which are made once."""

    def __init__(self, program: Program, constants: Mapping[str, Array]):
        super().__init__(program, {})
        self._seeded, self._made = seeded.Weights(program, constants.__getitem__), dict[str, Tensor]()

    def weight(self, name: str) -> Tensor:
        if (identity := self._seeded.identity(self.program.weights[name])) not in self._made:
            self._made[identity] = super().weight(name)
        return self._made[identity]

    def _array(self, name: str) -> Array:
        return self._seeded.in_f32(self.program.weights[name])


def _tensor(array: Array) -> Tensor:
    narrow = array.dtype in (NUMPY["f16"], NUMPY["bf16"])
    return torch.from_numpy(np.require(array, np.float32 if narrow else None, "W"))

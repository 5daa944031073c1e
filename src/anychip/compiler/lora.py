"""Give a step room for LoRA adapters, and the reference the logits that seeded adapters give.

Those logits are simulated, since the model may be quantized. Without quantization, the simulation must give what
PyTorch's own modules do with the adapters' terms added to their results.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.pytorch_utils import Conv1D

from anychip.artifact import Artifact, reference
from anychip.artifact.reference import ReferenceCall
from anychip.core import lora
from anychip.core.dtypes import Array, to_torch
from anychip.core.lora import Adapter, AdapterRoom
from anychip.core.program import Program
from anychip.core.records import replace
from anychip.core.tolerances import difference
from anychip.errors import CompileError, MismatchError
from anychip.frontend.capture import Capture
from anychip.frontend.reference.eager import EagerRunner
from anychip.frontend.reference.oracle import with_seeded_weights
from anychip.lowering.lora_room import find_layers, with_room
from anychip.lowering.passes.adapt.add_lora import float_name
from anychip.models.huggingface import encoders, vision_towers
from anychip.quantization import error_metrics
from anychip.quantization.simulation import SeededSimulation, SimulatedCall, Simulation
from anychip.support.progress import announce
from anychip.weights import seeded, seeded_adapters

_IN_F32 = 2e-3  # the tolerance between the simulation and PyTorch
_MIN_TOLERANCE = 1e-3  # for code, since seeded adapters may amplify rounding in a way that nothing has measured
_SAMPLES = 4096  # logits that a file keeps


@dataclass(frozen=True)
class RoomMaker:
    """The maker of the room for one model. `unquantized` is its `forward`, and `made` has its quantized weights."""

    max_rank: int
    captured: Capture
    unquantized: Program
    made: Mapping[str, Array]

    def add_to(self, artifact: Artifact, step: Program) -> tuple[Artifact, Program, AdapterRoom]:
        """The artifact with the adapted logits, the step with its room, and that room."""
        unadapted = (entry for entry in artifact.methods if entry.name in (encoders.METHOD, vision_towers.METHOD))
        others = {name for entry in unadapted for name in entry.program.sources}
        modules = {name: kind for name, kind in _linear_modules(self.captured.original).items() if name not in others}
        room = AdapterRoom(self.max_rank, find_layers(step, modules))
        if not room.layers:
            raise CompileError("it has no linear layer that a LoRA adapter could change")
        with announce("Running PyTorch with LoRA adapters"), torch.no_grad():
            return self._answered(artifact, room), with_room(step, room), room

    def _answered(self, artifact: Artifact, room: AdapterRoom) -> Artifact:
        """For the file's own weights and for seeded ones. PyTorch checks the first of those that it has."""
        forward, is_checked = artifact.forward(), False
        program = with_room(artifact.program(forward), room)
        for is_seeded, read in ((False, reference.stored_calls), (True, reference.seeded_calls)):
            if not (calls := read(artifact, forward)) or calls[0].answers is None:
                continue
            (position,) = (n for n, answer in enumerate(calls[0].answers) if answer.name == "logits")
            batch, length, _ = calls[0].answers[position].shape
            numbers = np.repeat([seeded_adapters.number_for(row) for row in range(batch)], length)
            adapters = seeded_adapters.adapters(room, gains := self._gains(room, is_seeded))
            call = replace(calls[0], inputs=[*calls[0].inputs, *_inputs(room, adapters, numbers)])
            if not is_checked:
                (outputs,) = self._simulation(self._in_floats(room), is_seeded).results([SimulatedCall(call.inputs)])
                gap = difference(outputs[position], self._in_pytorch(calls[0], adapters, numbers, is_seeded)[position])
                if not (is_checked := gap.within(_IN_F32)):
                    raise MismatchError(f"with seeded LoRA adapters, its program disagrees with PyTorch: {gap}")
            (call,) = error_metrics.reanswered(self._simulation(program, is_seeded), {}, [call], bool(program.rounds))
            answer = (call.answers or [])[position]
            answer = replace(answer.sampled(_SAMPLES), tolerance=max(answer.tolerance, _MIN_TOLERANCE))
            artifact = reference.with_adapted(artifact, answer, gains, is_seeded)
        return artifact

    def _gains(self, room: AdapterRoom, is_seeded: bool) -> list[float]:
        sources, make = self.captured.program.sources, seeded.Sources()
        names = ((f"{name}.weight", x.inputs) for x in room.layers for part in x.parts for name in part.modules[:1])
        return [
            seeded_adapters.gain_for(make(sources[name]) if is_seeded else self.captured.values[name], inputs)
            for name, inputs in names
        ]

    def _in_floats(self, room: AdapterRoom) -> Program:
        layers = tuple(replace(layer, weight=float_name(layer.weight)) for layer in room.layers)
        return with_room(self.unquantized, replace(room, layers=layers))

    def _simulation(self, program: Program, is_seeded: bool) -> Simulation:
        values = self.captured.values
        return SeededSimulation(program, values) if is_seeded else Simulation(program, {**values, **self.made})

    def _in_pytorch(
        self, call: ReferenceCall, adapters: Sequence[Adapter], numbers: Array, is_seeded: bool
    ) -> list[Array]:
        captured = self.captured
        model = with_seeded_weights([captured])[0] if is_seeded else captured.original
        runner = EagerRunner(model, captured.example, captured.program.signature, torch.float32)

        def add_terms(name: str, _: Any, args: Any, y: torch.Tensor) -> torch.Tensor:
            for number, adapter in enumerate(adapters, 1):
                a, b = (to_torch(matrix).to(y.dtype) for matrix in adapter[name])
                y = y + args[0] @ a.T @ b.T * torch.from_numpy(numbers == number).view(*y.shape[:-1], 1)
            return y

        for name in adapters[0]:
            runner.module.get_submodule(name).register_forward_hook(partial(add_terms, name))
        return runner(call.inputs)


def _linear_modules(model: Any) -> dict[str, bool]:
    """For the weight of each plain linear module, whether it is transposed. A tied one would change two modules."""
    owners = Counter(id(tensor) for module in model.modules() for tensor in module.parameters(recurse=False))
    return {
        f"{name}.weight": isinstance(module, Conv1D)
        for name, module in model.named_modules()
        if type(module).forward in (torch.nn.Linear.forward, Conv1D.forward) and owners[id(module.weight)] == 1
    }


def _inputs(room: AdapterRoom, adapters: Sequence[Adapter], numbers: Array) -> list[Array]:
    rows = lora.rows_of(adapters)
    return [*lora.index(numbers, rows).values(), *(lora.pool(layer, adapters, rows) for layer in room.layers)]

"""Call a graph: compile what is missing, follow its weights as they change, and leave the rest to PyTorch."""

import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, fx

from anychip import compiler, loading
from anychip.artifact import Artifact
from anychip.core.dtypes import to_torch, torch_dtype
from anychip.core.philox import GENERATOR
from anychip.errors import AnychipError, CompileError, DeviceError, InputError
from anychip.integrations.torch_compile.graphs import Graph, name_of
from anychip.integrations.torch_compile.results import Results, storage_of
from anychip.integrations.torch_compile.weight_watch import WeightWatch
from anychip.runtime.device import Device
from anychip.runtime.interop.arguments import Arguments
from anychip.runtime.model import Model
from anychip.support.options import Flag, whole
from anychip.support.progress import log
from anychip.targets import backend, devices

_MAX_BUILDS, _MAX_CHANGES = 8, 2


@dataclass(frozen=True)
class Settings:
    """The `options` of `torch.compile`."""

    freeze: Flag = True  # on a CPU, parameters and buffers are weights, and not inputs
    fallback: Flag = True  # what cannot be compiled runs in PyTorch, with a warning
    threads: Annotated[int, whole(1)] | None = None
    tuning: Annotated[Any, Meta(description="as for anychip.compile")] = None
    extensions: Annotated[Any, Meta(description="as for anychip.compile")] = ()


@dataclass
class _Build:
    artifact: Artifact
    numbers: tuple[Any, ...]
    arguments: Arguments
    # The repeats of a layer share a graph. By the identities of their weights:
    models: dict[tuple[int, ...], tuple[Model, WeightWatch]] = field(default_factory=dict)

    def takes(self, numbers: tuple[Any, ...], inputs: list[Tensor]) -> bool:
        try:
            return (
                repr(numbers) == repr(self.numbers)
                and self.arguments.sizes(tuple([x.shape for x in inputs])) is not None
            )
        except InputError:
            return False


class CompiledGraph:
    """The callable that replaces one of Dynamo's graphs."""

    def __init__(self, module: fx.GraphModule, settings: Settings):
        self._graph, self._settings = Graph(module), settings
        self._results, self._grad_mode = Results(self._graph), self._graph.grad_mode()
        self._frozen = self._graph.worth_freezing() if settings.freeze else []
        self._builds, self._changes, self._eager = list[_Build](), Counter[int](), False
        self._lock = threading.RLock()

    def __call__(self, *arguments: Any) -> Any:
        arguments = *arguments, *self._graph.attributes
        try:
            with self._lock:
                found = None if self._eager else self._model(arguments)
        except AnychipError as error:
            if not self._settings.fallback:
                raise
            log.warning("A graph of this model runs in PyTorch, since anychip cannot take it. %s", error)
            found, self._eager = None, True
        if (results := found and self._run(*found, arguments)) is None:
            return self._graph.module(*arguments)
        with torch.enable_grad():
            results = self._results.finish(arguments, results)
        if self._grad_mode is not None:
            torch.set_grad_enabled(self._grad_mode)
        return results

    def _run(self, model: Model, inputs: list[Tensor], arguments: Sequence[Any]) -> list[Any] | None:
        """Run the compiled model. `None` leaves this call to PyTorch."""
        # The trace saw a dense tensor, for which `contiguous()` is no copy, and so may change what PyTorch would not.
        mutated = [inputs[n] for n in model.signature.mutated_inputs]
        if not all(tensor.is_contiguous() for tensor in mutated):
            return None
        if mutated and {*map(storage_of, mutated)} & {storage_of(arguments[n]) for n in self._frozen}:
            return None  # the graph would read the weight's old values
        try:
            results = model(*inputs)
        except InputError:  # such as an index out of range, for which PyTorch has its own error
            return None
        return [to_torch(x).to(self._graph.device) if isinstance(x, np.ndarray) else x for x in results]

    def _model(self, arguments: Sequence[Any]) -> tuple[Model, list[Tensor]]:
        inputs, numbers = self._graph.inputs(arguments, set(self._frozen)), self._graph.fixed(arguments)
        built = next((each for each in self._builds if each.takes(numbers, inputs)), None)
        if built is None:
            self._build(arguments, inputs)
            return self._model(arguments)
        weights = [arguments[n] for n in self._frozen]
        if known := built.models.get(key := tuple(map(id, weights))):
            if not (changed := [self._frozen[n] for n in known[1].changed(weights)]):
                return known[0], inputs
            self._changes.update(changed)
            if self._thaw([n for n in changed if self._changes[n] > _MAX_CHANGES]):
                return self._model(arguments)
        for weight in () if known else weights:
            weakref.finalize(weight, built.models.pop, key, None).atexit = False
        given = {name_of(n): arguments[n].detach() for n in self._frozen}
        watch = WeightWatch(weights, self._settings.threads)
        model = loading.load(built.artifact, self._device().name, given, self._settings.threads)
        built.models[key] = model, watch
        return model, inputs

    def _thaw(self, positions: list[int]) -> bool:
        """Stop freezing some weights. Weights that keep changing become inputs."""
        if not positions:
            return False
        for each in self._builds:
            each.models.clear()
        self._frozen, self._builds = [n for n in self._frozen if n not in positions], []
        return True

    def _device(self) -> Device:
        return devices.of_torch(self._graph.device.type, self._graph.device.index or 0)

    def _build(self, arguments: Sequence[Any], inputs: list[Tensor]) -> None:
        if len(self._builds) >= _MAX_BUILDS:
            raise CompileError("It depends on a Python number that keeps changing. Pass that as a tensor.")
        device, graph, settings = self._device(), self._graph, self._settings
        if torch.is_autocast_enabled(graph.device.type):
            raise CompileError("It runs under autocast. Convert the model with .to(dtype) instead.")
        able = list(filter(device.runs, backend(device.backend).targets))
        if not able:
            raise DeviceError(f"No target runs on {device}.")
        artifact = compiler.compile(
            graph.as_module(arguments, self._frozen),
            tuple(inputs),
            dynamic_shapes=graph.dynamic_shapes(self._frozen),
            targets=max(able, key=lambda target: target.rank).name,
            tuning=settings.tuning,
            extensions=settings.extensions,
            keep_example=True,  # the artifact is never saved
        )
        signature = artifact.main.signature
        if GENERATOR in signature.state:
            raise CompileError("It draws random numbers, which would no longer follow torch.manual_seed.")
        if self._thaw([n for n in self._frozen if name_of(n) in signature.state]):
            return
        self._results.check([torch_dtype(spec.dtype) for spec in signature.outputs])
        made = _Build(artifact.without_weights(), graph.fixed(arguments), Arguments(signature))
        if not made.takes(made.numbers, inputs):
            raise CompileError("The compiled code refuses the sizes that it was compiled for.")
        self._builds.append(made)

"""A module that runs an ONNX graph. Each node is a submodule, so that errors and reports name it."""

import inspect
import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from anychip.core.dtypes import Array, is_float, to_torch, torch_dtype
from anychip.errors import AnychipError, CompileError
from anychip.frontend.fx.symbols import assume_typical
from anychip.models.onnx import (
    bits,
    control_flow,
    conv_pool,
    data_movement,
    elementwise,
    functions,
    grid_sampling,
    inputs,
    layers,
    ngrams,
    noise,
    ort_attention,
    ort_layers,
    placing,
    quantized,
    quantized_ops,
    reading,
    recurrent,
    reductions,
    resizing,
    selections,
    shape_folding,
    spectra,
)
from anychip.models.onnx.control_flow import Body
from anychip.models.onnx.registry import OPS, Context, Value

_FAMILIES = (  # importing one registers its ops
    *(bits, control_flow, conv_pool, data_movement, elementwise, functions, grid_sampling, layers, ngrams, noise),
    *(ort_attention, ort_layers, placing, quantized_ops, recurrent, reductions, resizing, selections, spectra),
)
_FOLDED, _FEW = 4096, 8  # the most integers, and floats, in a tensor that size arithmetic may read
_UNEXPECTED = re.compile(r".* got an unexpected keyword argument '(\w+)'.*")  # attributes are passed by name
_QUANTIZED = re.compile("Quantize|quantize|Integer|QLinear|NBits")


class _Node(nn.Module):
    def __init__(self, node: Any, opset: int, attributes: dict[str, Any]):
        super().__init__()
        self.kind, self.label, self.opset, self.attributes = reading.kind(node), node.name, opset, attributes
        self.reads, self.writes = list(node.input), list(node.output)
        self.bodies = {name: each for name, each in attributes.items() if isinstance(each, _Graph)}
        self.all_reads = [*self.reads, *(name for body in self.bodies.values() for name in body.outer_names)]

    def forward(self, given: list[Value | None], types: dict[str, torch.dtype], bodies: dict[str, Body]) -> list[Value]:
        try:
            made = shape_folding.fold(self.kind, given, self.attributes)
            if made is None:
                context = Context(self.opset, self.writes, types, _run_body)
                made = OPS[self.kind](given, self.attributes | bodies, context)
            results = list(made) if isinstance(made, tuple | list) else [made]
            if any(self.writes[len(results) :]):
                raise NotImplementedError(f"only {len(results)} of its outputs can be computed")
        except AnychipError:
            raise
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
            reason = _UNEXPECTED.sub(r"the attribute \1 is not supported", reason)
            raise CompileError(
                f"Cannot translate the {self.kind} node {self.label or self.writes[0]}: {reason}.\n"
                "If the inputs' sizes are the cause, give --shape. Otherwise compile the PyTorch model."
            ) from error
        return results


class _Graph:
    """The steps of a graph or of a branch. Its nodes and weights belong to `root`."""

    def __init__(self, graph: Any, root: nn.Module, opset: int, folder: Path):
        self.known: dict[str, Array] = {}
        self.held: dict[str, tuple[nn.Module, str]] = {}
        self.steps: list[_Node] = []
        self.parameters = [value.name for value in graph.input]
        self.results = [value.name for value in graph.output]
        sizing = reading.sizing_names(graph)
        for tensor in graph.initializer:
            value = reading.array(tensor, folder)
            self._keep(root, tensor.name, value, is_float(value.dtype) and value.ndim > 0 and tensor.name not in sizing)
        for node in graph.node:
            attributes = {each.name: _attribute(each, root, opset, folder) for each in node.attribute}
            if node.op_type == "Constant":
                ((kind, value),) = attributes.items()
                self._keep(root, node.output[0], np.asarray(value, np.float32 if "float" in kind else None), False)
                continue
            self.steps.append(_Node(node, opset, attributes))
            owner, name = _place(root, node.name or node.op_type)
            owner.add_module(name, self.steps[-1])
        read = [*(name for node in self.steps for name in node.all_reads), *self.results]
        own = {"", *self.parameters, *self.known, *self.held, *(name for node in self.steps for name in node.writes)}
        self.outer_names: list[str] = [name for name in dict.fromkeys(read) if name not in own]
        self._last_readers = {name: node for node in self.steps for name in node.all_reads} | dict.fromkeys(
            self.results
        )

    @property
    def passes_condition(self) -> bool:
        """Whether, as a loop's body, it never ends the loop."""
        name, copies = self.results[0], {x.writes[0]: x.reads[0] for x in self.steps if x.kind == "Identity"}
        while name in copies:
            name = copies[name]
        return name in self.parameters[1:2] or (name in self.known and bool(self.known[name].all()))

    def _keep(self, root: nn.Module, name: str, value: Array, weight: bool) -> None:
        if not weight and value.size <= (_FEW if is_float(value.dtype) else _FOLDED):
            self.known[name] = value
            return
        owner, attribute = self.held[name] = _place(root, name)
        if weight:
            owner.register_parameter(attribute, nn.Parameter(to_torch(value), requires_grad=False))
        else:
            owner.register_buffer(attribute, to_torch(value), persistent=False)

    def weights(self) -> dict[Any, Tensor]:
        """Its own and its bodies', each by its graph and its name."""
        own = {(self, name): getattr(*place) for name, place in self.held.items()}
        return own | {
            key: x for node in self.steps for body in node.bodies.values() for key, x in body.weights().items()
        }

    def as_body(self, values: Mapping[Any, Any], types: dict[str, torch.dtype]) -> Body:
        def run(outside: Mapping[Any, Any], given: Sequence[Value]) -> list[Value]:
            return self.run({**outside, **dict(zip(self.parameters, given, strict=False))}, types)

        read = {key: values.get(key, weight) for key, weight in self.weights().items()}
        return Body(run, read | {name: values[name] for name in self.outer_names}, self.passes_condition)

    def run(self, outer: MutableMapping[Any, Any], types: dict[str, torch.dtype]) -> list[Value]:
        values = ChainMap[Any, Any]({**self.known, "": None}, outer)
        values.update({name: outer.get((self, name), getattr(*place)) for name, place in self.held.items()})
        for node in self.steps:
            bodies = {name: body.as_body(values, types) for name, body in node.bodies.items()}
            results = node([values[name] for name in node.reads], types, bodies)
            assume_typical(results)
            values.update({name: value for name, value in zip(node.writes, results, strict=False) if name})
            for name in node.all_reads:  # a vocoder's values would fill the memory
                if name and self._last_readers[name] is node:
                    values.pop(name, None)
        return [values[name] for name in self.results]


def network(model: Any, folder: Path) -> nn.Module:
    """The graph as a module. Called with the graph's inputs, it returns a dict of its outputs."""
    opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
    weights = quantized.prepare(model.graph, folder, opset)
    spectra.mark_phases(model.graph)
    _check_ops(model.graph)
    declared = inputs.declared(model.graph)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", *declared)])

    class Onnx(nn.Module):
        def forward(self, *args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
            given = signature.bind(self, *args, **kwargs).arguments
            types = {name: self.get_buffer(f"like_{name}").dtype for name in ("f32", "f16", "bf16")}
            graph: _Graph = vars(self)["onnx_graph"]
            results = graph.run({each.name: given[key] for key, each in declared.items()}, types)
            return dict(zip(graph.results, map(Context(0, [], types).tensor, results), strict=True))

        forward.__signature__ = signature  # type: ignore[attr-defined]

    module: Any = Onnx()
    for name in ("f32", "f16", "bf16"):  # `dtype=` converts these too, and casts and constants follow them
        module.register_buffer(f"like_{name}", torch.zeros(0, dtype=torch_dtype(name)), persistent=False)
    module.onnx_graph = module.config = module.name_or_path = ""  # so that no weight takes these names
    module.input_types, module.packed = [torch_dtype(each.dtype) for each in declared.values()], {}
    if opset < 7:
        raise CompileError(f"The model is of opset {opset}. Bring it to 7 or later with onnx.version_converter.")
    module.onnx_graph = _Graph(model.graph, module, opset, folder)
    for name, weight in weights.items():
        module.onnx_graph._keep(module, name, weight.values, True)
    paths = {id(value): path for path, value in module.named_parameters()}
    held = {name: paths[id(getattr(*module.onnx_graph.held[name]))] for name in weights}
    module.packed = {held[name]: weight.packed for name, weight in weights.items() if weight.packed}
    return module  # type: ignore[no-any-return]


def _run_body(graph: Any, opset: int, given: dict[str, Any], types: dict[str, torch.dtype]) -> list[Value]:
    _check_ops(graph)
    return _Graph(graph, nn.Module(), opset, Path()).run(given, types)


def _check_ops(graph: Any) -> None:
    names = set(map(reading.kind, reading.nodes(graph)))
    if missing := ", ".join(sorted(names - OPS.keys() - {"Constant"})):
        way_out = (
            "Compile the float model, with --quantize."
            if _QUANTIZED.search(missing)
            else "Export it without ONNX Runtime's optimisations."
            if "com.microsoft" in missing
            else "Compile the PyTorch model, or export it without them."
        )
        raise CompileError(f"The model has ONNX ops that anychip lacks: {missing}.\n{way_out}")


def _attribute(attribute: Any, root: nn.Module, opset: int, folder: Path) -> Any:
    if attribute.HasField("g"):
        return _Graph(attribute.g, root, opset, folder)
    if attribute.HasField("t"):
        return reading.array(attribute.t, folder)
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.strings:
        return [text.decode() for text in value]
    return value.decode() if isinstance(value, bytes) else value


def _place(root: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module and the free attribute that stand for `name`, in which dots and slashes nest."""
    *path, last = [re.sub(r"[^\w:-]", "_", part, flags=re.ASCII) for part in re.split("[./]", name) if part] or ["_"]
    for part in path:
        while hasattr(root, part) and type(getattr(root, part)) is not nn.Module:
            part += "_"
        if not hasattr(root, part):
            root.add_module(part, nn.Module())
        root = getattr(root, part)
    free = last
    while hasattr(root, free):
        free = (
            f"{last}_{len(root._modules) + len(root._parameters) + len(root._buffers)}" if free == last else f"{free}_"
        )
    return root, free

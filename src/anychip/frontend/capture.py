"""The frontend's entry point: from a `Subject` to a `Program`."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from anychip.core.dtypes import NUMPY, Array, short_name, to_numpy
from anychip.core.program import Derivation, Program, Signature, TensorSpec, Tree
from anychip.core.records import replace
from anychip.errors import CompileError, RefusalError
from anychip.frontend import examples, export, structure
from anychip.frontend.decompositions import legalise
from anychip.frontend.decompositions.axes import NARROW
from anychip.frontend.guards import assertions, bounds, lookups
from anychip.frontend.guards.faults import Faults
from anychip.frontend.importer import import_graph
from anychip.frontend.isolation import named_tensors, on_cpu, private_copy
from anychip.frontend.precision import widening
from anychip.frontend.precision.autocast import fine_epsilons
from anychip.frontend.precision.sensitivity import Leaf
from anychip.frontend.sources import Held, Holdings, dtype_name, refuse_shared_memory
from anychip.frontend.state import carrying, hidden_state
from anychip.frontend.subject import Subject
from anychip.frontend.symbols import Symbols


@dataclass(frozen=True)
class Capture:
    program: Program
    values: dict[str, Array]  # of the sources that have one
    module: nn.Module  # our copy, as it was traced. In a 16-bit `dtype`, only `replay` computes as the program does
    example: examples.Examples
    replay: Callable[..., Sequence[Tensor]]  # runs `graph` in PyTorch, on the inputs and optionally the state
    graph: fx.Graph  # as it was imported
    symbols: Symbols
    original: nn.Module  # the user's model, with a buffer for all of the program's state


def capture(subject: Subject, dtype: str | None = None) -> Capture:
    wanted = getattr(torch, NUMPY[dtype].name) if dtype else None
    subject, module, example, traced = _trace(subject, wanted)
    exported = export.decompose(traced, subject.decompositions)
    graph = _Graph(subject, exported)
    symbols = Symbols(exported, [node.meta["val"] for node in graph.inputs], example.axis_names)
    faults = Faults()
    if not subject.trusted:
        lookups.rewrite(exported.graph, faults)
        assertions.guard(exported.graph, faults)
    assertions.drop(exported.graph, keep=faults.nodes())
    if wanted in NARROW:
        widening.widen(exported.graph, wanted, graph.leaves(example), graph.mutated, faults)
        example = examples.retyped(example, [node.meta["val"].dtype for node in graph.inputs])

    call = structure.nest(exported.call_spec.in_spec, iter(graph.argument_leaves))
    parameters = structure.parameters(call, _forward(subject, module), subject)
    input_names = {k: name for p in parameters for k, name in structure.tensor_names(p.tree, p.name).items()}
    outputs, result = graph.results(symbols)
    output_names = structure.tensor_names(result, "")
    named_inputs = {node: input_names[position] for position, node in enumerate(graph.inputs)}
    if not subject.trusted:
        bounds.guard_indices(exported.graph, symbols, graph.constants(), named_inputs, faults)
    flags = faults.flags(exported.graph)

    def specs(nodes: list[fx.Node], names: dict[int, str]) -> tuple[TensorSpec, ...]:
        tensors = [(names[position], node.meta["val"]) for position, node in enumerate(nodes)]
        return tuple(TensorSpec(name, dtype_name(t, name), tuple(map(symbols.dim, t.shape))) for name, t in tensors)

    results = [*outputs, *graph.updates(), *([flags] if flags else [])]
    results += [*graph.inputs[: len(graph.inputs) - subject.donated], *(graph.state if flags else [])]
    results = legalise(exported.graph, results, symbols)
    weights, literals = graph.weights_and_literals()
    signature = Signature(
        parameters,
        result,
        specs(graph.inputs, input_names),
        specs(outputs, output_names),
        *symbols.finish(),
        mutated_inputs=tuple(graph.mutated_inputs),
        state=tuple(graph.held[node].source.names[0] for node in graph.state),
        faults=faults.messages(),
        donated=subject.donated,
    )
    held = {node: graph.held[node] for node in [*weights, *graph.state]}
    refuse_shared_memory([held[node] for node in graph.state], held.values())
    if missing := sorted(subject.absent & {name for h in held.values() for name in h.source.names}):
        raise CompileError(
            f"The checkpoint of {subject.name} lacks {', '.join(missing[:4])}, which would be left random."
            " Load it with the class that fits, and pass that module."
        )
    program = Program(
        import_graph(exported.graph, [*graph.inputs, *graph.state], results, weights, literals, symbols),
        signature,
        {h.source.names[0]: Derivation.of(h.source, short_name(node.meta["val"].dtype)) for node, h in held.items()},
        {h.source.names[0]: h.source for h in held.values()},
        _precision(exported.graph),
    )
    values = {h.source.names[0]: to_numpy(h.value) for h in held.values() if h.value is not None}
    original = subject.model if isinstance(subject.model, nn.Module) else module
    return Capture(program, values, module, example, graph.replay, exported.graph, symbols, original)


def _trace(
    subject: Subject, dtype: torch.dtype | None
) -> tuple[Subject, nn.Module, examples.Examples, ExportedProgram]:
    """The subject's model is replaced if it keeps state outside its buffers."""
    if isinstance(subject.model, ExportedProgram):
        if dtype or subject.dynamic_shapes is not None:
            raise CompileError(
                "An ExportedProgram has its dtypes and shapes fixed. Pass the module, or export it again."
            )
        args, kwargs = pytree.tree_map(lambda x: examples.own_tensor(x, None), (subject.args, dict(subject.kwargs)))
        module = private_copy(subject.model.module(check_guards=False), lambda _, tensor: on_cpu(tensor))
        return subject, module, examples.Examples(args, kwargs, None, [], (args, kwargs)), subject.model

    def convert(_: str, tensor: Tensor) -> Tensor:
        return on_cpu(tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor)

    module, narrow = private_copy(subject.model, convert), dtype if dtype in NARROW else None
    example = examples.prepare(subject, module, dtype)
    given = [*dict(named_tensors(subject.model)).values(), *pytree.tree_leaves(example.unrounded)]
    narrowed = narrow and all(getattr(each, "dtype", None) != narrow for each in given)

    def trace(module: nn.Module) -> tuple[ExportedProgram, list[str]]:
        with fine_epsilons(narrow) if narrow and narrowed else nullcontext():
            return export.export(module, example, narrow)

    traced, changed = trace(module)
    if not changed or not (state := hidden_state.find(subject.model, example, changed)):
        return subject, module, example, traced
    model = carrying.carried(subject.model, state)
    module = private_copy(model, convert)
    try:
        return replace(subject, model=model), module, example, trace(module)[0]
    except RefusalError:
        raise
    except CompileError as error:
        raise hidden_state.refusal(state, f"as a buffer, {str(error).splitlines()[0].rstrip('.')}") from error


def _forward(subject: Subject, module: nn.Module) -> inspect.Signature:
    if not isinstance(subject.model, ExportedProgram):
        return inspect.signature(module.forward)
    call = subject.model.module_call_graph[0].signature
    args, kwargs = subject.model.call_spec.in_spec.children()
    names = (call and call.forward_arg_names) or [*(f"arg{n}" for n in range(args.num_children)), *kwargs.context]
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def _precision(graph: fx.Graph) -> str:
    values = (node.meta.get("val") for node in graph.nodes if node.users)
    used = {short_name(value.dtype) for value in values if isinstance(value, Tensor)}
    return next((name for name in ("bf16", "f16", "f32", "c64", "f64") if name in used), "f32").replace("c64", "f32")


class _Dense(fx.Interpreter):
    """Our graphs take no account of strides."""

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        return value.contiguous() if isinstance(value, Tensor) and node.op != "placeholder" else value


class _Graph:
    """An exported graph's placeholders and outputs, sorted by what they are to us."""

    def __init__(self, subject: Subject, exported: ExportedProgram):
        self._exported = exported
        self.inputs: list[fx.Node] = []
        self.argument_leaves: list[Tree] = []
        self.held: dict[fx.Node, Held] = {}
        self._fixed: dict[fx.Node, Any] = {}
        holdings, by_target = Holdings(subject, exported), {}
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
            by_target[spec.target or node.name] = node
            if isinstance(spec.arg, ConstantArgument):
                self.argument_leaves.append(structure.constant(spec.arg.value))
                self._fixed[node] = spec.arg.value
            elif not isinstance(spec.arg, TensorArgument):
                raise CompileError(f"The input {node.name} is neither a tensor nor a constant. Pass it as a tensor.")
            elif spec.kind is InputKind.USER_INPUT:
                self.argument_leaves.append(Tree("tensor", len(self.inputs)))
                self.inputs.append(node)
            else:
                self.held[node] = holdings[spec]
        specs = exported.graph_signature.output_specs
        self.mutated = {position: by_target[spec.target] for position, spec in enumerate(specs) if spec.target}
        self.state = [node for node in self.held if node in self.mutated.values()]
        self.mutated_inputs = [position for position, node in enumerate(self.inputs) if node in self.mutated.values()]

    def _outputs(self) -> Any:
        return self._exported.graph.output_node().args[0]

    def leaves(self, example: examples.Examples) -> dict[fx.Node, Leaf]:
        given = [leaf for leaf in pytree.tree_leaves(example.unrounded) if isinstance(leaf, Tensor)]
        found = {node: Leaf(True, False, x.itemsize > 2) for node, x in zip(self.inputs, given, strict=True)}
        for node, held in self.held.items():
            found[node] = Leaf(False, held.is_parameter, NUMPY[held.source.dtype].itemsize > 2, held.value)
        return found

    def results(self, symbols: Symbols) -> tuple[list[fx.Node], Tree]:
        tensors: list[fx.Node] = []
        leaves, positions = [], itertools.count()
        for spec, node in zip(self._exported.graph_signature.output_specs, self._outputs(), strict=True):
            if spec.kind is not OutputKind.USER_OUTPUT:
                continue
            value = self._fixed.get(node, node.meta.get("val")) if isinstance(node, fx.Node) else node
            if isinstance(value, Tensor):
                tensors.append(node)
                leaves.append(Tree("tensor", next(positions)))
            elif isinstance(value, torch.SymInt) and symbols.dim(value) != "?":
                leaves.append(Tree("size", symbols.dim(value)))
            elif isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
                raise CompileError("The model returns a Python number taken from a tensor. Return the tensor instead.")
            else:
                leaves.append(structure.constant(value))
        return tensors, structure.nest(self._exported.call_spec.out_spec, iter(leaves))

    def replay(
        self,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor] | None = None,
        sources: Mapping[str, Tensor] | None = None,
    ) -> Sequence[Tensor]:
        """The results of the compiled function. Without `state`, it is the first call. `sources` are other weights."""
        values: dict[fx.Node, Any] = {**self._fixed, **dict(zip(self.inputs, inputs, strict=True))}
        for node, held in self.held.items():
            if (value := (sources or {}).get(held.source.names[0], held.value)) is not None:
                values[node] = value.to("cpu", node.meta["val"].dtype)
        values |= dict(zip(self.state, state, strict=True)) if state is not None else {}
        results: Sequence[Tensor] = _Dense(self._exported.graph_module).run(
            initial_env=values, enable_io_processing=False
        )
        return results

    def updates(self) -> list[fx.Node]:
        writes = {node: self._outputs()[position] for position, node in self.mutated.items()}
        return [writes[node] for node in [*(self.inputs[k] for k in self.mutated_inputs), *self.state]]

    def constants(self) -> dict[fx.Node, Tensor]:
        """The tensors whose values can never change."""
        fixed = {node: held for node, held in self.held.items() if held.source.constant and node not in self.state}
        return {node: held.value for node, held in fixed.items() if held.value is not None}

    def weights_and_literals(self) -> tuple[dict[fx.Node, str], dict[fx.Node, Any]]:
        """Scalar constants go into the IR, where passes can read them."""
        literals = {node: value for node, value in self._fixed.items() if node.users}
        for node, value in self.constants().items():
            if node.users and value.ndim == 0 and not value.is_complex():
                literals[node] = value.cpu().to(node.meta["val"].dtype)
        used = [node for node in self.held if node.users and node not in literals and node not in self.state]
        return {node: self.held[node].source.names[0] for node in used}, literals

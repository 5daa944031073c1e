"""The frontend's entry point: from the `Subject` of each method to its `Program`."""

import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from anychip.core.dtypes import NUMPY, Array, short_name, to_numpy
from anychip.core.methods import in_method
from anychip.core.program import Derivation, Program, Signature, TensorSpec, Tree
from anychip.core.records import replace
from anychip.errors import CompileError
from anychip.frontend.decompositions import legalise
from anychip.frontend.decompositions.axes import NARROW
from anychip.frontend.exporting import examples, export, stateful
from anychip.frontend.fx import experts
from anychip.frontend.fx.importer import import_graph
from anychip.frontend.fx.regions import DenseInterpreter, graphs_in, nodes_in
from anychip.frontend.fx.symbols import Symbols
from anychip.frontend.guards import assertions, bounds, dependent_sizes, lookups
from anychip.frontend.guards.faults import Faults
from anychip.frontend.module import pytrees
from anychip.frontend.module.sources import SourceLookup, SourceTensor, dtype_name, refuse_shared_memory
from anychip.frontend.precision import widening
from anychip.frontend.precision.sensitivity import Leaf
from anychip.frontend.state import generator
from anychip.frontend.state.aliases import refuse_aliased_writes, viewed
from anychip.frontend.state.in_place import unaliased, write_in_place
from anychip.frontend.subject import Subject


@dataclass(frozen=True)
class Capture:
    """One method as a `Program`, with its tensors' values and the means to run it in PyTorch."""

    program: Program
    values: dict[str, Array]  # of the sources that have one
    module: nn.Module  # our copy, as it was traced. In a 16-bit `dtype`, only `run_graph` computes as the program does
    example: examples.Examples
    run_graph: Callable[..., Sequence[Tensor]]  # runs `graph` in PyTorch, on the inputs and optionally the state
    graph: fx.Graph  # as it was imported
    symbols: Symbols
    original: nn.Module  # the user's model, whose call runs the method, with a buffer for all of the state

    @property
    def has_weights(self) -> bool:
        return self.program.sources.keys() <= self.values.keys()


def capture(subject: Subject, dtype: str | None = None) -> Capture:
    return capture_methods([subject], dtype)[0]


def capture_methods(subjects: Sequence[Subject], dtype: str | None = None) -> list[Capture]:
    """Capture the methods of one model.

    What any of them changes is state in all that use it, with one name and one type.
    """
    wanted = getattr(torch, NUMPY[dtype].name) if dtype else None
    graphs = []
    for traced in stateful.export_methods(subjects, wanted):
        with in_method(traced.subject.method):
            graphs.append(_Graph(traced))
    written = {graph.name(node): graph.held[node] for graph in graphs for node in graph.state}
    for graph in graphs:
        graph.state = [
            node for node in graph.held if node in graph.state or (node.users and graph.name(node) in written)
        ]
    wide = _wide_state(graphs, wanted) if wanted in NARROW and len(graphs) > 1 and written else set()
    # With one method, the check of its values finds the other aliases. This one may be of the user's own parameter.
    may_alias = bool(written) and (len(graphs) > 1 or graphs[0].assigns_view())
    captures = []
    for graph in graphs:
        with in_method(graph.traced.subject.method):
            captures.append(_captured(graph, wanted, wide, written))
    if may_alias and isinstance(subjects[0].model, nn.Module):
        _refuse_aliased_writes(subjects, captures)
    if len(captures) > 1 and not all(each.has_weights for each in captures):  # a file has all of its weights, or none
        return [replace(each, values=_constants(each)) for each in captures]
    return captures


def _refuse_aliased_writes(subjects: Sequence[Subject], captures: Sequence[Capture]) -> None:
    by_method = {subject.method: each for subject, each in zip(subjects, captures, strict=True)}
    names = {key: source.attribute or key for each in captures for key, source in each.program.sources.items()}
    changed = {
        method: [names[key] for key in each.program.signature.state if key not in each.program.signature.read_only]
        for method, each in by_method.items()
    }
    module, given = subjects[0].model, {method: each.example for method, each in by_method.items()}
    assert isinstance(module, nn.Module)
    refuse_aliased_writes(module, given, set(names.values()), changed)


def _constants(captured: Capture) -> dict[str, Array]:
    return {name: value for name, value in captured.values.items() if captured.program.sources[name].constant}


def _wide_state(graphs: Sequence["_Graph"], narrow: torch.dtype) -> set[str]:
    """The state that some method needs in f32."""
    wide: set[str] = set()
    while True:
        before = len(wide)
        for graph in graphs:
            found = widening.sensitivity(graph.exported.graph, narrow, graph.leaves(wide), graph.mutated)
            wide |= {graph.name(node) for node in graph.state if node in found.wide}
        if len(wide) == before:
            return wide


def _captured(graph: "_Graph", wanted: Any, wide: Collection[str], written: Mapping[str, SourceTensor]) -> Capture:
    """Turn one exported graph into a program. `written` is the state of all methods."""
    subject, module, example, _ = graph.traced
    exported, faults, symbols = graph.exported, graph.faults, graph.symbols
    if wanted in NARROW:
        widening.widen(exported.graph, wanted, graph.leaves(wide), graph.mutated, faults)
        example = examples.retyped(example, [node.meta["val"].dtype for node in graph.inputs])

    call = pytrees.nest(exported.call_spec.in_spec, iter(graph.argument_leaves))
    parameters = pytrees.parameters(call, _forward(subject, module), subject)
    input_names = {k: name for p in parameters for k, name in pytrees.tensor_names(p.tree, p.name).items()}
    outputs, result = graph.results(symbols)
    output_names = pytrees.tensor_names(result, "")
    named_inputs = {node: input_names[position] for position, node in enumerate(graph.inputs)}
    for each in graphs_in(exported.graph) if not subject.trusted else ():
        bounds.guard_indices(each, symbols, graph.constants(), named_inputs, faults)
    stop = dependent_sizes.reserve_stop(exported.graph, faults)
    flags = faults.flags(exported.graph)

    def specs(nodes: list[fx.Node], names: dict[int, str]) -> tuple[TensorSpec, ...]:
        tensors = [(names[position], node.meta["val"]) for position, node in enumerate(nodes)]
        return tuple(TensorSpec(name, dtype_name(t, name), tuple(map(symbols.dim, t.shape))) for name, t in tensors)

    updates = graph.updates()
    changed = {node: updates[node] for node in graph.state if updates[node] is not node}
    in_place = [] if faults.stops else write_in_place(exported.graph, changed, flags)
    results = [*outputs, *updates.values(), *([flags] if flags else [])]
    results += graph.inputs[: len(graph.inputs) - subject.donated]
    results += [node for node in graph.state if flags and node not in in_place]
    results = legalise(exported.graph, results, symbols, stop)
    weights, literals = graph.weights_and_literals()
    signature = Signature(
        parameters,
        result,
        specs(graph.inputs, input_names),
        specs(outputs, output_names),
        *symbols.finish(),
        mutated_inputs=tuple(graph.mutated_inputs),
        state=tuple(map(graph.name, graph.state)),
        faults=faults.messages(),
        donated=subject.donated,
        read_only=tuple(graph.name(node) for node in graph.state if node not in changed),
        in_place=tuple(map(graph.name, in_place)),
    )
    held = {node: graph.held[node] for node in [*weights, *graph.state]}
    refuse_shared_memory(written.values(), held.values())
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
    return Capture(program, values, module, example, graph.run_graph, exported.graph, symbols, original)


def _forward(subject: Subject, module: nn.Module) -> inspect.Signature:
    if not isinstance(subject.model, ExportedProgram):
        return inspect.signature(module.forward)
    call = subject.model.module_call_graph[0].signature
    args, kwargs = subject.model.call_spec.in_spec.children()
    names = (call and call.forward_arg_names) or [*(f"arg{n}" for n in range(args.num_children)), *kwargs.context]
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def _precision(graph: fx.Graph) -> str:
    values = (node.meta.get("val") for node in nodes_in(graph) if node.users)
    used = {short_name(value.dtype) for value in values if isinstance(value, Tensor)}
    return next((name for name in ("bf16", "f16", "f32", "c64", "f64") if name in used), "f32").replace("c64", "f32")


class _Graph:
    """An exported graph's placeholders and outputs, sorted by what they are to us."""

    def __init__(self, traced: stateful.ExportedMethod):
        self.traced, subject = traced, traced.subject
        self.exported = exported = export.decompose(traced.program, subject.decompositions)
        self.inputs: list[fx.Node] = []
        self.argument_leaves: list[Tree] = []
        self.held: dict[fx.Node, SourceTensor] = {}
        self._fixed: dict[fx.Node, Any] = {}
        holdings, by_target = SourceLookup(subject, exported), {}
        placeholders = exported.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
            by_target[spec.target or node.name] = node
            if isinstance(spec.arg, ConstantArgument):
                self.argument_leaves.append(pytrees.constant(spec.arg.value))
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
        if generator.draws(exported.graph):
            self.mutated[len(specs)] = node = generator.add_to(exported.graph)
            self.held[node] = generator.first_value()
        self.state = [node for node in self.held if node in self.mutated.values()]
        self.mutated_inputs = [position for position, node in enumerate(self.inputs) if node in self.mutated.values()]
        self.symbols = Symbols(exported, [node.meta["val"] for node in self.inputs], traced.example.axis_names)
        self.faults = Faults()
        for graph in graphs_in(exported.graph):
            if not subject.trusted:
                lookups.rewrite(graph, self.faults)
                assertions.guard(graph, self.faults)
            assertions.drop(graph, keep=self.faults.nodes())
            if experts.fuse(graph):
                assertions.drop(graph, keep=self.faults.nodes())
            dependent_sizes.guard_divisions(graph, self.faults)
            dependent_sizes.limit(graph, self.faults)
            dependent_sizes.count_selections(graph, self.faults)

    def name(self, node: fx.Node) -> str:
        """The name of the tensor that a placeholder stands for."""
        return self.held[node].source.names[0]

    def _outputs(self) -> Any:
        return self.exported.graph.output_node().args[0]

    def leaves(self, wide: Collection[str]) -> dict[fx.Node, Leaf]:
        """What each placeholder stands for. `wide` names the state that stays in f32."""
        given = [leaf for leaf in pytree.tree_leaves(self.traced.example.unrounded) if isinstance(leaf, Tensor)]
        found = {node: Leaf(True, False, x.itemsize > 2) for node, x in zip(self.inputs, given, strict=True)}
        for node, held in self.held.items():
            is_wide = NUMPY[held.source.dtype].itemsize > 2
            found[node] = Leaf(False, held.is_parameter, is_wide, held.value, self.name(node) in wide)
        return found

    def results(self, symbols: Symbols) -> tuple[list[fx.Node], Tree]:
        tensors: list[fx.Node] = []
        leaves, positions = [], itertools.count()
        for spec, node in zip(self.exported.graph_signature.output_specs, self._outputs(), strict=False):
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
                leaves.append(pytrees.constant(value))
        return tensors, pytrees.nest(self.exported.call_spec.out_spec, iter(leaves))

    def run_graph(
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
            elif not node.users:  # on the meta device, and another method's
                values[node] = None
        values |= dict(zip(self.state, state, strict=True)) if state is not None else {}
        results: Sequence[Tensor] = DenseInterpreter(self.exported.graph).run(
            initial_env=values, enable_io_processing=False
        )
        return results

    def updates(self) -> dict[fx.Node, fx.Node]:
        """The new value of each mutated input, and then of the state. Unchanged state is its own new value."""
        writes = {node: self._outputs()[position] for position, node in self.mutated.items()}
        state = {node: node if unaliased(new := writes.get(node, node)) is node else new for node in self.state}
        return {self.inputs[k]: writes[self.inputs[k]] for k in self.mutated_inputs} | state

    def assigns_view(self) -> bool:
        """Whether a call may leave some state as a view of a tensor that is no state."""
        bases = map(viewed, self.updates().values())
        return any(base in self.held and base not in self.state for base in bases)

    def constants(self) -> dict[fx.Node, Tensor]:
        """The tensors whose values can never change."""
        fixed = {node: held for node, held in self.held.items() if held.source.constant and node not in self.state}
        return {node: held.value for node, held in fixed.items() if held.value is not None}

    def weights_and_literals(self) -> tuple[dict[fx.Node, str], dict[fx.Node, Any]]:
        """The placeholders that become weights, and those that become literals.

        Scalar constants go into the IR, where passes can read them.
        """
        literals = {node: value for node, value in self._fixed.items() if node.users}
        for node, value in self.constants().items():
            if node.users and value.ndim == 0 and not value.is_complex():
                literals[node] = value.cpu().to(node.meta["val"].dtype)
        used = [node for node in self.held if node.users and node not in literals and node not in self.state]
        return {node: self.name(node) for node in used}, literals

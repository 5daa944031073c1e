"""Replace each node of a graph by the trace of its rule."""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound
from torch.utils import _pytree as pytree

from anychip.errors import CompileError
from anychip.frontend.decompositions import broadcasts, degenerate, strided
from anychip.frontend.decompositions.registry import (
    RETYPED,
    RETYPING,
    RULES,
    Rule,
    Unsupported,
    aten,
    core_decompositions,
)
from anychip.frontend.decompositions.scalars import legalise_scalars
from anychip.frontend.fx import origins
from anychip.frontend.fx.editing import Editor, fake_mode, value_of
from anychip.frontend.fx.formulas import formula_before
from anychip.frontend.fx.regions import graphs_in
from anychip.frontend.fx.symbols import Symbols, assume_typical
from anychip.frontend.guards.faults import stop_unless
from anychip.support.progress import log


class _Expander:
    """Offers each op that a rule uses to the other rules, and then to PyTorch's decompositions."""

    def __init__(self) -> None:
        self._active: set[tuple[Any, Rule]] = set()
        rules: dict[Any, list[Rule]] = {op: [] for op in RETYPED}
        rules |= {op: [rule] for op, rule in core_decompositions().items()} | RULES
        self.table = {op: functools.partial(self.expand, op, its_rules) for op, its_rules in rules.items()}

    def expand(self, op: Any, rules: list[Rule], /, *args: Any, **kwargs: Any) -> Any:
        for rule in (*RETYPING, *rules):
            if (op, rule) in self._active:
                continue
            self._active.add((op, rule))
            try:
                result = rule(op, *args, **kwargs) if rule in RETYPING else rule(*args, **kwargs)
            finally:
                self._active.remove((op, rule))
            if result is not NotImplemented:
                return result
        return NotImplemented


def legalise(graph: Any, results: Sequence[fx.Node], symbols: Symbols, stop: str | None) -> list[fx.Node]:
    """Apply the rules to every node. Returns the nodes that now hold `results`.

    `stop` ends a call in which sizes that depend on values are not as a rule assumes.
    """
    graph.output_node().args = (tuple(results),)
    mode = detect_fake_mode([node.meta.get("val") for node in graph.nodes]) or FakeTensorMode()
    traces: dict[str, fx.Graph | None] = {}
    expander = _Expander()
    for each in graphs_in(graph):
        with _assumptions_required(mode.shape_env, symbols), mode, enable_python_dispatcher(), torch.no_grad():
            _expand(each, expander, traces, symbols, stop if each is graph else None)
        _cancel_complex_views(each)
        legalise_scalars(each, symbols)
        _merge_repeats(each)
        for node in reversed(each.nodes):
            if node.op == "call_function" and not node.users and node.target is not stop_unless:
                each.erase_node(node)
    return list(graph.output_node().args[0])


def _expand(
    graph: fx.Graph, expander: _Expander, traces: dict[str, fx.Graph | None], symbols: Symbols, stop: str | None
) -> None:
    broadcasts.settle(graph, symbols)
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        strided.rebase(node)
    for node in list(graph.nodes):
        if isinstance(node.target, torch._ops.OpOverload) and node.users:
            leaves, spec = pytree.tree_flatten((node.args, node.kwargs))
            key = f"{node.target} {spec} {[_describe(leaf) for leaf in leaves]}"
            if key not in traces:
                assumed = _assumed_of_values(graph)
                assume_typical([*map(value_of, leaves), value_of(node)])
                traces[key] = _trace(expander, node, leaves, spec)
                for condition in sorted(_assumed_of_values(graph) - assumed, key=str):
                    _check_first(node, condition, stop)
                if name := symbols.lost():
                    raise CompileError(
                        f"Cannot compile {node.target} {origins.of_node(node)} while {name} is dynamic.\n"
                        "Write that step with other PyTorch ops, or make that size static."
                    )
            if (trace := traces[key]) is not None:
                _inline(node, trace, [leaf for leaf in leaves if isinstance(leaf, fx.Node)])


@contextmanager
def _assumptions_required(sizes: Any, symbols: Symbols) -> Iterator[None]:
    """Add the guards that tracing makes on sizes to the signature.

    Tracing asks whether sizes differ only to work out strides, which mean nothing to the compiled code.
    """
    known = len(sizes.guards) if sizes else 0
    # Choosing among these backends would limit the batch size.
    with torch.backends.nnpack.flags(enabled=False), torch.backends.mkldnn.flags(False, None, None, None):
        yield
    for guard in sizes.guards[known:] if sizes else ():
        if not isinstance(guard.expr, sympy.Ne):
            symbols.require(guard.expr)


def _assumed_of_values(graph: fx.Graph) -> set[Any]:
    """What tracing has taken for granted of the sizes that depend on values. Only export adds checks of that."""
    sizes = fake_mode(graph).shape_env
    return {check.expr for checks in sizes.deferred_runtime_asserts.values() for check in checks} if sizes else set()


def _check_first(node: fx.Node, condition: Any, stop: str | None) -> None:
    """Tracing goes on assuming `condition` everywhere, so a body, which may not run, cannot be where it is checked."""
    if isinstance(condition, sympy.Ne):  # as in `_assumptions_required`
        return
    fixes_size = isinstance(condition, sympy.Eq) and condition.rhs.is_Integer
    if stop is None or fixes_size or (holds := formula_before(node, condition)) is None:
        log.debug("%s assumes %s", node.target, condition)
        raise CompileError(_not_with_dependent_size(node))
    Editor(node).effect(stop_unless, holds, stop)


def _not_with_dependent_size(node: fx.Node) -> str:
    return (
        f"Cannot compile {node.target} {origins.of_node(node)} at a size that depends on a tensor's values.\n"
        "State that size's range with torch._check, or do this step before the size changes."
    )


def _describe(leaf: Any) -> Any:
    if not isinstance(leaf, fx.Node):
        return leaf
    value = leaf.meta.get("val")
    return (value.dtype, value.shape) if isinstance(value, Tensor) else ("node", value)


def _stand_in(node: fx.Node) -> Any:
    value = node.meta.get("val")
    return torch.empty(value.shape, dtype=value.dtype) if isinstance(value, Tensor) else value


def _trace(expander: _Expander, node: Any, leaves: list[Any], spec: pytree.TreeSpec) -> fx.Graph | None:
    def run(*values: Any) -> Any:
        feed = iter(values)
        args, kwargs = spec.unflatten([next(feed) if isinstance(leaf, fx.Node) else leaf for leaf in leaves])
        result = degenerate.without_elements(node, args, kwargs)
        if result is NotImplemented:
            result = expander.expand(node.target, RULES.get(node.target, []), *args, **kwargs)
        if result is NotImplemented:
            raise _NoRuleError
        pairs = zip(pytree.tree_leaves(result), pytree.tree_leaves(node.meta["val"]), strict=False)
        return [ours.to(theirs.dtype) if isinstance(ours, Tensor) else ours for ours, theirs in pairs]

    values = [_stand_in(leaf) for leaf in leaves if isinstance(leaf, fx.Node)]
    try:
        graph: fx.Graph = make_fx(run, expander.table)(*values).graph
    except _NoRuleError:
        return None
    except Unsupported as error:
        raise CompileError(f"Cannot compile {node.target} {origins.of_node(node)}: it {error}") from error
    except (GuardOnDataDependentSymNode, PendingUnbackedSymbolNotFound) as error:
        raise CompileError(_not_with_dependent_size(node)) from error
    except Exception as error:
        raise CompileError(
            f"Cannot compile {node.target} with these arguments {origins.of_node(node)}: {str(error)[:160]}\n"
            "Write that step with other PyTorch ops, or give it static shapes."
        ) from error
    return graph


class _NoRuleError(Exception):
    """No rule applies. Raising this saves building a graph."""


def _inline(node: fx.Node, trace: fx.Graph, inputs: list[fx.Node]) -> None:
    graph, copies = node.graph, dict(zip(trace.find_nodes(op="placeholder"), inputs, strict=True))
    origin = origins.meta_of(node)
    with graph.inserting_before(node):
        for step in trace.nodes:
            if step.op not in ("placeholder", "output"):
                copies[step] = graph.node_copy(step, copies.__getitem__)
                copies[step].meta = origin | {"val": step.meta.get("val")}
    results: Any = fx.map_arg(trace.output_node().args[0], copies.__getitem__)
    if isinstance(node.meta["val"], list | tuple):
        for user in list(node.users):
            assert user.target is operator.getitem
            _replace(user, results[user.args[1]])
        graph.erase_node(node)
    else:
        _replace(node, results[0])


def _replace(old: fx.Node, new: fx.Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _cancel_complex_views(graph: Any) -> None:
    """Each complex op became a real one between two views. Only those at the model's edges remain."""
    for node in graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        if node.args[0].target is aten.view_as_complex.default:
            _replace(node, node.args[0].args[0])


def _merge_repeats(graph: fx.Graph) -> None:
    """Common subexpression elimination.

    IREE will merge them anyway, and the passes that work around its faults have to see the graph that it sees.
    """
    first: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        if isinstance(node.target, torch._ops.OpOverload):
            earlier = first.setdefault(f"{node.target}{node.args}{node.kwargs}", node)
            if earlier is not node:
                _replace(node, earlier)

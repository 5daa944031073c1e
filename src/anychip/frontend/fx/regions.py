"""Branches and loops in an FX graph. Each is one node, whose target holds the graphs of its bodies.

A body has a placeholder for each of its node's arguments but the first, and reads nothing else from outside.
"""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, fx, nn

from anychip.frontend.fx import origins
from anychip.frontend.fx.editing import value_of

ENDLESS = 2**63 - 1  # the limit of a loop that only its condition ends


class DenseInterpreter(fx.Interpreter):
    """An interpreter that makes every tensor contiguous. Our graphs take no account of strides."""

    def __init__(self, graph: fx.Graph):
        super().__init__(nn.Module(), graph=graph)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        return value.contiguous() if isinstance(value, Tensor) and node.op != "placeholder" else value


class Region:
    """The target of a node that has bodies. Calling it runs them in PyTorch."""

    def __init__(self, *bodies: fx.Graph):
        self.bodies, self.__name__ = bodies, type(self).__name__.lower()


class Branch(Region):
    """A branch, called as `(condition, *operands)`. The condition is a Python bool, and chooses the first body."""

    def __call__(self, condition: bool, *operands: Any) -> Any:
        return DenseInterpreter(self.bodies[not condition]).run(*operands, enable_io_processing=False)


class Loop(Region):
    """A loop, called as `(limit, *carried, *operands)`. Its body gives whether to go on, and the carried values."""

    def __call__(self, limit: int, *given: Any) -> Any:
        body, count = DenseInterpreter(self.bodies[0]), len(results_of(self.bodies[0])) - 1
        carried = given[:count]
        for _ in range(limit):
            goes_on, *carried = body.run(*carried, *given[count:], enable_io_processing=False)
            if not goes_on:
                break
        return tuple(carried)


class Literal:
    """The target of a node that stands for a constant tensor. Export makes no input of one that is in a body."""

    __name__ = "literal"

    def __init__(self, value: Tensor):
        self.value = value

    def __call__(self) -> Tensor:
        return self.value


def bodies_of(node: fx.Node) -> Sequence[fx.Graph]:
    return node.target.bodies if isinstance(node.target, Region) else ()


def graphs_in(graph: fx.Graph) -> Iterator[fx.Graph]:
    """A graph, and then its bodies at any depth. A graph may be edited before its bodies are asked for."""
    yield graph
    for node in list(graph.nodes):
        for body in bodies_of(node):
            yield from graphs_in(body)


def nodes_in(graph: fx.Graph) -> Iterator[fx.Node]:
    return (node for each in graphs_in(graph) for node in each.nodes)


def parameters_of(body: fx.Graph) -> list[fx.Node]:
    return [node for node in body.nodes if node.op == "placeholder"]


def results_of(body: fx.Graph) -> list[Any]:
    results: Any = body.output_node().args[0]
    return list(results)


def set_results(body: fx.Graph, results: Sequence[Any]) -> None:
    body.output_node().args = (tuple(results),)


def carried_count(node: fx.Node) -> int:
    """How many of the node's operands are the first values of its results."""
    return len(value_of(node)) if isinstance(node.target, Loop) else 0


def pass_in(node: fx.Node, operand: Any, position: int | None = None) -> list[fx.Node]:
    """Give the node one more operand, by default its last. Returns that operand's placeholder in each body."""
    position, made = len(node.args) - 1 if position is None else position, []
    node.args = (*node.args[: position + 1], operand, *node.args[position + 1 :])
    for body in bodies_of(node):
        with body.inserting_before(list(body.nodes)[position]):
            made.append(body.placeholder("given"))
        made[-1].meta["val"] = value_of(operand)
    return made


def pass_out(node: fx.Node, results: Sequence[fx.Node]) -> fx.Node:
    """Give the node one more result, which is that one of `results` in each body. A loop must take it in as well."""
    for body, result in zip(bodies_of(node), results, strict=True):
        set_results(body, [*results_of(body), result])
    node.meta["val"] = (*value_of(node), value_of(results[0]))
    return result_of(node, len(value_of(node)) - 1)


def result_of(node: fx.Node, position: int) -> fx.Node:
    with node.graph.inserting_after(node):
        item = node.graph.call_function(operator.getitem, (node, position))
    item.meta = origins.meta_of(node) | {"val": value_of(node)[position]}
    return item

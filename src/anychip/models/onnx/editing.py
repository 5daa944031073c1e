"""Edit the nodes of an ONNX graph before it is translated."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnx import helper

from anychip.errors import CompileError
from anychip.models.onnx import reading


def graphs(graph: Any) -> Iterator[Any]:
    """A graph, after all those inside it."""
    for node in graph.node:
        yield from (inner for each in node.attribute if each.HasField("g") for inner in graphs(each.g))
    yield graph


def read_names(graph: Any) -> list[str]:
    """The name of a value, for each time that a node reads it or a graph returns it."""
    returned = (value.name for each in graphs(graph) for value in each.output)
    return [*returned, *(name for node in reading.nodes(graph) for name in node.input)]


def attributes(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def set_nodes(graph: Any, nodes: Iterable[Any]) -> None:
    copies = [type(node).FromString(node.SerializeToString()) for node in nodes]
    graph.ClearField("node")
    graph.node.extend(copies)


def drop_unread(graph: Any, kinds: Sequence[str]) -> None:
    """Remove the nodes of these kinds whose results nothing reads."""
    while True:
        read = set(read_names(graph))
        dead = [n for n, x in enumerate(graph.node) if reading.kind(x) in kinds and read.isdisjoint(x.output)]
        if not dead:
            return
        for position in reversed(dead):
            del graph.node[position]


class Expansion:
    """The nodes that take the place of one. They have its name, and the last one makes its results."""

    def __init__(self, node: Any):
        self._node, self._numbers = node, itertools.count()
        self.nodes: list[Any] = []

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        domain, _, op_type = kind.rpartition(".")
        output = f"{self._node.output[0]}:{op_type}{next(self._numbers)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], self._node.name, domain=domain, **attributes))
        return output

    def finished(self) -> list[Any]:
        self.nodes[-1].output[:] = self._node.output
        return self.nodes

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise CompileError(
                f"Cannot translate the {reading.kind(self._node)} node {self._node.name or self._node.output[0]}:"
                f" {otherwise} is not supported.\nCompile the float model, with --quantize."
            )

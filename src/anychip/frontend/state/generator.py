"""The state of a model that draws random numbers, and the way that it takes through branches and loops."""

from typing import Any

import torch
from torch import fx

from anychip.core.philox import GENERATOR
from anychip.core.program import Source
from anychip.frontend.decompositions.random import DRAW, WORDS
from anychip.frontend.fx import regions
from anychip.frontend.fx.editing import Editor, fake_mode
from anychip.frontend.module.sources import SourceTensor

aten = torch.ops.aten


def first_value() -> SourceTensor:
    return SourceTensor(Source((GENERATOR,), "i64", (2,), constant=True), torch.zeros(2, dtype=torch.int64), False)


def draws(graph: fx.Graph) -> bool:
    return any(node.target is DRAW for node in regions.nodes_in(graph))


def add_to(graph: fx.Graph) -> fx.Node:
    """Give the graph the generator as a placeholder, which is returned, and its next value as the last result."""
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        generator = graph.placeholder(GENERATOR)
    with fake_mode(graph):
        generator.meta["val"] = torch.empty(2, dtype=torch.int64)
    last = _threaded(graph, generator)
    regions.set_results(graph, [*regions.results_of(graph), last])
    return generator


def _threaded(graph: fx.Graph, generator: fx.Node) -> fx.Node:
    """Number the draws in the order that they run. Returns the generator after them."""
    node: Any
    later = 0
    for node in list(graph.nodes):
        if node.target is DRAW:
            node.target, node.args, later = WORDS, (generator, later, *node.args), later + 1
        elif any(map(draws, bodies := regions.bodies_of(node))):
            inside = regions.pass_in(node, _advanced(node, generator, later), regions.carried_count(node))
            generator, later = regions.pass_out(node, list(map(_threaded, bodies, inside))), 0
    return _advanced(graph.output_node(), generator, later)


def _advanced(reader: fx.Node, generator: fx.Node, count: int) -> fx.Node:
    if not count:
        return generator
    edit = Editor(reader)
    return edit(aten.add.Tensor, generator, edit(aten.arange.start_step, 0, 2 * count, count, dtype=torch.int64))

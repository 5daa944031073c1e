"""Adding nodes to an exported graph."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

from torch import fx
from torch._guards import detect_fake_mode
from torch._subclasses import FakeTensorMode

from anychip.frontend.fx import origins


class Editor:
    """Adds nodes before `anchor`, with its origin, and with their types worked out."""

    def __init__(self, anchor: fx.Node):
        self._anchor = anchor

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        node = self.effect(target, *args, **kwargs)
        values, named = fx.map_arg((args, kwargs), value_of)
        mode = detect_fake_mode(values) or fake_mode(node.graph)
        with mode, mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext():
            node.meta["val"] = target(*values, **named)
        return node

    def effect(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> fx.Node:
        """A node that has no result."""
        with self._anchor.graph.inserting_before(self._anchor):
            node = self._anchor.graph.call_function(target, args, kwargs)
        node.meta = origins.meta_of(self._anchor)
        return node


def value_of(node: Any) -> Any:
    """The fake tensor or symbolic number that describes a node. Any other argument stands for itself."""
    return node.meta["val"] if isinstance(node, fx.Node) else node


def fake_mode(graph: fx.Graph) -> FakeTensorMode:
    modes = (getattr(node.meta.get("val"), "fake_mode", None) for node in graph.nodes)
    return next(filter(None, modes), None) or FakeTensorMode()


def ancestors(nodes: Iterable[fx.Node], passes: Callable[[fx.Node], bool] = bool) -> set[fx.Node]:
    """The nodes and all that they read, through those nodes that `passes`."""
    found = set(pending := list(nodes))
    while pending:
        if passes(node := pending.pop()):
            pending += (new := set(node.all_input_nodes) - found)
            found |= new
    return found

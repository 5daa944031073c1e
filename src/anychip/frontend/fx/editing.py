"""Adding nodes to an exported graph."""

from collections.abc import Callable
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
        graph = self._anchor.graph
        with graph.inserting_before(self._anchor):
            node = graph.call_function(target, args, kwargs)
        node.meta = origins.meta_of(self._anchor)
        values = fx.map_arg(args, value_of)
        with detect_fake_mode(values) or fake_mode(graph):
            node.meta["val"] = target(*values, **kwargs)
        return node


def value_of(node: Any) -> Any:
    """The fake tensor or symbolic number that describes a node. Any other argument stands for itself."""
    return node.meta["val"] if isinstance(node, fx.Node) else node


def fake_mode(graph: fx.Graph) -> FakeTensorMode:
    modes = (getattr(node.meta.get("val"), "fake_mode", None) for node in graph.nodes)
    return next(filter(None, modes), None) or FakeTensorMode()

"""How compiled code reports what PyTorch would raise an error for. The runtime raises it.

Most checks set a flag on the device, which is read when the call ends. The host stops the call at once where going on
could be unsafe or endless: in a body, before a loop with a condition, and at a size that depends on values.
"""

import functools
import operator
from typing import Any

import torch
from torch import fx

from anychip.core.program import STOP
from anychip.frontend.fx.editing import Editor
from anychip.frontend.fx.regions import ENDLESS, bodies_of, nodes_in

aten = torch.ops.aten


def stop_unless(holds: bool, message: str) -> None:
    """The target of a node that stops the call."""
    if not holds:
        raise ValueError(message)


fx.node.has_side_effect(stop_unless)


class Faults:
    """The run-time checks of one graph and its bodies, each with a message."""

    def __init__(self) -> None:
        self._flags: dict[str, list[fx.Node]] = {}
        self.stops = False  # whether the host may end a call early

    def add(self, message: str, edit: Editor, mask: fx.Node) -> None:
        """The call fails with `message` if any element of `mask` is true."""
        flag = edit(aten._to_copy.default, edit(aten.any.default, mask), dtype=torch.int32)
        self._flags.setdefault(message, []).append(edit(aten.unsqueeze.default, flag, 0))

    def stop_unless(self, message: str, edit: Editor, holds: Any) -> None:
        """The call ends here with `message` unless `holds`, which is a Python bool."""
        edit.effect(stop_unless, holds, self.reserve(message))

    def reserve(self, message: str) -> str:
        """Make room for a stop with `message`, which may then come after `flags`. Returns what its node says."""
        self._flags.setdefault(message, [])
        self.stops = True
        return f"{STOP}{list(self._flags).index(message)}"

    def messages(self) -> tuple[str, ...]:
        return tuple(self._flags)

    def nodes(self) -> list[fx.Node]:
        return [flag for flags in self._flags.values() for flag in flags]

    def flags(self, graph: fx.Graph) -> fx.Node | None:
        """A vector with an element for each message. Call it once, after the last check has been added."""
        self._stop_early(graph, True)
        edit = Editor(graph.output_node())
        flags = [
            functools.reduce(functools.partial(edit, aten.maximum.default), each)
            if each
            else edit(aten.full.default, [1], 0, dtype=torch.int32)
            for each in self._flags.values()
        ]
        return edit(aten.cat.default, flags) if flags else None

    def _stop_early(self, graph: fx.Graph, is_main: bool) -> None:
        messages, pending = {flag: message for message, flags in self._flags.items() for flag in flags}, []
        for node in list(graph.nodes):
            pending += [node] if node in messages else []
            for body in bodies_of(node):
                self._stop_early(body, False)
            if (node.op == "output" and not is_main) or _may_not_end(node):
                edit = Editor(node)
                for flag in pending:
                    is_clear = edit(operator.eq, edit(aten._local_scalar_dense.default, flag), 0)
                    self.stop_unless(messages[flag], edit, is_clear)
                    self._flags[messages[flag]].remove(flag)
                pending = []


def _may_not_end(node: fx.Node) -> bool:
    nested = (each for body in bodies_of(node) for each in nodes_in(body))
    return any(bodies_of(each) and each.args[0] == ENDLESS for each in (node, *nested))

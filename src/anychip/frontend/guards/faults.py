"""The flags by which compiled code reports what PyTorch would raise an error for. The runtime raises it."""

import torch
from torch import fx

from anychip.frontend.fx.editing import Editor

aten = torch.ops.aten


class Faults:
    """The run-time checks of one graph, each a flag and a message."""

    def __init__(self) -> None:
        self._flags: dict[str, fx.Node] = {}

    def add(self, message: str, edit: Editor, mask: fx.Node) -> None:
        """The call fails with `message` if any element of `mask` is true."""
        flag = edit(aten._to_copy.default, edit(aten.any.default, mask), dtype=torch.int32)
        flag = edit(aten.unsqueeze.default, flag, 0)
        if message in self._flags:
            flag = edit(aten.maximum.default, self._flags[message], flag)
        self._flags[message] = flag

    def messages(self) -> tuple[str, ...]:
        return tuple(self._flags)

    def nodes(self) -> list[fx.Node]:
        return list(self._flags.values())

    def flags(self, graph: fx.Graph) -> fx.Node | None:
        """A vector with an element for each message."""
        return Editor(graph.output_node())(aten.cat.default, self.nodes()) if self._flags else None

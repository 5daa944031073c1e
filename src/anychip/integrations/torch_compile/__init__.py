"""`torch.compile(model, backend="anychip")`. Each graph that PyTorch finds is compiled at its first call."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from anychip.errors import CompileError
from anychip.integrations.torch_compile import recurrent
from anychip.integrations.torch_compile.compiled_graph import CompiledGraph, Settings
from anychip.support.options import checked_fields

recurrent.allow_in_graphs()


def backend(
    graph: fx.GraphModule, example: Any, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The Dynamo backend. `mode` names Inductor's settings, and means nothing here."""
    settings = Settings(**checked_fields(Settings, options or {}, CompileError))
    return CompiledGraph(graph, settings).__call__

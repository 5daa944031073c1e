"""`torch.compile(model, backend="anychip")`. Each graph that PyTorch finds is compiled at its first call."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from anychip.errors import CompileError
from anychip.integrations.torch_compile.calling import Compiled, Settings


def backend(
    graph: fx.GraphModule, example: Any, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`mode` names Inductor's settings, and means nothing here."""
    try:
        settings = Settings(**options or {})
    except TypeError:
        raise CompileError(f"anychip's options are {', '.join(vars(Settings()))}, not {options}.") from None
    return Compiled(graph, settings).__call__

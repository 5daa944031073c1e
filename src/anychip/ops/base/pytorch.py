"""PyTorch's names, for the definitions of ops.

`torch` and `functional` are PyTorch's modules, imported on first use. While a definition is being traced they are the
tracer, which has the same functions. So a stored program can be lowered without importing PyTorch.
"""

import importlib
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

__all__ = ["TRACER", "Tensor", "functional", "torch"]

TRACER: ContextVar[Any] = ContextVar("tracer", default=None)

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.nn import functional
else:

    class Tensor:
        """Marks a parameter of a definition as a tensor."""

    class _Namespace:
        def __init__(self, module: str):
            self._module = module

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):  # tools that inspect a module's globals ask for these
                raise AttributeError(name)
            return getattr(TRACER.get() or importlib.import_module(self._module), name)

    torch, functional = _Namespace("torch"), _Namespace("torch.nn.functional")

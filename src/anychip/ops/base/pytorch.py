"""PyTorch's names, for the definitions of ops.

`torch` and `functional` are PyTorch's modules, imported on first use. While a definition is being traced they are the
tracer, which has the same functions. So a stored program can be lowered without importing PyTorch.
"""

import importlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

__all__ = ["TRACER", "Tensor", "functional", "loop", "scan", "torch"]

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


def loop(step: Callable[..., Sequence[Tensor]], length: int, carried: Sequence[Tensor]) -> Sequence[Tensor]:
    """A loop over the positions under `length`, which stays a loop when it is traced.

    `step` takes a position, as a tensor of one element, and the `carried` tensors. It gives their next values.
    """
    if tracer := TRACER.get():
        return tracer.loop(step, length, carried)  # type: ignore[no-any-return]
    for position in range(length):
        carried = step(torch.full((1,), position, device=carried[0].device), *carried)
    return carried


def scan(
    step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], state: Tensor, length: int, width: int, reverse: bool
) -> tuple[Tensor, Tensor]:
    """A loop over the positions under `length`, which stays a loop when it is traced.

    `step` takes the state and a position, as a tensor of one element. It gives the next state, and a result with the
    state's rows and `width` columns. `scan` gives the last state, and those results by position.
    """
    if tracer := TRACER.get():
        return tracer.scan(step, state, length, width, reverse)  # type: ignore[no-any-return]
    results = []
    for position in range(length)[:: -1 if reverse else 1]:
        state, result = step(state, torch.full((1,), position, device=state.device))
        results.append(result)
    return state, torch.stack(results[:: -1 if reverse else 1]) if results else state.new_zeros(0, len(state), width)

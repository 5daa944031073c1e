"""Models that number their tokens themselves. In a step, a token's row is not its position."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_INDEXING = ("aten::index", "aten::gather", "aten::scatter", "aten::take")


class NumberingWatch(TorchDispatchMode):
    """Follows the values that come from `arange(length)`, or from counting along a row of that length."""

    def __init__(self, length: int, tables: Iterable[Tensor]):
        """`tables` are the model's own tensors."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._length, self._reached = length, dict[int, Tensor]()
        self._tables = {id(table) for table in tables}

    def reaches(self, values: Any) -> bool:
        return bool(self._reached) and any(id(value) in self._reached for value in pytree.tree_leaves(values))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.name()
        numbers = name.startswith(("aten::arange", "aten::cumsum")) and result.shape[-1:] == (self._length,)
        # An index into what the model has computed only picks rows, as a mixture of experts does.
        picks = name.startswith(_INDEXING) and id(args[0]) not in self._tables
        read = [x for x in args if torch.is_tensor(x) and x.is_floating_point()] if picks else args
        if numbers or self.reaches(read):
            self._reached |= {id(each): each for each in pytree.tree_leaves(result) if torch.is_tensor(each)}
        return result


class Renumbering(TorchFunctionMode):
    """Gives `positions` to a model that counts its tokens, for as long as it `is_before_layers`."""

    def __init__(self, positions: Tensor, is_before_layers: Callable[[], bool]):
        super().__init__()
        self._positions, self._is_before_layers = positions, is_before_layers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name not in ("arange", "cumsum") or not self._is_before_layers():
            return result
        if result.shape[:-1] not in ((), (1,)) or not statically_known_true(result.numel() == self._positions.numel()):
            return result
        first = 1 if name == "cumsum" else args[0] if len(args) > 1 else 0
        return (self._positions + first).to(result.dtype).view(result.shape)

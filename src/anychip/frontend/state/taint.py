"""Follow, in eager PyTorch, which tensors each result is computed from."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode


def _storages(values: Any) -> list[StorageWeakRef]:
    tensors = (leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor))
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors if tensor.layout == torch.strided]


class Taint(TorchDispatchMode):
    """A dispatch mode for taint tracking. A label spreads from a tensor's memory to whatever is computed from it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.read_by_python: set[str] = set()  # as by `if` or `.item()`
        self._labels: dict[StorageWeakRef, frozenset[str]] = {}
        self._made: set[StorageWeakRef] = set()
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def forget(self) -> None:
        self._labels.clear()

    def add(self, values: Any, labels: Iterable[str]) -> None:
        for storage in _storages(values):
            self._labels[storage] = self._labels.get(storage, frozenset()).union(labels)

    def of(self, values: Any) -> frozenset[str]:
        return frozenset().union(*(self._labels.get(storage, ()) for storage in _storages(values)))

    def undo_writes(self) -> None:
        """Undo the writes to the tensors that were there before, which may share memory with the user's."""
        while self._overwritten:
            tensor, old = self._overwritten.pop()
            tensor.detach().copy_(old)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = written_by(func, args, kwargs)
        self._overwritten += [(x, x.clone()) for x in written if not self._made.issuperset(_storages(x))]
        labels, read = self.of((args, kwargs)), _storages((args, kwargs))
        result = func(*args, **kwargs)
        self._made.update(storage for storage in _storages(result) if storage not in read)
        if isinstance(result, bool | int | float):
            self.read_by_python |= labels
        self.add((result, written), labels)
        return result


def written_by(func: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that an op writes to."""
    formal = func._schema.arguments
    given = dict(zip((each.name for each in formal), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in formal if each.alias_info and each.alias_info.is_write]
    return [leaf for leaf in pytree.tree_leaves(written) if isinstance(leaf, Tensor)]

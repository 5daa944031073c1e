"""Give results the strides and the shared memory that they have in PyTorch, which code after a graph break may use."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from anychip.core.sizes import round_up
from anychip.errors import AnychipError, CompileError
from anychip.integrations.torch_compile.graphs import Graph, described


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


class Results:
    """The strides and the aliasing of a graph's results."""

    def __init__(self, graph: Graph):
        self._inputs = [described(node) for node in graph.nodes]
        self._outputs = [described(node) for node in graph.outputs]
        self._symbols = [n for n, value in enumerate(self._inputs) if isinstance(value, torch.SymInt)]
        self._owners = {storage_of(self._inputs[n]): n for n in graph.tensors}
        self._groups = defaultdict(list)
        for position, value in enumerate(self._outputs):
            if isinstance(value, Tensor):
                self._groups[storage_of(value)].append(position)
        self._layouts = functools.lru_cache(256)(self._evaluate)

    def check(self, dtypes: Sequence[torch.dtype]) -> None:
        if list(dtypes) != [value.dtype for value in self._outputs if isinstance(value, Tensor)]:
            raise CompileError("Its results would have other types than in PyTorch, as they do under autocast.")

    def finish(self, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
        layouts = self._layouts(tuple([arguments[n] for n in self._symbols]))
        for storage, positions in self._groups.items():
            if (owner := self._owners.get(storage)) is not None:
                given = arguments[owner]
                for n in positions:
                    view = given.as_strided(results[n].shape, layouts[n][0], given.storage_offset() + layouts[n][1])
                    same = self._outputs[n] is self._inputs[owner]
                    results[n] = given if same else view if self._outputs[n].requires_grad else view.detach()
                continue
            if len(positions) > 1 or results[positions[0]].stride() != layouts[positions[0]][0]:
                _share(results, positions, layouts)
            for n in positions:
                if self._outputs[n].requires_grad:
                    results[n] = _NoGradient.apply(torch.empty(0, requires_grad=True), [results[n]])  # type: ignore[no-untyped-call]
        return results

    def _evaluate(self, values: tuple[int, ...]) -> dict[int, tuple[tuple[int, ...], int]]:
        """Each result's strides and offset."""
        known = {self._inputs[n].node.expr: value for n, value in zip(self._symbols, values, strict=True)}

        def number(size: Any) -> int:
            return size if isinstance(size, int) else int(size.node.expr.subs(known))

        found = {}
        for storage, positions in self._groups.items():
            start = self._inputs[self._owners[storage]].storage_offset() if storage in self._owners else 0
            for n in positions:
                value = self._outputs[n]
                found[n] = tuple(map(number, value.stride())), number(value.storage_offset() - start)
        return found


def _share(results: list[Any], positions: list[int], layouts: dict[int, tuple[tuple[int, ...], int]]) -> None:
    def end(n: int) -> int:
        last = sum((size - 1) * stride for size, stride in zip(results[n].shape, layouts[n][0], strict=True))
        return int((layouts[n][1] + last + 1) * results[n].element_size()) if results[n].numel() else 0

    memory = results[positions[0]].new_empty(round_up(max(map(end, positions)), 16), dtype=torch.uint8)
    for n in positions:
        view = memory.view(results[n].dtype).as_strided(results[n].shape, *layouts[n])
        once = tuple(slice(None) if stride else slice(1) for stride in layouts[n][0])
        view[once] = results[n][once]
        results[n] = view.detach()


class _NoGradient(torch.autograd.Function):
    """A backward pass that raises an error.

    Without this, a model would seem to train while its compiled layers learned nothing.
    """

    @staticmethod
    def forward(context: Any, anchor: Tensor, result: list[Tensor]) -> Tensor:
        return result[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise AnychipError("anychip compiles for inference, and gives no gradients. Train with another backend.")

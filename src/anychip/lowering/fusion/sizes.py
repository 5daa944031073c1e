"""The dynamic sizes that are at hand in a block, and how each is read or computed at run time."""

import operator
from collections.abc import Callable
from typing import Any

from anychip.core.shapes import Dim, parts, value_of
from anychip.core.sizes import ceil_div
from anychip.kernels.loops.indices import Index
from anychip.lowering.fusion.algebra import NotFusable
from anychip.lowering.ir.graph import Module, Op, Value
from anychip.lowering.ir.rewriter import Builder

_ARITHMETIC = {"aten.add.int": operator.add, "aten.sub.int": operator.sub, "aten.mul.int": operator.mul}
_BATCH, _LENGTH = 4, 128  # what planning takes a dynamic size to be


class Sizes:
    """Each size is read off the first tensor that has it, so that no later one is kept alive for its shape."""

    def __init__(self, module: Module, outer: "Sizes | None" = None):
        self._module = module
        self._readers: dict[str, Callable[[Builder], Value]] = dict(outer._readers) if outer else {}
        self._typical: dict[str, int] = dict(outer._typical) if outer else {}
        self._chunks: dict[tuple[Dim, int], Dim] = {}

    def learn(self, value: Value) -> None:
        for axis, dim in enumerate(value.shape if value.is_tensor else ()):
            factor, names = parts(dim)
            if len(names) == 1 and names[0] not in self._readers:
                self._readers[names[0]] = lambda b, axis=axis, factor=factor: _read(b, value, axis, factor)  # type: ignore[misc]
                self._typical[names[0]] = _BATCH if axis == 0 and value.rank > 1 and not value.op else _LENGTH

    def knows(self, *dims: Dim) -> bool:
        return all(name in self._readers for dim in dims for name in parts(dim)[1])

    def estimate(self, dim: Dim) -> int:
        return value_of(dim, self._typical)

    def chunks(self, dim: Dim, length: int) -> Dim:
        """How many runs of `length` cover `dim`."""
        if isinstance(dim, int):
            return ceil_div(dim, length)
        if (dim, length) not in self._chunks:
            self._chunks[dim, length] = count = self._module.fresh_size()
            self._typical[count.names[0]] = ceil_div(self.estimate(dim), length)
            self._readers[count.names[0]] = lambda b: _int(b, "floordiv", _int(b, "add", dim, length - 1), length)
        return self._chunks[dim, length]

    def builder(self, before: Op, like: Op | None = None) -> Builder:
        return Builder(before, self._readers, like)

    def as_index(self, value: Value) -> Index:
        """An integer that follows from sizes by adding and multiplying."""
        op = value.op
        if op is not None and op.name == "aten.size.int" and self.knows(dim := op.operands[0].shape[op.args[1]]):
            return Index.of(dim)
        if op is not None and op.name == "aten.Int.bool" and isinstance(op.args[0], bool):
            return Index.of(int(op.args[0]))
        if op is None or op.name not in _ARITHMETIC:
            raise NotFusable
        result: Index = _ARITHMETIC[op.name](
            *(self.as_index(x) if isinstance(x, Value) else Index.of(x) for x in op.args)
        )
        return result


def _read(b: Builder, value: Value, axis: int, factor: int) -> Value:
    size = b.aten("size.int", value, axis, result="!torch.int")
    return size if factor == 1 else _int(b, "floordiv", size, factor)


def _int(b: Builder, name: str, *operands: Any) -> Value:
    return b.aten(f"{name}.int", *operands, result="!torch.int")

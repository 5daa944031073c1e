"""`weights[chosen]` in a product is traced as a grouped product, which copies no matrix."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.overrides import TorchFunctionMode

from anychip.frontend.exporting.experts import checked, layer

_MAX_EXPERTS, _PANEL = 1024, 16  # a product of other sizes may find no kernel, and then multiplies by every matrix
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class _Gathered(NamedTuple):
    tensor: Tensor  # which is `weight[chosen]`
    weight: Tensor
    chosen: Tensor


class GatheredWeightsMode(TorchFunctionMode):
    """A function mode that remembers such lookups. One that nothing else reads is dropped from the graph."""

    def __init__(self) -> None:
        super().__init__()
        self._gathered: dict[int, _Gathered] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or kwargs:
            return func(*args, **kwargs or {})
        name = getattr(
            getattr(func, "__self__", None) if getattr(func, "__name__", "") == "__get__" else func, "__name__", ""
        )
        if self._gathered and (product := self._product(name.strip("_"), args)) is not None:
            return product
        result = func(*args)
        if name == "__getitem__" and _is_lookup(*args):
            self._gathered[id(result)] = _Gathered(result, args[0], checked(args[1], len(args[0])))
        elif args and (old := self._find(args[0])) and _transposes(name, *args):
            self._gathered[id(result)] = _Gathered(result, old.weight.mT, old.chosen)
        return result

    def _find(self, x: Any) -> _Gathered | None:
        found = self._gathered.get(id(x))
        return found if found and not found.tensor._version else None

    def _product(self, name: str, args: Any) -> Tensor | None:
        if name == "einsum" and len(args) == 3 and isinstance(args[0], str):
            return self._einsum(*args)
        if name not in ("matmul", "bmm") or len(args) != 2 or args[0].ndim != args[1].ndim:
            return None
        if (right := self._find(args[1])) and statically_known_true(args[0].shape[-2] == 1):
            product = _grouped(args[0].squeeze(-2), right.weight.mT, right.chosen)
            return None if product is None else product.unsqueeze(-2)
        if (left := self._find(args[0])) and statically_known_true(args[1].shape[-1] == 1):
            product = _grouped(args[1].squeeze(-1), left.weight, left.chosen)
            return None if product is None else product.unsqueeze(-1)
        return None

    def _einsum(self, equation: str, *operands: Tensor) -> Tensor | None:
        if not (labels := re.fullmatch(r"(\w+),(\w+)->(\w+)", equation.replace(" ", ""))):
            return None
        for side in (0, 1):
            if (found := self._find(operands[side])) is None:
                continue
            own, other, x = labels[1 + side], labels[2 - side], operands[1 - side]
            pairs, matrix = own[:-2], own[-2:]
            if len({*own}) == len(own) and labels[3][:-1] == pairs and other[:-1] in (pairs, pairs[:1]):
                weight = {matrix: found.weight, matrix[::-1]: found.weight.mT}.get(labels[3][-1] + other[-1])
                x = x if other[:-1] == pairs else x.unsqueeze(1)
                return None if weight is None else _grouped(x, weight, found.chosen)
        return None


def _transposes(name: str, x: Tensor, *axes: Any) -> bool:
    return name == "mT" or (name == "transpose" and {axis % x.ndim - x.ndim for axis in axes} == {-1, -2})


def _is_lookup(weight: Tensor, index: Any) -> bool:
    if not (isinstance(weight, nn.Parameter) and weight.ndim == 3 and weight.dtype in _FLOATS):
        return False
    is_index = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64) and index.ndim in (1, 2)
    return is_index and len(weight) <= _MAX_EXPERTS and all(isinstance(size, int) for size in index.shape[1:])


def _grouped(x: Tensor, weight: Tensor, chosen: Tensor) -> Tensor | None:
    """`weight` is [experts, outputs, inputs]."""
    shapes = ((*chosen.shape[:1], *slots, weight.shape[2]) for slots in (chosen.shape[1:], (1,) * (chosen.ndim - 1)))
    fits = any(statically_known_true(sym_eq(tuple(x.shape), shape)) for shape in shapes)
    if not fits or x.dtype != weight.dtype or weight.shape[1] % _PANEL or weight._version:
        return None
    return (
        layer(x, weight, None, chosen) if chosen.ndim == 2 else layer(x[:, None], weight, None, chosen[:, None])[:, 0]
    )

"""PyTorch's control flow ops in plain Python, so that the reference's modes see the ops in their bodies."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

_Body = Callable[..., Any]


def _cond(condition: Any, first: _Body, second: _Body, operands: Sequence[Any]) -> Any:
    return (first if condition else second)(*operands)


def _while(test: _Body, step: _Body, carried: Sequence[Any], operands: Sequence[Any]) -> Any:
    results = tuple(carried)
    while test(*carried, *operands):
        carried = pytree.tree_leaves(results := step(*carried, *operands))
    return results


def _scan(step: _Body, carried: Sequence[Any], inputs: Sequence[Any], additional_inputs: Sequence[Any]) -> Any:
    outputs, count = [], len(carried)
    for rows in zip(*inputs, strict=True):
        results, nesting = pytree.tree_flatten(step(*carried, *rows, *additional_inputs))
        carried = results[:count]
        outputs.append(results[count:])
    return nesting.unflatten([*carried, *map(torch.stack, zip(*outputs, strict=True))])


def _map(step: _Body, inputs: Sequence[Any], operands: Sequence[Any]) -> Any:
    outputs = [step(*rows, *operands) for rows in zip(*inputs, strict=True)]
    return pytree.tree_map(lambda *rows: torch.stack(rows), *outputs)


IN_PYTHON: dict[str, _Body] = {"cond": _cond, "while_loop": _while, "scan": _scan, "map_impl": _map}

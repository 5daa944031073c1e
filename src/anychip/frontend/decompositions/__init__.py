"""Everything is decomposed to Core ATen, except the ops that our passes match whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

_KEPT_WHOLE = (
    aten.linear.default,
    aten.matmul.default,
    aten.scaled_dot_product_attention.default,
    aten.layer_norm.default,
    aten.rms_norm.default,
    aten.silu.default,
)


@functools.cache
def _table() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize()
    for op in _KEPT_WHOLE:
        table.pop(op, None)
    return table


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    return dict(_table())  # `run_decompositions` empties the one that it is given

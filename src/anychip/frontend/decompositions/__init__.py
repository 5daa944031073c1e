"""From any PyTorch op to the few that torch-mlir and IREE get right, in two steps.

Export applies `decomposition_table`, which gives Core ATen except for the ops that are kept whole. After the model's
own indices have been guarded, `legalise` applies the rules, whose indices are always in range.
"""

import functools
from collections.abc import Callable
from typing import Any

# Importing a family registers its rules.
from anychip.frontend.decompositions import (  # noqa: F401
    arithmetic,
    complex_pairs,
    composites,
    convolution,
    counting,
    detection,
    doubles,
    elementary,
    fft,
    indexing,
    linalg,
    margin_losses,
    norms,
    pooling,
    promotion,
    random,
    reductions,
    refusals,
    resampling,
    selections,
    sorting,
    special,
    views,
)
from anychip.frontend.decompositions.inlining import legalise
from anychip.frontend.decompositions.registry import AT_EXPORT, RULES, aten, core_decompositions

__all__ = ["decomposition_table", "legalise"]

# Our passes match these.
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
    kept = {*_KEPT_WHOLE, *RULES}
    return {op: expand for op, expand in core_decompositions().items() if op not in kept} | AT_EXPORT


def decomposition_table() -> dict[Any, Callable[..., Any]]:
    return _table() | detection.rules()  # a new one, since `run_decompositions` empties the one that it is given

"""Ops on empty tensors become constants. torch-mlir 20261001 asserts, or divides by zero, on many of them."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils import _pytree as pytree

from anychip.frontend.decompositions.axes import is_empty, is_static


def without_elements(node: Any, args: Any, kwargs: Any) -> Any:
    results = pytree.tree_leaves(node.meta.get("val"))
    inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor | torch.SymInt)]
    if not results or not all(isinstance(result, Tensor) for result in results):
        return NotImplemented
    if all(is_empty(result) and is_static(*result.shape) for result in results):
        return [torch.zeros(result.shape, dtype=result.dtype) for result in results]
    if not inputs or not all(isinstance(x, Tensor) and is_empty(x) and is_static(*x.shape) for x in inputs):
        return NotImplemented
    with disable_proxy_modes_tracing(), unset_fake_temporarily():
        args, kwargs = pytree.tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype), (args, kwargs))
        fills = [x.flatten()[0].item() if x.numel() else 0 for x in pytree.tree_leaves(node.target(*args, **kwargs))]
    return [torch.full(result.shape, fill, dtype=result.dtype) for result, fill in zip(results, fills, strict=True)]

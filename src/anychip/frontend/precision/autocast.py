"""Let a model that was written for f32 be traced with 16-bit weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from anychip.frontend.precision.sensitivity import op_names

_PRODUCTS = op_names(
    "linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv dot addmm baddbmm addmv einsum tensordot prelu"
    " conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d multi_head_attention_forward"
    " gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell"
)
_NORMS = op_names("layer_norm group_norm batch_norm instance_norm")
_WRITES = op_names("__setitem__ index_put index_add index_copy scatter scatter_add masked_scatter lerp")


@contextmanager
def fine_epsilons(narrow: torch.dtype) -> Iterator[None]:
    """A model in f32 that asks for `torch.finfo(x.dtype).eps` means f32's. The range stays that of `narrow`."""
    finfo = torch.finfo

    def facts(*args: Any, **kwargs: Any) -> Any:
        own, wide = finfo(*args, **kwargs), finfo(torch.float32)
        if own != finfo(narrow):
            return own
        fine = {name: getattr(wide, name) for name in ("eps", "tiny", "smallest_normal", "resolution")}
        return SimpleNamespace(min=own.min, max=own.max, bits=own.bits, dtype=own.dtype, **fine)

    with mock.patch.object(torch, "finfo", facts):
        yield


class Autocast(TorchFunctionMode):
    """Casts where PyTorch would refuse to mix f32, such as a table of angles, with `narrow`."""

    def __init__(self, narrow: torch.dtype):
        super().__init__()
        self._narrow = narrow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, narrow = kwargs or {}, self._narrow
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in ("tensor", "as_tensor", "new_tensor"):
            default = args[0].dtype if name == "new_tensor" else None
            if (kwargs.get("dtype") or default) == narrow:  # the graph then has the numbers unrounded
                return func(*args, **kwargs | {"dtype": torch.float32}).to(narrow)
        elif name == "scaled_dot_product_attention" and self._mixed(args[:3]):
            args = (*_cast(args[:3], narrow), *args[3:])
        elif name in _PRODUCTS and self._mixed((args, kwargs)):
            args, kwargs = _cast((args, kwargs), narrow)
        elif name in _NORMS and args and self._mixed((args, kwargs)):
            args = (args[0].to(narrow), *args[1:])
        elif (name in _WRITES or name.removesuffix("_") in _WRITES) and args and self._mixed((args, kwargs)):
            args, kwargs = _cast((args, kwargs), args[0].dtype)
        elif name == "grid_sample" and self._mixed((args, kwargs)):
            args, kwargs = _cast((args, kwargs), torch.float32)
            return func(*args, **kwargs).to(narrow)
        return func(*args, **kwargs)

    def _mixed(self, operands: Any) -> bool:
        dtypes = {leaf.dtype for leaf in pytree.tree_leaves(operands) if isinstance(leaf, Tensor)}
        return {self._narrow, torch.float32} <= dtypes


def _cast(operands: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, operands)

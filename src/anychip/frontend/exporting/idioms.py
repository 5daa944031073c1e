"""Lines that torch.export cannot take as written, mostly those of transformers that decide by a tensor's values."""

import linecache
import sys
import traceback
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.overrides import TorchFunctionMode

from anychip.frontend.decompositions.margin_losses import multi_margin_loss

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "and", "or", "xor")


class IdiomMode(TorchFunctionMode):
    """A function mode that traces an equivalent of each idiom."""

    _clamps_overflow = False  # the next `clamp` is such a layer's

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # for torch.cond, and it cannot follow us up the stack
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        line, following = _calling_lines() if name in ("__bool__", "__getitem__", "unique_consecutive") else ("", "")
        # A layer clamps its result only if it has overflowed, so only its infinities are clamped here.
        if name == "__bool__" and following.startswith("clamp_value = torch.finfo"):
            self._clamps_overflow = "not torch.isfinite(" in line or "torch.isinf(" in line
            if self._clamps_overflow:
                return "torch.isinf(" in line
        if name == "clamp" and self._clamps_overflow:
            self._clamps_overflow = False
            return torch.where(args[0].isinf(), func(*args, **kwargs or {}), args[0])
        # A classifier selects every end-of-sequence token, and keeps the last of each row.
        if name == "unique_consecutive" and "eos_mask.sum(1)" in line:
            return args[0][:1]
        if name == "__getitem__" and "[eos_mask, :]" in line and _is_mask(args[1]):
            return _at_last(args[0], args[1][0])
        if name in ("__getitem__", "__setitem__"):
            args = args[0], _clipped(args[0], _with_bool_masks(args[1])), *args[2:]
        if name.strip("_").removeprefix("r") in _ARITHMETIC:  # export would decide on the flag
            args = [
                torch.scalar_tensor(torch.sym_ite(x, 1, 0)) > 0 if isinstance(x, torch.SymBool) else x for x in args
            ]
        if name == "__bool__" and _validates():
            torch._assert_async(args[0], "A distribution has a parameter or a value that is not valid")
            return True
        if name == "_assert" and args and isinstance(args[0], Tensor):  # it would branch on the tensor
            return torch._assert_async(args[0], str(args[1] if len(args) > 1 else kwargs["message"]))
        if name == "_assert_async" and len(args) == 1 and not kwargs:  # export drops one that has no message
            return func(args[0], "")
        if func is torch.nn.functional.multi_margin_loss:
            return multi_margin_loss(*args, **kwargs)
        if name == "_is_all_true":  # in torch._check_tensor_all, and it has no decomposition
            return args[0].all()
        # torch.export loses track of its results if two buffers end up as one tensor.
        if name == "copy_" and len(args) > 1 and isinstance(args[1], Tensor):
            args = args[0], args[1].clone(), *args[2:]
        return func(*args, **kwargs or {})


def _with_bool_masks(index: Any) -> Any:
    """Export cannot take a mask of bytes."""
    if isinstance(index, tuple):
        return tuple(map(_with_bool_masks, index))
    return index != 0 if isinstance(index, Tensor) and index.dtype == torch.uint8 else index


def _clipped(x: Tensor, index: Any) -> Any:
    """The index, with slices' fixed bounds clipped to dynamic sizes. Export would assume the example's case."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(p, list | np.ndarray) for p in parts):
        return index  # that may be a mask, of any number of axes
    spans = [0 if p is None or p is ... or isinstance(p, bool) else p.ndim if _is_mask((p,)) else 1 for p in parts]
    axis = 0
    for position, part in enumerate(parts):
        if isinstance(part, slice) and axis < x.ndim and isinstance(size := x.shape[axis], torch.SymInt):
            parts[position] = slice(_clipped_bound(part.start, size), _clipped_bound(part.stop, size), part.step)
        axis += x.ndim - sum(spans) if part is ... else spans[position]
    return tuple(parts) if isinstance(index, tuple) else parts[0]


def _clipped_bound(bound: Any, size: Any) -> Any:
    is_fixed = isinstance(bound, int) and abs(bound) < 2**31 - 1
    if not is_fixed or free_unbacked_symbols([size]) or statically_known_true(abs(bound) <= size):
        return bound
    return torch.sym_min(bound, size) if bound >= 0 else torch.sym_max(size + bound, 0)


def _validates() -> bool:
    """Whether torch.distributions is checking its arguments."""
    frames = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(
        code for code in frames if code.co_name not in ("_validates", "__torch_function__", "handle_torch_function")
    )
    return caller.co_filename == torch.distributions.distribution.__file__


def _is_mask(index: Any) -> bool:
    return isinstance(index, tuple) and isinstance(index[0], Tensor) and index[0].dtype == torch.bool


def _at_last(states: Tensor, mask: Tensor) -> Tensor:
    """Each row's state at its last token in `mask`.

    A row with no such token gets the index -1, which is reported as out of range.
    """
    last = torch.where(mask, torch.arange(mask.shape[1]), -1).amax(1)
    return states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]


def _calling_lines() -> tuple[str, str]:
    """The model's line and the next, if the model is one of transformers'."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        package = str(frame.f_globals.get("__name__", "")).partition(".")[0]
        if package == "transformers":
            line, following = (linecache.getline(frame.f_code.co_filename, number + n).strip() for n in (0, 1))
            return line, following
        if package not in ("torch", "anychip"):
            break
    return "", ""

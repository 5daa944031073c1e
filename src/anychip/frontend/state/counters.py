"""Let a tensor stand for a Python number that a model keeps between calls, such as a position in a stream."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_OPERATORS = ("add", "sub", "mul", "div", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_IN_PLACE = {f"{name}_": name for name in ("add", "sub", "mul", "div", "floor_divide", "remainder", "pow")}
_IN_PLACE |= {f"__i{name}__": f"__{name}__" for name in _OPERATORS}
_SIGNS = {"add": 1, "__add__": 1, "__radd__": 1, "sub": -1, "__sub__": -1}


@dataclass(frozen=True)
class _Number:
    """A counter's value, as a base and an offset. Two with one `base` are a known distance apart."""

    base: object
    offset: Any = 0


def as_number(tensor: Tensor, number: _Number | None = None) -> Tensor:
    """Marks a tensor without axes, so that `CounterMode` knows it."""
    vars(tensor)["number"] = number or _Number(object())
    return tensor


def _number(value: Any) -> _Number | None:
    found = vars(value).get("number") if isinstance(value, Tensor) else None
    return found if isinstance(found, _Number) else None


class CounterMode(TorchFunctionMode):
    """A function mode that makes marked tensors act as Python numbers.

    `+=` makes a new number. An index, or a range of known length, becomes a lookup, and so is not read by Python.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.compiler.is_dynamo_compiling() or not args:
            return func(*args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return _indexed(func, *args)
        if name == "arange" and len(args) == 2 and (length := _distance(*args)) is not None:
            return (args[0] + torch.arange(length)).to(kwargs.get("dtype") or torch.int64)
        if name == "narrow" and len(args) == 4 and _number(args[2]):
            return args[0].index_select(args[1], args[2] + torch.arange(args[3]))
        number = _number(args[0])
        if number and name in _IN_PLACE:
            func = getattr(Tensor, name := _IN_PLACE[name])
        result = func(*args, **kwargs)
        tensors = [each for each in args if isinstance(each, Tensor)]
        if not tensors or not all(map(_number, tensors)) or not isinstance(result, Tensor) or result.ndim:
            return result
        if number and name in _SIGNS and not kwargs and isinstance(args[1], int | torch.SymInt):
            return as_number(result, _Number(number.base, number.offset + _SIGNS[name] * args[1]))
        return as_number(result, _number(result))


@contextmanager
def following(module: nn.Module) -> Iterator[None]:
    """Follow counters during the module's calls.

    `CounterMode` is entered within the call, since export's own mode would turn an index into `.item()` first.
    """
    with ExitStack() as entered:

        def enter(*_: Any) -> None:
            entered.enter_context(CounterMode())

        entry = module.register_forward_pre_hook(enter)
        with entry, module.register_forward_hook(lambda *_: entered.close(), always_call=True):
            yield


def _distance(start: Any, stop: Any) -> Any:
    first, last = _number(start), _number(stop)
    return last.offset - first.offset if first and last and first.base is last.base else None


def _indexed(func: Any, x: Tensor, index: Any, *value: Any) -> Any:
    parts = list(index) if isinstance(index, tuple) else [index]
    lookups = [n for n, part in enumerate(parts) if isinstance(part, Tensor | list) or _is_window(part)]
    if len(lookups) != 1 or isinstance(part := parts[at := lookups[0]], list):
        return func(x, index, *value)
    if isinstance(part, slice):
        torch._assert_async(part.start >= 0, "A slice starts below zero")
        parts[at] = part.start + torch.arange(_distance(part.start, part.stop))
        return func(x, tuple(parts), *value)
    if not _number(part) or part.dtype != torch.int64:
        return func(x, index, *value)
    parts[at] = part[None]
    spanned = x.ndim - sum(each is not None and each is not ... for each in parts)
    axes = [spanned if each is ... else int(not isinstance(each, int | torch.SymInt)) for each in parts]
    axis = -1 - sum(axes[at + 1 :]) - (0 if any(each is ... for each in parts) else spanned)
    if not value:
        return func(x, tuple(parts)).squeeze(axis)
    has_axis = isinstance(value[0], Tensor) and value[0].ndim >= -axis
    return func(x, tuple(parts), value[0].unsqueeze(axis) if has_axis else value[0])


def _is_window(part: Any) -> bool:
    return isinstance(part, slice) and part.step is None and _distance(part.start, part.stop) is not None

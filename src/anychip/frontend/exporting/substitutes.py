"""Functions that export cannot trace and no mode sees, and what stands in for them while a model is exported."""

import builtins
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from anychip.errors import CompileError
from anychip.frontend.exporting import detectors

T = TypeVar("T")
_Home = dict[str, Any]  # the globals of a file
_LIBRARIES = ("torch.", "anychip.")
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


class _FixesSize(BaseException):
    """Ends a trace in which a file is about to make a dynamic size a plain number."""


def keeping_sizes_dynamic(trace: Callable[[], T]) -> T:
    """Call `trace`, and again with `int` and `len` replaced in each file that gives them a dynamic size.

    The other files keep the real `int`, which they may use as a dtype. So do all, if no trace then succeeds.
    """
    homes: list[_Home] = []
    stand_ins = {"int": _Int, "len": _length, "type": _LikeType()}

    def watched(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def conversion(number: Any) -> Any:
            frame = sys._getframe(1)
            home, names = frame.f_globals, {*frame.f_code.co_names} & {"int", "len"}
            is_ours = str(home.get("__name__")).startswith((*_LIBRARIES, "transformers."))
            if names - home.keys() and not is_ours and not number.node.expr.is_number:
                raise _FixesSize(home)
            return convert(number)

        return conversion

    while True:
        try:
            with ExitStack() as patches:
                for kind, name in [(torch.SymInt, "__int__"), (torch.SymInt, "__index__"), (torch.SymFloat, "__int__")]:
                    patches.enter_context(mock.patch.object(kind, name, watched(getattr(kind, name))))
                for home in homes:
                    for name in stand_ins.keys() - home.keys():
                        home[name] = stand_ins[name]
                        patches.callback(home.pop, name)
                return trace()
        except _FixesSize as signal:
            homes.append(signal.args[0])
        except CompileError:
            if not homes:
                raise
            return trace()


class _LikeInt(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, int | torch.SymInt)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, int)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)


class _Int(int, metaclass=_LikeInt):
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.sym_int(args[0]) if args and isinstance(args[0], _SYMBOLIC) else int(*args, **kwargs)


class _LikeType:
    """It keeps `type(x) is int` true where `int` is replaced. A branch's body could not call a subclass of `type`."""

    def __call__(self, *args: Any) -> Any:
        found: Any = type(*args)
        return _Int if found is int or found is torch.SymInt else found

    def __instancecheck__(self, x: Any) -> bool:
        return isinstance(x, type)

    def __getitem__(self, item: Any) -> Any:
        return type[item]


def _root(x: Any, sqrt: Callable[[float], float] = math.sqrt) -> Any:
    return torch.sym_float(x) ** 0.5 if isinstance(x, _SYMBOLIC) and not x.node.expr.is_number else sqrt(x)


@contextmanager
def in_place_for(model: nn.Module) -> Iterator[None]:
    """`len` is replaced in the files that define the model's classes."""
    homes = {sys.modules.get(type(each).__module__) for each in model.modules()}
    with ExitStack() as patches:
        for home in homes:
            if home and "len" not in vars(home) and not home.__name__.startswith(_LIBRARIES):
                patches.enter_context(mock.patch.object(home, "len", _length, create=True))
        patches.enter_context(mock.patch.object(math, "sqrt", _root))
        patches.enter_context(mock.patch.object(torch, "set_grad_enabled", _GradMode))
        patches.enter_context(detectors.in_place())
        yield


class _GradMode(torch.set_grad_enabled):
    """It leaves no trace if it changes nothing. PyTorch 2.13 cannot export `no_grad` beside nested control flow."""

    def __init__(self, mode: bool):
        self.prev = self.mode = mode
        if mode != torch.is_grad_enabled():
            super().__init__(mode)


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.ndim and not isinstance(x.shape[0], int) else builtins.len(x)

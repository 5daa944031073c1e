"""Who asks about a dynamic size while a model is traced: the model's own Python, or PyTorch for its strides.

The model's questions choose what it computes, so their answers must hold in every call. PyTorch's mostly do not.
"""

import sys
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental.sym_node import SymNode

_TYPICAL = 257
_TORCH, _FRONTEND = Path(torch.__file__).parent, Path(__file__).parent.parent
_PASSING = (torch.__file__, *(str(_TORCH / "fx/experimental" / name) for name in ("sym", "recording")), __file__)
_INTERNAL = tuple(map(str, (_FRONTEND, *(_TORCH / name for name in ("_", "fx", "export", "utils", "overrides")))))
_FOR_THE_MODEL = str(_TORCH / "_dynamo" / "variables")  # which runs the Python in a body
_asked = weakref.WeakKeyDictionary[Any, set[Any]]()


def asked_by_model(environment: Any) -> set[Any] | None:
    """The symbols that the model has asked about. It is `None` if we did not see the model being traced."""
    if environment not in _asked:
        return None
    return {symbol for each in _asked[environment] for symbol in (each, *environment.replace(each).free_symbols)}


@contextmanager
def watching(is_first_trace: bool) -> Iterator[None]:
    """Note the model's questions, and give PyTorch typical answers about sizes that depend on values."""
    evaluate = SymNode.evaluate

    def answer(node: Any, *args: Any, **kwargs: Any) -> Any:
        environment = node.shape_env
        if environment is None:
            return evaluate(node, *args, **kwargs)
        asked = _asked.setdefault(environment, set()) if is_first_trace else set()
        if not _is_internal():
            asked |= node.expr.free_symbols
            return evaluate(node, *args, **kwargs)
        hints = environment.real_tensor_prop_unbacked_vals
        unknown = (node.expr.free_symbols & environment.size_like) - hints.keys()
        with mock.patch.dict(hints, {x: typical(environment, x) for x in unknown}) if unknown else nullcontext():
            return evaluate(node, *args, **kwargs)

    with mock.patch.object(SymNode, "evaluate", answer):
        yield


def typical(environment: Any, symbol: Any) -> Any:
    bounds = environment.var_to_range[symbol]
    return sympy.Integer(max(bounds.lower, min(bounds.upper, _TYPICAL)))


def _is_internal() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(file for file in files if not file.startswith(_PASSING))
    return caller.startswith(_INTERNAL) and not caller.startswith(_FOR_THE_MODEL)

"""Have Dynamo put LSTM, GRU and RNN layers into its graphs, with their lengths dynamic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._dynamo import config, symbolic_convert

from anychip.frontend.exporting.recurrent import DECOMPOSITIONS

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def allow_in_graphs() -> None:
    """Dynamo has no setting for one backend, so `allow_rnn` holds for the whole process."""
    config.allow_rnn = True
    for op, ours in DECOMPOSITIONS.items():
        op.py_kernels[_COMPOSITE] = partial(_results, ours, op.py_kernels[_COMPOSITE])
        op._dispatch_cache.clear()


def _results(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Dynamo runs an op on fake tensors for its results' shapes. PyTorch's way to do that fixes the length."""
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    is_for_us = tracer is not None and getattr(tracer.output.compiler_fn, "_compiler_name", None) == "anychip"
    return (ours if is_for_us else theirs)(*args, **kwargs)

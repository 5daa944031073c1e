"""Trace the gated delta rule and the short convolution of transformers' recurrent layers as anychip's ops.

transformers has no interface for them, and its own delta rule unrolls a loop over the length. Each modeling file has a
copy of the same two functions, so those are replaced there, for as long as such a layer's call is being traced.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Protocol
from unittest import mock

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from transformers.activations import ACT2FN

from anychip.errors import CompileError
from anychip.ops.causal_convolution import CAUSAL_CONVOLUTION
from anychip.ops.gated_delta_rule import GATED_DELTA_RULE

# Defined now, since doing so during an export would look like a change of state.
_causal_convolution, _gated_delta_rule = CAUSAL_CONVOLUTION.torch_op, GATED_DELTA_RULE.torch_op
_CALLERS = {"causal_conv1d_forward", "causal_conv1d_fn", "torch_chunk_gated_delta_rule"}
# A layer that calls any other function of its file, such as Mamba's scan, may mix its tokens in ways that no op has.
_KNOWN = {*_CALLERS, "causal_conv1d_update", "torch_recurrent_gated_delta_rule", "apply_mask_to_padding_states"}


class States(Protocol):
    """The recurrent states of a step of generation. Each op takes its own, and then puts back the new ones."""

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The next op's `states`, of which each has this shape and type, and the step's `runs` and `saves`."""

    def put(self, states: Tensor) -> None: ...


_STEP: ContextVar[States | None] = ContextVar("states", default=None)


@contextmanager
def using(states: States) -> Iterator[None]:
    """Inside, the one row of a traced batch has the tokens of several sequences, whose states are those."""
    token = _STEP.set(states)
    try:
        yield
    finally:
        _STEP.reset(token)


def install(model: nn.Module) -> None:
    """Make the recurrent layers of this private copy use the ops when they are traced."""
    for part in model.modules():
        kind: type = type(part)
        if _functions_of(kind) & _CALLERS:
            part.__class__ = _traceable(kind)


@functools.cache
def _functions_of(kind: type) -> set[str]:
    """The functions of its modeling file that a class's methods call."""
    if not kind.__module__.startswith("transformers.models.") or hasattr(kind, "is_traceable"):
        return set()
    home = vars(sys.modules[kind.__module__])
    methods = (
        inspect.unwrap(each) for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each)
    )
    names = {name for each in methods if getattr(each, "__globals__", None) is home for name in each.__code__.co_names}
    functions = (name for name in names if callable(home.get(name)) and not isinstance(home[name], type))
    return {name for name in functions if name in _KNOWN or getattr(home[name], "__module__", None) == kind.__module__}


@functools.cache
def _traceable(kind: Any) -> Any:
    home, others = sys.modules[kind.__module__], ", ".join(sorted(_functions_of(kind) - _KNOWN))

    @functools.wraps(kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as patches:
            if any(_needs_ops(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)):
                if others and _STEP.get() is not None:
                    raise CompileError(f"its {kind.__name__} layers have a recurrence that a step lacks: {others}")
                for name, ours in _SUBSTITUTES.items():
                    if own := getattr(home, name, None):
                        patches.enter_context(mock.patch.object(home, name, functools.partial(_either, ours, own)))
            return kind.forward(self, *args, **kwargs)

    identity = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind)(kind.__name__, (kind,), {"forward": forward, "is_traceable": True, **identity})


def _needs_ops(x: Tensor) -> bool:
    """A step may also run on real tensors, to be checked where no device can run its code."""
    return bool(is_fake(x)) or _STEP.get() is not None


def _either(ours: Callable[..., Any], own: Callable[..., Any], first: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Another thread may be calling the model meanwhile. `ours` gives `None` for a call that is no op's."""
    found = ours(first, *args, **kwargs) if _needs_ops(first) else None
    return own(first, *args, **kwargs) if found is None else found


def _run(op: Callable[..., Any], shape: tuple[int, ...], dtype: torch.dtype, batch: int, length: int) -> Tensor:
    """The result of `op(states, runs, saves)`. Outside a step, each row of the batch is a run from zeros."""
    if (step := _STEP.get()) is not None:
        states, out = op(*step.take(shape, dtype))
        step.put(states)
    else:
        rows = torch.arange(batch)
        runs = torch.stack([rows * length, torch.full_like(rows, length), torch.zeros_like(rows)], 1).int()
        _, out = op(torch.zeros(1, *shape, dtype=dtype), runs, torch.zeros(batch * length, dtype=torch.int32))
    result: Tensor = out.unflatten(0, (batch, length))
    return result


def _convolution(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
    dilation: int = 1, **_: Any,
) -> Tensor | None:  # fmt: skip
    (batch, channels, length), reach = hidden_states.shape, (weight.shape[1] - 1) * dilation
    if not reach:
        return None
    x, fused = hidden_states.mT.flatten(0, 1).to(weight.dtype), activation in ("silu", "swish")

    def op(*states: Tensor) -> Any:
        return _causal_convolution(x, weight, bias, *states, "silu" if fused else "identity", dilation)

    out = _run(op, (reach, channels), weight.dtype, batch, length)
    activated: Tensor = out if fused or activation is None else ACT2FN[activation](out)
    return activated.to(hidden_states.dtype).mT


def _delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, chunk_size: int = 64,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None] | None:  # fmt: skip
    if initial_state is not None or output_final_state:
        if _STEP.get() is not None:
            raise CompileError("its layers pass the state of their delta rule on themselves")
        return None
    batch, length, heads, size = value.shape
    dtype = query.dtype if query.dtype == key.dtype == value.dtype else torch.float32
    given = [x.flatten(0, 1).to(dtype) for x in (query, key, value)] + [x.flatten(0, 1).float() for x in (g, beta)]

    def op(*states: Tensor) -> Any:
        return _gated_delta_rule(*given, *states, bool(use_qk_l2norm_in_kernel))

    return _run(op, (heads, key.shape[3], size), torch.float32, batch, length).to(query.dtype), None


_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
}

"""Trace each layer of an LSTM, a GRU or an RNN as a linear layer and `anychip.recurrence`. PyTorch would unroll it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anychip.kernels.sites import Cell, GateOrder, gate_names
from anychip.ops.recurrence import RECURRENCE

_RECURRENCE = RECURRENCE.torch_op  # defined now, since doing so during an export would look like a change of state
_CELLS: dict[str, Cell] = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}
FUNCTIONS: dict[Any, Cell] = {getattr(torch, name): cell for name, cell in _CELLS.items()}


class Weights(NamedTuple):
    """One layer's weights. Each has the rows of the first direction, and then those of any second."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


def layer(
    cell: Cell, x: Tensor, weights: Weights, states: Sequence[Tensor], lengths: Tensor | None, *, batch_first: bool,
    order: GateOrder = "pytorch", reverse: bool = False,
) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
    """The outputs and the last states. `states` are the hidden one and any cell state, as [directions, batch, size]."""
    directions, batch = states[0].shape[0], x.shape[not batch_first]
    units = weights.hidden.shape[0] // (directions * len(gate_names(cell, order)))
    widths = [weights.hidden.shape[1], units][: 1 + (cell == "lstm")]
    for state, width in zip(states, widths, strict=True):
        for size, wanted in zip(state.shape, (directions, batch, width), strict=True):
            torch._check(size == wanted, lambda: "the initial state does not fit the input and the weights")
    if lengths is not None:
        torch._check(lengths.shape[0] == batch, lambda: "there must be one length for each sequence")
        lengths = lengths.int()
    state = _joined([each.to(torch.promote_types(x.dtype, torch.float32)) for each in states], 2)
    gates = functional.linear(x, weights.input, weights.input_bias)
    operands = gates, weights.hidden, weights.hidden_bias, state, lengths, weights.projection
    out, last = _RECURRENCE(*operands, cell, order, reverse, batch_first)
    return out, [last.narrow(2, n * widths[0], width).to(x.dtype) for n, width in enumerate(widths)]


def layers(
    cell: Cell, input: Tensor, hx: Tensor | Sequence[Tensor], params: Sequence[Tensor], has_biases: bool,
    num_layers: int, dropout: float, train: bool, bidirectional: bool, batch_first: bool, lengths: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    """`torch.lstm` and its like, whose parameters these are."""
    directions, x, finals = 1 + bidirectional, input, []
    count, states = len(params) // (num_layers * directions), [hx] if isinstance(hx, Tensor) else hx
    names = [name for name in Weights._fields if has_biases or "bias" not in name][:count]
    for state in states:
        torch._check(state.shape[0] == num_layers * directions, lambda: "each layer needs an initial state")
    for first in range(0, num_layers * directions, directions):
        own = params[first * count : (first + directions) * count]
        weights = Weights(**{name: _joined(own[n::count], 0) for n, name in enumerate(names)})
        x = functional.dropout(x, dropout) if first and train and dropout else x
        initial = [state[first : first + directions] for state in states]
        x, last = layer(cell, x, weights, initial, lengths, batch_first=batch_first)
        finals.append(last)
    return x, *(_joined(parts, 0).contiguous() for parts in zip(*finals, strict=True))


def _joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(parts), axis) if len(parts) > 1 else parts[0]


# For a program that was exported elsewhere.
DECOMPOSITIONS = {getattr(torch.ops.aten, name).input: partial(layers, cell) for name, cell in _CELLS.items()}


class RecurrentMode(TorchFunctionMode):
    """A function mode that traces recurrent layers on padded inputs. Export fixes the length of any that it sees."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and func in FUNCTIONS:
            return layers(FUNCTIONS[func], *args, **kwargs or {})
        return func(*args, **kwargs or {})

"""ONNX's recurrent layers, unrolled: the sequence's length must be fixed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anychip.models.onnx.registry import op, require

# From the input's projection, the recurrent weight and bias, and the state, to the next state.
_Cell = Callable[[Tensor, Tensor, Any, list[Tensor]], list[Tensor]]


def _unrolled(
    cell: _Cell, x: Tensor, w: Tensor, r: Tensor, bias: Any, lengths: Any, first: list[Any], usual: list[str], *,
    hidden_size: int = 0, direction: str = "forward", layout: int = 0, activations: Any = None,
) -> list[Tensor]:  # fmt: skip
    require(activations in (None, usual, usual * 2), f"{activations}")
    require(lengths is None, "sequence_lens")
    if layout:
        x, first = x.transpose(0, 1), [state if state is None else state.transpose(0, 1) for state in first]
    require(isinstance(x.shape[0], int), "a sequence of dynamic length")
    outputs, finals = [], []
    for side in range(len(w)):
        biases = (None, None) if bias is None else bias[side].chunk(2)
        state = [x.new_zeros(x.shape[1], r.shape[2]) if each is None else each[side] for each in first]
        steps = list(functional.linear(x, w[side], biases[0]))
        for time in range(len(steps))[:: -1 if side or direction == "reverse" else 1]:
            state = cell(steps[time], r[side], biases[1], state)
            steps[time] = state[0]
        outputs.append(torch.stack(steps))
        finals.append(state)
    every, last = torch.stack(outputs, 1), [torch.stack(parts, layout) for parts in zip(*finals, strict=True)]
    return [every.permute(2, 0, 1, 3) if layout else every, *last]


@op("RNN")
def _plain(x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, **more: Any) -> Any:
    def cell(given: Tensor, weight: Tensor, bias: Any, state: list[Tensor]) -> list[Tensor]:
        return [(given + functional.linear(state[0], weight, bias)).tanh()]

    return _unrolled(cell, x, w, r, b, lengths, [h], ["Tanh"], **more)


@op("GRU")
def _gated(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, *,
    linear_before_reset: int = 0, **more: Any,
) -> Any:  # fmt: skip
    def cell(given: Tensor, weight: Tensor, bias: Any, state: list[Tensor]) -> list[Tensor]:
        ours, theirs = given.chunk(3, -1), functional.linear(state[0], weight, bias).chunk(3, -1)
        keep, reset = ((ours[n] + theirs[n]).sigmoid() for n in (0, 1))
        past = (
            reset * theirs[2]
            if linear_before_reset
            else functional.linear(reset * state[0], weight, bias).chunk(3, -1)[2]
        )
        return [(1 - keep) * (ours[2] + past).tanh() + keep * state[0]]

    return _unrolled(cell, x, w, r, b, lengths, [h], ["Sigmoid", "Tanh"], **more)


@op("LSTM")
def _long_short(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, c: Any = None,
    peepholes: Any = None, *, input_forget: int = 0, **more: Any,
) -> Any:  # fmt: skip
    require(peepholes is None and not input_forget, "peepholes or input_forget")

    def cell(given: Tensor, weight: Tensor, bias: Any, state: list[Tensor]) -> list[Tensor]:
        admit, emit, keep, new = (given + functional.linear(state[0], weight, bias)).chunk(4, -1)
        memory = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        return [emit.sigmoid() * memory.tanh(), memory]

    return _unrolled(cell, x, w, r, b, lengths, [h, c], ["Sigmoid", "Tanh", "Tanh"], **more)

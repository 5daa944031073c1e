"""ONNX's recurrent layers."""

from typing import Any

import torch
from torch import Tensor

from anychip.frontend.exporting.recurrent import Weights, layer
from anychip.kernels.sites import Cell
from anychip.models.onnx.registry import op, require


def _layer(
    cells: dict[tuple[str, ...], Cell], x: Tensor, w: Tensor, r: Tensor, bias: Any, lengths: Any, first: list[Any], *,
    hidden_size: int = 0, direction: str = "forward", layout: int = 0, activations: Any = None, clip: Any = None,
    activation_alpha: Any = None, activation_beta: Any = None,
) -> list[Tensor]:  # fmt: skip
    """`cells` are by their activations, the default first. None of those has an alpha or a beta."""
    directions, usual = w.shape[0], next(iter(cells))
    names = tuple(name.capitalize() for name in activations or usual)
    own = names[: len(usual)]
    require(own in cells and names in (own, own * 2), f"the list of activations {activations}")
    require(clip is None, "clip")
    require(directions == 1 + (direction == "bidirectional"), f"a {direction} layer with {directions} sets of weights")
    zeros = x.new_zeros(directions, x.shape[1 - layout], r.shape[2])
    states = [zeros if state is None else state.transpose(0, layout) for state in first]
    if lengths is not None:
        inside = (lengths >= 0) & (lengths <= x.shape[layout])
        torch._assert_async(inside.all(), "sequence_lens must be from 0 to the length of the input")
    biases = () if bias is None else (half.flatten() for half in bias.chunk(2, 1))
    weights, reverse = Weights(w.flatten(0, 1), r.flatten(0, 1), *biases), direction == "reverse"
    out, last = layer(cells[own], x, weights, states, lengths, batch_first=bool(layout), order="onnx", reverse=reverse)
    if lengths is not None:  # as in ONNX Runtime, an empty sequence does not keep its initial state
        last = [state.masked_fill(lengths[:, None] == 0, 0) for state in last]
    out = out.unflatten(2, (directions, r.shape[2]))
    return [out if layout else out.transpose(1, 2), *(state.transpose(0, layout) for state in last)]


@op("RNN")
def _plain(x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, **more: Any) -> Any:
    return _layer({("Tanh",): "tanh", ("Relu",): "relu"}, x, w, r, b, lengths, [h], **more)


@op("GRU")
def _gated(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, *,
    linear_before_reset: int = 0, **more: Any,
) -> Any:  # fmt: skip
    cell: Cell = "gru" if linear_before_reset else "gru_reset_first"
    return _layer({("Sigmoid", "Tanh"): cell}, x, w, r, b, lengths, [h], **more)


@op("LSTM")
def _long_short(
    x: Tensor, w: Tensor, r: Tensor, b: Any = None, lengths: Any = None, h: Any = None, c: Any = None,
    peepholes: Any = None, *, input_forget: int = 0, **more: Any,
) -> Any:  # fmt: skip
    require(peepholes is None, "an LSTM with peepholes")
    require(not input_forget, "input_forget")
    return _layer({("Sigmoid", "Tanh", "Tanh"): "lstm"}, x, w, r, b, lengths, [h, c], **more)

"""The arithmetic of a recurrent layer's step, for vector kernels and shaders."""

from collections.abc import Callable, Mapping

from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Value, at_least, where
from anychip.kernels.sites import Recurrence

Elementwise = Callable[[Value], Value]


def position(f: Function, site: Recurrence, side: Value, step: Value) -> Value:
    """Where in the sequences the direction `side` is, at that step."""
    backwards = f.size("length") - 1 - step
    return backwards if site.reverse else where(side.equals(0), step, backwards)


def row_of(f: Function, site: Recurrence, side: Value, time: Value, sequence: Index) -> Value:
    """The number of a row of one direction's gates or results."""
    row = time + sequence * f.size("length") if site.batch_first else time * f.size("batch") + sequence
    return row * site.directions + side


def next_state(
    site: Recurrence, given: Mapping[str, Value], past: Mapping[str, Value], carried: Value,
    sigmoid: Elementwise, tanh: Elementwise,
) -> list[Value]:  # fmt: skip
    """The hidden state before any projection, and then an LSTM's cell state. `carried` is the old value of the last.

    By gate, `given` has the projected inputs, and `past` the products with the hidden state and their biases.
    """
    if site.cell == "lstm":
        i, f, g, o = (given[name] + past[name] for name in "ifgo")
        memory = sigmoid(f) * carried + sigmoid(i) * tanh(g)
        return [sigmoid(o) * tanh(memory), memory]
    if site.cell in ("gru", "gru_reset_first"):
        n = tanh(given["n"] + (sigmoid(given["r"] + past["r"]) * past["n"] if site.cell == "gru" else past["n"]))
        return [n + sigmoid(given["z"] + past["z"]) * (carried - n)]
    total = given["h"] + past["h"]
    return [tanh(total) if site.cell == "tanh" else at_least(total, 0)]

"""The arithmetic of a recurrent layer's step, for vector kernels and shaders."""

from collections.abc import Callable, Sequence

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
    site: Recurrence, inputs: Sequence[Value], products: Sequence[Value], state: Sequence[Value],
    sigmoid: Elementwise, tanh: Elementwise,
) -> list[Value]:  # fmt: skip
    """The hidden state, and then any cell state. `inputs` and `products` have a value for each gate."""
    given, past = (dict(zip(site.gates, each, strict=True)) for each in (inputs, products))
    if site.cell == "lstm":
        i, f, g, o = (given[name] + past[name] for name in "ifgo")
        memory = sigmoid(f) * state[1] + sigmoid(i) * tanh(g)
        return [sigmoid(o) * tanh(memory), memory]
    if site.cell == "gru":
        r, z = (sigmoid(given[name] + past[name]) for name in "rz")
        n = tanh(given["n"] + r * past["n"])
        return [n + z * (state[0] - n)]
    total = given["h"] + past["h"]
    return [tanh(total) if site.cell == "tanh" else at_least(total, 0)]

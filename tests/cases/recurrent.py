"""Recurrent layers of dynamic length and batch: each cell, with sizes that leave tails, and with packed sequences."""

import torch
from helpers.harness import Lambda
from torch import nn, randn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from cases.operators import Case

DTYPES = ("f32", "f16", "bf16")
LENGTH, BATCH = torch.export.Dim("length"), torch.export.Dim("batch")
SIZES = [(5, 3), (1, 1), (2, 19), (37, 1)]


def cells():
    """Two layers and both directions with a given state, batch first, no bias, and an input without a batch."""

    def run(x, h, c, lstm, gru, tanh, relu):
        return lstm(x, (h, c)), gru(x.transpose(0, 1)), tanh(x), relu(x[:, 0])

    module = Lambda(
        run,
        lstm=nn.LSTM(6, 21, 2, bidirectional=True),
        gru=nn.GRU(6, 35, batch_first=True, bidirectional=True),
        tanh=nn.RNN(6, 16, bias=False),
        relu=nn.RNN(6, 5, nonlinearity="relu"),
    )
    first, *others = ((randn(length, batch, 6), *randn(2, 4, batch, 21)) for length, batch in SIZES)
    return Case(module, first, (({0: LENGTH, 1: BATCH}, {1: BATCH}, {1: BATCH}),), others)


def large_layers():
    """Their steps are shared among a CPU's threads, or a cluster's programs."""
    module = Lambda(
        lambda x, lstm, gru: (lstm(x), gru(x)), lstm=nn.LSTM(8, 256), gru=nn.GRU(8, 300, bidirectional=True)
    )
    first, *others = ((randn(length, batch, 8),) for length, batch in [*SIZES, (3, 50)])
    return Case(module, first, (({0: LENGTH, 1: BATCH},),), others)


def packed():
    """The padding is NaN, which must reach no result."""

    def run(x, lengths, h, lstm, gru):
        sequences = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        middle, state = lstm(sequences)
        out, last = gru(middle, h)
        return pad_packed_sequence(out, padding_value=-2.0, total_length=x.shape[1]), state, last

    def inputs(length, batch):
        lengths = torch.randint(1, length + 1, (batch,))
        x = randn(batch, length, 6).masked_fill((torch.arange(length) >= lengths[:, None])[..., None], torch.nan)
        return x, lengths, randn(2, batch, 7)

    module = Lambda(run, lstm=nn.LSTM(6, 18, bidirectional=True), gru=nn.GRU(36, 7, bidirectional=True))
    first, *others = (inputs(*size) for size in SIZES)
    return Case(module, first, (({0: BATCH, 1: LENGTH}, {0: BATCH}, {1: BATCH}),), others)


def projected():
    module = Lambda(lambda x, lstm: lstm(x), lstm=nn.LSTM(6, 12, proj_size=5, bidirectional=True, batch_first=True))
    first, *others = ((randn(batch, length, 6),) for length, batch in SIZES)
    return Case(module, first, (({0: BATCH, 1: LENGTH},),), others)


CASES = {make.__name__: make for make in (cells, large_layers, packed, projected)}

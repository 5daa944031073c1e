"""Operands of the recurrence op in each of its forms, for the tests of its kernels."""

import torch
from torch import randn

from anychip.kernels.sites import Recurrence, Size
from anychip.ops.recurrence import RECURRENCE

ALL = {"bidirectional": True, "bias": True, "lengths": True}
# By name: the cell, the hidden size, the length, the batch and the site's features.
FORMS = {
    "lstm": ("lstm", 32, 4, 3, {}),
    "lstm, tails": ("lstm", 21, 4, 19, ALL | {"order": "onnx", "batch_first": True}),
    "lstm, large": ("lstm", 256, 2, 2, {"bias": True}),
    "gru": ("gru", 7, 5, 2, {"bias": True, "lengths": True, "reverse": True, "order": "onnx"}),
    "gru, large": ("gru", 270, 2, 7, ALL),
    "lstm, projected": ("lstm", 19, 3, 2, ALL | {"projection": 37}),
    "lstm, projected, large": ("lstm", 144, 2, 3, {"projection": 272}),
    "gru, reset first": ("gru_reset_first", 18, 3, 4, ALL | {"order": "onnx"}),
    "gru, reset first, large": ("gru_reset_first", 224, 2, 1, {}),
    "tanh": ("tanh", 1, 3, 1, {"bidirectional": True}),
    "relu": ("relu", 40, 1, 5, {"bias": True}),
}


def site_of(name, dtype, dynamic=True):
    cell, hidden, length, batch, features = FORMS[name]
    sizes = {"length": length, "batch": batch}
    return Recurrence(dtype, {key: Size(None if dynamic else n) for key, n in sizes.items()}, cell, hidden, **features)


def operands(name, dtype):
    """The tensors, by name. Some lengths are zero, and some are past the end."""
    site, (*_, length, batch, _) = site_of(name, "f32"), FORMS[name]
    sums = site.directions * len(site.gates) * site.units
    return {
        "gates": randn(*(length, batch)[:: -1 if site.batch_first else 1], sums).to(dtype),
        "weight": (randn(sums, site.hidden) / (2 * site.hidden**0.5)).to(dtype),
        "bias": randn(sums).to(dtype) if site.bias else None,
        "state": randn(site.directions, batch, site.width),
        "lengths": ((torch.arange(batch) * 3 + length - 1) % (length + 2)).int() if site.lengths else None,
        "projection": (randn(site.directions * site.hidden, site.units) / site.units**0.5).to(dtype)
        if site.projection
        else None,
    }


def settings(name):
    site = site_of(name, "f32")
    return site.cell, site.order, site.reverse, site.batch_first


def exact(name, tensors):
    """Both results, from the definition in f64."""
    wide = (x.double() if x is not None and x.is_floating_point() else x for x in tensors.values())
    return RECURRENCE(*wide, *settings(name))

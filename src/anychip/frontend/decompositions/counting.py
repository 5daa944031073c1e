"""Histograms, and lists of places whose length the caller has fixed."""

from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import as_tensor, counting_type, is_empty, wide
from anychip.frontend.decompositions.registry import aten, rule


def _tally(places: Tensor, size: int) -> Tensor:
    """How often each place occurs. Those outside `size` go to a spare one, which is dropped."""
    places, kind = torch.where((places >= 0) & (places < size), places, size), counting_type(places.numel())
    return torch.zeros(size + 1, dtype=kind).index_put([places], as_tensor(1, kind), True)[:size]


@rule(aten.histc.default)
def histogram(x: Tensor, bins: int = 100, minimum: Any = 0, maximum: Any = 0) -> Tensor:
    x = wide(x).reshape(-1) if x.is_floating_point() else x.reshape(-1).float()
    if minimum == maximum:
        minimum, maximum = x.amin(), x.amax()
        margin = (minimum == maximum).to(x.dtype)
        minimum, maximum = minimum - margin, maximum + margin
    scaled, width = (x - minimum) * bins, as_tensor(maximum, x.dtype) - minimum
    # A GPU's quotient may fall just short of a whole number, and so a token's expert into the bin before its own.
    scaled = torch.where((width == width.floor()) & (scaled < 2**20), scaled.floor() + 0.5, scaled)
    return _tally(torch.where((x >= minimum) & (x <= maximum), (scaled / width).clamp(max=bins - 1), -1).long(), bins)


@rule(aten.repeat_interleave.Tensor)
def repeated_places(counts: Tensor, *, output_size: int) -> Tensor:
    """The indices of `repeat_interleave`.

    Counts that do not fit `output_size` give a place out of range, which the read that follows reports.
    """
    fits = (counts.sum() == output_size) & ~(counts < 0).any()
    return torch.where(fits, _tally(counts.cumsum(0), output_size).cumsum(0), counts.shape[0])


@rule(aten.nonzero_static.default)
def nonzero(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """The nth lies after every element that has no more than n up to itself."""
    if is_empty(x):
        return torch.full((size, x.ndim), fill_value)
    places = _tally((x != 0).reshape(-1).cumsum(0), size).cumsum(0)
    rest, coordinates = places, []
    for extent in reversed(x.shape):
        coordinates.append(rest % extent)
        rest = rest // extent
    return torch.where(places[:, None] < x.numel(), torch.stack(coordinates[::-1], 1), fill_value)

"""SmoothQuant: shrink a layer's largest inputs and grow their weights to match, so that both round well.

This is SmoothQuant (Xiao et al., 2022), with the strength chosen for each layer by the error that it leaves.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from anychip.core.records import replace
from anychip.core.sizes import ceil_div
from anychip.quantization.layers import Layer
from anychip.weights.packing import PackedWeight, Packing, nearest

_STRENGTHS = (0.35, 0.5, 0.65, 0.8)
_TRIAL_ROWS = 512
_FLOOR = 1e-2  # of the mean peak. An input that the calibration left quiet must not swamp the others when it is not.


def smoothquant_quantize(layer: Layer, weight: Tensor, batches: Sequence[Tensor], packing: Packing) -> PackedWeight:
    peaks = torch.stack([layer.rows(x).abs().amax(0) for x in batches]).amax(0)
    peaks = peaks.where(peaks > 0, peaks[peaks > 0].median().nan_to_num())  # nothing is known of an idle one
    reach = layer.rows(weight).abs().amax(0)
    peaks, reach = (sizes.clamp(min=max(_FLOOR * float(sizes.mean()), 1e-20)) for sizes in (peaks, reach))
    trial = _trial(layer, batches)
    expected = layer.product(trial, weight)

    def packed(strength: float | None) -> PackedWeight:
        if strength is None:
            return nearest(weight.numpy(), packing)
        multipliers = reach ** (1 - strength) / peaks**strength
        multipliers /= multipliers.max()  # so that nothing overflows in f16
        grown = weight / multipliers.view(-1, *[1] * (weight.ndim - 2))
        return replace(nearest(grown.numpy(), packing), multipliers=multipliers.numpy())

    def error(option: PackedWeight) -> float:
        actual = layer.product(layer.inputs(trial, option), torch.from_numpy(option.values(weight.shape)))
        return float(actual.dist(expected))

    return min(map(packed, (None, *_STRENGTHS)), key=error)


def _trial(layer: Layer, batches: Sequence[Tensor]) -> Tensor:
    if layer.sliding:
        return batches[0][:2]
    each = ceil_div(_TRIAL_ROWS, len(batches))
    return torch.cat([rows[len(rows) // each // 2 :: max(len(rows) // each, 1)] for rows in map(layer.rows, batches)])

"""GPTQ: round a layer's weights so that each error is made up for by those that are still to be rounded.

This is GPTQ (Frantar et al., 2022). The inputs with the most energy go first, and each group's grid is fixed first,
so that the groups stay in their places.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from anychip.weights.packing import PackedWeight, Packing, code_range, grid

_DAMPING = 0.1  # of the mean energy. Much less fits the calibration better, and other inputs worse.
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7)
_BLOCK = 64


def gptq_quantize(weight: Tensor, batches: Sequence[Tensor], packing: Packing) -> PackedWeight:
    inputs = weight.shape[1]
    moments = torch.zeros(inputs, inputs)
    peak = max([1e-30, *(float(rows.abs().max()) for rows in batches if rows.numel())])
    for rows in (each / peak for each in batches):  # so that no square overflows
        moments.addmm_(rows.T, rows)
    moments /= moments.diagonal().mean().clamp(min=1e-30)
    moments.diagonal().add_(_DAMPING)
    scales, zeros = _grids(weight, moments.diagonal(), packing)
    order = moments.diagonal().argsort(descending=True, stable=True)
    spread = _upper_root_of_inverse(moments[order][:, order])
    (minimum, maximum), groups = code_range(packing), (order // packing.group).tolist()
    pending, steps, offsets = weight.T[order], scales.T.contiguous(), zeros.T.contiguous()
    codes = torch.empty(pending.shape, dtype=torch.int8)
    for start in range(0, inputs, _BLOCK):
        end = min(start + _BLOCK, inputs)
        for n in range(start, end):
            step, zero = steps[groups[n]], offsets[groups[n]]
            codes[n] = code = (pending[n] / step).round_().add_(zero).clamp_(minimum, maximum)
            pending[n].addcmul_(zero - code, step).div_(spread[n, n])  # from here on, its error
            pending[n + 1 : end].addr_(spread[n, n + 1 : end], pending[n], alpha=-1)
        pending[end:].addmm_(spread[start:end, end:].T, pending[start:end], alpha=-1)
    return PackedWeight.of(packing, codes[order.argsort()].T.contiguous().numpy(), scales.numpy(), zeros.numpy())


def _upper_root_of_inverse(moments: Tensor) -> Tensor:
    """The upper triangle `U` whose `U.T @ U` is the inverse. Reversing the order saves a second factorisation."""
    root = torch.linalg.cholesky(moments.double().flip(0, 1)).flip(0, 1).float()
    return torch.linalg.solve_triangular(root, torch.eye(len(root)), upper=True).contiguous()  # type: ignore[no-any-return]


def _grids(weight: Tensor, energies: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    """Each group's range that costs least: a narrower one clips the largest weights, and is finer for the rest."""
    group, (minimum, maximum) = min(packing.group, weight.shape[1]), code_range(packing)
    padding = (0, -weight.shape[1] % group)
    groups = functional.pad(weight, padding).unflatten(1, (-1, group))
    importance, (low, high) = functional.pad(energies, padding).view(-1, group), groups.aminmax(dim=2)
    options, costs = [], []
    for shrink in _SHRINKS:
        scales, zeros = map(torch.from_numpy, grid((low * shrink).numpy(), (high * shrink).numpy(), packing))
        step, zero = scales[..., None], zeros[..., None]
        error = (groups / step).round_().clamp_(minimum - zero, maximum - zero).mul_(step).sub_(groups)
        options.append(torch.stack([scales, zeros]))
        costs.append(error.square_().mul_(importance).sum(2))
    scales, zeros = torch.stack(options).take_along_dim(torch.stack(costs).argmin(0)[None, None], 0)[0]
    return scales, zeros

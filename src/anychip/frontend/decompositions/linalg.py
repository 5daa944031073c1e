"""Determinants, inverses and solutions for small matrices, with a step in the graph for each row.

torch-mlir 20261001 has only the determinant, which does not pivot and fails when it runs.
"""

import torch
from torch import Tensor

from anychip.frontend.decompositions.axes import is_static
from anychip.frontend.decompositions.registry import Unsupported, at_export, aten, rule

_MAX_ROWS = 64


def _rows(matrix: Tensor) -> Tensor:
    size = matrix.shape[-1]
    if not is_static(size) or size > _MAX_ROWS:
        raise Unsupported(f"needs a matrix of a static size, up to {_MAX_ROWS} rows. Do this step outside the model.")
    return torch.arange(size)[:, None]


def _eliminate(matrix: Tensor, sides: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan elimination. Gives the solution, and the factors of the determinant along the last axis."""
    rows, factors = _rows(matrix), []
    left = matrix if sides is None else torch.cat([matrix, sides], -1)  # the columns that are yet to be cleared
    for step in range(matrix.shape[-1]):
        chosen = rows == torch.where(rows >= step, left[..., :1].abs(), -1).argmax(-2, keepdim=True)
        best = torch.where(chosen, left, 0).sum(-2, keepdim=True)
        pivot = best[..., :1]
        factors.append(torch.where(chosen.narrow(-2, step, 1), pivot, -pivot))
        left = torch.where(chosen, left.narrow(-2, step, 1), left)
        scaled = best[..., 1:] / torch.where(pivot == 0, 1, pivot)
        left = torch.where(rows == step, scaled, left[..., 1:] - left[..., :1] * scaled)
    return left, torch.cat(factors, -1).squeeze(-2)


@rule(aten.linalg_det.default)
def determinant(matrix: Tensor) -> Tensor:
    return _eliminate(matrix)[1].prod(-1)


@rule(aten.linalg_slogdet.default)
def sign_and_log_determinant(matrix: Tensor) -> tuple[Tensor, Tensor]:
    factors = _eliminate(matrix)[1]
    return factors.sign().prod(-1), factors.abs().log().sum(-1)


def _with_one_batch(matrix: Tensor, sides: Tensor) -> list[Tensor]:
    batch = torch.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
    return [x.expand(*batch, *x.shape[-2:]) for x in (matrix, sides)]


def _solution(matrix: Tensor, sides: Tensor) -> Tensor:
    solution, factors = _eliminate(*_with_one_batch(matrix, sides))
    torch._assert_async((factors != 0).all(), "A matrix is singular")
    return solution


@at_export(aten.linalg_inv.default)
def inverse(matrix: Tensor) -> Tensor:
    rows = _rows(matrix)
    return _solution(matrix, (rows == rows.mT).to(matrix.dtype))


@at_export(aten.linalg_solve.default)
def solve(matrix: Tensor, sides: Tensor, *, left: bool = True) -> Tensor:
    if sides.ndim == 1 or (sides.ndim == matrix.ndim - 1 and sides.shape == matrix.shape[:-1]):
        return _solution(matrix, sides.unsqueeze(-1)).squeeze(-1)
    return _solution(matrix, sides) if left else _solution(matrix.mT, sides.mT).mT


@rule(aten.linalg_solve_triangular.default)
def substitute(matrix: Tensor, sides: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    if not left:
        return substitute(matrix.mT, sides.mT, upper=not upper, unitriangular=unitriangular).mT
    rows, x = _rows(matrix), _with_one_batch(matrix, sides)[1]
    for step in range(matrix.shape[-1])[:: -1 if upper else 1]:
        row, column = x.narrow(-2, step, 1), matrix.narrow(-1, step, 1)
        row = row if unitriangular else row / column.narrow(-2, step, 1)
        x = torch.where(rows < step if upper else rows > step, x - column * row, torch.where(rows == step, row, x))
    return x

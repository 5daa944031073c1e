"""Ops that export breaks up in our way: into forms that the passes match, or with the user's indices in view."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anychip.frontend.decompositions.registry import at_export, aten, core_decompositions, from_pytorch

from_pytorch(aten.as_strided_scatter, aten.addmv, aten.narrow_copy, register=at_export)


@at_export(aten.einsum.default)
def einsum(equation: str, operands: Sequence[Tensor], **options: Any) -> Any:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if arrow and len(operands) == 2:
        left, right = (_labels(term, x.ndim) for term, x in zip(inputs.split(","), operands, strict=True))
        spread = max(sum(label.isdigit() for label in term) for term in (left, right))
        result = _labels(output, len(output) - 3 + spread)
        if (product := _as_matmul(operands[0], left, operands[1], right, result)) is not None:
            return product
    return core_decompositions()[aten.einsum.default](equation, operands, **options)


def _labels(term: str, rank: int) -> list[str]:
    """The labels of an einsum term's axes.

    The axes under an ellipsis are numbered from its end, as broadcasting aligns them.
    """
    before, dots, after = term.partition("...")
    return [*before, *(str(n) for n in range(rank - len(before + after) if dots else 0)[::-1]), *after]


def _as_matmul(x: Tensor, left: list[str], y: Tensor, right: list[str], result: list[str]) -> Tensor | None:
    summed = [label for label in left if label not in result]
    repeats = any(len(set(term)) < len(term) for term in (left, right))
    if repeats or not summed or set(summed) != set(right) - set(result):
        return None
    x_sizes, y_sizes = dict(zip(left, x.shape, strict=True)), dict(zip(right, y.shape, strict=True))
    if any(str(x_sizes[label]) != str(y_sizes[label]) and 1 in (x_sizes[label], y_sizes[label]) for label in summed):
        return None
    batch = [label for label in result if label in left and label in right]
    rows, columns = ([label for label in result if label not in other] for other in (right, left))

    def matrices(z: Tensor, labels: list[str], first: list[str], second: list[str]) -> Tensor:
        z = z.permute([labels.index(label) for label in (*batch, *first, *second)])
        if len(first) == len(second) == 1:
            return z
        split = len(batch) + len(first)
        return z.reshape(*z.shape[: len(batch)], math.prod(z.shape[len(batch) : split]), math.prod(z.shape[split:]))

    product = torch.matmul(matrices(x, left, rows, summed), matrices(y, right, summed, columns))
    if not len(rows) == len(columns) == 1:
        product = product.reshape([*product.shape[:-2], *map(x_sizes.get, rows), *map(y_sizes.get, columns)])  # type: ignore[list-item]
    return product.permute([[*batch, *rows, *columns].index(label) for label in result])


@at_export(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """A gather, and a reduction by bag. Only gradients read the other three results."""
    bags, rows = offsets.shape[0] - include_last_offset, aten.embedding(weight, indices)
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    bag = (torch.arange(indices.shape[0])[:, None] >= offsets[:bags]).sum(1) - 1
    bag = torch.where(indices == padding_idx, bags, bag)  # a spare bag, which is dropped
    index, start = bag[:, None].expand_as(rows), rows.new_zeros(bags + 1, rows.shape[1])
    result = start.scatter_reduce(0, index, rows, ("sum", "mean", "amax")[mode], include_self=False)[:bags]
    return result.to(weight.dtype), bag, bag.new_zeros(bags), bag.new_zeros(bags)


@at_export(aten.embedding_renorm.default)
def limit_rows(weight: Tensor, indices: Tensor, maximum: float, order: float) -> Tensor:
    rows = weight.index_select(0, indices.reshape(-1))
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    return weight.index_put(
        [indices.reshape(-1)], torch.where(norms > maximum, rows * (maximum / (norms + 1e-7)), rows)
    )


@at_export(aten.isin.Tensor_Tensor)
def is_in(x: Tensor, wanted: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """`isin` by comparing all pairs. PyTorch's decomposition chooses its method by the sizes, which may be dynamic."""
    found = (x.unsqueeze(-1) == wanted.flatten()).any(-1)
    return ~found if invert else found

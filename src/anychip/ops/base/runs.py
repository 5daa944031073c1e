"""Runs of tokens, for ops that carry a state along each of several sequences.

| Operand | Holds |
| `states` [slots, ...] | The states. Slot 0 stands for zeros, whatever its memory holds, and is never changed |
| `runs` [runs, 3] | Each run's first token, its count, and the slot that it starts from |
| `saves` [tokens] | The slot that gets the state after each token, or 0 for none |

The runs are in the order of their tokens, and the empty ones come last. A token that is in no run saves nothing, and
its result is zero. A slot is saved to at most once, and by no run but the one that starts from it, if any does.
"""

from collections.abc import Iterator
from typing import NamedTuple

from anychip.ops.base.pytorch import Tensor, torch

RUNS = "i32[_, 3], i32[tokens]"


class Membership(NamedTuple):
    """For each token, its place among the runs."""

    inside: Tensor  # whether it is in a run
    offset: Tensor  # from the first token of that run
    slot: Tensor  # that the run starts from


def membership(runs: Tensor, tokens: int) -> Membership:
    firsts, counts, slots = (column.mT for column in runs.long().chunk(3, 1))
    offsets = torch.arange(tokens, device=runs.device).unsqueeze(1) - firsts
    owns = (offsets >= 0) & (offsets < counts)
    count, offset, slot = (torch.where(owns, x, 0).sum(1, keepdim=False) for x in (counts, offsets, slots))
    return Membership(count > 0, offset, slot)


def first_states(states: Tensor, slots: Tensor) -> Tensor:
    """The states that runs start from."""
    found = states.index_select(0, slots)
    return torch.where(_by_slot(slots > 0, states), found, 0.0)


def saved(into: Tensor, states: Tensor, slots: Tensor, new: Tensor) -> Tensor:
    """`into`, with the `new` states in those slots. Slot 0 stays as it is in `states`."""
    return into.index_put((slots,), torch.where(_by_slot(slots > 0, states), new, states.index_select(0, slots * 0)))


def _by_slot(flags: Tensor, states: Tensor) -> Tensor:
    return flags.reshape(flags.shape[0], *[1] * (states.ndim - 1))


def pieces(first: int, count: int, saves: list[int], longest: int) -> Iterator[slice]:
    """A run's tokens, cut after each save and into pieces of at most `longest`."""
    start = first
    for end in range(first + 1, first + count + 1):
        if saves[end - 1] or end - start == longest or end == first + count:
            yield slice(start, end)
            start = end

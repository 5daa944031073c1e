"""One head's operands, and the rules of the softmax that both ways of computing attention follow."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from anychip.kernels.dsl.buffers import Buffer, Matrix
from anychip.kernels.dsl.elementary import LOG2_E, exp, exp2_of_negative, tanh
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Value, at_least, at_most, fma, where
from anychip.kernels.sites import Attention, fill_marker

# A running maximum starts here rather than at -inf, so that a block of hidden keys never computes inf - inf.
LOWEST = -3.4028234663852886e38


@dataclass(frozen=True)
class Rows:
    """A head's keys or its values, as they are stored."""

    elements: Matrix
    scales: Matrix | None = None  # of fp8 codes. A row of those has a key's scale and a value's.
    half: int = 0  # which of the two is theirs


class Head:
    """The operands of head number `item` among the heads of the whole batch."""

    lead: Index = 0  # keys that come before the first query
    softcap = 0.0
    ends: Value | None = None  # every query sees the keys before this one, even under a causal mask
    sink: Value | None = None  # one more logit
    bias: Buffer | None = None  # by distance
    distances = 0

    def __init__(self, f: Function, site: Attention, item: Value) -> None:
        self.f, self.site, self.keys = f, site, f.size("keys")
        batch, head = item // site.heads, item % site.heads
        kv_head = head // (site.heads // site.kv_heads)

        def matrix(name: str, buffer: Buffer, head: Value) -> Matrix:
            start = f.size(f"{name}_offset") + batch * f.size(f"{name}_batch") + head * f.size(f"{name}_head")
            return Matrix(buffer + start, f.size(f"{name}_row"))

        self.q = matrix("q", f.input("q", site.dtype), head)
        self.k = matrix("k", f.input("k", site.dtype), kv_head)
        self.v = matrix("v", f.input("v", site.dtype), kv_head)
        self.mask = matrix("mask", f.input("mask", site.mask), head) if site.mask else None
        self.out = matrix("out", f.result(site.dtype), head)

    def stored(self) -> Iterator[tuple[Rows, Rows]]:
        """The keys and the values. Where their type is known only at run time, this is a branch for each type."""
        yield Rows(self.k), Rows(self.v)

    def seen_by(self, first: Value, count: Index) -> tuple[Index, Index]:
        """The range of the keys that any of these queries can see."""
        begin = at_least(first + self.lead + 1 - self.site.window, 0) if self.site.window else 0
        return begin, at_most(self.past_ends(first + self.lead + count), self.keys) if self.site.causal else self.keys

    def past_ends(self, key: Value) -> Value:
        """`key`, or the first that a causal mask can hide if that is later."""
        return key if self.ends is None else at_least(key, self.ends)

    def bias_at(self, distances: Value) -> Value:
        assert self.bias
        return self.bias.gather(at_most(at_least(distances, 0), self.distances - 1))

    def scaled(self, product: Value) -> Value:
        """A score, where there is no mask."""
        if self.softcap:
            return tanh(product * (self.site.scale / self.softcap)) * self.softcap
        return product * self.site.scale

    def read_mask(self, query: Index, first: Value, count: Value, target: Buffer) -> None:
        """One query's mask for `count` keys from `first` on, as numbers to add. Writes whole vectors."""
        assert self.mask
        f = self.f
        lanes = f.lanes if self.site.sizes["mask_column"].value == 1 else 1
        for key, tail in f.vectors(count, lanes):
            added = self.mask.row(query).by(lanes).load((first + key) * f.size("mask_column"), tail)
            if self.site.mask == "bool":
                added = where(added.equals(0), -math.inf, f.splat(0, lanes))
            target.store(key, added)

    def masked(self, product: Value, added: Value) -> Value:
        """A score. A bool mask or a fill hides it even if it is NaN."""
        score = fma(product, self.site.scale, added)
        if self.site.mask == "bool" or self.site.fill:
            marker = -math.inf if self.site.mask == "bool" else fill_marker(self.site.fill)
            return where(added.equals(marker), self.site.fill or -math.inf, score)
        return score

    def normaliser(self, total: Value, maximum: Value) -> Value:
        """The factor for a query's result. The total of its weights is zero only if every key was hidden."""
        if self.sink is not None:  # where its weight overflows, the result is rightly zero
            total += exp(self.f.value(self.sink, total.type) - maximum)
        return where(total.equals(0), 0 if self.site.empty_rows == "zero" else math.nan, 1 / total)


def exp_below(score: Value, maximum: Value) -> Value:
    """`exp(score - maximum)`.

    Subtracting first matters: a score near the lowest float would overflow if it were scaled.
    """
    return exp2_of_negative((score - maximum) * LOG2_E)

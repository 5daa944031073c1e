"""One attention head as the shaders see it, whether its keys lie in a tensor or in pages."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from anychip.kernels.dsl.native import ACTIVATIONS, exp
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Index, Value, at_least, at_most, where
from anychip.kernels.sites import Attention, fill_marker
from anychip.kernels.spirv.fp8_pages import Fp8Pages


@dataclass(frozen=True)
class Head:
    """The operands of one attention head."""

    f: Shader
    site: Attention
    buffers: Mapping[str, Memory]
    start: Callable[[str, Value], Value]  # of a row, in the buffer of that name
    queries: Value
    keys: Value
    lead: Index = 0  # keys that come before the first query
    softcap: float = 0.0
    ends: Value | None = None  # every query sees the keys before this one, even under a causal mask
    sink: Value | None = None  # one more logit
    bias: Callable[[Value], Value] | None = None  # for a distance
    part: Value | None = None  # if this is a part of a wider head, how many of its `value_size` columns exist
    cache: Memory | Fp8Pages | None = None  # which has the keys and the values, if `buffers` do not

    def source(self, name: str) -> Memory | Fp8Pages:
        """What the rows of "q", "k" or "v" are read from."""
        return self.cache if self.cache and name != "q" else self.buffers[name]

    @property
    def columns(self) -> Index:
        return self.site.value_size if self.part is None else self.part

    def _past_ends(self, key: Value) -> Value:
        return key if self.ends is None else at_least(key, self.ends)

    def visible_keys(self, top: Value, count: int) -> tuple[Index, Value]:
        """The range of keys that some of `count` queries from `top` on may see."""
        site, first = self.site, top + self.lead
        begin = at_least(first + 1 - site.window, 0) if site.window else 0
        return begin, at_most(self.keys, self._past_ends(first + count)) if site.causal else self.keys

    def _mask_entry(self, query: Value, key: Value) -> Value | None:
        if (mask := self.buffers.get("mask")) is None:
            return None
        row = self.start("mask", at_most(query, self.queries - 1))
        return mask.load(row + at_most(key, self.keys - 1) * self.f.size("mask_column"))

    def score(self, dot: Value, query: Value, key: Value) -> Value:
        site, dot, visible = self.site, dot * self.site.scale, key < self.keys
        dot = ACTIVATIONS["tanh"](dot * (1 / self.softcap)) * self.softcap if self.softcap else dot
        dot = dot + self.bias(query + self.lead - key) if self.bias else dot
        if site.causal:
            visible &= ~(key > query + self.lead) if self.ends is None else key < self._past_ends(query + self.lead + 1)
        visible = visible & (key + site.window > query + self.lead) if site.window else visible
        if (entry := self._mask_entry(query, key)) is not None:
            if site.mask == "bool":
                dot = where(entry.equals(0), site.fill or -math.inf, dot)
            else:
                dot += entry
                dot = where(entry.equals(fill_marker(site.fill)), site.fill, dot) if site.fill else dot
        return where(visible, dot, -math.inf)

    def divisor(self, total: Value, peak: Value) -> Value:
        """The sum of a query's weights, or what gives the site's result if it has none."""
        total = with_sink(total, peak, self.sink)
        return where(total.equals(0.0), 1.0 if self.site.empty_rows == "zero" else math.nan, total)


@dataclass(frozen=True)
class Walk:
    """One way for a workgroup to take a block of a head's queries through its keys."""

    config: str
    threads: int
    subgroup: int
    run: int  # elements that it moves at a time
    queries: int
    keys: int  # in a block
    steps: int  # of a thread's loops, for each block of keys
    attend: Callable[[Head, Value], None]  # gets the first query


def with_sink(total: Value, peak: Value, sink: Value | None) -> Value:
    """A sum of weights, with the sink's. A weight that would overflow leaves as little of the result as this one."""
    return total if sink is None else total + exp(at_most(sink - shift_for(peak), 80))


def shift_for(peak: Value) -> Value:
    """What to subtract from scores that reach `peak`. Until a key is visible, -inf - -inf would be NaN."""
    return where(peak.equals(-math.inf), 0.0, peak)

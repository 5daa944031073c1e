"""The optional operands of paged attention, as its shaders read them."""

from anychip.core.records import replace
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Value, at_least, at_most
from anychip.kernels.sites import PagedAttention
from anychip.kernels.spirv.heads import Head


class PagedOptions:
    """Binds the buffers of those that the site has."""

    def __init__(self, f: Shader, site: PagedAttention) -> None:
        self._site = site
        self._ends = f.buffer("ends", "i32") if site.ends else None
        self._sinks = f.buffer("sinks", site.dtype) if site.sinks else None
        self._bias = f.buffer("bias", site.dtype) if site.distances else None

    def keys(self, token: Value, causal: Value) -> Value:
        """The end of the keys that a token's span sees, where the `causal` ones end there."""
        return at_least(causal, self._ends.index(token)) if self._ends else causal

    def sink(self, number: Value) -> Value | None:
        return self._sinks.load(number) if self._sinks else None

    def applied(self, head: Head, number: Value, token: Value) -> Head:
        """`head`, as query head `number` of the span that has `token`."""
        bias, distances = self._bias, self._site.distances

        def bias_at(distance: Value) -> Value:
            assert bias
            return bias.load(number * distances + at_most(at_least(distance, 0), distances - 1))

        ends = self._ends.index(token) if self._ends else None
        return replace(
            head, softcap=self._site.softcap, ends=ends, sink=self.sink(number), bias=bias_at if bias else None
        )

"""A KV cache in which each of some sequences has pages to itself, for checking and timing steps without a scheduler."""

from collections.abc import Sequence

from anychip.core.dtypes import Array
from anychip.core.paging import PAGE, Encoded, Pages, SequenceChunk, States, first_kept_page
from anychip.core.sizes import ceil_div
from anychip.runtime.stepper import Stepper


class FixedCache:
    """Gives `stepper` a new cache for `count` sequences of up to `length` tokens. Their pages are interleaved.

    `encoded` has the embeddings of each one's input, if the model is an encoder-decoder.
    """

    def __init__(self, stepper: Stepper, count: int, length: int, encoded: Sequence[Array] = ()):
        self._groups, self._count, self._encoded = stepper.layout.groups, count, encoded
        each = {"recurrent": 2, "cross": ceil_div(max(map(len, encoded), default=1), PAGE)}
        self._pages = [count * each.get(group.kind, ceil_div(length, PAGE)) for group in self._groups]
        stepper.allocate(self._pages)

    def chunk(self, sequence: int, tokens: Sequence[int], first: int, wanted: int, keeps: bool = True) -> SequenceChunk:
        """Unless it `keeps` its recurrent state, another chunk may take its place."""
        parts: list[Pages | States | Encoded] = []
        for group, pages in zip(self._groups, self._pages, strict=True):
            own = range(pages - sequence, 0, -self._count)
            if group.kind == "recurrent":
                parts.append(States(own[0] if first else 0, {first + len(tokens) - 1: own[not keeps]}))
            elif group.kind == "cross":
                embeddings = self._encoded[sequence]
                parts.append(Encoded(own, len(embeddings), None if first else embeddings))
            else:
                dropped = first_kept_page(first, group.window)
                parts.append(Pages(own[dropped:], dropped))
        return SequenceChunk(tokens, first, parts, wanted)

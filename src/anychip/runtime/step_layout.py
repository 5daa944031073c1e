"""What a file's generation step takes: its groups of caches, and the inputs that only some models need."""

import math
import sys
from collections.abc import Mapping

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.core import fp8_cache, lora, paging
from anychip.core.dtypes import NUMPY, Array
from anychip.core.paging import EMBEDDINGS, MASKS, Batch, CacheGroup
from anychip.core.sizes import ceil_div
from anychip.errors import ArtifactError


class StepLayout:
    """The inputs and the results of one step. With `fp8`, its keys and values are stored in that type."""

    def __init__(self, artifact: Artifact, step: Entry, fp8: bool = False):
        signature, settings = step.signature, artifact.manifest.generation
        self.names = [spec.name for spec in signature.inputs]
        self.results = {spec.name: position for position, spec in enumerate(signature.outputs)}
        self.caches = [spec for spec in signature.inputs if spec.name.startswith(f"{paging.CACHES}.")]
        self.room = artifact.manifest.lora
        self.pools = {lora.pool_name(n): layer for n, layer in enumerate(self.room.layers if self.room else ())}
        self.arrays = {x.name: x for x in signature.inputs if x.name not in self.pools and x not in self.caches}
        bounds = (symbol.max_size for symbol in signature.symbols if symbol.name == "tokens")
        self.max_tokens = (next(bounds, None) or sys.maxsize) * 3 // 4  # which leaves room for padding
        self._extras = [name for name in self.arrays if name not in paging.INPUTS]
        every = tuple(range(len(self.caches)))
        self.groups = (settings.groups if settings else ()) or (CacheGroup("full", every),)
        odd = [name for name in self._extras if name != EMBEDDINGS and not paging.shape_of(name)]
        wanted = (paging.LOGITS, paging.CHOICES, *(spec.name for spec in self.caches))
        odd += [name for name in wanted if name not in self.results]
        odd += [paging.CACHES] * (sorted(n for group in self.groups for n in group.caches) != list(every))
        if odd:
            raise ArtifactError(f"The generation step of {artifact} differs in {odd[0]}, so it needs a newer anychip.")
        self.cache_form = fp8_cache.IN_FP8 if fp8 else fp8_cache.IN_FLOATS  # the size of the input `fp8`
        self._page_shapes = [list(map(int, spec.shape[1:])) for spec in self.caches]
        self.page_bytes = [  # of each layer, by group
            [self._page_bytes(n, fp8 and group.kind != "recurrent") for n in group.caches] for group in self.groups
        ]

    def _page_bytes(self, cache: int, fp8: bool) -> int:
        shape = self._page_shapes[cache]
        return fp8_cache.page_bytes(shape) if fp8 else math.prod(shape) * NUMPY[self.caches[cache].dtype].itemsize

    @property
    def takes_penalties(self) -> bool:
        """Whether its sampling has min-p, and penalises a token that the host has not seen. Format 1's does not."""
        return "penalties" in self.arrays

    @property
    def takes_masks(self) -> bool:
        """Whether its sampling obeys a mask of the allowed tokens. Format 1's does not."""
        return MASKS in self.arrays

    @property
    def bytes_per_token(self) -> int:
        pairs = zip(self.groups, self.page_bytes, strict=True)
        return sum(sum(sizes) for group, sizes in pairs if group.kind in ("full", "sliding")) // paging.PAGE

    def axis(self, name: str) -> str:
        """The name of an array's first size."""
        return (paging.shape_of(name) or (EMBEDDINGS,))[0]

    def cache_shapes(self, pages: list[int]) -> dict[str, list[int]]:
        """With so many pages in each group. Page 0 is for padding, so there is one more."""
        counts: dict[int, int] = {}
        for group, count, sizes in zip(self.groups, pages, self.page_bytes, strict=True):
            pairs = zip(group.caches, sizes, strict=True)
            needed = max((ceil_div((count + 1) * size, self._page_bytes(n, False)) for n, size in pairs), default=0)
            counts |= dict.fromkeys(group.caches, needed)  # a group's caches share that size
        return {spec.name: [counts[n], *self._page_shapes[n]] for n, spec in enumerate(self.caches)}

    def sizes(self, batch: Batch) -> dict[str, int]:
        """The first sizes, by name. A step for images has a row of embeddings that no token reads."""
        given = batch.extras.get(EMBEDDINGS)
        embeddings = int("sources" in self.arrays) if given is None else len(given)
        counts = {"tokens": len(batch.tokens), "spans": len(batch.spans), "rows": len(batch.rows)}
        tiles = len(batch.extras.get(lora.TILES, [0]))
        return counts | {EMBEDDINGS: embeddings, paging.FP8: self.cache_form, lora.TILES: tiles, MASKS: 1}

    def shape(self, name: str, sizes: Mapping[str, int]) -> list[int]:
        return [sizes[self.axis(name)], *map(int, self.arrays[name].shape[1:])]

    def given(self, batch: Batch) -> dict[str, Array]:
        """Those of a batch's arrays that the step takes, in its types."""
        arrays = {name: array for name, array in batch.arrays().items() if name in self.arrays}
        if EMBEDDINGS in arrays:
            arrays[EMBEDDINGS] = arrays[EMBEDDINGS].astype(NUMPY[self.arrays[EMBEDDINGS].dtype], copy=False)
        if not self.takes_penalties:
            arrays["edits"] = paging.unmarked(batch.edits)
        return arrays

    def complete(self, batch: Batch) -> dict[str, Array]:
        """The same, with zeros for those that it lacks."""
        arrays, sizes = self.given(batch), self.sizes(batch)
        missing = (name for name in self._extras if name not in arrays)
        return arrays | {name: np.zeros(self.shape(name, sizes), NUMPY[self.arrays[name].dtype]) for name in missing}

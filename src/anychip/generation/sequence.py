"""The scheduler's state of one sequence."""

import functools
import hashlib
import sys
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from anychip.core.dtypes import Array


@dataclass(eq=False)
class Embedded:
    """An input that an encoder or a vision tower turns into embeddings, when those are first needed."""

    digest: bytes  # of all that they depend on
    compute: Callable[[], Array]
    start: int = 0  # of an image's tokens
    count: int = 0
    bidirectional: bool = False  # whether an image's tokens see its later ones
    is_text: Array | None = None  # as for `ImageRows`

    @functools.cached_property
    def embeddings(self) -> Array:
        return self.compute()

    @property
    def end(self) -> int:
        return self.start + self.count


@dataclass(eq=False)
class Sequence:
    """One sequence. It is paused while its `length` is its `limit`."""

    tokens: list[int]  # the prompt, and then those that have come back from the device
    limit: int  # on their number
    salt: str = ""  # it shares pages only with sequences of the same salt
    encoder: Embedded | None = None
    images: tuple[Embedded, ...] = ()
    rope_offsets: Array | None = None  # [tokens, 3]. The last row holds for all later tokens too.
    adapter: int = 0  # as for `SequenceChunk`
    prompt: int = 0  # how many of its tokens were given
    length: int = 0  # with those that planned steps will choose
    num_computed_tokens: int = 0  # tokens that planned steps put into its pages
    drafts: list[int] = field(default_factory=list)  # guesses at the tokens after `tokens`, for a step to verify
    num_certain_tokens: int = sys.maxsize  # what is computed for later ones may yet be taken back
    unscored: range = range(0)  # positions in the prompt whose next token's logprob no step has been planned for
    row: int = 0  # of its latest choice, in that step
    held: list[Any] = field(default_factory=list)  # by each group of the cache, while it is running
    num_cached_tokens: int | None = None  # tokens of the prompt that were found in the cache
    awaits_siblings: bool = False  # it is a beam, and paused until all have their logits
    digests: list[bytes] = field(default_factory=list)

    @property
    def expected_length(self) -> int | None:
        """Its length when it ends, if that is known."""
        return None

    def digest(self, pages: int, size: int) -> bytes:
        """What stands for all that the first `pages` pages depend on. No two prefixes share it, even by design."""
        digests = self.digests
        if not digests:
            owner = ascii((self.salt, self.adapter)).encode()
            digests.append(digest_of(owner, self.encoder.digest if self.encoder else b""))
        while len(digests) <= pages:
            start, end = (len(digests) - 1) * size, len(digests) * size
            images = [b"%d %b" % (x.start, x.digest) for x in self.images if x.start < end and start < x.end]
            digests.append(digest_of(digests[-1], array("i", self.tokens[start:end]).tobytes(), *images))
        return digests[pages]


def digest_of(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join([b"%d %b" % (len(part), part) for part in parts])).digest()

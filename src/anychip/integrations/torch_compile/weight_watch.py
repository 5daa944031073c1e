"""Notice that a weight on the CPU has changed since it was loaded.

PyTorch does not count writes through `.data`, NumPy or DLPack, nor any in inference mode. Only the bytes can tell.
"""

from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from anychip.support.threads import map_in_threads

_PIECE = 1 << 22  # bytes that are hashed at once
_WORTH_A_THREAD = 1 << 23  # bytes


class WeightWatch:
    """A checksum of every byte of some weights. Make it before they are read, so that no write is missed."""

    def __init__(self, weights: Sequence[Tensor], threads: int | None):
        self._threads = threads
        self._look_at(weights)
        self._before = self._checksums()

    def changed(self, weights: Sequence[Tensor]) -> list[int]:
        """The positions of those whose values are no longer the first ones."""
        if list(map(_place, weights)) != self._places:
            self._look_at(weights)
        return [n for n, (now, before) in enumerate(zip(self._checksums(), self._before, strict=True)) if now != before]

    def _look_at(self, weights: Sequence[Tensor]) -> None:
        self._places = list(map(_place, weights))
        memories = list(map(_memory, weights))
        self._pieces = [
            (n, memory[start : start + _PIECE])
            for n, memory in enumerate(memories)
            for start in range(0, len(memory), _PIECE)
        ]
        self._size = sum(map(len, memories))

    def _checksums(self) -> list[list[object]]:
        threads = min(self._threads or torch.get_num_threads(), self._size // _WORTH_A_THREAD)
        digests = map_in_threads(xxhash.xxh3_128_digest, [piece for _, piece in self._pieces], threads)
        found: list[list[object]] = [[strides] for _, strides in self._places]
        for (n, _), digest in zip(self._pieces, digests, strict=True):
            found[n].append(digest)
        return found


def _place(weight: Tensor) -> tuple[int, tuple[int, ...]]:
    return weight.data_ptr(), weight.stride()


def _memory(weight: Tensor) -> memoryview:
    """A weight's bytes, from its first element to its last."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    return weight.detach().as_strided([span if weight.numel() else 0], [1]).view(torch.uint8).numpy().data

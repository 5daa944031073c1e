"""Notice that a weight has changed since it was loaded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_SAMPLES = 16


class Watch:
    """PyTorch counts the writes to a tensor, but not those through `.data`, so some elements are compared too."""

    def __init__(self, weights: Sequence[Tensor]):
        self._marks = list(map(_mark, weights))
        self._samples = [_sample(weight.detach()) for weight in weights]
        self._before = self._read()

    def changed(self, weights: Sequence[Tensor]) -> list[int]:
        now = self._read()
        return [n for n, x in enumerate(weights) if _mark(x) != self._marks[n] or now[n] != self._before[n]]

    def _read(self) -> list[bytes]:
        if not self._samples or not isinstance(self._samples[0], Tensor):
            return [sample.tobytes() for sample in self._samples]
        parts = torch.cat([sample.reshape(-1) for sample in self._samples]).cpu()  # one wait for the GPU
        return [part.numpy().tobytes() for part in parts.split([sample.numel() for sample in self._samples])]


def _mark(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def _sample(weight: Tensor) -> Any:
    """A view of the bytes of elements that are spread over `weight`."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    flat = weight.as_strided([span if weight.numel() else 0], [1]).view(torch.uint8).view(-1, weight.element_size())
    spread = flat[:: len(flat) // _SAMPLES | 1]
    return spread.numpy() if weight.is_cpu else spread

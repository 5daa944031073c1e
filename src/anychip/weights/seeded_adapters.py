"""Seeded LoRA adapters, for checking code. A file stores the answers for them, so their values must never change."""

import math
from collections.abc import Sequence

import numpy as np

from anychip.core.dtypes import NUMPY, Array
from anychip.core.lora import Adapter, AdapterRoom, Term
from anychip.weights import seeded

_BY_PROMPT = (2, 0, 1)
_SHARE = 0.25  # of a module's result that its term should be
_ROWS = 64  # of a weight, which stand for all


def gain_for(weight: Array, inputs: int) -> float:
    """The size of a term, over that of its input, that changes this weight's product plainly."""
    size = math.sqrt(np.square(weight[:: max(len(weight) // _ROWS, 1)].astype(np.float64)).mean() * inputs)
    return _SHARE * (float(f"{size:.2g}") if 0 < size < math.inf else 1)


def adapters(room: AdapterRoom, gains: Sequence[float]) -> list[Adapter]:
    """One of a small rank, and one of the greatest. There is a gain for each of the room's modules."""
    by_module = dict(zip(room.modules, gains, strict=True))
    return [_adapter(room, by_module, n, rank) for n, rank in enumerate((min(3, room.max_rank), room.max_rank))]


def number_for(prompt: int) -> int:
    """The adapter of that prompt of a reference call."""
    return _BY_PROMPT[prompt % len(_BY_PROMPT)]


def _adapter(room: AdapterRoom, gains: dict[str, float], number: int, rank: int) -> Adapter:
    def matrix(name: str, shape: tuple[int, int], gain: float, dtype: str) -> Array:
        scale = np.float32(gain / math.sqrt(shape[1]))
        return (seeded.operand(f"{name} {number}", "f32", shape) * scale).astype(NUMPY[dtype])

    return {
        name: Term(
            matrix(f"{name} a", (rank, layer.inputs), 1, layer.dtype),
            matrix(f"{name} b", (part.outputs, rank), gains[name], layer.dtype),
        )
        for layer in room.layers
        for part in layer.parts
        for name in part.modules[:1]
    }

"""Seeded LoRA adapters, for checking code. A file stores the answers for them, so their values must never change."""

from anychip.core.dtypes import NUMPY, Array
from anychip.core.lora import Adapter, AdapterRoom, Term
from anychip.weights import seeded

_BY_PROMPT = (2, 0, 1)


def adapters(room: AdapterRoom) -> list[Adapter]:
    """One of a small rank and one of the greatest. Each adds about a quarter of its input's size to every module."""
    return [_adapter(room, number, rank) for number, rank in enumerate((min(3, room.max_rank), room.max_rank))]


def number_for(prompt: int) -> int:
    """The adapter of that prompt of a reference call."""
    return _BY_PROMPT[prompt % len(_BY_PROMPT)]


def _adapter(room: AdapterRoom, number: int, rank: int) -> Adapter:
    def matrix(name: str, rows: int, columns: int, gain: float, dtype: str) -> Array:
        scale = gain / 2 ** (columns.bit_length() // 2)
        return (seeded.operand(f"{name} {number}", "f32", (rows, columns)) * scale).astype(NUMPY[dtype])

    return {
        name: Term(
            matrix(f"{name} a", rank, x.inputs, 1, x.dtype), matrix(f"{name} b", part.outputs, rank, 0.25, x.dtype)
        )
        for x in room.layers
        for part in x.parts
        for name in part.modules[:1]
    }

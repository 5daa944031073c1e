"""Texts as the inputs of an encoder's packed method, which takes several in a row and so needs next to no padding."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from anychip.core.dtypes import Array
from anychip.core.program import Signature
from anychip.preprocessing.batches import size_range
from anychip.preprocessing.tokenizer import TextSettings, Tokens

METHOD = "packed_texts"
POSITIONS = "position_ids"  # of each token in its own text, from 0
FIRSTS = "first_tokens"  # for a classifier: where each text starts, in all the rows laid end to end
_STEP, _WIDTHS = 8, 9  # so many widths are tried, in steps that keep the shapes of calls few
_FULL = 0.97  # a share of real tokens that ends that search


@dataclass(frozen=True)
class PackedCall:
    """The inputs of one call, and its texts in order: each one's number, its row, and its places in that."""

    arrays: dict[str, Array]
    texts: list[tuple[int, int, slice]]


class Packer:
    """The packing of texts for one file."""

    def __init__(self, settings: TextSettings, signature: Signature, call_tokens: int):
        self._settings, self._names = settings, {spec.name for spec in signature.inputs}
        self._rows, self._width = (size_range(signature, "input_ids", axis) for axis in (0, 1))
        self._call_tokens = call_tokens

    def takes(self, tokens: Tokens) -> bool:
        return len(tokens) <= self._width[1] and self._settings.unnumbered_id not in tokens.ids

    def calls(self, texts: Sequence[Tokens], numbers: Sequence[int]) -> Iterator[PackedCall]:
        """The calls for the texts of those numbers."""
        left = sorted(numbers, key=lambda number: len(texts[number]))
        while left:
            width, rows = self._layout([len(texts[number]) for number in left])
            yield self._call(texts, width, [[left[n] for n in row] for row in rows])
            taken = {n for row in rows for n in row}
            left = [number for n, number in enumerate(left) if n not in taken]

    def _layout(self, lengths: list[int]) -> tuple[int, list[list[int]]]:
        """The width that wastes least, and its rows. Narrow rows come first, since attention costs less in them."""
        least, options = max(-(-lengths[-1] // _STEP) * _STEP, self._width[0]), []
        for width in dict.fromkeys(min(least + n * _STEP, self._width[1]) for n in range(_WIDTHS)):
            rows = _filled(lengths, width, min(max(self._call_tokens // width, 1), self._rows[1]))
            share = sum(lengths[n] for row in rows for n in row) / (len(rows) * width)
            options.append((share, width, rows))
            if share >= _FULL:
                break
        return max(options, key=lambda option: option[0])[1:]

    def _call(self, texts: Sequence[Tokens], width: int, rows: list[list[int]]) -> PackedCall:
        """Each spare place is a text of one token, which no other sees."""
        shape = max(len(rows), self._rows[0]), width
        ids, types, positions = (np.zeros(shape, np.int64) for _ in range(3))
        counting, placed = np.arange(width), []
        for row, numbers in enumerate(rows):
            end = 0
            for number in numbers:
                tokens = texts[number]
                places = slice(end, end := end + len(tokens))
                ids[row, places], positions[row, places] = tokens.ids, counting[: len(tokens)]
                if self._settings.token_types:
                    types[row, places] = tokens.type_ids
                placed.append((number, row, places))
        firsts = [row * width + places.start for _, row, places in placed]
        arrays = {"input_ids": ids, "token_type_ids": types, POSITIONS: positions}
        arrays[FIRSTS] = np.array(firsts + [0] * (-len(firsts) % _STEP), np.int64)
        return PackedCall({name: array for name, array in arrays.items() if name in self._names}, placed)


def as_packed(call: Sequence[Array], plain: Signature, packed: Signature) -> list[Array]:
    """A call of `forward` as the packed method's inputs, with one text in each row."""
    width = size_range(packed, "input_ids", 1)[1]
    arrays = {spec.name: array[:, :width].astype(np.int64) for spec, array in zip(plain.inputs, call, strict=True)}
    mask = arrays["attention_mask"]
    arrays |= {POSITIONS: (mask.cumsum(1) - 1) * mask, FIRSTS: np.arange(len(mask)) * mask.shape[1] + mask.argmax(1)}
    return [arrays[spec.name] for spec in packed.inputs]


def _filled(lengths: list[int], width: int, max_rows: int) -> list[list[int]]:
    """Rows of indices into the sorted `lengths`. Each takes the longest text that still fits, until none does."""
    lengths, indices, rows = list(lengths), list(range(len(lengths))), list[list[int]]()
    while lengths and len(rows) < max_rows:
        rows.append([])
        room = width
        while fitting := bisect_right(lengths, room):
            room -= lengths.pop(fitting - 1)
            rows[-1].append(indices.pop(fitting - 1))
    return rows

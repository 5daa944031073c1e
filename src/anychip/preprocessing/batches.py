"""Texts as the input arrays of one compiled model."""

from collections.abc import Iterator, Sequence

import numpy as np

from anychip.core import sizes
from anychip.core.dtypes import Array
from anychip.core.program import Signature
from anychip.errors import InputError
from anychip.preprocessing.tokenizer import TextSettings, Tokens

_UNLIMITED = 1 << 30
_CALL_TOKENS, _CALL_VALUES = 8192, 1 << 25  # the second limits an output, such as logits for a whole vocabulary
_WASTE = 256  # tokens of padding, which cost about as much as one more call


def size_range(signature: Signature, name: str, axis: int) -> tuple[int, int]:
    """The least and the greatest size of one axis of an input."""
    size = next(spec.shape for spec in signature.inputs if spec.name == name)[axis]
    minimum = {symbol.name: symbol.min_size for symbol in signature.symbols}
    maximum = {symbol.name: symbol.max_size or _UNLIMITED for symbol in signature.symbols}
    return max(sizes.evaluate(size, minimum), 1), sizes.evaluate(size, maximum)


class Batcher:
    """The batching and padding of texts, for a model that takes `input_ids`."""

    def __init__(self, settings: TextSettings, signature: Signature):
        self._settings = settings
        self._names = {spec.name for spec in signature.inputs}
        self._min_rows, self._max_rows = size_range(signature, "input_ids", 0)
        self.shortest, longest = size_range(signature, "input_ids", -1)
        widths = [spec.shape[-1] for spec in signature.outputs if spec.shape and isinstance(spec.shape[-1], int)]
        self.call_tokens = min(_CALL_TOKENS, _CALL_VALUES // max([1, *widths]))
        self.max_length = min(longest, settings.max_length or _UNLIMITED)  # that the model takes
        self.cut = min(self.max_length, settings.max_seq_length or _UNLIMITED)  # where the folder's texts are cut

    def truncated(self, tokens: Tokens, only: int | None = None) -> Tokens:
        if not tokens:
            raise InputError("The text has no tokens.")
        return tokens.truncated(self.cut, self._settings.truncation_side, only)

    def groups(self, texts: Sequence[Tokens]) -> Iterator[list[int]]:
        """The texts that share each call, by their numbers. They are of like length."""
        settings, order = self._settings, sorted(range(len(texts)), key=lambda n: -len(texts[n]))
        masked = settings.mask_padding and "attention_mask" in self._names
        pads = masked and settings.pad_id is not None and not settings.padding_matters
        while order:
            length = max(len(texts[order[0]]), self.shortest)
            group = order[: min(max(self.call_tokens // length, 1), self._max_rows)]
            if pads:  # the rest go apart once that spares them enough padding
                spared = ((length - max(len(texts[n]), self.shortest)) * (len(group) - k) for k, n in enumerate(group))
                group = group[: next((k for k, count in enumerate(spared) if count > _WASTE), None)]
            else:
                group = [n for n in group if len(texts[n]) == len(texts[order[0]])]
            yield group
            order = order[len(group) :]

    def arrays(self, texts: Sequence[Tokens]) -> tuple[dict[str, Array], list[slice]]:
        """The inputs of one call, and where each text's tokens are in its row. Rows that are to spare repeat one."""
        length = max(self.shortest, *map(len, texts))
        if "attention_mask" not in self._names and (fewest := min(map(len, texts))) < length:
            raise InputError(f"The file takes {length} tokens and no attention_mask, but the text has {fewest}.")
        rows, places = zip(*(tokens.padded(length, self._settings) for tokens in texts), strict=True)
        rows += rows[:1] * (self._min_rows - len(rows))
        return {name: np.array([row[name] for row in rows]) for name in rows[0] if name in self._names}, list(places)

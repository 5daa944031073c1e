"""The bytes of each token, as a grammar reads them. A structured answer's text is made of the same bytes."""

import codecs
import re
from collections.abc import Sequence

from anychip.errors import InputError
from anychip.generation.detokenizer import IncrementalDetokenizer, Vocabulary

_MARKUP = re.compile(r"<\S+>")
_SLICE = 4096  # tokens that are decoded at a time, so that other threads get their turns


class Spellings:
    """The spellings of a model's `size` tokens, whatever the kind of its tokenizer. An unused id has none."""

    def __init__(self, vocabulary: Vocabulary, size: int):
        if vocabulary.tokenizer is None:
            raise InputError("This model has no tokenizer, so it cannot give structured output.")
        backend, self.hidden = vocabulary.tokenizer.backend, vocabulary.tokenizer.special_tokens.keys()
        added = {n: token.content for n, token in backend.get_added_tokens_decoder().items() if n < size}
        # As in llguidance, an added token such as <think> matches only where a grammar names it.
        named = {n: name for n, name in added.items() if n in self.hidden or _MARKUP.fullmatch(name)}
        self.special = list(named)

        # A decoder may treat a text's ends apart, so each token is read between two others.
        plain = (n for n in range(size) if n not in added and (backend.id_to_token(n) or "").isalnum())
        side = next((n for n in plain if backend.decode([n]).isalnum()), 0)
        before = backend.decode([side], skip_special_tokens=False)
        after = backend.decode([side, side], skip_special_tokens=False).removeprefix(before)
        self.tokens: list[bytes] = []
        for first in range(0, size, _SLICE):
            tokens = range(first, min(first + _SLICE, size))
            texts = backend.decode_batch([(side, n, side) for n in tokens], skip_special_tokens=False)
            for n, text in zip(tokens, texts, strict=True):
                own = named.get(n) or text.removeprefix(before).removesuffix(after)
                spelling = vocabulary.spelling(n) if "\ufffd" in own else own.encode()
                self.tokens.append(b"" if b"\xff" in spelling else spelling)  # which llguidance keeps for itself
        self.spaced = [n for n, spelling in enumerate(self.tokens) if spelling.startswith(b" ")]
        word = next((n for n in self.spaced if n not in added and self.tokens[n][1:].isalpha()), None)
        # SentencePiece's texts start with a space that is not shown.
        self.drops_first_space = word is not None and not backend.decode([word]).startswith(" ")


class SpelledDetokenizer(IncrementalDetokenizer):
    """The text of a structured answer. Neither its prompt nor the tokenizer's tidying of spaces may change that."""

    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str], spellings: Spellings, drops_space: bool):
        super().__init__(vocabulary, (), stops)
        self._spellings, self._cleans_up, self._dropped = spellings, False, b" " * drops_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def _characters(self, last: bool) -> str:
        new, self._new, spellings = self._new, (), self._spellings
        if data := b"".join([spellings.tokens[token] for token in new if token not in spellings.hidden]):
            data, self._dropped = data.removeprefix(self._dropped), b""
        return self._decoder.decode(data, last)

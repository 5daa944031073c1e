"""Between text and tokens."""

import functools
import re
from collections.abc import Sequence
from itertools import takewhile

from anychip.artifact import Artifact
from anychip.artifact.artifact import TOKENIZER
from anychip.artifact.tokenizer import check_text, read_tokenizer
from anychip.errors import InputError

_BROKEN = "\ufffd"  # what a decoder gives for part of a character
_MOST_CONTEXT = 8  # tokens


class Vocabulary:
    """A file without a tokenizer takes and gives token ids alone."""

    def __init__(self, artifact: Artifact):
        self._artifact, self.tokenizer = artifact, None
        if TOKENIZER in artifact.sections:
            self.tokenizer = read_tokenizer(artifact)

    def encode(self, text: str, special: bool = True) -> list[int]:
        """`special` adds what the model expects around a text, such as its start token."""
        if self.tokenizer is None:
            raise InputError(f"{self._artifact} has no tokenizer. Give token ids, or compile a folder that has one.")
        check_text(text)
        return list(self.tokenizer.encode_batch_fast([text], add_special_tokens=special)[0].ids)  # without the GIL

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens) if self.tokenizer else ""

    def longest_token(self) -> int:
        """In characters, at most."""
        return max(map(len, self.tokenizer.get_vocab())) if self.tokenizer else 0

    def spelling(self, token: int) -> bytes:
        """One token as it reads inside a text. It may be part of a character."""
        if self.tokenizer is None or (name := self.tokenizer.id_to_token(token)) is None:
            return b""
        alone, twice = (self.tokenizer.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if _BROKEN not in alone:
            return str(twice.removeprefix(alone)).encode()
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return bytes(map(_bytes_by_letter().__getitem__, name)) if {*name} <= {*_bytes_by_letter()} else alone.encode()


@functools.cache
def _bytes_by_letter() -> dict[str, int]:
    """A byte-level vocabulary writes a printable byte as itself, and the others as the letters from U+0100 on."""
    others = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    return {chr(256 + others.index(byte) if byte in others else byte): byte for byte in range(256)}


class TextStream:
    """Text is held back while it ends in part of a character, or of a stop string."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], stops: Sequence[str]):
        self._decode, self._stops = vocabulary.decode, stops
        self._context, self._new, self._held = self._ending(list(prompt[-_MOST_CONTEXT:]), 1), list[int](), ""
        self.stopped = False

    def add(self, token: int | None, last: bool) -> str:
        """The text that can now be shown."""
        self._new += [] if token is None else [token]
        text = self._held + self._characters(last)
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = (n for n in range(len(text)) for stop in self._stops if stop.startswith(text[n:]))
        shown = len(text) if last else next(starts, len(text))
        self._held = text[shown:]
        return text[:shown]

    def _characters(self, last: bool) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._new)
        if after.endswith(_BROKEN) and not last:
            return ""
        text = after[sum(takewhile(bool, map(str.__eq__, before, after))) :]
        self._context, self._new = self._ending(self._context + self._new, len(self._new)), []
        return text

    def _ending(self, tokens: list[int], fallback: int) -> list[int]:
        """Enough of them to read the next token after: it may start with a space, or go on with their bytes."""
        for count in range(1, min(len(tokens), _MOST_CONTEXT) + 1):
            if (text := self._decode(tokens[-count:])) and _BROKEN not in text:
                return tokens[-count:]
        return tokens[-fallback:]

"""Tokenization of prompts, and incremental detokenization with stop strings."""

import functools
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from anychip.artifact import Artifact
from anychip.artifact.artifact import TOKENIZER
from anychip.artifact.tokenizer import read_tokenizer
from anychip.checkpoints.folder_settings import require_tokenizer
from anychip.errors import InputError
from anychip.preprocessing.spacing import cleaned_up

_BROKEN = "\ufffd"  # what a decoder gives for part of a character
_MAX_CONTEXT = 8  # tokens
_CACHED = 1 << 17  # texts of a token or two
# An end that may become something that `cleaned_up` takes a space out of.
_UNDECIDED = re.compile(r"( [ 'nvr]*)?\Z")


class Vocabulary:
    """A file's tokenizer, as generation uses it. A file without a tokenizer takes and gives token ids alone."""

    def __init__(self, artifact: Artifact):
        require_tokenizer(artifact)
        self.settings = artifact.manifest.metadata.text
        self.tokenizer = read_tokenizer(artifact) if TOKENIZER in artifact.sections else None

    def encode(self, text: str, special: bool = True) -> list[int]:
        """A text's token ids. `special` adds what the model expects around a text, such as its start token."""
        self.settings.require("texts")
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer. Give token ids, or compile a folder that has one.")
        return self.tokenizer.encode(text, special)

    def exceeds(self, text: str, maximum: int) -> bool:
        """Whether a text is surely longer than `maximum` tokens. That costs little, however long it is."""
        return self.tokenizer is not None and self.tokenizer.exceeds(text, maximum)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, without the special ones."""
        return self.tokenizer.backend.decode(tokens) if self.tokenizer else ""

    @functools.cached_property
    def decode_cached(self) -> Callable[[tuple[int, ...]], str]:
        return functools.lru_cache(_CACHED)(self.decode)

    def id_of(self, token: str) -> int | None:
        return self.tokenizer.backend.token_to_id(token) if self.tokenizer else None

    def max_token_chars(self) -> int:
        """An upper bound on a token's length, in characters."""
        return max(map(len, self.tokenizer.backend.get_vocab())) if self.tokenizer else 0

    def spelling(self, token: int) -> bytes:
        """One token as it reads inside a text. It may be part of a character."""
        if self.tokenizer is None or (name := self.tokenizer.backend.id_to_token(token)) is None:
            return b""
        alone, twice = (self.tokenizer.backend.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        if _BROKEN not in alone:
            return str(twice.removeprefix(alone)).encode()
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return bytes(map(_bytes_by_letter().__getitem__, name)) if {*name} <= {*_bytes_by_letter()} else alone.encode()


@functools.cache
def _bytes_by_letter() -> dict[str, int]:
    """The byte that each letter of a byte-level BPE stands for.

    A byte-level vocabulary writes a printable byte as itself, and the others as the letters from U+0100 on.
    """
    others = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    return {chr(256 + others.index(byte) if byte in others else byte): byte for byte in range(256)}


class IncrementalDetokenizer:
    """The text of one request, decoded token by token.

    Text is held back while it ends in part of a character, or of a stop string.

    Special tokens are not shown, but a stop string may have them in it.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], stops: Sequence[str]):
        self._decode, self._stops = vocabulary.decode_cached, stops
        self._special: Mapping[Any, str] = vocabulary.tokenizer.special_tokens if vocabulary.tokenizer else {}
        self._context, self._new, self._held = self._ending(tuple(prompt[-_MAX_CONTEXT:]), 1), tuple[int, ...](), ""
        self._tail, self._shown = "", list[bool]()  # the end with its special tokens, and which of it is text
        self._cleans_up, self._undecided = vocabulary.settings.clean_up_spaces, ""
        self.stopped, self._has_text = False, vocabulary.tokenizer is not None
        # If it is set, it gets each token's number of characters, and its spelling if it is a special token.
        self.trace: deque[tuple[int, str]] | None = None

    def add(self, token: int | None, last: bool) -> str:
        """The text that can now be shown."""
        if not self._has_text:
            return ""
        self._new += () if token is None else (token,)
        special = self._special.get(token, "")
        new = self._characters(final := last or special in self._stops)
        if self._cleans_up:
            new = self._cleaned_up(self._undecided + new, final)
        if self.trace is not None:
            self.trace.append((len(new), special))
        if not self._stops:
            return new
        text, tail = self._held + new, self._tail + new + special
        shown = self._shown + [True] * len(new) + [False] * len(special)
        ends = self._found(text) + [len(text) - sum(shown[place:]) for place in self._found(tail)]
        if ends:
            self.stopped = True
            return text[: min(ends)]
        start = self._begun(tail)
        self._tail, self._shown = tail[start:], shown[start:]
        end = len(text) if last else min(self._begun(text), len(text) - sum(self._shown))
        self._held = text[end:]
        return text[:end]

    def _cleaned_up(self, text: str, last: bool) -> str:
        end = len(text) if last else next(_UNDECIDED.finditer(text)).start()
        text, self._undecided = text[:end], text[end:]
        return cleaned_up(text)

    def _found(self, text: str) -> list[int]:
        return [place for stop in self._stops if (place := text.find(stop)) >= 0]

    def _begun(self, text: str) -> int:
        """Where the text ends in the start of a stop string, or else its length."""
        return next((n for n in range(len(text)) for stop in self._stops if stop.startswith(text[n:])), len(text))

    def _characters(self, last: bool) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._new)
        if after.endswith(_BROKEN) and not last:
            return ""
        same = len(before) if after.startswith(before) else sum(takewhile(bool, map(str.__eq__, before, after)))
        self._context, self._new = self._ending(self._context + self._new, len(self._new)), ()
        return after[same:]

    def _ending(self, tokens: tuple[int, ...], fallback: int) -> tuple[int, ...]:
        """The context for decoding the next token, which may start with a space or continue their bytes."""
        for count in range(1, min(len(tokens), _MAX_CONTEXT) + 1):
            if (text := self._decode(tokens[-count:])) and _BROKEN not in text:
                return tokens[-count:]
        return tokens[-fallback:]

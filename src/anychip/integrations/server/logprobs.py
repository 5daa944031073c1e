"""Log-probabilities in the shapes of OpenAI's two APIs, and in vLLM's for a prompt. Each is made as it is sent."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any

from anychip.generation import Logprob
from anychip.generation.detokenizer import Vocabulary

_MIN_LOGPROB = -9999.0  # JSON has no infinity


class LogprobWriter:
    """The writer for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary):
        self._spelling = cache(vocabulary.spelling)
        self._special = vocabulary.tokenizer.special_tokens if vocabulary.tokenizer else {}

    def of_chat(self, logprobs: list[Logprob]) -> dict[str, Any]:
        return {"content": map(self._nested, logprobs), "refusal": None}

    def of_completion(
        self, tokens: Sequence[int], logprobs: Sequence[Logprob | None], offsets: Iterator[int], count: int
    ) -> dict[str, Any]:
        """With up to `count` of the likeliest at each place. A prompt's first token has no logprob."""

        def top(chosen: Logprob) -> dict[str, float]:
            return {self._name(token): value for token, value in _with_likeliest(chosen, count).items()}

        return {
            "tokens": map(self._name, tokens),
            "token_logprobs": (each and max(each.logprob, _MIN_LOGPROB) for each in logprobs),
            "top_logprobs": (each and top(each) for each in logprobs),
            "text_offset": offsets,
        }

    def of_prompt(self, logprobs: Sequence[Logprob | None], count: int) -> Iterator[dict[str, Any] | None]:
        """A token's rank is known only if it is among the likeliest."""

        def by_id(chosen: Logprob) -> dict[str, Any]:
            ranks = {token: rank for rank, token in enumerate(chosen.top, 1)}
            return {
                str(token): {"logprob": value, "rank": ranks.get(token), "decoded_token": self._name(token)}
                for token, value in ({chosen.token_id: 0.0} | _with_likeliest(chosen, count)).items()
            }

        return (by_id(each) if each else None for each in logprobs)

    def characters(self, token: int) -> int:
        """How many characters begin in a generated token."""
        return 0 if token in self._special else _characters(self._spelling(token))

    def offsets_in(self, text: str, tokens: Sequence[int]) -> Iterator[int]:
        """Where each token of a prompt starts in its text, which may lack a special token, or a first space."""
        data, place, offset = text.encode(), 0, 0
        for token in tokens:
            yield offset
            spelling = self._spelling(token)
            if not data.startswith(spelling, place):
                spelling = b"" if token in self._special else spelling.removeprefix(b" ")
            offset += _characters(data[place : (place := place + len(spelling))])

    def _name(self, token: int) -> str:
        spelling = self._spelling(token)
        try:
            return spelling.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _nested(self, chosen: Logprob) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {
                "token": self._name(token),
                "logprob": max(logprob, _MIN_LOGPROB),
                "bytes": [*self._spelling(token)],
            }

        return entry(chosen.token_id, chosen.logprob) | {"top_logprobs": [entry(*each) for each in chosen.top.items()]}


def _with_likeliest(chosen: Logprob, count: int) -> dict[int, float]:
    values = {**dict(islice(chosen.top.items(), count)), chosen.token_id: chosen.logprob}
    return {token: max(value, _MIN_LOGPROB) for token, value in values.items()}


def _characters(data: bytes) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in data)

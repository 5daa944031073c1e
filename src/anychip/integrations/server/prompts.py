"""The tokens of a request's prompts. What is plainly too long is refused before it is tokenized."""

from typing import Any

from anychip.core.records import replace
from anychip.generation import LLM
from anychip.generation.chat.turns import Turn
from anychip.integrations.server.generation_requests import ChatCompletionRequest, CompletionRequest
from anychip.integrations.server.http_errors import HttpError, too_long

_Body = CompletionRequest | ChatCompletionRequest


class PromptEncoder:
    """The encoder of one model's prompts."""

    def __init__(self, llm: LLM):
        self._llm, self._max_length = llm, llm.max_encoder_len or llm.max_model_len
        self._max_token_chars = llm.vocabulary.max_token_chars()

    def turn(self, body: ChatCompletionRequest, max_tokens: int | None) -> Turn:
        llm = self._llm
        if len(body.messages) > self._max_length:
            raise too_long(f"{len(body.messages)} messages", self._max_length, "messages")
        turn, special = body.turn(llm), body.add_special_tokens
        if not turn.images:
            special = llm.adds_special_tokens(turn.text) if special is None else special
            return replace(turn, prompt=self._tokens(body, turn.text, special, max_tokens, "messages"))
        if body.truncate_prompt_tokens is not None:
            raise HttpError(400, "A chat with images cannot be truncated.", None, "truncate_prompt_tokens")
        prompt = llm.encode_turn(turn, special)
        self._check_length(len(prompt.tokens), max_tokens, "messages")
        return replace(turn, prompt=prompt)

    def tokens(self, body: CompletionRequest, given: str | list[int], max_tokens: int | None) -> list[int]:
        return self._tokens(body, given, body.add_special_tokens is not False, max_tokens, "prompt")

    def _tokens(
        self, body: _Body, given: str | list[int], special: bool, max_tokens: int | None, param: str
    ) -> list[int]:
        vocabulary, maximum = self._llm.vocabulary, self._max_length
        if body.truncate_prompt_tokens is not None:
            tokens = self._truncated(body, given, special, max_tokens)
        elif not isinstance(given, str):
            tokens = given
        elif len(given) > maximum * self._max_token_chars > 0 or vocabulary.exceeds(given, maximum):
            raise too_long(f"more in its {param}, of {len(given)} characters", maximum, param)
        else:
            tokens = vocabulary.encode(given, special)
        self._check_length(len(tokens), max_tokens, param)
        return tokens

    def _truncated(self, body: _Body, given: str | list[int], special: bool, max_tokens: int | None) -> list[int]:
        """-1 keeps what leaves room for the answer. The tokens that the tokenizer adds around a text are kept."""
        count, side, vocabulary = body.truncate_prompt_tokens or 0, body.truncation_side or "left", self._llm.vocabulary
        if count == -1:
            count = max(self._max_length - (0 if self._llm.max_encoder_len else _answer(max_tokens)), 1)

        def kept(items: Any, size: int) -> Any:
            return items[-size:] if side == "left" else items[:size]

        if not isinstance(given, str):
            return list(kept(given, count))
        text = kept(given, 2 * (min(count, self._max_length) + 1) * max(self._max_token_chars, 1))
        if special and vocabulary.tokenizer:
            return vocabulary.tokenizer.tokens(text).truncated(count, side).ids
        return list(kept(vocabulary.encode(text, special), count))

    def _check_length(self, count: int, max_tokens: int | None, param: str) -> None:
        llm, answer = self._llm, _answer(max_tokens)
        if not llm.max_encoder_len and count + answer > self._max_length:
            raise too_long(f"{count} in its {param} and {answer} for the answer", self._max_length, param)
        if count > self._max_length:
            raise too_long(f"{count} in its {param}", self._max_length, param)
        if answer >= llm.max_model_len:  # an encoder-decoder's answer has only the start token before it
            raise too_long(f"a start token and {answer} for the answer", llm.max_model_len, "max_tokens")


def _answer(max_tokens: int | None) -> int:
    """The room that an answer needs."""
    return 1 if max_tokens is None else max(max_tokens, 0)

"""Completions as OpenAI's objects."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from anychip.generation import Completion, Logprob
from anychip.integrations.server.generation_requests import ChatCompletionRequest, GenerationRequest

_MIN_LOGPROB = -9999.0  # JSON has no infinity


class ResponseBuilder:
    """The response to one request.

    Each of its choices is given whole, or piece by piece. Logprobs are made as they are sent.
    """

    def __init__(self, body: GenerationRequest, model: str, spelling: Callable[[int], bytes], echoes: Sequence[str]):
        """Each choice's text starts with its echo."""
        self._spelling, self._chat, self._streaming = (
            spelling,
            isinstance(body, ChatCompletionRequest),
            bool(body.stream),
        )
        self._copies, self._with_ids = body.n or 1, body.return_token_ids
        self._echoes, self._offsets = list(echoes), [len(echo) for echo in echoes]
        kind = ("chat.completion" + ".chunk" * self._streaming) if self._chat else "text_completion"
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
        self.usage = {"prompt_tokens": 0, "completion_tokens": 0, "cached_tokens": 0}

    def wrapped(self, choices: Iterable[dict[str, Any]], with_usage: bool) -> dict[str, Any]:
        prompt, made, cached = self.usage.values()
        usage = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        return {**self._head, "choices": choices, "usage": usage | details if with_usage else None}

    def openings(self) -> list[dict[str, Any]]:
        """The choices that a stream starts with."""
        delta = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **delta} for index in range(len(self._echoes))] if self._chat else []

    def choice(self, index: int, piece: Completion) -> dict[str, Any]:
        self.usage["completion_tokens"] += len(piece.token_ids)
        if piece.finish_reason and index % self._copies == 0:
            self.usage["prompt_tokens"] += piece.prompt_tokens
            self.usage["cached_tokens"] += piece.cached_tokens
        text, self._echoes[index] = self._echoes[index] + piece.text, ""
        made: dict[str, Any] = {"index": index}
        if not self._chat:
            made |= {"text": text, "logprobs": self._listed(index, piece.logprobs) if piece.logprobs else None}
        else:
            made |= (
                {"delta": {"content": text}}
                if self._streaming
                else {"message": {"role": "assistant", "content": text, "refusal": None}}
            )
            made["logprobs"] = (
                {"content": map(self._nested, piece.logprobs), "refusal": None} if piece.logprobs else None
            )
        made |= {"token_ids": piece.token_ids} if self._with_ids else {}
        return made | {"finish_reason": piece.finish_reason}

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

    def _listed(self, index: int, logprobs: list[Logprob]) -> dict[str, Any]:
        def offsets() -> Iterator[int]:
            for each in logprobs:
                yield self._offsets[index]
                self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in self._spelling(each.token_id))

        tops = ({**each.top, each.token_id: each.logprob} for each in logprobs)
        return {
            "tokens": (self._name(each.token_id) for each in logprobs),
            "token_logprobs": (max(each.logprob, _MIN_LOGPROB) for each in logprobs),
            "top_logprobs": (
                {self._name(token): max(value, _MIN_LOGPROB) for token, value in top.items()} for top in tops
            ),
            "text_offset": offsets(),
        }

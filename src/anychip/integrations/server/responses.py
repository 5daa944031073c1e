"""Completions as OpenAI's objects."""

import json
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from anychip.generation import Completion
from anychip.generation.outputs import ToolCall
from anychip.integrations.server.generation_requests import ChatCompletionRequest, CompletionRequest
from anychip.integrations.server.logprobs import LogprobWriter


class Echo(NamedTuple):
    """What a choice repeats of its prompt."""

    text: str = ""
    tokens: Sequence[int] = ()


class ResponseBuilder:
    """The response to one request. Each of its choices is given whole, or piece by piece."""

    def __init__(
        self,
        body: CompletionRequest | ChatCompletionRequest,
        model: str,
        logprobs: LogprobWriter,
        echoes: Sequence[Echo],
    ):
        """There is an echo for each choice. Nothing here keeps `body`, which may be large."""
        self._logprobs, self._chat, self._streaming = logprobs, isinstance(body, ChatCompletionRequest), body.stream
        self._copies, self._with_ids = body.n or 1, body.return_token_ids
        self._top, self._prompt_top = body.logprobs, body.prompt_logprobs
        self._with_reasoning = not isinstance(body, ChatCompletionRequest) or body.include_reasoning is not False
        self._echoes, self._offsets, self._calls = list(echoes), [len(echo.text) for echo in echoes], [0] * len(echoes)
        kind = ("chat.completion" + ".chunk" * bool(self._streaming)) if self._chat else "text_completion"
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}
        self._once: dict[str, Any] = {}  # for the next object alone
        self.usage = {"prompt_tokens": 0, "completion_tokens": 0, "cached_tokens": 0}

    def wrapped(self, choices: Iterable[dict[str, Any]], with_usage: bool) -> dict[str, Any]:
        prompt, made, cached = self.usage.values()
        usage = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        details, once, self._once = {"prompt_tokens_details": {"cached_tokens": cached}}, self._once, {}
        return {**self._head, "choices": choices, "usage": usage | details if with_usage else None, **once}

    def openings(self) -> list[dict[str, Any]]:
        """The choices that a stream starts with."""
        delta = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **delta} for index in range(len(self._echoes))] if self._chat else []

    def choice(self, index: int, piece: Completion) -> dict[str, Any]:
        self.usage["completion_tokens"] += len(piece.token_ids)
        if piece.finish_reason and index % self._copies == 0:
            self.usage["prompt_tokens"] += piece.prompt_tokens
            self.usage["cached_tokens"] += piece.cached_tokens
        echo, self._echoes[index] = self._echoes[index], Echo()
        made: dict[str, Any] = {"index": index}
        if self._chat:
            made["delta" if self._streaming else "message"] = self._message(index, echo.text + piece.text, piece)
            made["logprobs"] = self._logprobs.of_chat(piece.logprobs) if piece.logprobs else None
        else:
            made |= {"text": echo.text + piece.text, "logprobs": self._listed(index, echo, piece)}
        if piece.prompt_logprobs is not None and self._prompt_top is not None and not (self._chat and index):
            scores = self._logprobs.of_prompt(piece.prompt_logprobs, self._prompt_top)
            (self._once if self._chat else made)["prompt_logprobs"] = scores
        made |= {"token_ids": piece.token_ids} if self._with_ids else {}
        return made | {"finish_reason": piece.finish_reason}

    def _message(self, index: int, text: str, piece: Completion) -> dict[str, Any]:
        message: dict[str, Any] = {"content": text}
        if not self._streaming:
            message = {"role": "assistant", "content": None if piece.tool_calls and not text else text, "refusal": None}
        if piece.reasoning_content and self._with_reasoning:  # clients know it by one name or the other
            message |= {"reasoning": piece.reasoning_content, "reasoning_content": piece.reasoning_content}
        if piece.tool_calls:
            numbered = enumerate(piece.tool_calls, self._calls[index])
            message["tool_calls"] = [_call(call) | ({"index": n} if self._streaming else {}) for n, call in numbered]
            self._calls[index] += len(piece.tool_calls)
        return message

    def _listed(self, index: int, echo: Echo, piece: Completion) -> dict[str, Any] | None:
        def offsets() -> Iterator[int]:
            for token in made:
                yield self._offsets[index]
                self._offsets[index] += self._logprobs.characters(token)

        made = [each.token_id for each in piece.logprobs or ()]
        if self._top is None or not (made or echo.tokens):
            return None
        logprobs = [*(piece.prompt_logprobs or () if echo.tokens else ()), *(piece.logprobs or ())]
        places = chain(self._logprobs.offsets_in(*echo), offsets())
        return self._logprobs.of_completion([*echo.tokens, *made], logprobs, places, self._top)


def _call(call: ToolCall) -> dict[str, Any]:
    function = call["function"]
    return {**call, "function": {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}}

"""Answer one request to generate, for as long as its client is there."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool
from starlette.types import Message, Receive, Scope, Send

from anychip.generation import LLM, Completion
from anychip.serving.answers import Answer
from anychip.serving.bodies import Chatting, Completing, listed
from anychip.serving.metrics import Metrics
from anychip.serving.refusals import Queue, Refusal, too_long

_EVENTS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class _Post:
    """Pieces on their way from the engine's thread. Those that arrive while the client is slow are taken together."""

    def __init__(self, streaming: bool, metrics: Metrics):
        self._loop, self._arrived, self._streaming = asyncio.get_running_loop(), asyncio.Event(), streaming
        self._pieces: deque[tuple[int, Completion | Exception]] = deque()
        self._metrics, self._start, self._heard = metrics, time.monotonic(), False

    def put(self, index: int, news: Completion | Exception) -> None:
        self._pieces.append((index, news))
        if not self._heard:
            self._heard = True
            self._metrics.first_token.observe(time.monotonic() - self._start)
        if self._streaming or isinstance(news, Exception) or news.finish_reason:
            self._loop.call_soon_threadsafe(self._arrived.set)

    async def pieces(self, choices: int) -> AsyncIterator[tuple[int, Completion]]:
        """Unless it is streaming, one for each choice."""
        kept: dict[int, list[Completion]] = {}
        while choices:
            await self._arrived.wait()
            self._arrived.clear()
            while self._pieces:
                index, news = self._pieces.popleft()
                if isinstance(news, Exception):
                    raise news
                kept.setdefault(index, []).append(news)
            for index in [index for index, its in kept.items() if self._streaming or its[-1].finish_reason]:
                piece = Completion.joined(kept.pop(index))
                choices -= piece.finish_reason is not None
                yield index, piece


class Completer:
    def __init__(self, llm: LLM, name: str, queue: Queue, metrics: Metrics):
        self._llm, self._name, self._queue, self._metrics = llm, name, queue, metrics
        self._most_characters = llm.max_model_len * llm.vocabulary.longest_token()

    async def answer(self, body: Completing | Chatting, scope: Scope, receive: Receive, send: Send) -> None:
        given: list[Any] = [body.messages] if isinstance(body, Chatting) else listed(body.prompt, "prompt")
        copies, options, post = body.n or 1, body.options(), _Post(bool(body.stream), self._metrics)
        with self._queue.holding(len(given) * copies):
            prompts = await run_in_threadpool(
                lambda: [self._tokens(body, each, options["max_tokens"]) for each in given]
            )
            jobs = [
                (prompts[index // copies], _for_copy(options, index % copies), partial(post.put, index))
                for index in range(len(prompts) * copies)
            ]
            submitting = asyncio.get_running_loop().run_in_executor(None, self._llm.submit, jobs)
            answer = None
            try:
                await asyncio.shield(submitting)
                echoes = [self._echo(body, each) for each in given]
                answer = Answer(
                    body, self._name, self._llm.vocabulary, [text for text in echoes for _ in range(copies)]
                )
                pieces = post.pieces(len(jobs))
                if body.stream:
                    await _stream(answer, pieces, bool(body.stream_options and body.stream_options.include_usage), send)
                else:
                    choices = {index: answer.choice(index, piece) async for index, piece in pieces}
                    whole = answer.wrapped([choices[index] for index in sorted(choices)], True)
                    await JSONResponse(whole)(scope, receive, send)
            finally:
                submitting.add_done_callback(lambda done: done.exception() or done.result()())  # which cancels
                if answer:
                    self._metrics.count(**answer.usage)

    def _echo(self, body: Completing | Chatting, prompt: Any) -> str:
        if not isinstance(body, Completing) or not body.echo:
            return ""
        return prompt if isinstance(prompt, str) else self._llm.vocabulary.decode(prompt)

    def _tokens(self, body: Completing | Chatting, given: Any, most: int | None) -> list[int]:
        llm, chat = self._llm, isinstance(body, Chatting)
        param = "messages" if chat else "prompt"
        prompt = llm.chat_text(given, body.chat_template_kwargs) if isinstance(body, Chatting) else given
        if isinstance(prompt, str) and len(prompt) > self._most_characters > 0:  # not worth tokenizing
            raise too_long(f"{len(prompt)} characters", llm.max_model_len, param)
        special = not chat if body.add_special_tokens is None else body.add_special_tokens
        tokens: list[int] = llm.vocabulary.encode(prompt, special) if isinstance(prompt, str) else prompt
        if len(tokens) + (most or 1) > llm.max_model_len:
            raise too_long(f"{len(tokens)} in its {param} and {most or 1} for the answer", llm.max_model_len, param)
        return tokens


def _for_copy(options: dict[str, Any], number: int) -> dict[str, Any]:
    return options if options["seed"] is None or not number else options | {"seed": (options["seed"] + number) % 2**64}


def event(data: Any, more: bool = True) -> Message:
    text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
    return {"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": more}


async def _stream(answer: Answer, pieces: AsyncIterator[tuple[int, Completion]], usage: bool, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
    try:
        for opening in answer.openings():
            await send(event(answer.wrapped([opening], False)))
        async for index, piece in pieces:
            await send(event(answer.wrapped([answer.choice(index, piece)], False)))
        if usage:
            await send(event(answer.wrapped([], True)))
    except Exception as error:  # the status has been sent
        await send(event(Refusal.of(error).body))
    await send(event("[DONE]", more=False))

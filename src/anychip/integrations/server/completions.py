"""Answer one request to generate, for as long as its client is there."""

import asyncio
import hashlib
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from starlette.types import Send

from anychip.generation import LLM, Completion
from anychip.generation.chat.turns import Turn
from anychip.integrations.server.admission import Quota
from anychip.integrations.server.generation_requests import ChatCompletionRequest, CompletionRequest
from anychip.integrations.server.http_errors import HttpError
from anychip.integrations.server.logprobs import LogprobWriter
from anychip.integrations.server.metrics import Metrics
from anychip.integrations.server.prompts import PromptEncoder
from anychip.integrations.server.protocol import listed
from anychip.integrations.server.responses import Echo, ResponseBuilder
from anychip.integrations.server.streaming import EVENT_HEADERS, event, send_json
from anychip.integrations.server.threads import in_thread

Reply = Callable[[Send], Awaitable[None]]
_Pieces = AsyncIterator[tuple[int, Completion]]
_BATCH = 64  # pieces that one request handles before the others have a turn
_MAX_LISTED_IDS = 1 << 18  # over all of a request's sequences, since each has a copy, and every step reads the biases


class _Mailbox:
    """Pieces on their way from the engine's thread. Those that arrive while the client is slow are taken together."""

    def __init__(self, streaming: bool, metrics: Metrics):
        self._loop, self._arrived, self._streaming = asyncio.get_running_loop(), asyncio.Event(), streaming
        self._pieces: deque[tuple[int, Completion | Exception]] = deque()
        self._unfinished = defaultdict[int, list[Completion]](list)
        self._metrics, self._start, self._heard = metrics, time.monotonic(), False

    def put(self, index: int, news: Completion | Exception) -> None:
        if not self._heard:
            self._heard = True
            self._metrics.first_token.observe(time.monotonic() - self._start)
        if not self._streaming and isinstance(news, Completion):
            self._unfinished[index].append(news)
            if not news.finish_reason:
                return
            news = Completion.joined(self._unfinished.pop(index))
        self._pieces.append((index, news))
        self._loop.call_soon_threadsafe(self._arrived.set)

    async def pieces(self, choices: int) -> _Pieces:
        """Unless it is streaming, one for each choice."""
        while choices:
            await self._arrived.wait()
            self._arrived.clear()
            taken = defaultdict[int, list[Completion]](list)
            for _ in range(min(len(self._pieces), _BATCH)):
                index, news = self._pieces.popleft()
                if isinstance(news, Exception):
                    raise news
                taken[index].append(news)
            for index, its in taken.items():
                choices -= its[-1].finish_reason is not None
                yield index, Completion.joined(its) if self._streaming else its[0]
            if self._pieces:
                self._loop.call_soon(self._arrived.set)


class CompletionHandler:
    """The handler of completion and chat requests."""

    def __init__(self, llm: LLM, name: str, queue: Quota, metrics: Metrics):
        self._llm, self._name, self._queue, self._metrics = llm, name, queue, metrics
        self._prompts, self._logprobs = PromptEncoder(llm), LogprobWriter(llm.vocabulary)
        llm.prepare_structured_output()

    async def start(self, body: CompletionRequest | ChatCompletionRequest, tenant: int, until: ExitStack) -> Reply:
        """The request has one place in the queue already. The reply keeps no reference to `body`."""
        given: list[Any] = [body.messages] if isinstance(body, ChatCompletionRequest) else listed(body.prompt, "prompt")
        count = len(given) * (body.n or 1)
        if (sequences := count * max(body.num_beams or 1, 1)) > self._queue.size:
            raise HttpError(
                400, f"The request has {sequences} sequences, and this server takes {self._queue.size} at a time."
            )
        for param in ("logit_bias", "stop_token_ids"):
            if len(getattr(body, param) or ()) > (limit := _MAX_LISTED_IDS // count):
                raise HttpError(400, f"For {count} sequences, {param} may have up to {limit} token ids.", None, param)
        self._queue.take(sequences - 1, until)
        post = _Mailbox(bool(body.stream), self._metrics)
        echoes = await in_thread(self._submit, body, given, tenant, post, until)
        name = self._adapter(body) or self._name
        answer = ResponseBuilder(body, name, self._logprobs, [echo for echo in echoes for _ in range(body.n or 1)])
        until.callback(lambda: self._metrics.count(**answer.usage))
        if not body.stream:
            return partial(_whole, answer, post.pieces(count))
        usage = bool(body.stream_options and body.stream_options.include_usage)
        return partial(_stream, answer, post.pieces(count), usage)

    def _adapter(self, body: CompletionRequest | ChatCompletionRequest) -> str | None:
        return body.model if body.model in self._llm.lora_modules else None

    def _submit(
        self,
        body: CompletionRequest | ChatCompletionRequest,
        given: list[Any],
        tenant: int,
        post: _Mailbox,
        until: ExitStack,
    ) -> list[Echo]:
        """Submit the prompts to the engine. Returns each prompt's echo."""
        salt = hashlib.sha256(f"{tenant} {body.cache_salt or ''}".encode()).hexdigest()
        copies, options = body.n or 1, body.options()
        options |= {"cache_salt": salt, "lora": self._adapter(body)}
        if self._llm.max_encoder_len and options["prompt_logprobs"] is not None:
            raise HttpError(400, "This model's prompt goes to its encoder, so it has no logprobs.", None, "prompt")
        if isinstance(body, ChatCompletionRequest):
            prompts: list[Any] = [self._prompts.turn(body, options["max_tokens"])]
        else:
            prompts = [self._prompts.tokens(body, each, options["max_tokens"]) for each in given]
        jobs = [
            (prompts[index // copies], _for_copy(options, index % copies), partial(post.put, index))
            for index in range(len(prompts) * copies)
        ]
        cancel = self._llm.submit(jobs)
        until.callback(cancel)
        return [self._echo(body, each, prompt) for each, prompt in zip(given, prompts, strict=True)]

    def _echo(self, body: CompletionRequest | ChatCompletionRequest, given: Any, prompt: Any) -> Echo:
        """A chat repeats only the message that it continues."""
        if not body.echo:
            return Echo()
        if isinstance(prompt, Turn):
            return Echo(prompt.begun if prompt.continued == "content" else "")
        is_whole = isinstance(given, str) and body.truncate_prompt_tokens is None
        return Echo(given if is_whole else self._llm.vocabulary.decode(prompt), prompt)


def _for_copy(options: dict[str, Any], number: int) -> dict[str, Any]:
    return options if options["seed"] is None or not number else options | {"seed": (options["seed"] + number) % 2**64}


async def _whole(answer: ResponseBuilder, pieces: _Pieces, send: Send) -> None:
    choices = {index: answer.choice(index, piece) async for index, piece in pieces}
    await send_json(answer.wrapped(map(choices.pop, sorted(choices)), True), send)


async def _stream(answer: ResponseBuilder, pieces: _Pieces, usage: bool, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
    for opening in answer.openings():
        await send(event(answer.wrapped([opening], False)))
    try:
        async for index, piece in pieces:
            await send(event(answer.wrapped([answer.choice(index, piece)], False)))
        if usage:
            await send(event(answer.wrapped([], True)))
    except Exception as error:  # the status has been sent
        await send(event(HttpError.of(error).body))
    await send(event("[DONE]", more=False))

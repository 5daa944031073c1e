"""Speech to text, with the requests and the answers of OpenAI's API and of vLLM's."""

import asyncio
import json
import math
import time
import uuid
import zlib
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any, BinaryIO, Literal, Self

from pydantic import Field, ValidationError
from starlette.types import Send

from anychip.artifact import Artifact
from anychip.artifact.artifact import TOKENIZER
from anychip.errors import AnychipError
from anychip.generation import LLM
from anychip.generation.sampling_params import MAX_BEAMS
from anychip.integrations.server.completions import Reply
from anychip.integrations.server.http_errors import HttpError
from anychip.integrations.server.protocol import RequestBody
from anychip.integrations.server.streaming import EVENT_HEADERS, event, send_json
from anychip.integrations.server.threads import in_thread
from anychip.pipelines import subtitles
from anychip.pipelines.ctc import CtcOptions, CtcTranscriber
from anychip.pipelines.transcripts import Span, Transcript
from anychip.pipelines.whisper import WhisperOptions, WhisperTranscriber
from anychip.preprocessing import recordings
from anychip.runtime.model import Model

SPEECH_ROUTES = {"/v1/audio/transcriptions": None, "/v1/audio/translations": "translate"}  # with Whisper's task
_LONG = 600  # seconds. An hour takes half a gigabyte once it is decoded, so few longer ones have their turn at once
_SAMPLING = {"top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty", "length_penalty"}
_FOR_WHISPER = ("prompt", "temperature", "use_beam_search", "max_completion_tokens", *sorted(_SAMPLING))


class TranscriptionRequest(RequestBody):
    """The fields of the form, beside its file."""

    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field(default_factory=list)
    chunking_strategy: Literal["auto"] | None = None
    stream: bool = False
    stream_include_usage: bool = False  # the last event always has it
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    seed: int | None = None
    use_beam_search: bool | None = None
    n: Annotated[int, Field(ge=1, le=MAX_BEAMS)] = 1  # beams
    max_completion_tokens: int | None = None  # of each window
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1
    length_penalty: float = 1

    @classmethod
    def of_form(cls, fields: Mapping[str, Any]) -> Self:
        """A form's values are all texts, and an empty one is left out. Unknown ones are read as JSON if they can be."""
        values = {name: value for name, value in fields.items() if value != ""}
        for name in values.keys() - cls.model_fields.keys():
            with suppress(TypeError, ValueError, RecursionError):
                values[name] = json.loads(
                    values[name] if values[name] not in ("True", "False") else values[name].lower()
                )
        if isinstance(kind := values.get("timestamp_granularities"), str):
            values["timestamp_granularities"] = [kind]
        try:
            return cls.model_validate(values, strict=False)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        raise HttpError(400, f"{first['loc'][0]!s:.60}: {first['msg']}.", None, str(first["loc"][0])[:60])

    @property
    def is_timed(self) -> bool:
        return self.response_format not in ("json", "text")

    def changed(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        return self.model_dump(exclude_defaults=True)


class TranscriptionHandler:
    """The handler of one speech model. Whisper is given as an `LLM`, and a CTC model as a `Model`."""

    max_model_len = None

    @staticmethod
    def suits(artifact: Artifact) -> bool:
        hears = artifact.manifest.metadata.audio is not None and TOKENIZER in artifact.sections
        return CtcTranscriber.suits(artifact) or (hears and WhisperTranscriber.suits(artifact))

    def __init__(self, model: LLM | Model):
        recordings.require_decoder()
        if find_spec("python_multipart") is None:
            raise AnychipError("Uploads need python-multipart. In anychip's folder, run: pip install '.[serve]'")
        self._transcriber = WhisperTranscriber(model) if isinstance(model, LLM) else CtcTranscriber(model)
        self._adapters = model.lora_modules if isinstance(model, LLM) else ()
        self._short_turns, self._long_turns = asyncio.Semaphore(16), asyncio.Semaphore(2)

    async def start(
        self, body: TranscriptionRequest, file: BinaryIO, task: str | None, tenant: int, *, name: str,
        max_seconds: float, until: ExitStack,
    ) -> Reply:  # fmt: skip
        """Refuse what can be refused, and wait for a turn to decode the file."""
        if body.stream and body.is_timed:
            raise HttpError(400, "A stream's response_format is json or text.", None, "response_format")
        if body.timestamp_granularities and body.response_format != "verbose_json":
            raise HttpError(400, "timestamp_granularities needs verbose_json.", None, "timestamp_granularities")
        options = self._options(body, task, tenant)
        try:
            is_long = await in_thread(recordings.duration, file, max_seconds) > _LONG
            await (turns := self._long_turns if is_long else self._short_turns).acquire()
            until.callback(turns.release)
            file.seek(0)
            samples = await in_thread(recordings.read_audio, file, self._transcriber.rate, max_seconds)
        except recordings.TooLongError as error:
            raise HttpError(413, str(error), "request_too_large", "file") from error
        pieces, seconds = (
            _stepped(self._transcriber.transcribe(samples, options)),
            len(samples) / self._transcriber.rate,
        )
        if body.stream:
            return partial(_send_events, pieces, await anext(pieces, None), name, seconds)
        whole = Transcript.joined([piece async for piece in pieces])
        if body.response_format == "json":
            return partial(send_json, {"text": whole.text.strip(), "usage": _usage(seconds)})
        if body.response_format == "verbose_json":
            return partial(send_json, self._verbose(whole, body, task, seconds))
        if body.response_format == "text":
            return partial(_send_text, f"{whole.text.strip()}\n", "text/plain")
        write, kind = (subtitles.srt, "text/plain") if body.response_format == "srt" else (subtitles.vtt, "text/vtt")
        return partial(_send_text, write(whole.segments), kind)

    def _options(self, body: TranscriptionRequest, task: str | None, tenant: int) -> Any:
        changed = body.changed()
        if isinstance(self._transcriber, CtcTranscriber):  # which has one language, and draws nothing
            if name := "translation" if task else next((name for name in _FOR_WHISPER if changed.get(name)), None):
                raise HttpError(400, f"This is a CTC model, so it has no {name}.", "unsupported_parameter", name)
            return CtcOptions()
        if "word" in body.timestamp_granularities:
            raise HttpError(
                400, "Whisper times segments, not words.", "unsupported_parameter", "timestamp_granularities"
            )
        if body.n > 1 and not body.use_beam_search:
            raise HttpError(400, "n is the number of beams, and needs use_beam_search.", None, "n")
        sampling = {name: changed[name] for name in _SAMPLING & changed.keys()}
        sampling |= {"max_tokens": body.max_completion_tokens, "cache_salt": f"tenant {tenant}"}
        sampling |= {"lora": body.model} if body.model in self._adapters else {}
        beams = body.n if body.n > 1 or body.use_beam_search is False else None
        language = None if body.language == "en" and not self._transcriber.is_multilingual else body.language
        return WhisperOptions(body.is_timed, language, task, body.prompt, beams, body.temperature, body.seed, sampling)

    def _verbose(self, whole: Transcript, body: TranscriptionRequest, task: str | None, seconds: float) -> Any:
        answer = {"task": task or "transcribe", "language": whole.language or body.language or "", "duration": seconds}
        answer |= {"text": whole.text.strip(), "usage": _usage(seconds)}
        if "segment" in (body.timestamp_granularities or ["segment"]):
            answer["segments"] = map(partial(_segment, body.temperature), range(len(whole.segments)), whole.segments)
        if "word" in body.timestamp_granularities:
            answer["words"] = ({"word": each.text, "start": each.start, "end": each.end} for each in whole.words)
        return answer


async def _stepped(pieces: Iterator[Transcript]) -> AsyncIterator[Transcript]:
    """One window at a time, so that the work stops once its client has gone."""
    while (piece := await in_thread(next, pieces, None)) is not None:
        yield piece


def _usage(seconds: float) -> dict[str, Any]:
    return {"type": "duration", "seconds": math.ceil(seconds)}


def _segment(temperature: float, number: int, span: Span) -> dict[str, Any]:
    text = span.text.encode()
    return {
        "id": number,
        "seek": span.seek,
        "start": span.start,
        "end": span.end,
        "text": span.text,
        "tokens": span.tokens,
        "temperature": temperature,
        "avg_logprob": span.avg_logprob,
        "compression_ratio": len(text) / len(zlib.compress(text)),
        "no_speech_prob": None,
    }


async def _send_text(text: str, kind: str, send: Send) -> None:
    data = text.encode()
    headers = [(b"content-type", f"{kind}; charset=utf-8".encode()), (b"content-length", b"%d" % len(data))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": data})


async def _send_events(
    pieces: AsyncIterator[Transcript], piece: Transcript | None, name: str, seconds: float, send: Send
) -> None:
    """Each event has OpenAI's fields and vLLM's. `piece` is the first, so that a bad option has been refused by now."""
    head = {"id": f"transcribe-{uuid.uuid4().hex}", "object": "transcription.chunk", "created": int(time.time())}
    head, text = head | {"model": name}, ""
    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
    while piece is not None:
        if delta := piece.text if text else piece.text.lstrip():
            choice = {"delta": {"content": delta}, "finish_reason": None}
            await send(event(head | {"type": "transcript.text.delta", "delta": delta, "choices": [choice]}))
        text, piece = text + delta, await anext(pieces, None)
    last = {"type": "transcript.text.done", "text": text, "usage": _usage(seconds)}
    await send(event(head | last | {"choices": [{"delta": {"content": ""}, "finish_reason": "stop"}]}))
    await send(event("[DONE]", more=False))

"""The request bodies of OpenAI's API. The ranges of the sampling options are checked where they are used."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from anychip.integrations.server.http_errors import HttpError

# They cannot change an answer. Any other field that is unknown and set is refused, and not silently ignored.
_HARMLESS = {"user", "store", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"}
_HARMLESS |= {"parallel_tool_calls", "request_id"}
_IDLE: dict[str, list[Any]] = {"response_format": [{"type": "text"}], "tool_choice": ["none", "auto"], "best_of": [1]}
_IDLE |= {"modalities": [["text"]]}
_ALWAYS_ON = {"skip_special_tokens", "add_generation_prompt"}  # for the others, false or empty is as good as unset
_MAX_CONTAINERS = 1 << 17  # the parser holds the GIL while it makes them, and each takes 30 times its bytes
_Tokens = Annotated[list[int], Field(fail_fast=True)]
Texts = str | _Tokens | Annotated[list[str | _Tokens], Field(fail_fast=True)]


class RequestBody(BaseModel):
    """The fields that every request has."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)
    model: str | None = None

    @classmethod
    def parse(cls, data: bytearray) -> Self:
        if _brackets(data) > _MAX_CONTAINERS and _brackets(_without_strings(data)) > _MAX_CONTAINERS:
            raise HttpError(413, f"The body has more than {_MAX_CONTAINERS} lists and objects.", "request_too_large")
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise HttpError(400, f"{f'{param}: ' if param else ''}{first['msg']}.", None, param)

    def check_extras(self) -> None:
        for name, value in (self.model_extra or {}).items():
            idle = value in (True, None) if name in _ALWAYS_ON else not value or value in _IDLE.get(name, ())
            if not idle and name not in _HARMLESS:
                raise HttpError(
                    400, f"{name:.60} = {value!r:.60} is not supported.", "unsupported_parameter", name[:60]
                )


def _brackets(data: bytes | bytearray) -> int:
    return data.count(b"[") + data.count(b"{")


def _without_strings(data: bytearray) -> bytes:
    return re.sub(rb'"[^"]*"', b"", data.replace(b"\\\\", b"").replace(b'\\"', b""))


def listed(texts: Texts, param: str) -> list[str | list[int]]:
    if isinstance(texts, list) and not texts:
        raise HttpError(400, f"{param} must not be empty.", None, param)
    return [texts] if isinstance(texts, str) or isinstance(texts[0], int) else texts


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationRequest(RequestBody):
    """The sampling fields that both kinds of completion request have."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_p: float | None = None
    logit_bias: dict[str, Any] | None = None  # pydantic would hold the GIL while it listed every wrong entry
    seed: int | None = None
    stop: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    stop_token_ids: _Tokens | None = None
    ignore_eos: bool | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    return_token_ids: bool | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None

    def options(self) -> dict[str, Any]:
        """The sampling options, as `LLM` takes them."""
        others = {"model", "n", "stream", "stream_options", "return_token_ids", "add_special_tokens"}
        options = {name: getattr(self, name) for name in GenerationRequest.model_fields if name not in others}
        try:
            biases = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        except ValueError:
            raise HttpError(400, "The keys of logit_bias must be token ids.", None, "logit_bias") from None
        return options | {"logit_bias": None if self.logit_bias is None else biases}


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    prompt: Texts
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool | None = None

    def options(self) -> dict[str, Any]:
        if self.echo and self.logprobs is not None:
            raise HttpError(
                400, "A prompt has no logprobs, so echo cannot go with them.", "unsupported_parameter", "echo"
            )
        return super().options() | {"logprobs": self.logprobs}


class ChatCompletionRequest(GenerationRequest):
    """The body of /v1/chat/completions."""

    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true.", None, "top_logprobs")
        maximum = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().options() | {
            "max_tokens": maximum,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }


class EmbeddingRequest(RequestBody):
    """The body of /v1/embeddings."""

    input: Texts
    prompt_name: str | None = None
    encoding_format: Literal["float", "base64"] | None = None

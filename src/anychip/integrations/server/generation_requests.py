"""The bodies of requests to generate. The ranges of the sampling options are checked where they are used."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from anychip.generation import LLM
from anychip.generation.chat.turns import Turn
from anychip.integrations.server.http_errors import HttpError
from anychip.integrations.server.protocol import RequestBody, Texts, TokenIds
from anychip.integrations.server.structured_outputs import structure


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
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    return_token_ids: bool | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    prompt_logprobs: int | None = None
    echo: bool | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None

    def options(self) -> dict[str, Any]:
        """The sampling options, as `LLM` takes them."""
        others = {"model", "n", "stream", "stream_options", "return_token_ids", "add_special_tokens", "echo"}
        others |= {"truncate_prompt_tokens", "truncation_side", "response_format", "structured_outputs"}
        if self.truncate_prompt_tokens == 0:
            raise HttpError(400, "truncate_prompt_tokens must be -1, or at least 1.", None, "truncate_prompt_tokens")
        options = {name: getattr(self, name) for name in GenerationRequest.model_fields if name not in others}
        try:
            biases = {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        except ValueError:
            raise HttpError(400, "The keys of logit_bias must be token ids.", None, "logit_bias") from None
        options |= structure(self.response_format, self.structured_outputs)
        return options | {"logit_bias": None if self.logit_bias is None else biases}


class CompletionRequest(GenerationRequest):
    """The body of /v1/completions."""

    prompt: Texts
    max_tokens: int | None = 16
    logprobs: int | None = None

    def options(self) -> dict[str, Any]:
        options = super().options() | {"logprobs": self.logprobs}
        if self.echo and self.logprobs is not None and 0 <= (self.prompt_logprobs or 0) <= self.logprobs:
            options["prompt_logprobs"] = self.logprobs
        return options


class Conversation(RequestBody):
    """The fields that make a chat's prompt."""

    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    documents: list[Any] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def turn(self, llm: LLM) -> Turn:
        given: dict[str, Any] = {"documents": self.documents or None, "reasoning_effort": self.reasoning_effort}
        given["enable_thinking"] = False if self.reasoning_effort == "none" else None
        variables = {name: value for name, value in given.items() if value is not None}
        return llm.chat_turn(
            self.messages,
            variables | (self.chat_template_kwargs or {}),
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            continue_final_message=self.continue_final_message or False,
            add_generation_prompt=self.add_generation_prompt,
            files=False,
        )


class ChatCompletionRequest(GenerationRequest, Conversation):
    """The body of /v1/chat/completions."""

    messages: Annotated[list[dict[str, Any]], Field(fail_fast=True)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    include_reasoning: bool | None = None

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true.", None, "top_logprobs")
        maximum = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return super().options() | {
            "max_tokens": maximum,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }

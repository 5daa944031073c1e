"""The outputs of a request: its completion and its logprobs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict


@dataclass(frozen=True)
class Logprob:
    """The log-probability of a token, before any penalty, mask or temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # of the likeliest tokens, in order


class Function(TypedDict):
    """What a tool call asks for."""

    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    """A call in transformers' shape, as a message of a conversation holds it."""

    id: str
    type: Literal["function"]
    function: Function


@dataclass(frozen=True)
class Completion:
    """A whole answer, or in a stream the piece that one step added."""

    text: str
    token_ids: list[int]  # with the token that ended it, which `text` leaves out
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    logprobs: list[Logprob] | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of the prompt, which an earlier request had computed
    # One for each token of the prompt, and `None` for its first. In a stream, the first piece has them.
    prompt_logprobs: list[Logprob | None] | None = None
    # A chat's answer has these apart from its text. In a stream, each call comes whole, in one piece.
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    language_id: int | None = None  # the token of the language that Whisper detected

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to add to the conversation."""
        parts = {"reasoning_content": self.reasoning_content, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text, **{name: part for name, part in parts.items() if part}}

    @staticmethod
    def joined(pieces: Sequence["Completion"]) -> "Completion":
        last, tokens = pieces[-1], [token for piece in pieces for token in piece.token_ids]
        logprobs = None if last.logprobs is None else [each for piece in pieces for each in piece.logprobs or ()]
        text = "".join(piece.text for piece in pieces)
        counts = last.prompt_tokens, last.cached_tokens
        reasoning = "".join(piece.reasoning_content for piece in pieces)
        calls = [call for piece in pieces for call in piece.tool_calls]
        return Completion(
            text,
            tokens,
            last.finish_reason,
            logprobs,
            *counts,
            pieces[0].prompt_logprobs,
            reasoning,
            calls,
            last.language_id,
        )

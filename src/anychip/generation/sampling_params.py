"""A request's sampling parameters, and their validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import xxhash
from msgspec import Meta

from anychip.core import paging
from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.generation.logits_processors import LogitsProcessors
from anychip.generation.logits_warpers import LogitsWarpers
from anychip.generation.timestamps import TimestampRules
from anychip.support.options import Flag, checked, checked_fields, real, whole

MAX_BEAMS = 64
_String = Annotated[str, Meta(max_length=1024)]
_Stops = Annotated[tuple[_String, ...], Meta(max_length=32, description="up to 32 strings of up to 1024 characters")]
_Salt = Annotated[str, Meta(min_length=1, max_length=1024, description="a string of 1 to 1024 characters")]
_Tokens = Annotated[list[Any], Meta(description="a list of token ids")]
_Bias = Annotated[float, real(-100, 100)]


@dataclass(frozen=True)
class SamplingParams:
    """A request's sampling parameters."""

    max_tokens: Annotated[int, whole(0)]
    min_tokens: Annotated[int, whole(0)] = 0
    temperature: Annotated[float, real(0, 10_000)] = 0.0
    top_k: Annotated[int, whole(-1)] = 0
    top_p: Annotated[float, real(0, 1)] = 1.0
    min_p: Annotated[float, real(0, 1)] = 0.0
    presence_penalty: Annotated[float, real(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, real(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, real(0.001, 1000)] = 1.0
    logit_bias: Annotated[Mapping[Any, Any], Meta(description="a mapping of token ids to numbers")] | None = None
    seed: Annotated[int, Meta(description="a whole number")] = 0
    stop: _Stops = ()
    stop_token_ids: Annotated[frozenset[Any], Meta(description="a list of token ids")] = frozenset()
    ignore_eos: Flag = False
    logprobs: Annotated[int, whole(0, paging.MAX_TOP_LOGPROBS)] | None = None
    prompt_logprobs: Annotated[int, whole(0, paging.MAX_TOP_LOGPROBS)] | None = None
    cache_salt: _Salt | None = None
    num_beams: Annotated[int, whole(1, MAX_BEAMS)] = 1
    length_penalty: Annotated[float, real(-100, 100)] = 1.0
    early_stopping: Annotated[Any, Meta(description='true, false or "never"')] = False
    no_repeat_ngram_size: Annotated[int, whole(0)] | None = None  # in place of that in the `rules`
    renormalize_logits: Flag = False
    language: _Salt | None = None
    task: _Salt | None = None
    return_timestamps: Flag = False
    lora: _Salt | None = None
    json_schema: Annotated[dict[str, Any] | str, Meta(description="a JSON schema, as a dict or as text")] | None = None
    json_object: Flag = False
    regex: Annotated[str, Meta(description="a regular expression")] | None = None
    choice: Annotated[list[str], Meta(min_length=1, description="a list of one or more strings")] | None = None
    grammar: Annotated[str, Meta(description="a grammar in llguidance's form of Lark")] | None = None
    # From the generation config, and not a request's to give.
    rules: LogitsProcessors | None = None
    cutoffs: LogitsWarpers | None = None
    timestamps: TimestampRules | None = None

    @property
    def penalties(self) -> tuple[float, float, float] | None:
        """The repetition, presence and frequency penalties, unless they change nothing."""
        amounts = self.repetition_penalty, self.presence_penalty, self.frequency_penalty
        return None if amounts == (1, 0, 0) else amounts

    @property
    def edits_logits(self) -> bool:
        return bool(self.penalties or self.logit_bias or self.rules or self.min_tokens)

    def sampling_row(self, number: int, edits: Array | None = None, uncounted: bool = False) -> paging.SamplingRow:
        """The kernel's settings for the token that is generated after `number` others.

        If the last of those is `uncounted` in the edits, the kernel adds its penalties.
        """
        key = xxhash.xxh3_64_intdigest(number.to_bytes(8, "little"), self.seed % 2**64) if self.temperature else 0
        amounts = self.penalties if uncounted else None
        more = (self.min_p, *(amounts or (0.0, 0.0, 0.0))) if amounts or self.min_p else None
        return paging.SamplingRow(self.temperature, self.top_p, self.top_k, key, self.logprobs or 0, edits, more)


def check_options(given: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    """An option that is `None` counts as not given."""
    values = {name: value for name, value in given.items() if value is not None}
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    if "stop_token_ids" in values:
        values["stop_token_ids"] = check_tokens("stop_token_ids", values["stop_token_ids"], vocabulary)
    values = checked_fields(SamplingParams, values, InputError)
    if not -(2**63) <= values.get("seed", 0) < 2**64:  # msgspec's limits end at 2**63
        raise InputError(f"seed must be a whole number from {-(2**63)} to {2**64 - 1}.")
    if values.get("early_stopping", False) not in (True, False, "never"):
        raise InputError('early_stopping must be true, false or "never".')
    if "stop" in values:
        values["stop"] = tuple(filter(None, values["stop"]))
    if bias := values.get("logit_bias"):
        amounts = [checked("A logit_bias", amount, _Bias, InputError) for amount in bias.values()]
        values["logit_bias"] = dict(zip(check_tokens("logit_bias", list(bias), vocabulary), amounts, strict=True))
    return values


def check_tokens(name: str, tokens: Any, vocabulary: int) -> list[int]:
    tokens = checked(name, tokens, _Tokens, InputError)
    if all(type(token) is int and 0 <= token < vocabulary for token in tokens):
        return list(tokens)
    kind = Annotated[int, whole(0, vocabulary - 1)]
    return [checked(f"A token id in {name}", token, kind, InputError) for token in tokens]

"""What the request bodies of OpenAI's API have in common."""

import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from anychip.integrations.server.http_errors import HttpError

# They cannot change an answer. Any other field that is unknown and set is refused, and not silently ignored.
_HARMLESS = {"user", "store", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"}
_HARMLESS |= {"prompt_cache_retention", "request_id"}
# The defaults of such fields, in OpenAI's API, vLLM's and llama.cpp's. For all but `_ON`, false or empty is one too.
_ON = {"activation", "skip_special_tokens", "add_generation_prompt", "include_reasoning"}
_DEFAULTS: dict[str, list[Any]] = {
    **{name: [True] for name in (*_ON, "spaces_between_special_tokens", "parallel_tool_calls", "cache_prompt")},
    **{name: [1] for name in ("n", "best_of", "typical_p", "tfs_z", "repeat_penalty", "num_return_sequences")},
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    **{name: ["medium"] for name in ("reasoning_effort", "verbosity")},
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "embed_dtype": ["float32"],
    "endianness": ["native"],
    "max_tokens_per_doc": [4096],
    **{name: [-1] for name in ("n_predict", "dry_penalty_last_n", "top_n_sigma", "id_slot")},
    **{name: [0.1] for name in ("mirostat_eta", "xtc_threshold")},
    "mirostat_tau": [5],
    "repeat_last_n": [64],
    "dynatemp_exponent": [1],
    "dry_base": [1.75],
    "dry_allowed_length": [2],
}
_MAX_CONTAINERS = 1 << 17  # the parser holds the GIL while it makes them, and each takes 30 times its bytes
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Texts = str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)]


class RequestBody(BaseModel):
    """The fields that every request has."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)
    model: str | None = None

    @field_validator("seed", "max_tokens", check_fields=False)
    @classmethod
    def _unset(cls, value: int | None) -> int | None:
        """Front ends send -1 for a random seed, and for no limit."""
        return None if value == -1 else value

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
            idle = value is None or value in _DEFAULTS.get(name, ()) or not (value or name in _ON)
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

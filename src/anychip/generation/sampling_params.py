"""What a request may ask for, and the checks of that."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

import xxhash

from anychip.core import paging
from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.generation.logits_processors import CERTAIN, Rules
from anychip.generation.logits_warpers import Cutoffs

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 1, math.inf),
    "min_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 1e4),
    "top_k": (Integral, -1, math.inf),
    "top_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 1e-3, 1e3),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "logprobs": (Integral, 0, paging.MOST_RUNNERS_UP),
}
_MOST_STOPS, _LONGEST_STOP, _LONGEST_SALT = 32, 1024, 1024


@dataclass(frozen=True)
class Options:
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logprobs: int | None = None
    cache_salt: str | None = None
    # From the generation config, and not a request's to give.
    rules: Rules | None = None
    cutoffs: Cutoffs | None = None

    @property
    def penalises(self) -> bool:
        """Whether a choice depends on the tokens before it."""
        penalties = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalties or (self.rules and self.rules.read_tokens))

    def choosing(self, tokens: Sequence[int], prompt: int, number: int) -> paging.Choosing:
        """For the token that is generated after `number` others. The first `prompt` of `tokens` were given."""
        key = xxhash.xxh3_64_intdigest(number.to_bytes(8, "little"), self.seed % 2**64) if self.temperature else 0
        edited = self.penalises or self.logit_bias or self.rules or number < self.min_tokens
        edits = self._edits(tokens, prompt, number) if edited else None
        return paging.Choosing(self.temperature, self.top_p, self.top_k, key, self.logprobs or 0, edits)

    def _edits(self, tokens: Sequence[int], prompt: int, number: int) -> Array:
        """The repetition penalty counts the prompt, as in transformers. The other two do not, as in OpenAI's API."""
        seen = set(tokens) if self.repetition_penalty != 1 else set()
        addends = dict.fromkeys(seen, 0.0) | dict(self.logit_bias or {})
        for token, count in Counter(tokens[prompt:] if self.presence_penalty or self.frequency_penalty else ()).items():
            addends[token] = addends.get(token, 0.0) - self.presence_penalty - count * self.frequency_penalty
        if number < self.min_tokens:
            addends |= dict.fromkeys(self.stop_token_ids, -CERTAIN)
        if self.rules:
            self.rules.apply(addends, tokens, prompt, number, number + 1 == self.max_tokens)
        divisors = [self.repetition_penalty if token in seen else 1.0 for token in addends]
        return paging.edits_of(list(addends), divisors, list(addends.values()))


def check_options(given: Mapping[str, Any], vocabulary: int) -> dict[str, Any]:
    """An option that is `None` counts as not given."""
    names = [each.name for each in fields(Options) if each.name not in ("rules", "cutoffs")]
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"There is no option {unknown[0]!r}. Use {', '.join(names)}.")
    return {name: _checked(name, value, vocabulary) for name, value in given.items() if value is not None}


def check_number(name: str, value: Any, kind: type, least: float, most: float = math.inf) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        bounds = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
        raise InputError(f"{name} must be a {'whole ' * (kind is Integral)}number {bounds}, not {value!r:.60}.")
    return int(value) if kind is Integral else float(value)  # type: ignore[call-overload, arg-type]


def check_tokens(name: str, tokens: Any, vocabulary: int) -> list[int]:
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(tokens, list | tuple | set | frozenset):
        raise InputError(f"{name} must be a list of token ids, not {tokens!r:.60}.")
    if all(type(token) is int and 0 <= token < vocabulary for token in tokens):
        return list(tokens)
    return [check_number(f"A token id in {name}", token, Integral, 0, vocabulary - 1) for token in tokens]


def _checked(name: str, value: Any, vocabulary: int) -> Any:
    if name in _RANGES:
        return check_number(name, value, *_RANGES[name])
    if name == "stop_token_ids":
        return frozenset(check_tokens(name, value, vocabulary))
    if name == "logit_bias":
        if not isinstance(value, Mapping):
            raise InputError(f"logit_bias must map token ids to numbers, not be {value!r:.60}.")
        biases = (check_number("A logit_bias", bias, Real, -100, 100) for bias in value.values())
        return dict(zip(check_tokens(name, list(value), vocabulary), biases, strict=True))
    if name == "stop":
        stops = [value] if isinstance(value, str) else value
        fits = isinstance(stops, list | tuple) and len(stops) <= _MOST_STOPS
        if not fits or not all(isinstance(stop, str) and len(stop) <= _LONGEST_STOP for stop in stops):
            raise InputError(f"stop must be up to {_MOST_STOPS} strings of up to {_LONGEST_STOP} characters.")
        return tuple(filter(None, stops))
    if name == "cache_salt":
        if not isinstance(value, str) or not 0 < len(value) <= _LONGEST_SALT:
            raise InputError(f"cache_salt must be a string of 1 to {_LONGEST_SALT} characters.")
        return value
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r:.60}.")
    return value

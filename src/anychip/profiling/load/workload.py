"""The requests of a benchmark: random prompts, their lengths and their arrivals, as vLLM's options mean them."""

import math
import secrets
from dataclasses import dataclass

import numpy as np

from anychip.core.dtypes import Array

_WARMUP_PROMPT = 16  # tokens


@dataclass(frozen=True)
class Request:
    """One prompt. Without an `arrival`, in seconds from the start, it arrives as soon as there is room for it."""

    number: int
    prompt: Array
    max_tokens: int
    arrival: float | None
    cache_salt: str  # one for each run, so that no run finds another's prefixes


@dataclass(frozen=True)
class Workload:
    """The options that decide the requests. Equal workloads give equal prompts and arrivals."""

    num_prompts: int = 1000
    input_len: int = 1024  # without the prefix
    output_len: int = 128
    range_ratio: float = 0.0
    prefix_len: int = 0
    request_rate: float = math.inf
    burstiness: float = 1.0
    seed: int = 0
    vocab_size: int = 10_000

    @property
    def longest(self) -> tuple[int, int]:
        """The longest prompt and answer that it may have."""
        return self.prefix_len + self._bounds(self.input_len)[1], self._bounds(self.output_len)[1]

    def requests(self) -> list[Request]:
        lengths, tokens, gaps = np.random.default_rng(self.seed).spawn(3)
        inputs, outputs = (
            lengths.integers(*self._bounds(mean), self.num_prompts, endpoint=True).tolist()
            for mean in (self.input_len, self.output_len)
        )
        prefix, salt = self._tokens(tokens, self.prefix_len), secrets.token_hex()
        return [
            Request(number, np.concatenate([prefix, self._tokens(tokens, inputs[number])]), outputs[number], at, salt)
            for number, at in enumerate(self._arrivals(gaps))
        ]

    def warmups(self, count: int) -> list[Request]:
        """One long prompt and many short ones. Their answers end in turn, so that batches of most sizes are run."""
        tokens, (prompt, answer), salt = np.random.default_rng(self.seed), self.longest, secrets.token_hex()
        prompts = [self._tokens(tokens, min(prompt, _WARMUP_PROMPT) if number else prompt) for number in range(count)]
        return [
            Request(number, each, min(4 + int(4 * math.log2(count / (number + 1))), answer), None, salt)
            for number, each in enumerate(prompts)
        ]

    def _bounds(self, mean: int) -> tuple[int, int]:
        spread = math.ceil(round(mean * self.range_ratio, 6))
        return max(mean - spread, 1), mean + spread

    def _tokens(self, rng: np.random.Generator, count: int) -> Array:
        """The lowest tenth of the ids is left out, since many tokenizers have their control tokens there."""
        return rng.integers(self.vocab_size // 10, self.vocab_size, count, np.int32)

    def _arrivals(self, rng: np.random.Generator) -> list[float] | list[None]:
        """The gaps have a gamma distribution, and are scaled so that every seed gives the very rate."""
        count = self.num_prompts
        if self.request_rate == math.inf:
            return [None] * count
        times = np.cumsum(np.ones(count) if self.burstiness == math.inf else rng.gamma(self.burstiness, size=count))
        return [float(each) for each in times / times[-1] * (count / self.request_rate)]

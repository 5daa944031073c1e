"""Time the calls of a method, and the prefill and decode of a generation step."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec import Struct, field

from anychip.artifact import Artifact
from anychip.core import paging
from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.runtime.fixed_cache import FixedCache
from anychip.runtime.method import Method
from anychip.runtime.stepper import Stepper

PREFILL, DECODE = "prefill", "decode"
_WARM_CALLS = 2  # a GPU records a call the second time that it sees it
_ENCODED = 512  # tokens, for an encoder that takes any number
_MAX_STEP_TOKENS = 4096


class Timing(Struct, frozen=True):
    """One kind of call, repeated. It is part of the result format."""

    call: str = field(name="call")  # "inputs", "reference 1", "prefill" or "decode"
    calls: int = field(name="calls")
    median_ms: float = field(name="median_ms")
    min_ms: float = field(name="min_ms")
    p90_ms: float = field(name="p90_ms")
    tokens: int = field(name="tokens", default=0)  # in one call of a step

    @property
    def tokens_per_second(self) -> float | None:
        return 1e3 * self.tokens / self.median_ms if self.tokens and self.median_ms else None

    def __str__(self) -> str:
        rate = self.tokens_per_second
        return f"{self.median_ms:.3f} ms" if rate is None else f"{self.call} {rate:.{int(rate < 100)}f} tokens/s"


@dataclass(frozen=True)
class Budget:
    """How long to time one kind of call."""

    seconds: float
    min_calls: int = 5
    patience: float = math.inf  # seconds after which warming up ends, and one timed call is enough


def measure(
    name: str, call: Callable[[], object], budget: Budget, prepare: Callable[[], object] | None = None, tokens: int = 0
) -> Timing:
    """Time a call repeatedly. `prepare` runs before each call, and is not timed."""

    def once() -> float:
        if prepare:
            prepare()
        start = time.perf_counter()
        call()
        return 1e3 * (time.perf_counter() - start)

    give_up = time.perf_counter() + budget.patience
    for _ in range(_WARM_CALLS):
        if time.perf_counter() < give_up:
            once()
    end, times = time.perf_counter() + budget.seconds, [once()]
    while (now := time.perf_counter()) < give_up and (now < end or len(times) < budget.min_calls):
        times.append(once())
    return Timing(name, len(times), statistics.median(times), min(times), float(np.quantile(times, 0.9)), tokens)


def time_method(
    name: str, method: Method, inputs: Mapping[str, Array], budget: Budget, reset: Callable[[], object]
) -> Timing:
    """Time whole calls, with NumPy in and out.

    Each starts from the same inputs, and after a `reset` if there is state.
    """
    signature, given = method.signature, dict(inputs)
    mutated = given.keys() & {signature.inputs[position].name for position in signature.mutated_inputs}

    def prepare() -> None:
        given.update({name: inputs[name].copy() for name in mutated})
        if signature.state:
            reset()

    return measure(name, lambda: method.run(given), budget, prepare)


class SyntheticSteps:
    """Made-up steps: the prefill of one prompt, and the decode of one more token for each of `sequences` such prompts.

    A prompt has `prompt_tokens`, or else as near `default` as the model takes. Sampling is greedy. `stepper` gets a
    new KV cache.
    """

    def __init__(
        self, stepper: Stepper, artifact: Artifact, prompt_tokens: int | None, sequences: int = 1, default: int = 512
    ):
        max_length = artifact.manifest.generation.max_length if artifact.manifest.generation else None
        prompt_tokens = prompt_tokens or min(default, max_length - 1 if max_length else default)
        if max_length and prompt_tokens >= max_length:
            raise InputError(f"The model takes {max_length} tokens, so a prompt may have at most {max_length - 1}.")
        self.stepper, self.prompt_tokens, self.sequences = stepper, prompt_tokens, sequences
        random = np.random.default_rng(0)
        cache = FixedCache(stepper, sequences, prompt_tokens + 1, _made_up_embeddings(stepper, random) * sequences)
        prompts = random.integers(stepper.vocabulary, size=(sequences, prompt_tokens)).tolist()
        for n, prompt in enumerate(prompts):
            self.prefill = [
                _batch([cache.chunk(n, prompt[start : start + _MAX_STEP_TOKENS], start, 1)])
                for start in range(0, prompt_tokens, _MAX_STEP_TOKENS)
            ]
            self._prefill()
        self.decode = _batch([cache.chunk(n, prompts[n][:1], prompt_tokens, 1) for n in range(sequences)])
        self._chained = _batch([cache.chunk(n, [-1 - n], prompt_tokens, 1) for n in range(sequences)])

    def timings(self, budget: Budget) -> tuple[Timing, Timing]:
        prefill = measure(PREFILL, self._prefill, budget, tokens=self.prompt_tokens)
        running = self.stepper.start(self.decode)

        def decode() -> None:
            """As in the engine, a step starts before the host has the tokens of the last."""
            nonlocal running
            last, running = running, self.stepper.start(self._chained)
            last()

        timing = measure(DECODE, decode, budget, tokens=self.sequences)
        running()
        return prefill, timing

    def _prefill(self) -> None:
        for batch in self.prefill:
            self.stepper.start(batch)()


def _made_up_embeddings(stepper: Stepper, random: np.random.Generator) -> list[Array]:
    """One encoder's result, if the model is an encoder-decoder."""
    layout = stepper.layout
    lengths = [group.window or _ENCODED for group in layout.groups if group.kind == "cross"]
    return [random.standard_normal(layout.shape(paging.EMBEDDINGS, {paging.EMBEDDINGS: n})) for n in lengths]


def _batch(runs: list[paging.SequenceChunk]) -> paging.Batch:
    return paging.make_batch(runs, [paging.SamplingRow()] * len(runs))

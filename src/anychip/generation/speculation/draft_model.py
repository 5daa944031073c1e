"""Drafts from a smaller model with the same tokenizer.

It samples with the request's own settings, grammar and noise. So where the models about agree, they draw alike.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from anychip.core import paging
from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.generation.request import Request
from anychip.generation.scheduler import Scheduler
from anychip.generation.sequence import Sequence
from anychip.generation.speculation.proposer import AcceptanceRate, Proposer
from anychip.generation.speculation.step_times import StepTimes
from anychip.generation.structured.matcher import Matcher, masks_of
from anychip.runtime.stepper import Stepper, Ticket

_PRIOR, _PRIOR_WEIGHT, _SHARED_WEIGHT = 0.8, 4, 16  # guesses that the prior, and then all requests' rate, count as
_FADING = 0.999  # a step. Without drafts nothing is learnt, so the rates go back to the prior, and it tries again.
_ROUNDS = 48  # over which catching up with a request is to pay off


@dataclass(eq=False, kw_only=True)
class _Shadow(Sequence):
    """A request as the draft model has it: its tokens as of the last drafts, and then those."""

    request: Request
    matcher: Matcher | None = None
    rate: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(32))


class DraftModel(Proposer):
    """The proposer that runs a model. `vocabulary` is the target's, and `max_length` limits its own sequences."""

    def __init__(self, stepper: Stepper, scheduler: Scheduler, times: StepTimes, vocabulary: int, max_length: int):
        self._stepper, self._scheduler, self._times = stepper, scheduler, times
        self._vocabulary, self._max_length, self._rate = vocabulary, max_length, AcceptanceRate(256)
        self._shadows: dict[Request, _Shadow] = {}

    def chances(self, request: Request, count: int) -> list[float]:
        self._rate.fade(_FADING)
        chance = self._rate.estimate(_PRIOR, _PRIOR_WEIGHT)
        if shadow := self._shadows.get(request):
            shadow.rate.fade(_FADING)
            chance = shadow.rate.estimate(chance, _SHARED_WEIGHT)
        return [chance] * min(count, self._max_length - len(request.tokens))

    def seconds(self, sequences: int, depth: int) -> float:
        return depth * self._times(sequences)

    def seconds_to_join(self, request: Request) -> float:
        shadow, length = self._shadows.get(request), len(request.tokens)
        behind = length - (min(shadow.num_computed_tokens, length) if shadow else 0)
        catching_up = self._times(behind, behind * length // 2) - self._times(1)
        return catching_up / min(_ROUNDS, max((request.limit - length) // 2, 1))

    def propose(self, counts: Mapping[Request, int]) -> None:
        shadows = [self._resume(request, count) for request, count in counts.items()]
        preemptions, finish = self._scheduler.preemptions, self._start()
        while finish:
            has_room = preemptions == self._scheduler.preemptions  # or else shorter drafts will do
            (sampled, ticket), finish = finish(), self._start() if has_room else None
            for shadow, token in zip(sampled, ticket()[:, 0].tolist(), strict=False):
                shadow.tokens.append(token)
                if shadow.matcher:
                    with suppress(InputError):  # only a draft has gone wrong
                        shadow.matcher.advance(token)
        for shadow in shadows:
            shadow.limit, drafts = shadow.length, shadow.tokens[shadow.num_certain_tokens :]
            shadow.request.drafts = [token if token < self._vocabulary else 0 for token in drafts]

    def verified(self, request: Request, drafted: int, accepted: int) -> None:
        for right in [True] * accepted + [False] * (accepted < drafted):
            self._rate.add(right)
            self._shadows[request].rate.add(right)

    def forget(self, request: Request) -> None:
        if shadow := self._shadows.pop(request, None):
            self._scheduler.remove(shadow)

    def reset(self) -> None:
        self._stepper.settle()
        self._scheduler, self._shadows = self._scheduler.emptied(), {}

    def close(self) -> None:
        self._stepper.allocate([])

    def _resume(self, request: Request, count: int) -> _Shadow:
        """Bring a request's shadow up to its tokens, and let it generate `count` more."""
        shadow = self._shadows.get(request) or _Shadow([], 0, request.salt, request=request, num_certain_tokens=0)
        self._shadows[request], certain, size = shadow, shadow.num_certain_tokens, self._stepper.vocabulary
        new = [token if token < size else 0 for token in request.tokens[certain:]]
        pairs = zip(shadow.tokens[certain:], new[:-1], strict=False)
        right = next((n for n, (own, real) in enumerate([*pairs, (0, 1)]) if own != real))
        if not (new and shadow.held):
            self._scheduler.remove(shadow)
        self._scheduler.cache.rewind(shadow, certain + right)
        shadow.tokens[certain:] = new
        shadow.length = shadow.num_certain_tokens = len(shadow.tokens)
        shadow.limit = shadow.length + count
        if request.matcher and self._stepper.layout.takes_masks:
            shadow.matcher = request.matcher.copy()
        if not shadow.held:
            self._scheduler.add(shadow)
        return shadow

    def _start(self) -> Callable[[], tuple[list[_Shadow], Ticket]] | None:
        """Start the next step. The function is for when the last one's tokens are in, and gives it any masks."""
        step = self._scheduler.schedule()
        if not step.chunks:
            return None
        shadows = cast(list[_Shadow], step.sampled)
        batch = paging.make_batch(step.chunks, list(map(self._sampling_row, shadows)))
        if not (matchers := [shadow.matcher for shadow in shadows if shadow.matcher]):
            ticket = self._stepper.start(batch)
            return lambda: (shadows, ticket)
        sample = self._stepper.begin(paging.with_mask_numbers(batch, [bool(shadow.matcher) for shadow in shadows]))
        return lambda: (shadows, sample(self._masks(matchers)))

    def _masks(self, matchers: list[Matcher]) -> Array:
        """The two models may have padded their vocabularies to different sizes."""
        words = paging.mask_words(self._stepper.vocabulary)
        masks = masks_of([(matcher, ()) for matcher in matchers])[:, :words]
        return np.pad(masks, ((0, 0), (0, words - masks.shape[1])))

    def _sampling_row(self, shadow: _Shadow) -> paging.SamplingRow:
        size = self._stepper.vocabulary
        row = shadow.request.sampling_row(shadow.length - 1, shadow.tokens[shadow.num_certain_tokens :])
        edits = row.edits if row.edits is None or size >= self._vocabulary else row.edits[row.edits[:, 0] < size]
        return row._replace(top_k=row.top_k * (row.top_k < size), top_logprobs=0, edits=edits)

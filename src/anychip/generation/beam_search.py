"""Beam search, as transformers does it. Each beam is a sequence that pauses after every token.

A beam that forks starts from the prefix cache, and so computes less than a page again.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from anychip.core import paging, sampling
from anychip.core.dtypes import Array
from anychip.generation.logit_edits import LogitEdits
from anychip.generation.logits_processors import CERTAIN
from anychip.generation.outputs import Completion, Logprob
from anychip.generation.request import Request
from anychip.generation.sampling_params import SamplingParams
from anychip.generation.scheduler import Scheduler
from anychip.generation.structured.matcher import Matcher


class _Hypothesis(NamedTuple):
    score: float  # the sum of its log-probabilities, or once it has ended, that over its length penalty
    tokens: list[int]  # without the prompt
    logprobs: list[Logprob]
    stopped: bool = False  # its last token is a stop token, and ends it
    matcher: Matcher | None = None

    @property
    def ended(self) -> bool:
        return self.stopped or bool(self.matcher and self.matcher.complete)


@dataclass
class _Search:
    first: "Beam"
    beams: list["Beam"]
    finished: list[_Hypothesis] = field(default_factory=list)  # the best first


class Beam(Request):
    """One beam. The first stands for the whole request, even once it has been dropped."""

    _search: _Search | None = None
    _so_far = _Hypothesis(0.0, [], [])

    @staticmethod
    def first_limit(options: SamplingParams) -> int:
        return 1

    @property
    def family(self) -> list[Request]:
        return [self._search.first, *self._search.beams] if self._search else [self]

    @property
    def reads_logits(self) -> bool:
        return True

    def sampling_row(self, position: int, drafts: Sequence[int] = ()) -> paging.SamplingRow:
        return paging.SamplingRow()

    def choose(self, choice: Array, logits: Array | None, scheduler: Scheduler) -> Completion | None:
        assert logits is not None
        self._search = search = self._search or _Search(self, [self])
        self._raw, self.awaits_siblings = _log_softmax(logits.astype(np.float32)), True
        if not all(beam.awaits_siblings for beam in search.beams):
            return None
        options, count = self.options, len(self._so_far.tokens) + 1
        scores = np.stack([beam._processed() + np.float32(beam._so_far.score) for beam in search.beams])
        going_on: list[tuple[Beam, _Hypothesis]] = []
        enough = max(2, 1 + len(options.stop_token_ids)) * options.num_beams  # so that `num_beams` go on
        for rank, place in enumerate(_best(scores.ravel(), enough)):
            beam, token = search.beams[place // scores.shape[1]], place % scores.shape[1]
            longer = beam._extended(token, float(scores.flat[place]))
            if not longer.ended and count < options.max_tokens:
                going_on.append((beam, longer))
            elif rank < options.num_beams:
                search.finished.append(longer._replace(score=longer.score / count**options.length_penalty))
        search.finished = sorted(search.finished, key=lambda each: -each.score)[: options.num_beams]
        if not going_on or self._cannot_improve(search.finished, going_on[0][1].score, count):
            return self._answer(search.finished[0] if search.finished else self._so_far)
        search.beams = _continued(search.beams, going_on[: options.num_beams], scheduler)
        return None

    def _processed(self) -> Array:
        """Its log-probabilities after the logits processors, which in a beam search come after the softmax."""
        scores, number = self._raw.copy(), len(self.tokens) - self.prompt
        edits = LogitEdits(self.options, self.tokens[: self.prompt]).after(self.tokens, number)
        allowed = sampling.allowed(self.matcher.mask(), len(scores)) if self.matcher else None
        if edits is not None:
            tokens, (divisors, addends) = edits[:, 0], paging.unmarked(edits).view(np.float32)[:, 1:].T
            forced = tokens[addends >= CERTAIN / 2]
            if (forced := forced if allowed is None else forced[allowed[forced]]).size:
                scores[:], scores[forced] = -math.inf, 0
            else:
                scores[tokens] = np.where(addends <= -CERTAIN / 2, -math.inf, scores[tokens] * divisors + addends)
        if allowed is not None:
            scores[~allowed] = -math.inf
        if self.options.timestamps:
            scores[~self.options.timestamps.allowed(scores, self.tokens[self.prompt :])] = -math.inf
        return _log_softmax(scores) if self.options.renormalize_logits else scores

    def _extended(self, token: int, score: float) -> _Hypothesis:
        logprobs, count = self._so_far.logprobs, self.options.logprobs
        if count is not None:
            top = {each: float(self._raw[each]) for each in _best(self._raw, count)}
            logprobs = [*logprobs, Logprob(token, float(self._raw[token]), top)]
        if matcher := self.matcher and self.matcher.copy():
            matcher.advance(token)
        stopped = matcher.stopped if matcher else token in self.options.stop_token_ids
        return _Hypothesis(score, [*self._so_far.tokens, token], logprobs, stopped, matcher)

    def _cannot_improve(self, finished: list[_Hypothesis], best: float, count: int) -> bool:
        options = self.options
        if len(finished) < options.num_beams:
            return False
        length = options.max_tokens if options.early_stopping == "never" and options.length_penalty > 0 else count
        return options.early_stopping is True or best / length**options.length_penalty <= finished[-1].score

    def _answer(self, best: _Hypothesis) -> Completion:
        text = "".join(self.text.add(token, False) for token in best.tokens[: len(best.tokens) - best.stopped])
        logprobs = None if self.options.logprobs is None else best.logprobs
        reason = "stop" if best.ended else "length"
        return self.completion(text + self.text.add(None, True), best.tokens, reason, logprobs)


def _continued(old: list[Beam], chosen: list[tuple[Beam, _Hypothesis]], scheduler: Scheduler) -> list[Beam]:
    """The best continuation of a beam keeps its pages."""
    beams: list[Beam] = []
    for parent, hypothesis in chosen:
        beam = copy.copy(parent) if parent in beams else parent
        beam.tokens = parent.tokens[: parent.prompt] + hypothesis.tokens
        beam.limit, beam.awaits_siblings, beam._so_far = len(beam.tokens) + 1, False, hypothesis
        beam.matcher = hypothesis.matcher
        if beam is not parent:
            beam.held, beam.num_computed_tokens, beam.digests = [], 0, list(parent.digests)
            scheduler.add(beam, first=True)
        beams.append(beam)
    for beam in old:
        if beam not in beams:
            scheduler.remove(beam)
    return beams


def _log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max()
    return np.asarray(shifted - np.log(np.exp(shifted).sum()))


def _best(scores: Array, count: int) -> list[int]:
    """The places of the highest scores, in order, less those that are ruled out."""
    count = min(count, len(scores))
    places = np.sort(np.argpartition(scores, -count)[len(scores) - count :])
    return [place for place in places[np.argsort(-scores[places], kind="stable")].tolist() if scores[place] > -math.inf]

"""A request in the engine: a sequence with its sampling parameters and its text."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anychip.core import paging, sampling
from anychip.core.dtypes import Array
from anychip.generation import sequence
from anychip.generation.detokenizer import IncrementalDetokenizer, Vocabulary
from anychip.generation.logit_edits import LogitEdits
from anychip.generation.logits_processors import CERTAIN
from anychip.generation.outputs import Completion, Logprob
from anychip.generation.prompts import Prompt
from anychip.generation.sampling_params import SamplingParams
from anychip.generation.scheduler import Scheduler
from anychip.generation.structured.compiler import Constraint
from anychip.generation.structured.matcher import Matcher

Listener = Callable[[Completion | Exception], object]


class Request(sequence.Sequence):
    """One request. Its listener is called on the engine's thread, with each piece or with what went wrong."""

    def __init__(
        self, prompt: Prompt, options: SamplingParams, salt: str, vocabulary: Vocabulary, listener: Listener,
        takes_penalties: bool, streams: bool,
    ):  # fmt: skip
        """`takes_penalties` is the step's, as in `StepLayout`. Unless it `streams`, its answer is one piece."""
        known = list(prompt.tokens[: prompt.open_at])
        limit = len(known) + (1 if prompt.candidates else self.first_limit(options))
        super().__init__(known, limit, salt, prompt.encoder, prompt.images, prompt.rope_offsets)
        self.prompt, self.options, self.listener = len(prompt.tokens), options, listener
        self.text = IncrementalDetokenizer(vocabulary, prompt.tokens, options.stop)
        self.ended, self._given, self._edits_logits = False, prompt, options.edits_logits
        self._edits: LogitEdits | None = None
        self._streams, self._texts, self._logprobs = streams, list[str](), list[Logprob]()  # not handed out yet
        self._drawn_on_host = bool(options.cutoffs or options.timestamps or (options.min_p and not takes_penalties))
        self._waits = bool((options.rules and options.rules.read_tokens) or (options.penalties and not takes_penalties))
        self.matcher: Matcher | None = None
        self._prompt_logprobs: list[Logprob | None] | None = None  # until they are handed out
        if options.prompt_logprobs is not None:
            self.unscored, self._prompt_logprobs = range(self.prompt - 1), [None]

    def constrain(self, constraint: Constraint, takes_masks: bool) -> None:
        """Make its output structured. `takes_masks` is the step's."""
        self.matcher, self.text = constraint
        self._drawn_on_host |= not takes_masks

    @staticmethod
    def first_limit(options: SamplingParams) -> int:
        """The tokens that it generates before it pauses. Even an empty answer takes one, which is dropped."""
        return max(options.max_tokens, 1)

    @property
    def expected_length(self) -> int | None:
        options = self.options
        may_stop = options.stop or (options.stop_token_ids and options.min_tokens < options.max_tokens)
        return None if may_stop or self.matcher else self.limit

    @property
    def family(self) -> list["Request"]:
        """The sequences that end with it."""
        return [self]

    @property
    def reads_logits(self) -> bool:
        return self._drawn_on_host or len(self.tokens) < self.prompt

    @property
    def reads_tokens(self) -> bool:
        """Whether its next step needs its last token on the host."""
        return self._waits or self.reads_logits

    def sampling_row(self, position: int, drafts: Sequence[int] = ()) -> paging.SamplingRow:
        """The settings for the token at `position`. All before it but the last are in `tokens` and `drafts`."""
        if (number := position - self.prompt) < 0:
            return paging.SamplingRow()
        if self._edits is None and self._edits_logits:
            self._edits = LogitEdits(self.options, self.tokens[: self.prompt])
        edits = self._edits.after(self.tokens, number, drafts) if self._edits else None
        return self.options.sampling_row(number, edits, position > len(self.tokens) + len(drafts))

    def scoring_rows(self, positions: range) -> list[paging.SamplingRow]:
        """Settings that force the prompt's own next tokens. A choice's logprob is from before any edit."""
        edits = paging.logit_edits(self.tokens[positions.start + 1 : positions.stop + 1], 1, CERTAIN)
        top = self.options.prompt_logprobs or 0
        return [paging.SamplingRow(top_logprobs=top, edits=edit) for edit in edits[:, None]]

    def score(self, positions: range, choices: Array) -> None:
        """Take the results of those rows. A token that could not be forced has a logit of -inf."""
        assert self._prompt_logprobs is not None
        for position, choice in zip(positions, choices, strict=True):
            found, token = _logprob(choice, self.options.prompt_logprobs or 0), self.tokens[position + 1]
            self._prompt_logprobs.append(found if found.token_id == token else Logprob(token, -math.inf, found.top))

    def advance(self, choice: Array, logits: Array | None, scheduler: Scheduler) -> Completion | None:
        """Take a step's result. `logits` are given if it reads them."""
        if len(self.tokens) >= self.prompt:
            return self.choose(choice, logits, scheduler)
        assert logits is not None
        candidates = list(self._given.candidates)
        self.tokens += [candidates[logits[candidates].argmax()], *self._given.tokens[len(self.tokens) + 1 :]]
        self.length, self.limit = self.prompt, self.prompt + self.first_limit(self.options)
        return None

    def choose(self, choice: Array, logits: Array | None, scheduler: Scheduler) -> Completion | None:
        options, matcher = self.options, self.matcher
        if not options.max_tokens:
            return self.completion("", [], "length", None if options.logprobs is None else [])
        if logits is not None:
            row = self.sampling_row(len(self.tokens))._replace(mask=matcher.mask() if matcher else None)
            if options.timestamps:
                row = row._replace(mask=options.timestamps.mask(logits, row.edits, self.tokens[self.prompt :]))
            batch = paging.make_batch([], [row])
            narrow = options.cutoffs.kept if options.cutoffs else None
            (choice,) = sampling.sample_step(logits[None], batch, narrow=narrow)
        self.tokens.append(token := int(choice[0]))
        if matcher:
            matcher.advance(token)
        ends, complete = (matcher.stopped, matcher.complete) if matcher else (token in options.stop_token_ids, False)
        full = len(self.tokens) == self.limit
        self._texts.append(self.text.add(None if ends else token, ends or complete or full))
        if options.logprobs is not None:
            self._logprobs.append(_logprob(choice, options.logprobs))
        reason = "stop" if ends or complete or self.text.stopped else "length" if full else None
        if not (reason or self._streams):
            return None
        texts, logprobs, self._texts, self._logprobs = self._texts, self._logprobs, [], []
        return self.completion("".join(texts), self.tokens[-len(texts) :], reason, logprobs or None)

    def completion(self, text: str, tokens: list[int], reason: Any, logprobs: list[Logprob] | None) -> Completion:
        scores, self._prompt_logprobs = self._prompt_logprobs, None
        counts, place = (self._given.size, self.num_cached_tokens or 0), self._given.open_at
        return Completion(text, tokens, reason, logprobs, *counts, scores, language_id=place and self.tokens[place])


def _logprob(choice: Array, count: int) -> Logprob:
    numbers = choice[1 : 2 + 2 * count : 2].view(np.float32).tolist()
    return Logprob(int(choice[0]), numbers[0], dict(zip(choice[2::2].tolist(), numbers[1:], strict=False)))

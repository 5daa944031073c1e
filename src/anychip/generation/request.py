"""A request in the engine: a sequence with its sampling parameters and its text."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anychip.core import paging, sampling
from anychip.core.dtypes import Array
from anychip.generation import sequence
from anychip.generation.detokenizer import IncrementalDetokenizer, Vocabulary
from anychip.generation.logit_edits import LogitEdits
from anychip.generation.outputs import Completion, Logprob
from anychip.generation.prompts import Prompt
from anychip.generation.sampling_params import SamplingParams
from anychip.generation.scheduler import Scheduler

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
        self._drawn_on_host = bool(options.cutoffs or (options.min_p and not takes_penalties))
        self._waits = bool((options.rules and options.rules.read_tokens) or (options.penalties and not takes_penalties))

    @staticmethod
    def first_limit(options: SamplingParams) -> int:
        """The tokens that it generates before it pauses."""
        return options.max_tokens

    @property
    def expected_length(self) -> int | None:
        options = self.options
        may_stop = options.stop or (options.stop_token_ids and options.min_tokens < options.max_tokens)
        return None if may_stop else self.limit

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
        options = self.options
        if logits is not None:
            batch = paging.make_batch([], [self.sampling_row(len(self.tokens))])
            narrow = options.cutoffs.kept if options.cutoffs else None
            (choice,) = sampling.sample_step(logits[None], batch, narrow=narrow)
        self.tokens.append(token := int(choice[0]))
        ends, full = token in options.stop_token_ids, len(self.tokens) == self.limit
        self._texts.append(self.text.add(None if ends else token, ends or full))
        if options.logprobs is not None:
            numbers = choice[1 : 2 + 2 * options.logprobs : 2].view(np.float32).tolist()
            top = dict(zip(choice[2::2].tolist(), numbers[1:], strict=False))
            self._logprobs.append(Logprob(token, numbers[0], top))
        reason = "stop" if ends or self.text.stopped else "length" if full else None
        if not (reason or self._streams):
            return None
        texts, logprobs, self._texts, self._logprobs = self._texts, self._logprobs, [], []
        return self.completion("".join(texts), self.tokens[-len(texts) :], reason, logprobs or None)

    def completion(self, text: str, tokens: list[int], reason: Any, logprobs: list[Logprob] | None) -> Completion:
        return Completion(text, tokens, reason, logprobs, self._given.size, self.num_cached_tokens or 0)

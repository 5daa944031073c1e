"""Check a device's steps: taken piece by piece, the reference's prompts must give the reference's logits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, islice, pairwise, zip_longest
from typing import NamedTuple

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.artifact.reference import Answer, ReferenceCall, sample_positions
from anychip.core import paging, sampling
from anychip.core.dtypes import Array
from anychip.core.paging import PAGE, Batch, SamplingRow, SequenceChunk
from anychip.core.records import replace
from anychip.core.sizes import ceil_div
from anychip.runtime.stepper import Stepper

_MAX_PROMPTS, _PIECE = 3, 512  # tokens of a prompt in one step
_ROWS, _ROWS_IF_LARGE = 64, 8  # of logits, for the last tokens of a piece
_WAYS = (
    SamplingRow(top_logprobs=2),
    SamplingRow(1.5, key=0x123456789ABCDEF),
    SamplingRow(0.9, 0.6, key=1),
    SamplingRow(2.0, 0.8, 2, key=2),
    SamplingRow(edits=paging.logit_edits([0], 1.5, 1e4)),
)


class PromptChunk(NamedTuple):
    """One prompt's part in a step. Its last `rows` tokens get logits."""

    prompt: int
    start: int
    end: int
    rows: int


class StepResults(NamedTuple):
    """The results of the steps for some `Prompts`."""

    logits: Array  # [rows, vocabulary], in the order of the steps
    mismatch: str | None  # words for a token that was not sampled as it should be
    probes: list[list[Array]]  # of traced code, by step


@dataclass(frozen=True)
class Prompts:
    """The prompts of one reference call. Each is prefilled in pieces, and its last tokens are decoded one by one."""

    call: ReferenceCall
    tokens: list[list[int]]

    @cached_property
    def steps(self) -> list[list[PromptChunk]]:
        max_rows = _ROWS_IF_LARGE if self.call.work else _ROWS
        return [
            [PromptChunk(n, span[0], span[1], min(span[1] - span[0], max_rows)) for n, span in enumerate(spans) if span]
            for spans in zip_longest(*(_pieces(len(prompt)) for prompt in self.tokens))
        ]

    @property
    def decoded(self) -> Array:
        """For each row of logits, whether it comes from decode and not from prefill."""
        pieces = list(chain(*self.steps))
        return np.repeat([0 < each.start == each.end - 1 for each in pieces], [each.rows for each in pieces])

    @property
    def answer(self) -> Answer | None:
        """The part of PyTorch's stored logits that the steps compute too."""
        return None if self.call.answers is None else self._sampled[0]

    def sample(self, logits: Array) -> Array:
        """The elements of `StepResults.logits` that `answer` has."""
        return logits[self._sampled[1]]

    @cached_property
    def _sampled(self) -> tuple[Answer, tuple[Array, Array]]:
        answer = next(answer for answer in self.call.answers or () if answer.name == "logits").sampled()
        places = [(each.prompt, at) for each in chain(*self.steps) for at in range(each.end - each.rows, each.end)]
        row_at = np.full(answer.shape[:2], -1)
        row_at[tuple(zip(*places, strict=True))] = np.arange(len(places))
        expected = answer.values.ravel()
        prompt, position, token = np.unravel_index(
            sample_positions(math.prod(answer.shape), expected.size), answer.shape
        )
        taken = (rows := row_at[prompt, position]) >= 0
        return replace(answer, shape=(int(taken.sum()),), values=expected[taken]), (rows[taken], token[taken])

    def run(self, stepper: Stepper) -> StepResults:
        """Take the steps. The stepper is left without a KV cache."""
        count = len(self.tokens)
        page_count = count * ceil_div(max(map(len, self.tokens)) + 1, PAGE)
        stepper.allocate(page_count)
        try:
            return self._run(stepper, [range(page_count - n, 0, -count) for n in range(count)])
        finally:
            stepper.allocate(0)

    def _run(self, stepper: Stepper, pages: Sequence[range]) -> StepResults:
        logits, mismatch, probes = [], None, []
        for turn, pieces in enumerate(self.steps):
            runs = [SequenceChunk(self.tokens[n][start:end], start, pages[n], rows) for n, start, end, rows in pieces]
            ways = list(islice(cycle(_WAYS), turn, turn + sum(run.wanted for run in runs)))
            choices, rows = stepper.start(batch := paging.make_batch(runs, ways))(), stepper.logits()
            mismatch = mismatch or wrong_choice(batch, rows, choices)
            logits.append(rows.copy())
            probes.append(stepper.probes())

        def again(token: int) -> bytes:
            """In place of the last token."""
            stepper.start(paging.make_batch([runs[-1]._replace(tokens=[token])], [SamplingRow()]))
            return stepper.logits().tobytes()

        if again(-len(choices)) != again(int(choices[-1, 0])):
            mismatch = "a step does not get the token that the last one chose"
        return StepResults(np.concatenate(logits), mismatch, probes)


def prompts(artifact: Artifact, method: Entry, calls: Sequence[ReferenceCall]) -> list[Prompts]:
    """From the first of a method's `calls` and its large ones, less those that have no prompt for a step."""
    assert artifact.manifest.generation is not None
    names, max_length, found = (
        [spec.name for spec in method.signature.inputs],
        artifact.manifest.generation.max_length,
        [],
    )
    for call in [*calls[:1], *(call for call in calls[1:] if call.work)]:
        given = dict(zip(names, call.inputs, strict=True))
        ids = given["input_ids"][:_MAX_PROMPTS]
        lengths = given.get("attention_mask", np.ones_like(ids))[: len(ids)].astype(bool).cumprod(1).sum(1)
        if lengths.any() and not (call.work and max_length and ids.shape[1] > max_length):
            rows = zip(ids, lengths, strict=True)
            found.append(Prompts(call, [row[: min(length, max_length or length)].tolist() for row, length in rows]))
    return found


def first_mismatch(stepper: Stepper, artifact: Artifact, calls: Sequence[ReferenceCall]) -> str | None:
    """Words for the first prompt that the stepper gets wrong.

    `calls` are those of the step's method, and have answers.
    """
    usable = prompts(artifact, artifact.method_of(artifact.step()), calls)
    if not calls[0].work and all(each.call is not calls[0] for each in usable):
        return "the example inputs all start with padding, so they cannot check it"
    for each in usable:
        taken, answer = each.run(stepper), each.answer
        assert answer is not None
        if not (gap := answer.measure(each.sample(taken.logits).astype(np.float32))).within(answer.tolerance):
            length = max(map(len, each.tokens))
            return f"in steps, the logits of {length} tokens have {gap}, where {answer.tolerance:.2g} is allowed"
        if taken.mismatch:
            return taken.mismatch
    return None


def _pieces(length: int) -> list[tuple[int, int]]:
    cuts = {0, length // 4, *range(_PIECE, length, _PIECE), *range(max(length - 2, 0), length + 1)}
    return list(pairwise(sorted(cuts)))


def wrong_choice(batch: Batch, logits: Array, choices: Array) -> str | None:
    expected = sampling.sample_tokens(logits, batch.settings, batch.edits)
    for row, setting, ours, theirs in zip(logits, batch.settings, choices, expected, strict=True):
        scores, count = sampling.final_scores(row, setting, batch.edits), 2 + 2 * setting[paging.TOP_LOGPROBS]
        if not 0 <= ours[0] < len(row) or scores[ours[0]] < scores[theirs[0]] - 1e-3:
            return f"it chooses the token {ours[0]} where it should choose {theirs[0]}"
        logprobs = [choice[1:count:2].view(np.float32) for choice in (ours, theirs)]
        if ours[0] == theirs[0] and not np.allclose(logprobs[0], logprobs[1], rtol=1e-4, atol=1e-3, equal_nan=True):
            return f"it gives the log-probabilities {logprobs[0]} for {logprobs[1]}"
    return None

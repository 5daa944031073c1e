"""Check a device's steps: taken piece by piece, the reference's prompts must give the reference's logits."""

import math
from collections.abc import Mapping, Sequence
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
from anychip.core.paging import Batch, SamplingRow
from anychip.core.records import replace
from anychip.runtime.fixed_cache import FixedCache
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
_PENALISED = (
    SamplingRow(5.0, key=3, penalties=(0.8, 0, 0, 0)),
    SamplingRow(penalties=(0, 1.5, -1e4, 0)),
    SamplingRow(edits=paging.logit_edits([0], -1.5, 1e4), penalties=(0, 1.5, 0, -2e4)),
)


def _masked(vocabulary: int) -> tuple[SamplingRow, ...]:
    """Each mask allows one bit of every word, and one of them rules out a token that an edit favours."""
    first, second = (np.full(paging.mask_words(vocabulary), word, np.int32) for word in (1, 2))
    return SamplingRow(1.5, key=4, mask=first), SamplingRow(edits=paging.logit_edits([0], 1, 1e4), mask=second)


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
    encoder_inputs: Sequence[Mapping[str, Array]] = ()  # of each prompt, for an encoder-decoder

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
        encoded = list(map(stepper.embed, self.encoder_inputs))
        try:
            return self._run(stepper, FixedCache(stepper, len(self.tokens), max(map(len, self.tokens)) + 1, encoded))
        finally:
            stepper.allocate([])

    def _run(self, stepper: Stepper, cache: FixedCache) -> StepResults:
        logits, mismatch, probes = [], None, []
        every = _WAYS + _PENALISED * stepper.layout.takes_penalties
        every += _masked(stepper.vocabulary) * stepper.layout.takes_masks
        for turn, pieces in enumerate(self.steps):
            keeps = turn + 1 < len(self.steps)
            runs = [cache.chunk(n, self.tokens[n][start:end], start, rows, keeps) for n, start, end, rows in pieces]
            ways = list(islice(cycle(every), turn, turn + sum(run.wanted for run in runs)))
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
    settings, found = artifact.manifest.generation, []
    names, max_length = [spec.name for spec in method.signature.inputs], settings.max_length
    prefix = "decoder_" * any(group.kind == "cross" for group in settings.groups)
    for call in [*calls[:1], *(call for call in calls[1:] if call.work)]:
        given = dict(zip(names, call.inputs, strict=True))
        rows = _unpadded(ids := given[f"{prefix}input_ids"], given.get(f"{prefix}attention_mask"))
        inputs = _encoder_inputs(artifact.entries[settings.encoder], given) if prefix and settings.encoder else ()
        if inputs is not None and any(map(len, rows)) and not (call.work and max_length and ids.shape[1] > max_length):
            found.append(Prompts(call, [row[:max_length].tolist() for row in rows], inputs))
    return found


def _unpadded(values: Array, mask: Array | None) -> list[Array]:
    """The first rows, each up to its first padding."""
    rows = list(values[:_MAX_PROMPTS])
    lengths = map(len, rows) if mask is None else mask.astype(bool).cumprod(1).sum(1)
    return [row[:length] for row, length in zip(rows, lengths, strict=False)]


def _encoder_inputs(encoder: Entry, given: Mapping[str, Array]) -> list[dict[str, Array]] | None:
    """The encoder takes no mask, so there are none unless all padding is at the end."""
    name, mask = encoder.signature.inputs[0].name, given.get("attention_mask")
    if mask is not None and ((mask.astype(bool).cumprod(1) != mask).any() or not mask[:, 0].all()):
        return None
    return [{name: row[None]} for row in _unpadded(given[name], mask)]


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
    expected, (settings, edits, *others, masks, numbers) = sampling.sample_step(logits, batch), sampling.operands(batch)
    rows = zip(logits, settings, *others, numbers, choices, expected, strict=True)
    for row, setting, penalties, latest, number, ours, theirs in rows:
        mask = sampling.mask_at(masks, number, len(row))
        scores = sampling.final_scores(row, setting, edits, penalties, latest, mask)
        count = 2 + 2 * setting[paging.TOP_LOGPROBS]
        if not 0 <= ours[0] < len(row) or scores[ours[0]] < scores[theirs[0]] - 1e-3:
            return f"it chooses the token {ours[0]} where it should choose {theirs[0]}"
        logprobs = [choice[1:count:2].view(np.float32) for choice in (ours, theirs)]
        if ours[0] == theirs[0] and not np.allclose(logprobs[0], logprobs[1], rtol=1e-4, atol=1e-3, equal_nan=True):
            return f"it gives the log-probabilities {logprobs[0]} for {logprobs[1]}"
    return None

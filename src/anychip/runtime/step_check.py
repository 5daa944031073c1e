"""Check a device's steps: taken piece by piece, the reference's prompts must give the reference's logits."""

from collections.abc import Sequence
from itertools import accumulate, cycle, islice, pairwise, zip_longest

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.reference import Call, sample_positions
from anychip.core import paging, sampling
from anychip.core.dtypes import Array
from anychip.core.paging import PAGE, Batch, Choosing, Run
from anychip.core.records import replace
from anychip.core.sizes import ceil_div
from anychip.runtime.stepper import Stepper

_MOST_PROMPTS, _PIECE = 3, 512  # tokens of a prompt in one step
_ROWS, _ROWS_IF_LARGE = 64, 8  # of logits, for the last tokens of a piece
_WAYS = (
    Choosing(runners_up=2),
    Choosing(1.5, key=0x123456789ABCDEF),
    Choosing(0.9, 0.6, key=1),
    Choosing(2.0, 0.8, 2, key=2),
    Choosing(edits=paging.edits_of([0], 1.5, 1e4)),
)


def first_mismatch(stepper: Stepper, artifact: Artifact, calls: Sequence[Call]) -> str | None:
    """`calls` are those of the file's `forward`. The stepper is left without caches."""
    assert artifact.manifest.generation is not None
    names, longest = [spec.name for spec in artifact.main.signature.inputs], artifact.manifest.generation.longest
    for call in [calls[0], *(call for call in calls[1:] if call.work)]:
        given = dict(zip(names, call.inputs, strict=True))
        ids = given["input_ids"][:_MOST_PROMPTS]
        lengths = given.get("attention_mask", np.ones_like(ids))[: len(ids)].astype(bool).cumprod(1).sum(1)
        if not lengths.any() and not call.work:
            return "the example inputs all start with padding, so they cannot check it"
        if not lengths.any() or (call.work and longest and ids.shape[1] > longest):
            continue
        prompts = [row[: min(length, longest or length)].tolist() for row, length in zip(ids, lengths, strict=True)]
        if mismatch := _mismatch(stepper, prompts, call):
            return mismatch
    return None


def _mismatch(stepper: Stepper, prompts: list[list[int]], call: Call) -> str | None:
    answer = next(answer for answer in call.answers or () if answer.name == "logits").sampled()
    pages = len(prompts) * ceil_div(max(map(len, prompts)) + 1, PAGE)
    stepper.allocate(pages)
    try:
        logits, fault = _in_pieces(stepper, prompts, pages, _ROWS_IF_LARGE if call.work else _ROWS)
    finally:
        stepper.allocate(0)
    size, expected = int(np.prod(answer.shape)), answer.values.ravel()
    prompt, position, token = np.unravel_index(sample_positions(size, expected.size), answer.shape)
    actual, taken = np.zeros(expected.size, np.float32), np.zeros(expected.size, bool)
    for (its_prompt, its_position), row in logits.items():
        here = (prompt == its_prompt) & (position == its_position)
        actual[here], taken = row[token[here]], taken | here
    part = replace(answer, shape=(int(taken.sum()),), values=expected[taken])
    if not (gap := part.measure(actual[taken])).within(answer.tolerance):
        length = max(map(len, prompts))
        return f"in steps, the logits of {length} tokens have {gap}, where {answer.tolerance:.2g} is allowed"
    return fault


def _in_pieces(
    stepper: Stepper, prompts: list[list[int]], page_count: int, most_rows: int
) -> tuple[dict[tuple[int, int], Array], str | None]:
    """Each prompt in long pieces, and then token by token. The logits are by prompt and position."""
    pages = [range(page_count - n, 0, -len(prompts)) for n in range(len(prompts))]
    logits, fault = dict[tuple[int, int], Array](), None
    for turn, spans in enumerate(zip_longest(*(_pieces(len(prompt)) for prompt in prompts))):
        pieces = [(n, *span) for n, span in enumerate(spans) if span]
        runs = [Run(prompts[n][start:end], start, pages[n], min(end - start, most_rows)) for n, start, end in pieces]
        ways = list(islice(cycle(_WAYS), turn, turn + sum(run.wanted for run in runs)))
        choices, rows = stepper.start(batch := paging.batch_of(runs, ways))(), stepper.logits()
        fault = fault or wrong_choice(batch, rows, choices)
        for (n, _, end), run, last in zip(pieces, runs, accumulate(run.wanted for run in runs), strict=True):
            logits |= {(n, end - back): rows[last - back].astype(np.float32) for back in range(1, run.wanted + 1)}

    def again(token: int) -> bytes:
        """In place of the last token."""
        stepper.start(paging.batch_of([runs[-1]._replace(tokens=[token])], [Choosing()]))
        return stepper.logits().tobytes()

    if again(-len(choices)) != again(int(choices[-1, 0])):
        return logits, "a step does not get the token that the last one chose"
    return logits, fault


def _pieces(length: int) -> list[tuple[int, int]]:
    cuts = {0, length // 4, *range(_PIECE, length, _PIECE), *range(max(length - 2, 0), length + 1)}
    return list(pairwise(sorted(cuts)))


def wrong_choice(batch: Batch, logits: Array, choices: Array) -> str | None:
    expected = sampling.choose(logits, batch.settings, batch.edits)
    for row, setting, ours, theirs in zip(logits, batch.settings, choices, expected, strict=True):
        scores, count = sampling.final_scores(row, setting, batch.edits), 2 + 2 * setting[paging.RUNNERS_UP]
        if not 0 <= ours[0] < len(row) or scores[ours[0]] < scores[theirs[0]] - 1e-3:
            return f"it chooses the token {ours[0]} where it should choose {theirs[0]}"
        logprobs = [choice[1:count:2].view(np.float32) for choice in (ours, theirs)]
        if ours[0] == theirs[0] and not np.allclose(logprobs[0], logprobs[1], rtol=1e-4, atol=1e-3, equal_nan=True):
            return f"it gives the log-probabilities {logprobs[0]} for {logprobs[1]}"
    return None

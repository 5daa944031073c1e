"""Check a device's steps: taken piece by piece, the reference's prompts must give the reference's logits."""

from collections.abc import Sequence
from itertools import accumulate, cycle, islice

import numpy as np

from anychip import paging
from anychip.artifact.reference import Call, sample_positions
from anychip.dtypes import Array
from anychip.numerics import difference
from anychip.paging import PAGE, Batch, Choosing, Run
from anychip.program import Signature
from anychip.runtime import sampling
from anychip.runtime.stepper import Stepper

_MOST_PROMPTS, _PAGES = 3, 5  # for each prompt
_WAYS = (
    Choosing(runners_up=2),
    Choosing(1.5, key=0x123456789ABCDEF),
    Choosing(0.9, 0.6, key=1),
    Choosing(2.0, 0.8, 2, key=2),
    Choosing(edits=paging.edits_of([0], 1.5, 1e4)),
)


def first_mismatch(stepper: Stepper, signature: Signature, calls: Sequence[Call]) -> str | None:
    """`signature` and `calls` are those of the file's `main`. The stepper is left without caches."""
    given = {spec.name: array for spec, array in zip(signature.inputs, calls[0].inputs, strict=True)}
    answer = next(answer for answer in calls[0].answers or () if answer.name == "logits")
    ids = given["input_ids"][:_MOST_PROMPTS, : _PAGES * PAGE - 1]
    lengths = given.get("attention_mask", np.ones_like(ids))[: len(ids), : ids.shape[1]].astype(bool).cumprod(1).sum(1)
    if not lengths.any():
        return "the example inputs all start with padding, so they cannot check it"
    stepper.allocate(_MOST_PROMPTS * _PAGES)
    try:
        logits, fault = _in_pieces(stepper, [row[:length].tolist() for row, length in zip(ids, lengths, strict=True)])
    finally:
        stepper.allocate(0)
    size, expected = int(np.prod(answer.shape)), answer.values.ravel()
    prompt, position, token = np.unravel_index(sample_positions(size, expected.size), answer.shape)
    taken = position < np.append(lengths, 0)[np.minimum(prompt, len(lengths))]
    gap = difference(logits[prompt[taken], position[taken], token[taken]], expected[taken])
    if not gap.within(answer.tolerance):
        return f"in steps, its logits have {gap}, where {answer.tolerance:.2g} is allowed"
    return fault


def _in_pieces(stepper: Stepper, prompts: list[list[int]]) -> tuple[Array, str | None]:
    """Each prompt in two long pieces, and then token by token."""
    logits = np.zeros((len(prompts), max(map(len, prompts)), stepper.vocabulary), np.float32)
    pages = [range(len(prompts) * _PAGES - n, 0, -len(prompts)) for n in range(len(prompts))]
    cuts = [[0, len(prompt) // 4, *range(len(prompt) - 2, len(prompt) + 1)] for prompt in prompts]
    fault = None
    for turn in range(4):
        pieces = [
            (n, max(cut[turn], 0), cut[turn + 1]) for n, cut in enumerate(cuts) if cut[turn + 1] > max(cut[turn], 0)
        ]
        if not pieces:
            continue
        runs = [Run(prompts[n][start:end], start, pages[n], end - start) for n, start, end in pieces]
        ways = list(islice(cycle(_WAYS), turn, turn + sum(run.wanted for run in runs)))
        choices, rows = stepper.start(batch := paging.batch_of(runs, ways))(), stepper.logits()
        fault = fault or wrong_choice(batch, rows, choices)
        for (n, start, end), last in zip(pieces, accumulate(run.wanted for run in runs), strict=True):
            logits[n, start:end] = rows[last - (end - start) : last]

    def again(token: int) -> bytes:
        """In place of the last token."""
        stepper.start(paging.batch_of([runs[-1]._replace(tokens=[token])], [Choosing()]))
        return stepper.logits().tobytes()

    if again(-len(choices)) != again(int(choices[-1, 0])):
        return logits, "a step does not get the token that the last one chose"
    return logits, fault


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

"""Check a device's LoRA terms: with seeded adapters in one batch, a reference call must give its adapted logits."""

from collections.abc import Sequence

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.reference import ReferenceCall
from anychip.core import paging
from anychip.core.dtypes import Array
from anychip.core.records import replace
from anychip.runtime.checking import step_check
from anychip.runtime.fixed_cache import FixedCache
from anychip.runtime.stepper import Stepper
from anychip.weights import seeded_adapters


def first_mismatch(stepper: Stepper, artifact: Artifact, calls: Sequence[ReferenceCall]) -> str | None:
    """Words for a call that the stepper gets wrong. It is left without adapters, and without a KV cache."""
    adapted = [replace(call, answers=[call.adapted]) for call in calls if call.adapted]
    if stepper.layout.room is None or not adapted:
        return None
    for each in step_check.prompts(artifact, artifact.method_of(artifact.step()), adapted):
        try:
            stepper.use_adapters(seeded_adapters.adapters(stepper.layout.room, each.call.gains))
            logits, answer = _logits(stepper, each), each.answer
        finally:
            stepper.use_adapters([])
        assert answer is not None
        if not (gap := answer.measure(each.sample(logits).astype(np.float32))).within(answer.tolerance):
            return f"with seeded LoRA adapters, the logits have {gap}, where {answer.tolerance:.2g} is allowed"
    return None


def _logits(stepper: Stepper, prompts: step_check.Prompts) -> Array:
    tokens, logits = prompts.tokens, []
    cache = FixedCache(stepper, len(tokens), max(map(len, tokens)), list(map(stepper.embed, prompts.encoder_inputs)))
    for pieces in prompts.steps:
        chunks = [
            cache.chunk(n, tokens[n][start:end], start, rows)._replace(adapter=seeded_adapters.number_for(n))
            for n, start, end, rows in pieces
        ]
        stepper.start(paging.make_batch(chunks, [paging.SamplingRow()] * sum(chunk.wanted for chunk in chunks)))
        logits.append(stepper.logits().copy())
    return np.concatenate(logits)

"""Rows of logits with every mix of sampling settings."""

import numpy as np

from anychip.core.paging import Pages, SamplingRow, SequenceChunk, logit_edits, make_batch


def ways(vocabulary, count, seed=0):
    random = np.random.default_rng(seed)

    def one(n):
        tokens = random.permutation(vocabulary)[: random.choice([1, min(vocabulary, 1300)])]
        edits = logit_edits(tokens, random.uniform(0.5, 2, len(tokens)), random.normal(0, 2, len(tokens)))
        top_p, top_k = (1, 0.9, 1, 0.3, 1e-9)[n % 5], (0, 0, 1, 7, 0, vocabulary - 1, 30)[n % 7]
        key = int(random.integers(2**63)) * 2
        return SamplingRow((0.7, 1.3, 0, 20)[n % 4], top_p, top_k, key, (0, 20, 3)[n % 3], edits if n % 6 < 3 else None)

    return [one(n) for n in range(count)]


def logits_and_settings(vocabulary, count):
    """Every other row has many ties, and the first has tokens that are ruled out."""
    logits = np.random.default_rng(1).normal(0, 3, (count, vocabulary)).astype(np.float32)
    logits[1::2], logits[0, ::3] = logits[1::2].round(), -np.inf
    return make_batch([SequenceChunk([0] * count, 0, [Pages([1])], count)], ways(vocabulary, count)), logits

"""Rows of logits with every mix of sampling settings."""

import numpy as np

from anychip.core.paging import Pages, SamplingRow, SequenceChunk, logit_edits, make_batch, mask_words


def ways(vocabulary, count, seed=0):
    random = np.random.default_rng(seed)

    def one(n):
        tokens = random.permutation(vocabulary)[: random.choice([1, min(vocabulary, 1300)])]
        divisors = random.uniform(0.5, 2, len(tokens)) * random.choice([-1, 1], len(tokens))
        edits = logit_edits(tokens, divisors, random.normal(0, 2, len(tokens))) if n % 6 < 3 else None
        # Presence and frequency lift the row's own token to about the greatest, or far past it.
        penalties = (0, 0.5, 1, 0.05)[n // 2 % 4], (0.6, 0, 1.4)[n // 3 % 3], (-6, -90)[n % 2], (-5, 80)[n % 8 == 1]
        top_p, top_k = (1, 0.9, 1, 0.3, 1e-9)[n % 5], (0, 0, 1, 7, 0, vocabulary - 1, 30)[n % 7]
        key = int(random.integers(2**63)) * 2
        return SamplingRow((0.7, 1.3, 0, 20)[n % 4], top_p, top_k, key, (0, 20, 3)[n % 3], edits, penalties, mask(n))

    def mask(n):
        """About half of the tokens, or five. Bits past the vocabulary are set, and mean nothing."""
        allowed = np.arange(32 * mask_words(vocabulary)) >= vocabulary
        allowed[random.permutation(vocabulary)[: (vocabulary // 2, 5)[n % 2]]] = allowed[vocabulary - 2] = True
        return np.packbits(allowed, bitorder="little").view(np.int32) if n % 11 in (1, 2, 5, 6, 10) else None

    return [one(n) for n in range(count)]


def logits_and_settings(vocabulary, count):
    """Every other row has many ties, and the first has tokens that are ruled out."""
    logits = np.random.default_rng(1).normal(0, 3, (count, vocabulary)).astype(np.float32)
    logits[1::2], logits[0, ::3] = logits[1::2].round(), -np.inf
    return make_batch(
        [SequenceChunk([1 + n % 2 for n in range(count)], 0, [Pages([1])], count)], ways(vocabulary, count)
    ), logits

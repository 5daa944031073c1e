"""Logits as probabilities."""

import numpy as np

from anychip.core.dtypes import Array


def softmax(logits: Array) -> Array:
    """Along the last axis."""
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(logits - np.logaddexp(logits, 0)))

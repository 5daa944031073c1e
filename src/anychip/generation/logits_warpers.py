"""The settings of a generation config that rule out unlikely tokens. No kernel has them, so the host draws."""

from dataclasses import dataclass

import numpy as np

from anychip.core.dtypes import Array


@dataclass(frozen=True)
class LogitsWarpers:
    """Typical, epsilon and eta sampling.

    As in transformers, they follow min-p in this order, each on the probabilities that the others have left.
    """

    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0

    def kept(self, scores: Array) -> Array:
        """The tokens that may be drawn, from their logits over the temperature."""
        tokens = np.flatnonzero(np.exp(scores - scores.max()) > 0)
        if not len(tokens):  # the logits are not finite
            return tokens
        if self.typical_p < 1:
            chances = _softmax(scores[tokens])
            order = np.argsort(distances := np.abs(np.log(chances) + _entropy(chances)))
            last = order[min(int(np.searchsorted(np.cumsum(chances[order]), self.typical_p)), len(order) - 1)]
            tokens = tokens[distances <= distances[last]]
        tokens = tokens[_likely(_softmax(scores[tokens]), self.epsilon_cutoff)]
        chances, eta = _softmax(scores[tokens]), self.eta_cutoff
        return tokens[_likely(chances, min(eta, eta**0.5 * np.exp(-_entropy(chances))))]


def _softmax(scores: Array) -> Array:
    return np.asarray(np.exp(scores - np.logaddexp.reduce(scores)))


def _entropy(chances: Array) -> float:
    return float(-np.nansum(chances * np.log(chances)))


def _likely(chances: Array, minimum: float) -> Array:
    """Which tokens are likely enough. The likeliest token always is."""
    return np.asarray(chances >= min(minimum, chances.max()))

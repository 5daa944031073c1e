"""One vector from the hidden states of a text's tokens, as sentence-transformers makes it."""

from collections.abc import Callable

import numpy as np

from anychip.artifact import Artifact
from anychip.dtypes import Array
from anychip.errors import ArtifactError

STATES = "last_hidden_state"
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
    "max": lambda states: states.max(0),
    "mean_sqrt_len": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1, dtype=np.float32)),
}


def pooler(artifact: Artifact, name: str | None = None) -> Callable[[Array], Array]:
    """By default the model's own, or the mean."""
    if (name := name or artifact.manifest.metadata.get("pooling", "mean")) not in _POOLINGS:
        raise ArtifactError(
            f"{artifact} pools by {name}, which is not supported. Pool its {STATES} yourself, or serve with --pooling."
        )
    return _POOLINGS[name]


def unit_length(vector: Array) -> Array:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)

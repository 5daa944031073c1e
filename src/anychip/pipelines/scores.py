"""Logits as scores, and the best of those as labels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from anychip.artifact import Artifact
from anychip.core.dtypes import Array
from anychip.errors import ArtifactError
from anychip.preprocessing.activations import sigmoid, softmax

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "raw": lambda logits: logits,
    "sigmoid": sigmoid,
    "softmax": softmax,
    "tanh": np.tanh,
}


class Scorer:
    """The activation and the labels of one model's head."""

    def __init__(self, artifact: Artifact):
        self._artifact, self._head = artifact, artifact.manifest.metadata.head

    def scores(self, logits: Array) -> Array:
        """Along the last axis."""
        if (kind := self._head.activation) not in _ACTIVATIONS:
            raise ArtifactError(f"{self._artifact} scores by {kind}, which is not supported. Call it for its logits.")
        return _ACTIVATIONS["sigmoid" if kind == "softmax" and logits.shape[-1] == 1 else kind](logits.astype("f8"))

    def label(self, number: int) -> str:
        return self._head.labels.get(number, f"LABEL_{number}")

    def best(self, logits: Array, top: int, name: Callable[[int], str] | None = None) -> list[dict[str, Any]]:
        """The `top` labels of one row of logits. `name` replaces the model's own names."""
        scores = self.scores(logits)
        best = np.argsort(-scores, stable=True)[:top]
        return [{"label": (name or self.label)(int(n)), "score": float(scores[n])} for n in best]

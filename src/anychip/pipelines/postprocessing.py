"""A model's outputs, as labels or an embedding."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from anychip.artifact import Artifact
from anychip.core.dtypes import Array
from anychip.errors import ArtifactError, InputError
from anychip.pipelines.inputs import Inputs, Text
from anychip.pipelines.pooling import Pooler

_SCORES: dict[str, Callable[[Array], Array]] = {
    "raw": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(logits - np.logaddexp(logits, 0)),
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
    "tanh": np.tanh,
}


class Postprocessor:
    """The postprocessor of one model."""

    def __init__(self, artifact: Artifact, inputs: Inputs, top: int):
        self._artifact, self._inputs, self._top = artifact, inputs, top
        self._head = artifact.manifest.metadata.head

    def read(self, outputs: Mapping[str, Array], text: Text | None) -> dict[str, Any]:
        """The labels or the embedding. There are none for a kind of model that we cannot put into words."""
        task, outputs = self._head.task, {name: array for name, array in outputs.items() if array.ndim > 1}
        if "logits" not in outputs:
            return self._embedding(outputs, text)
        if task == "classify":
            return {"labels": self._best(outputs["logits"][0], self._label)}
        if task not in ("continue", "tag", "fill") or text is None:
            return {}
        logits, tokens, backend = outputs["logits"][0, text.places], text.tokens, self._inputs.tokenizer.backend
        if task == "continue":
            return {"labels": self._best(logits[-1], self._token)}
        if task == "tag":
            places = [n for n, source in enumerate(tokens.sources) if source is not None]
            labels = [self._best(logits[n], self._label)[:1] for n in places]
        else:
            mask = self._head.mask_token
            places = [n for n, token in enumerate(tokens.ids) if token == backend.token_to_id(mask)]
            labels = [self._best(logits[n], self._token) for n in places]
            if not places:
                raise InputError(f"This model fills in gaps. Put {mask} in the text.")
        found = []
        for place, best in zip(places, labels, strict=True):
            start, end = (offset - len(text.prompt) * (tokens.sources[place] == 0) for offset in tokens.offsets[place])
            if end > 0 or not text.prompt:
                found.append({"token": tokens.names[place], "start": max(start, 0), "end": end, "labels": best})
        return {"tokens": found}

    def _embedding(self, outputs: Mapping[str, Array], text: Text | None) -> dict[str, Any]:
        if "logits_per_image" in outputs:
            return {}
        if text is not None:
            return {"embedding": self._pooler.pool(outputs, 0, text)} if Pooler.suits(outputs) else {}
        name = next((name for name in ("image_embeds", "pooler_output") if name in outputs), None)
        return {"embedding": outputs[name][0].astype(np.float32).reshape(-1)} if name else {}

    def _best(self, logits: Array, name: Callable[[int], str]) -> list[dict[str, Any]]:
        if (kind := self._head.activation) not in _SCORES:
            raise ArtifactError(f"{self._artifact} scores by {kind}, which is not supported. Call it for its logits.")
        scores = _SCORES["sigmoid" if kind == "softmax" and len(logits) == 1 else kind](logits.astype(np.float64))
        best = np.argsort(-scores, stable=True)[: self._top]
        return [{"label": name(int(n)), "score": float(scores[n])} for n in best]

    def _label(self, number: int) -> str:
        return self._head.labels.get(number, f"LABEL_{number}")

    def _token(self, number: int) -> str:
        return str(self._inputs.tokenizer.backend.decode([number], skip_special_tokens=False))

    @functools.cached_property
    def _pooler(self) -> Pooler:
        return Pooler(self._artifact, self._inputs)

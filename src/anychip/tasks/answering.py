"""A model's outputs, as labels or an embedding."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.tokenizer import read_tokenizer
from anychip.dtypes import Array
from anychip.errors import InputError
from anychip.tasks.notes import noted
from anychip.tasks.pooling import STATES, pooler, unit_length


class Answers:
    def __init__(self, artifact: Artifact, top: int):
        self._artifact, self._top, self._notes = artifact, top, artifact.manifest.metadata
        self._labels = noted(artifact, "labels", dict[str, str]) or {}

    def read(self, outputs: Mapping[str, Array], encoding: Any) -> dict[str, Any]:
        """Nothing, for a kind of model that we cannot put into words."""
        first = {name: array[0].astype(np.float32) for name, array in outputs.items() if array.ndim > 1}
        task, length = self._notes.get("task"), sum(encoding.attention_mask) if encoding else 0
        if "logits" not in first:
            return self._embedding(first, length)
        logits = first["logits"]
        if task == "classify":
            return {"labels": self._best(logits, self._label)}
        if task == "continue" and encoding:
            return {"labels": self._best(logits[length - 1], self._token)}
        if task not in ("tag", "fill") or not encoding:
            return {}
        if task == "tag":
            places = [n for n in range(length) if not encoding.special_tokens_mask[n]]
            labels = [self._best(logits[n], self._label)[:1] for n in places]
        else:
            mask = self._notes.get("mask", "")
            places = [n for n in range(length) if encoding.ids[n] == self._tokenizer.token_to_id(mask)]
            labels = [self._best(logits[n], self._token) for n in places]
            if not places:
                raise InputError(f"This model fills in gaps. Put {mask} in the text.")
        spans = [dict(zip(("start", "end"), encoding.offsets[n], strict=True)) for n in places]
        rows = zip(places, spans, labels, strict=True)
        return {"tokens": [{"token": encoding.tokens[n], **span, "labels": best} for n, span, best in rows]}

    def _embedding(self, first: Mapping[str, Array], length: int) -> dict[str, Any]:
        own = ("sentence_embedding", "text_embeds") if length else ("image_embeds", "pooler_output")
        if "logits_per_image" in first:
            return {}
        if name := next((name for name in own if name in first), None):
            return {"embedding": first[name].reshape(-1)}
        if not length or STATES not in first:
            return {}
        vector = pooler(self._artifact)(first[STATES][:length])
        return {"embedding": unit_length(vector) if noted(self._artifact, "normalize", bool) else vector}

    def _best(self, logits: Array, name: Callable[[int], str]) -> list[dict[str, Any]]:
        kind, wide = self._notes.get("scores", "softmax"), logits.astype(np.float64)
        if kind != "raw":
            apart = kind == "sigmoid" or len(wide) == 1
            wide = np.exp(wide - (np.logaddexp(wide, 0) if apart else np.logaddexp.reduce(wide)))
        return [{"label": name(int(n)), "score": float(wide[n])} for n in np.argsort(-wide, stable=True)[: self._top]]

    def _label(self, number: int) -> str:
        return self._labels.get(str(number), f"LABEL_{number}")

    def _token(self, number: int) -> str:
        return str(self._tokenizer.decode([number], skip_special_tokens=False))

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return read_tokenizer(self._artifact)

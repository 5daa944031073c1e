"""One vector from the hidden states of a text's tokens, as sentence-transformers makes it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.metadata import VectorLayer
from anychip.checkpoints import vector_layers
from anychip.core.dtypes import Array
from anychip.errors import ArtifactError, InputError
from anychip.pipelines.encoder import Encoded
from anychip.pipelines.inputs import Inputs
from anychip.preprocessing.activations import sigmoid

STATES = "last_hidden_state"
_OWN = ("sentence_embedding", "text_embeds")  # outputs that are pooled already
# Of the states that count, and of the position of the first, from 1.
_POOLINGS: dict[str, Callable[[Array, int], Array]] = {
    "mean": lambda states, _: states.sum(0) / len(states),
    "cls": lambda states, _: states[0],
    "last": lambda states, _: states[-1],
    "max": lambda states, _: states.max(0),
    "mean_sqrt_len": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, first: np.average(states, 0, np.arange(first, first + len(states), dtype="f4")),
}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": sigmoid,
    "SiLU": lambda x: x * sigmoid(x),
    "GELU": lambda x: x * (1 + np.vectorize(math.erf, [np.float32])(x / 2**0.5)) / 2,
}


class Pooler:
    """The pooling of one model, and the modules after it."""

    def __init__(self, artifact: Artifact, inputs: Inputs, pooling: str | None = None):
        """By default the model's own pooling, or the mean. The vectors of several modes are joined."""
        outputs = {spec.name for spec in artifact.forward().signature.outputs}
        self._own = None if pooling else next((name for name in _OWN if name in outputs), None)
        self._inputs, self._settings = inputs, artifact.manifest.metadata.pooling
        self._modes = pooling.split(" and ") if pooling else self._settings.modes
        self.truncate_dim = self._settings.truncate_dim  # the folder's own
        layers = () if self._own else self._settings.layers
        if not self._own and not _POOLINGS.keys() >= {*self._modes}:
            raise ArtifactError(
                f"{artifact} pools by {' and '.join(self._modes)}, which is not supported. Pool its {STATES} yourself,"
                " or serve with --pooling."
            )
        if unknown := [layer.activation for layer in layers if layer.activation not in _ACTIVATIONS]:
            raise ArtifactError(f"{artifact} has a Dense module with {unknown[0]}, which is not supported.")
        if layers and pooling and len(self._settings.modes) > 1:
            raise InputError("The model's Dense module reads the vectors of several poolings. Leave out --pooling.")
        self._layers = [(layer, vector_layers.stored(artifact, number)) for number, layer in enumerate(layers)]

    @staticmethod
    def suits(outputs: Collection[str]) -> bool:
        return any(name in outputs for name in (STATES, *_OWN))

    def skipped(self, prompt: str) -> int:
        """The tokens that are not pooled: the prompt's, with the start token but not a special token at its end."""
        tokenizer = self._inputs.tokenizer if prompt and not self._settings.include_prompt else None
        if tokenizer is None or not (ids := tokenizer.encode(prompt)):
            return 0
        return len(ids) - (ids[-1] in tokenizer.special_tokens)

    def embed(self, texts: Sequence[tuple[Encoded, int]]) -> Array:
        """A whole vector for each text, which comes with the number of its tokens that are `skipped`."""
        if self._own:
            return np.stack([np.asarray(text.outputs[self._own], np.float32).reshape(-1) for text, _ in texts])
        vectors = np.stack([self._pooled(text, skipped) for text, skipped in texts])
        for layer, weights in self._layers:
            vectors = _applied(layer, weights, vectors)
        return unit_length(vectors) if self._settings.normalize else vectors

    def scaled(self, vectors: Array) -> Array:
        """Normalise to length 1, unless the folder compares its vectors in a way that their lengths count for."""
        return unit_length(vectors) if self._settings.similarity == "cosine" else vectors

    def _pooled(self, text: Encoded, skipped: int) -> Array:
        if not len(states := np.asarray(text.by_token(STATES)[skipped:], np.float32)):
            raise InputError("The text has no tokens beside its prompt, which this model does not pool.")
        return np.concatenate([_POOLINGS[mode](states, skipped + 1) for mode in self._modes])


def _applied(layer: VectorLayer, weights: Mapping[str, Array], x: Array) -> Array:
    if layer.kind == "Normalize":
        return unit_length(x)
    if layer.kind == "LayerNorm":
        centred = x - x.mean(-1, keepdims=True)
        return np.asarray(
            centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weights["norm.weight"] + weights["norm.bias"]
        )
    y = _ACTIVATIONS[layer.activation](x @ weights["linear.weight"].T + weights.get("linear.bias", 0))
    if layer.residual:
        y = y + (x @ weights["residual.weight"].T if "residual.weight" in weights else x)
    return y


def unit_length(vectors: Array) -> Array:
    """Along the last axis."""
    return np.asarray(vectors / np.maximum(np.sqrt(np.vecdot(vectors, vectors)), 1e-12)[..., None])

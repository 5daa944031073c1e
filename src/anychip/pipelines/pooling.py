"""One vector from the hidden states of a text's tokens, as sentence-transformers makes it."""

from collections.abc import Callable, Mapping

import numpy as np

from anychip.artifact import Artifact
from anychip.core.dtypes import Array
from anychip.errors import ArtifactError, InputError
from anychip.pipelines.inputs import Inputs, Text

STATES = "last_hidden_state"
_OWN = ("sentence_embedding", "text_embeds")  # outputs that are pooled already
# Of the states that count, and of their positions from 1.
_POOLINGS: dict[str, Callable[[Array, Array], Array]] = {
    "mean": lambda states, _: states.mean(0),
    "cls": lambda states, _: states[0],
    "last": lambda states, _: states[-1],
    "max": lambda states, _: states.max(0),
    "mean_sqrt_len": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, positions: np.average(states, 0, positions),
}


class Pooler:
    """The pooling of one model."""

    def __init__(self, artifact: Artifact, inputs: Inputs, pooling: str | None = None):
        """By default the model's own pooling, or the mean. The vectors of several modes are joined."""
        outputs = {spec.name for spec in artifact.forward().signature.outputs}
        self._own = None if pooling else next((name for name in _OWN if name in outputs), None)
        self._inputs, self._settings = inputs, artifact.manifest.metadata.pooling
        self._modes = pooling.split(" and ") if pooling else self._settings.modes
        if not self._own and not _POOLINGS.keys() >= {*self._modes}:
            raise ArtifactError(
                f"{artifact} pools by {' and '.join(self._modes)}, which is not supported. Pool its {STATES} yourself,"
                " or serve with --pooling."
            )

    @staticmethod
    def suits(outputs: Mapping[str, Array]) -> bool:
        return not outputs.keys().isdisjoint((STATES, *_OWN))

    def pool(self, outputs: Mapping[str, Array], row: int, text: Text) -> Array:
        if self._own:
            return np.array(outputs[self._own][row], np.float32).reshape(-1)[: self._settings.truncate_dim]
        first = 0 if self._settings.include_prompt else self._prompt_length(text.prompt)
        if not len(states := outputs[STATES][row, text.places][first:].astype(np.float32)):
            raise InputError("The text has no tokens beside its prompt, which this model does not pool.")
        positions = np.arange(first + 1, first + len(states) + 1, dtype=np.float32)
        vector = np.concatenate([_POOLINGS[mode](states, positions) for mode in self._modes])
        return (unit_length(vector) if self._settings.normalize else vector)[: self._settings.truncate_dim]

    def scaled(self, vector: Array) -> Array:
        """Normalise to length 1, unless the folder compares its vectors in a way that their lengths count for."""
        return unit_length(vector) if self._settings.similarity == "cosine" else vector

    def _prompt_length(self, prompt: str) -> int:
        """The prompt's tokens, with the start token, but not with a special token at its end."""
        tokenizer = self._inputs.tokenizer
        if not prompt or not (ids := tokenizer.encode(prompt)):
            return 0
        return len(ids) - (ids[-1] in tokenizer.special_tokens)


def unit_length(vector: Array) -> Array:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)

"""An image's labels among any that the user names, from a model such as CLIP."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from anychip.artifact import Artifact
from anychip.pipelines.classification import CandidateLabels
from anychip.pipelines.images import image_inputs
from anychip.pipelines.inputs import Inputs
from anychip.pipelines.task import Answer, Item, Loaded, Task
from anychip.preprocessing.activations import sigmoid, softmax


@dataclass(frozen=True)
class ZeroShotImageOptions(CandidateLabels):
    hypothesis_template: Annotated[str, Meta(description="a text with {} in it")] = "This is a photo of {}."


class ZeroShotImageClassification(Task):
    """Each label is scored by how like the image a sentence that names it is."""

    Options = ZeroShotImageOptions

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        self._inputs, self._signature = Inputs(self.artifact), self.artifact.forward().signature
        # SigLIP scores each label on its own, and was trained on texts that are padded to its whole length.
        self._is_siglip = self.artifact.manifest.metadata.head.activation == "sigmoid"

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        compares = any(spec.name == "logits_per_image" for spec in artifact.forward().signature.outputs)
        return compares and {"image", "candidate_labels"} <= given and given.isdisjoint(("text", "audio"))

    def answers(self, items: Sequence[Item], options: ZeroShotImageOptions) -> Iterator[tuple[int, Answer]]:
        inputs, labels = self._inputs, options.labels
        texts = inputs.truncated([inputs.tokenizer.tokens(text) for text in options.hypotheses()])
        length = inputs.batcher.max_length if self._is_siglip else max(inputs.batcher.shortest, *map(len, texts))
        rows = [tokens.padded(length, inputs.settings)[0] for tokens in texts]
        names = [spec.name for spec in self._signature.inputs if spec.name in rows[0]]
        arrays = {name: np.array([row[name] for row in rows]) for name in names}
        for number, item in enumerate(items):
            outputs = self.loaded.model.run(arrays | image_inputs(self.artifact, item.image))
            scores = (sigmoid if self._is_siglip else softmax)(np.asarray(outputs["logits_per_image"], np.float64)[0])
            best = np.argsort(-scores, stable=True)
            yield number, {"labels": [{"label": labels[n], "score": float(scores[n])} for n in best]}

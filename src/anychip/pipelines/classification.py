"""The labels of a text or a pair: the model's own, or any that an entailment model is asked about."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from anychip.artifact import Artifact
from anychip.errors import InputError
from anychip.pipelines.task import Answer, Item, Loaded
from anychip.pipelines.text_task import Rows, TextTask
from anychip.preprocessing.activations import softmax
from anychip.preprocessing.tokenizer import Tokens
from anychip.support.options import Flag


def reranks(artifact: Artifact) -> bool:
    """Whether it is a classifier with one logit."""
    shapes = {spec.name: spec.shape[1:] for spec in artifact.forward().signature.outputs}
    return artifact.manifest.metadata.head.task == "classify" and shapes.get("logits") == (1,)


class Classification(TextTask):
    """A model with one logit, as a reranker has, also gives that label's "score"."""

    @classmethod
    def reads(cls, task: str | None, outputs: set[str]) -> bool:
        return task == "classify"

    def read(self, done: Sequence[tuple[Item, Rows]], options: Any) -> list[Answer]:
        answers: list[Answer] = []
        for _, (row,) in done:
            labels = self.scorer.best(logits := row.outputs["logits"][0], self.top)
            answers.append({"labels": labels} | ({"score": labels[0]["score"]} if len(logits) == 1 else {}))
        return answers


@dataclass(frozen=True)
class CandidateLabels:
    candidate_labels: Annotated[list[str] | str, Meta(description="a list of texts, or one text with commas")]
    hypothesis_template: Annotated[str, Meta(description="a text with {} in it")] = "This example is {}."

    @property
    def labels(self) -> list[str]:
        given = self.candidate_labels
        return [label.strip() for label in given.split(",") if label.strip()] if isinstance(given, str) else given

    def hypotheses(self) -> list[str]:
        if not self.labels:
            raise InputError("Give at least one of candidate_labels.")
        if self.hypothesis_template.count("{}") != 1:
            raise InputError("The hypothesis_template must have {} once, where each label goes.")
        return [self.hypothesis_template.replace("{}", label) for label in self.labels]


@dataclass(frozen=True)
class ZeroShotOptions(CandidateLabels):
    multi_label: Flag = False


class ZeroShotClassification(TextTask):
    """Each label is scored by how surely the text entails a hypothesis that names it."""

    Options = ZeroShotOptions

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        labels = self.artifact.manifest.metadata.head.labels
        entailing = [number for number, label in labels.items() if label.lower().startswith("entail")]
        if not entailing or len(labels) < 2:
            raise InputError(
                "candidate_labels needs a model that was trained on entailment, such as facebook/bart-large-mnli."
                f" This one's labels are {', '.join(labels.values()):.200}."
            )
        self._entailment = entailing[0]

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        return "candidate_labels" in given and super().suits(artifact, given)

    @classmethod
    def reads(cls, task: str | None, outputs: set[str]) -> bool:
        return task == "classify"

    def rows(self, items: Sequence[Item], options: ZeroShotOptions) -> list[list[Tokens]]:
        if items[0].pair is not None:
            raise InputError("With candidate_labels, the second text is the hypothesis. Give no pair.")
        hypotheses, rows = options.hypotheses(), []
        for item in items:
            pairs = self.tokenizer.batch([(item.text, hypothesis) for hypothesis in hypotheses])
            rows.append(self.inputs.truncated(pairs, only=0))
        return rows

    def read(self, done: Sequence[tuple[Item, Rows]], options: ZeroShotOptions) -> list[Answer]:
        return [{"labels": self._labels(rows, options)} for _, rows in done]

    def _labels(self, rows: Rows, options: ZeroShotOptions) -> list[dict[str, Any]]:
        logits, labels = np.concatenate([row.outputs["logits"] for row in rows]).astype(np.float64), options.labels
        if options.multi_label or len(labels) == 1:  # each against its contradiction, the label at the other end
            scores = softmax(logits[:, [0 if self._entailment else -1, self._entailment]])[:, 1]
        else:
            scores = softmax(logits[:, self._entailment])
        return [{"label": labels[n], "score": float(scores[n])} for n in np.argsort(-scores, stable=True)]

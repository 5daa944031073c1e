"""What the tasks that read texts share: each item becomes rows of tokens, which run in batches with those of others."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from anychip.artifact import Artifact
from anychip.pipelines.encoder import Encoded, Encoder
from anychip.pipelines.inputs import Inputs, Prompted, chunks
from anychip.pipelines.scores import Scorer
from anychip.pipelines.task import Answer, Item, Loaded, Task
from anychip.preprocessing.tokenizer import Tokens

Rows = Sequence[Encoded]


class TextTask(Task):
    """A task for a text or a pair of texts."""

    Options: ClassVar[type] = Prompted
    alone: ClassVar[bool] = False  # no two texts share a call

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        self.inputs, self.scorer = Inputs(self.artifact), Scorer(self.artifact)
        self.tokenizer = self.inputs.tokenizer
        self._encoder = Encoder(loaded.model, self.inputs)

    @classmethod
    def suits(cls, artifact: Artifact, given: frozenset[str]) -> bool:
        outputs = {spec.name for spec in artifact.forward().signature.outputs}
        task = artifact.manifest.metadata.head.task if "logits" in outputs else None
        return "text" in given and given.isdisjoint(("image", "audio")) and cls.reads(task, outputs)

    @classmethod
    @abstractmethod
    def reads(cls, task: str | None, outputs: set[str]) -> bool:
        """Whether it can answer from these outputs. `task` is that of the model's logits."""

    def rows(self, items: Sequence[Item], options: Any) -> list[list[Tokens]]:
        """The rows of each item. By default that is one, which is cut to the model's length."""
        return [[tokens] for tokens in self.inputs.truncated(self.whole(items, options))]

    def whole(self, items: Sequence[Item], options: Prompted) -> list[Tokens]:
        return self.tokenizer.batch([(item.text, item.pair) for item in items], self.inputs.prompt(options))

    @abstractmethod
    def read(self, done: Sequence[tuple[Item, Rows]], options: Any) -> list[Answer]:
        """The answers of the items whose rows have all run."""

    def answers(self, items: Sequence[Item], options: Any) -> Iterator[tuple[int, Answer]]:
        for chunk in chunks([(item.text, item.pair) for item in items]):
            for number, answer in self._answers(items[chunk], options):
                yield chunk.start + number, answer

    def _answers(self, items: Sequence[Item], options: Any) -> Iterator[tuple[int, Answer]]:
        rows = self.rows(items, options)
        owners = [number for number, its in enumerate(rows) for _ in its]
        begun: dict[int, dict[int, Encoded]] = {}
        for call in self._encoder.run([tokens for its in rows for tokens in its], self.alone):
            done = {}
            for row, encoded in call.items():
                (its := begun.setdefault(number := owners[row], {}))[row] = encoded
                if len(its) == len(rows[number]):
                    done[number] = items[number], [its[n] for n in sorted(begun.pop(number))]
            answers = self.read(list(done.values()), options) if done else []
            for (number, (_, own)), answer in zip(done.items(), answers, strict=True):
                yield number, {**answer, "outputs": dict(own[0].outputs)}


class RawOutputs(TextTask):
    """A model whose outputs we cannot put into words."""

    alone = True  # nor can we tell their axes

    @classmethod
    def reads(cls, task: str | None, outputs: set[str]) -> bool:
        return True

    def read(self, done: Sequence[tuple[Item, Rows]], options: Any) -> list[Answer]:
        return [{} for _ in done]

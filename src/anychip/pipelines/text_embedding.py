"""The embedding of a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from anychip.pipelines.inputs import Prompted
from anychip.pipelines.pooling import Pooler, unit_length
from anychip.pipelines.task import Answer, Item, Loaded
from anychip.pipelines.text_task import Rows, TextTask
from anychip.support.options import Flag, whole


@dataclass(frozen=True)
class EmbeddingOptions(Prompted):
    truncate_dim: Annotated[int, whole(1)] | None = None
    normalize_embeddings: Flag = False


class TextEmbedding(TextTask):
    Options = EmbeddingOptions

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        self._pooler = Pooler(self.artifact, self.inputs)

    @classmethod
    def reads(cls, task: str | None, outputs: set[str]) -> bool:
        return Pooler.suits(outputs) and outputs.isdisjoint(("logits", "logits_per_image"))

    def read(self, done: Sequence[tuple[Item, Rows]], options: EmbeddingOptions) -> list[Answer]:
        skipped = self._pooler.skipped(self.inputs.prompt(options))
        vectors = self._pooler.embed([(row, skipped) for _, (row,) in done])
        vectors = vectors[:, : options.truncate_dim or self._pooler.truncate_dim]
        vectors = unit_length(vectors) if options.normalize_embeddings else vectors
        return [{"embedding": vector.copy()} for vector in vectors]

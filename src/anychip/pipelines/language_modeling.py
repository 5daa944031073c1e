"""The likeliest tokens: for each gap in a text, or after its end."""

from collections.abc import Sequence
from typing import Any

from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.pipelines.inputs import Prompted
from anychip.pipelines.task import Answer, Item
from anychip.pipelines.text_task import Rows, TextTask
from anychip.preprocessing.tokenizer import Tokens


class _Vocabulary(TextTask):
    """A task whose labels are the tokenizer's tokens."""

    def best(self, logits: Array) -> list[dict[str, Any]]:
        decode = self.tokenizer.backend.decode
        return self.scorer.best(logits, self.top, lambda number: str(decode([number], skip_special_tokens=False)))


class NextToken(_Vocabulary):
    alone = True  # the compile does not ask a causal model how it may be padded

    @classmethod
    def reads(cls, task: str | None, outputs: set[str]) -> bool:
        return task == "continue"

    def read(self, done: Sequence[tuple[Item, Rows]], options: Any) -> list[Answer]:
        return [{"labels": self.best(row.by_token("logits")[-1])} for _, (row,) in done]


class FillMask(_Vocabulary):
    @classmethod
    def reads(cls, task: str | None, outputs: set[str]) -> bool:
        return task == "fill"

    def rows(self, items: Sequence[Item], options: Prompted) -> list[list[Tokens]]:
        rows = super().rows(items, options)
        if not all(self._gaps(tokens) for (tokens,) in rows):
            mask = self.artifact.manifest.metadata.head.mask_token
            raise InputError(f"This model fills in gaps. Put {mask} in {'each' if len(rows) > 1 else 'the'} text.")
        return rows

    def read(self, done: Sequence[tuple[Item, Rows]], options: Prompted) -> list[Answer]:
        prompt, answers = self.inputs.prompt(options), []
        for _, (row,) in done:
            logits, spans = row.by_token("logits"), row.tokens.spans(prompt)
            gaps = [
                {"token": row.tokens.names[n], "start": spans[n][0], "end": spans[n][1], "labels": self.best(logits[n])}
                for n in self._gaps(row.tokens)
                if n in spans
            ]
            answers.append({"tokens": gaps})
        return answers

    def _gaps(self, tokens: Tokens) -> list[int]:
        mask = self.tokenizer.backend.token_to_id(self.artifact.manifest.metadata.head.mask_token)
        return [place for place, token in enumerate(tokens.ids) if token == mask]

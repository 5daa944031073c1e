"""The label of each token, and the entities that those make up, as transformers' pipeline groups them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from anychip.core.dtypes import Array
from anychip.pipelines.encoder import Encoded
from anychip.pipelines.inputs import Prompted
from anychip.pipelines.task import Answer, Item, Loaded
from anychip.pipelines.text_task import Rows, TextTask
from anychip.preprocessing.activations import softmax
from anychip.preprocessing.tokenizer import Tokens
from anychip.support.options import whole

_Strategy = Annotated[Literal["simple", "first", "average", "max"], Meta(description="simple, first, average or max")]
_MARKS = ("B-", "I-", "E-", "S-", "L-", "U-")  # of the schemes BIO, BIOES and BILOU
_STRIDE = 128  # tokens that two windows share, by default


@dataclass(frozen=True)
class EntityOptions(Prompted):
    aggregation_strategy: _Strategy | None = None
    ignore_labels: Annotated[tuple[str, ...], Meta(description="a list of labels")] = ("O",)
    stride: Annotated[int, whole(0)] | None = None


class _Piece(NamedTuple):
    """A token of a text."""

    name: str
    start: int
    end: int
    scores: Array
    source: int  # as in `Tokens`
    continues: bool  # the word of the token before it


class TokenClassification(TextTask):
    """A long text is read in windows that overlap."""

    Options = EntityOptions

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        model = self.tokenizer.backend.model
        self._marks_words = bool(getattr(model, "continuing_subword_prefix", None))
        self._unknown = {getattr(model, "unk_token", None), "<unk>"}

    @classmethod
    def reads(cls, task: str | None, outputs: set[str]) -> bool:
        return task == "tag"

    def rows(self, items: Sequence[Item], options: EntityOptions) -> list[list[Tokens]]:
        if items[0].pair is not None:
            return super().rows(items, options)
        prompt, length, stride = self.inputs.prompt(options), self.inputs.batcher.cut, self._stride(options)
        return [tokens.windows(list(tokens.spans(prompt)), length, stride) for tokens in self.whole(items, options)]

    def read(self, done: Sequence[tuple[Item, Rows]], options: EntityOptions) -> list[Answer]:
        prompt, answers = self.inputs.prompt(options), []
        for item, rows in done:
            found = [each for row in rows for each in self._entities(list(self._pieces(item, row, prompt)), options)]
            entities = [each for each in found if each["entity_group"] not in options.ignore_labels]
            tokens = list(self._tokens(rows, prompt, self._stride(options)))
            answers.append({"entities": _without_overlaps(entities) if len(rows) > 1 else entities, "tokens": tokens})
        return answers

    def _stride(self, options: EntityOptions) -> int:
        return min(_STRIDE, self.inputs.batcher.cut // 4) if options.stride is None else options.stride

    def _tokens(self, rows: Rows, prompt: str, stride: int) -> Iterator[dict[str, Any]]:
        """Each token once, from the window in which it is further from the edge."""
        for number, row in enumerate(rows):
            scores, spans = self.scorer.scores(row.by_token("logits")), list(row.tokens.spans(prompt).items())
            last = len(spans) - (stride - stride // 2) * (number < len(rows) - 1)
            for place, (start, end) in spans[stride // 2 * (number > 0) : last]:
                best = int(scores[place].argmax())
                labels = [{"label": self.scorer.label(best), "score": float(scores[place, best])}]
                yield {"token": row.tokens.names[place], "start": start, "end": end, "labels": labels}

    def _pieces(self, item: Item, row: Encoded, prompt: str) -> Iterator[_Piece]:
        tokens, scores = row.tokens, softmax(row.by_token("logits").astype(np.float64))
        for place, (start, end) in tokens.spans(prompt).items():
            source = tokens.sources[place] or 0
            name, text = self.tokenizer.backend.id_to_token(tokens.ids[place]), item.pair if source else item.text
            if name in self._unknown:
                name, continues = text[start:end], False
            elif self._marks_words:
                continues = name.startswith(self.tokenizer.backend.model.continuing_subword_prefix)
            else:
                continues = start > 0 and not any(map(str.isspace, text[start - 1 : start + 1]))
            yield _Piece(name, start, end, scores[place], source, continues)

    def _entities(self, pieces: Sequence[_Piece], options: EntityOptions) -> Iterator[dict[str, Any]]:
        """Where only spaces tell words apart, a word may be a whole Chinese sentence. So there, each token counts."""
        strategy = options.aggregation_strategy or ("first" if self._marks_words else "simple")
        words: list[list[_Piece]] = []
        for piece in pieces:
            if not (words and piece.continues and strategy != "simple"):
                words.append([])
            words[-1].append(piece)
        groups: list[tuple[str, list[_Piece], list[float]]] = []
        closed = False  # by a label that marks an entity's last word
        for word in words:
            scores = _word_scores(word, strategy)
            label = self.scorer.label(int(scores.argmax()))
            mark, kind = (label[0], label[2:]) if label.startswith(_MARKS) else ("I", label)
            begins = mark == "B" or ((closed or mark in "SU") and not word[0].continues)
            if begins or not groups or (groups[-1][0], groups[-1][1][0].source) != (kind, word[0].source):
                groups.append((kind, [], []))
            closed = mark in "ELSU"
            groups[-1][1].extend(word)
            groups[-1][2].append(float(scores.max()))
        for kind, its, word_scores in groups:
            yield {
                "entity_group": kind,
                "score": sum(word_scores) / len(word_scores),
                "word": self._joined([piece.name for piece in its]),
                "start": its[0].start,
                "end": its[-1].end,
            }

    def _joined(self, names: list[str]) -> str:
        decoder = self.tokenizer.backend.decoder
        return " ".join(names) if decoder is None else str(decoder.decode(names))


def _word_scores(word: Sequence[_Piece], strategy: str) -> Array:
    if strategy == "average":
        return np.asarray(np.mean([piece.scores for piece in word], 0))
    return max(word, key=lambda piece: float(piece.scores.max())).scores if strategy == "max" else word[0].scores


def _without_overlaps(entities: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Where windows disagree, the longer entity stays, and then the likelier."""
    kept: list[dict[str, Any]] = []
    for entity in sorted(entities, key=lambda each: each["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            entity = max(kept.pop(), entity, key=lambda each: (each["end"] - each["start"], each["score"]))
        kept.append(entity)
    return kept

"""The span of a context that answers a question, scored as by the pipeline of transformers 4."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.pipelines.encoder import Encoded
from anychip.pipelines.task import Answer, Item, Loaded
from anychip.pipelines.text_task import Rows, TextTask
from anychip.preprocessing.activations import softmax
from anychip.preprocessing.tokenizer import Tokens
from anychip.support.options import Flag, whole

_WINDOW, _STRIDE = 384, 128  # tokens, as such models are trained


@dataclass(frozen=True)
class AnswerOptions:
    top_k: Annotated[int, whole(1)] = 1
    max_answer_len: Annotated[int, whole(1)] = 15
    max_seq_len: Annotated[int, whole(1)] | None = None
    doc_stride: Annotated[int, whole(0)] | None = None
    handle_impossible_answer: Flag = False
    align_to_words: Flag = True


class QuestionAnswering(TextTask):
    """The text is the question, and its pair the context. A long context is read in windows that overlap."""

    Options = AnswerOptions

    def __init__(self, loaded: Loaded, top: int):
        super().__init__(loaded, top)
        self._context = 0 if self.artifact.manifest.metadata.head.context_first else 1  # its source

    @classmethod
    def reads(cls, task: str | None, outputs: set[str]) -> bool:
        return {"start_logits", "end_logits"} <= outputs

    def rows(self, items: Sequence[Item], options: AnswerOptions) -> list[list[Tokens]]:
        if items[0].pair is None:
            raise InputError("This model answers a question about a context. Give that as pair (--pair).")
        length = options.max_seq_len or min(self.inputs.batcher.cut, _WINDOW)
        if length > self.inputs.batcher.max_length:
            raise InputError(f"max_seq_len is {length}, and the model takes {self.inputs.batcher.max_length} tokens.")
        stride = min(length // 2, _STRIDE) if options.doc_stride is None else options.doc_stride
        pairs = self.tokenizer.batch([(x.text, x.pair) if self._context else (x.pair, x.text) for x in items])
        if not all(0 in tokens.sources and 1 in tokens.sources for tokens in pairs):
            raise InputError("Neither a question nor its context may be empty.")
        return [tokens.windows(tokens.places(self._context), length, stride) for tokens in pairs]

    def read(self, done: Sequence[tuple[Item, Rows]], options: AnswerOptions) -> list[Answer]:
        found = [self._best(item.pair, rows, options) for item, rows in done]
        return [{**answers[0], "answers": answers} for answers in found]

    def _best(self, context: str, rows: Rows, options: AnswerOptions) -> list[dict[str, Any]]:
        """Spans with one text, whatever its case, are one answer with the sum of their scores."""
        answers, unanswered = dict[str, dict[str, Any]](), 1.0
        for row in rows:
            places = row.tokens.places(self._context)
            null = self._null_place(row.tokens)
            starts, ends = (
                softmax(row.by_token(name)[places + null].astype(np.float64)) for name in ("start_logits", "end_logits")
            )
            unanswered = min(unanswered, float(starts[-1] * ends[-1]) if null else 0.0)
            for first, last, score in _spans(starts[: len(places)], ends[: len(places)], options):
                start, end = _characters(row, places, first, last, options.align_to_words)
                new = {"answer": context[start:end], "score": 0.0, "start": start, "end": end}
                answers.setdefault(context[start:end].lower(), new)["score"] += score
        none = [{"answer": "", "score": unanswered, "start": 0, "end": 0}] * options.handle_impossible_answer
        return sorted([*answers.values(), *none], key=lambda each: -each["score"])[: options.top_k]

    def _null_place(self, tokens: Tokens) -> list[int]:
        """The place of the token that the model points to for no answer, if it has one."""
        edges = (0,) if self._context else (0, len(tokens) - 1)
        return [place for place in edges if tokens.sources[place] is None][:1]


def _spans(starts: Array, ends: Array, options: AnswerOptions) -> Iterator[tuple[int, int, float]]:
    """The likeliest spans, by their first and last tokens. Several may be one, once they are widened to whole words."""
    count = options.top_k * 2 + 10 if options.align_to_words else options.top_k
    longest = min(options.max_answer_len, len(starts))
    firsts, more = np.nonzero(np.arange(len(starts))[:, None] + np.arange(longest) < len(starts))
    scores = starts[firsts] * ends[firsts + more]
    for n in np.argsort(-scores, stable=True)[:count]:
        yield int(firsts[n]), int(firsts[n] + more[n]), float(scores[n])


def _characters(row: Encoded, places: Sequence[int], first: int, last: int, whole_words: bool) -> tuple[int, int]:
    words, offsets = row.tokens.words, row.tokens.offsets
    while whole_words and first > 0 and words[places[first - 1]] == words[places[first]]:
        first -= 1
    while whole_words and last + 1 < len(places) and words[places[last + 1]] == words[places[last]]:
        last += 1
    return offsets[places[first]][0], offsets[places[last]][1]

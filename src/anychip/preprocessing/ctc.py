"""Greedy decoding for a model that was trained with connectionist temporal classification (CTC)."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct, field

from anychip.preprocessing.spacing import cleaned_up


class Run(NamedTuple):
    """A character or a word, with the frames that it spans."""

    text: str
    start: int
    end: int


class CtcVocabulary(Struct, frozen=True):
    """The token of each of a model's classes, and how those become a text."""

    tokens: tuple[str, ...] = field(name="tokens")
    blank: str = field(name="blank")
    word_delimiter: str = field(name="word_delimiter")
    frame: Annotated[int, Meta(gt=0)] = field(name="frame")  # samples for each row of logits
    lower_case: bool = field(name="lower_case", default=False)
    clean_up_spaces: bool = field(name="clean_up_spaces", default=False)

    def fits(self, numbers: Mapping[str, Any]) -> bool:
        """Whether a vocab.json has these tokens. One with a table for each language fits if any of those does."""
        if tables := [each for each in numbers.values() if isinstance(each, Mapping)]:
            return any(map(self.fits, tables))
        return all(self.tokens[n] == token for token, n in numbers.items() if n in range(len(self.tokens)))

    def characters(self, classes: Sequence[int]) -> Iterator[Run]:
        """From the likeliest class of each frame: repeats are one character, unless a blank parts them."""
        start = 0
        for token, frames in groupby(self.tokens[each] for each in classes):
            end = start + sum(1 for _ in frames)
            if token != self.blank:
                text = " " if token == self.word_delimiter else token
                yield Run(text.lower() if self.lower_case else text, start, end)
            start = end

    def words(self, classes: Sequence[int]) -> Iterator[Run]:
        for is_space, group in groupby(self.characters(classes), lambda each: each.text == " "):
            if not is_space:
                runs = list(group)
                yield Run("".join(each.text for each in runs), runs[0].start, runs[-1].end)

    def text(self, classes: Sequence[int]) -> str:
        text = "".join(each.text for each in self.characters(classes)).strip()
        return cleaned_up(text) if self.clean_up_spaces else text

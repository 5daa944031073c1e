"""What is said in a recording, and when."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Span:
    """A piece of the text, with its times in seconds."""

    text: str
    start: float
    end: float
    tokens: tuple[int, ...] = ()
    avg_logprob: float | None = None  # of the tokens in its window
    seek: int = 0  # the frame at which that starts


@dataclass(frozen=True)
class Transcript:
    """The whole text, or the part that one window added. A model gives the kinds of span that it can."""

    text: str = ""
    language: str | None = None  # its code
    segments: list[Span] = field(default_factory=list)
    words: list[Span] = field(default_factory=list)
    characters: list[Span] = field(default_factory=list)

    @staticmethod
    def joined(pieces: Iterable["Transcript"]) -> "Transcript":
        parts = list(pieces)
        return Transcript(
            "".join(part.text for part in parts),
            next((part.language for part in parts if part.language), None),
            [span for part in parts for span in part.segments],
            [span for part in parts for span in part.words],
            [span for part in parts for span in part.characters],
        )

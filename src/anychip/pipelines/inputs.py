"""A text, as a model's inputs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

from msgspec import Meta

from anychip.artifact import Artifact
from anychip.artifact.artifact import TOKENIZER
from anychip.artifact.tokenizer import read_tokenizer
from anychip.checkpoints.folder_settings import require_steps
from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.preprocessing.batches import Batcher
from anychip.preprocessing.tokenizer import Tokenizer, Tokens
from anychip.support.progress import log

_CHUNK_TEXTS, _CHUNK_CHARACTERS = 4096, 1 << 19
NEEDS_FOLDER = "Compile it from a Hugging Face id or a folder that has one, or give arrays."


@dataclass(frozen=True)
class Prompted:
    """The options that choose what goes before a text, in place of the folder's default."""

    prompt: Annotated[str, Meta(description="a text")] | None = None
    prompt_name: Annotated[str, Meta(description="a name")] | None = None


def chunks(texts: Sequence[tuple[object, object]]) -> Iterator[slice]:
    """Runs of these texts and their pairs that are tokenized at once. Tokens take far more memory than texts."""
    start = size = 0
    for end, parts in enumerate(texts, 1):
        size += sum(len(part) for part in parts if isinstance(part, str))
        if end in (len(texts), start + _CHUNK_TEXTS) or size >= _CHUNK_CHARACTERS:
            yield slice(start, end)
            start, size = end, 0


class Inputs:
    """The preprocessor, which makes a model's inputs."""

    def __init__(self, artifact: Artifact):
        require_steps(artifact)
        signature, metadata = artifact.forward().signature, artifact.manifest.metadata
        self._specs, self._head = {spec.name: spec for spec in signature.inputs}, metadata.head
        self.settings = metadata.text
        self._signature, reads = signature, TOKENIZER in artifact.sections and "input_ids" in self._specs
        self._tokenizer = read_tokenizer(artifact) if reads else None

    @property
    def tokenizer(self) -> Tokenizer:
        self.settings.require("texts")
        if self._tokenizer is None:
            raise InputError(f"This model has no tokenizer. {NEEDS_FOLDER}")
        return self._tokenizer

    @cached_property
    def batcher(self) -> Batcher:
        return Batcher(self.settings, self._signature)

    def of_text(self, text: str, pair: str | None, prompt: str) -> tuple[dict[str, Array], Tokens]:
        (tokens,) = self.truncated([self.tokenizer.tokens(text, pair, prompt)])
        return self.batcher.arrays([tokens])[0], tokens

    def truncated(self, texts: Sequence[Tokens], only: int | None = None) -> list[Tokens]:
        """The texts, cut to what the model takes, with one warning. Of a pair, `only` one source may be cut."""
        kept = [self.batcher.truncated(tokens, only) for tokens in texts]
        cut = [(whole, tokens) for whole, tokens in zip(texts, kept, strict=True) if len(tokens) < len(whole)]
        for whole, tokens in cut:
            self._require_harmless_cut(whole, tokens)
        if cut:
            which = "The text is" if only is not None or len(texts) == 1 else f"{len(cut)} of {len(texts)} texts are"
            log.warning("%s cut to the %d tokens that the model takes.", which, self.batcher.cut)
        return kept

    def prompt(self, options: Prompted) -> str:
        return self.settings.prompt(options.prompt, options.prompt_name)

    def _require_harmless_cut(self, whole: Tokens, kept: Tokens) -> None:
        """Refuse a truncation that changes the question.

        The answer must still be about what was asked: the token after the text, or each of its gaps.
        """
        task, lost = self._head.task, None
        if task == "continue" and self.settings.truncation_side == "right":
            lost = "its end, which is what the next token follows"
        if task == "fill":
            mask = self.tokenizer.backend.token_to_id(self._head.mask_token)
            lost = "a gap" if kept.ids.count(mask) < whole.ids.count(mask) else None
        if lost:
            raise InputError(
                f"The text has {len(whole)} tokens, and a cut to {len(kept)} would lose {lost}. Shorten it."
            )

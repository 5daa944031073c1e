"""A prompt with images, as its tokens, the places of the images' embeddings, and its positions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anychip.core.dtypes import Array
from anychip.errors import InputError
from anychip.preprocessing.vision import Piece, VisionSettings


class Block(NamedTuple):
    """Neighbouring tokens, among which are all those of some pieces."""

    start: int
    is_text: Array  # for each token
    pieces: Sequence[Piece]

    def embeddings(self, embed: Callable[[Piece], Array]) -> Array:
        """A row for each token. Those of text are zero."""
        rows = np.concatenate([embed(piece) for piece in self.pieces])
        whole = np.zeros((len(self.is_text), rows.shape[1]), rows.dtype)
        whole[~self.is_text] = rows
        return whole


class ImagePrompt(NamedTuple):
    """A prompt in which each placeholder has become its image's tokens."""

    tokens: list[int]
    blocks: list[Block]
    rope_offsets: Array | None  # [tokens + 1, 3]


def expand(
    settings: VisionSettings, prompt: str | list[int], images: Iterable[Any], encode: Callable[[str, bool], list[int]],
    special: bool, limit: int,
) -> ImagePrompt:  # fmt: skip
    """`images` are Pillow's, in RGB. No more are taken once they have `limit` tokens.

    Token ids may have a placeholder for each image, or else all the images' tokens, as a processor gives them.
    """
    pieces, texts = list[Piece](), list[str]()
    for image in images:
        more, text = settings.cut(image)
        pieces, texts = pieces + more, [*texts, text]
        if (count := sum(piece.tokens for piece in pieces)) >= limit:
            raise InputError(
                f"The images have at least {count} tokens, and the maximum context length is {limit}, answer included."
                " Give fewer or smaller ones, or raise max_model_len."
            )
    if isinstance(prompt, str):
        tokens = encode(_with_texts(settings, prompt, texts), special and not settings.text_start)
    elif prompt.count(settings.token_id) == sum(piece.tokens for piece in pieces):
        tokens = prompt
    else:
        placeholder, runs = encode(settings.placeholder, False)[-1], (encode(text, False) for text in texts)
        require_placeholders(settings, prompt.count(placeholder), len(texts))
        tokens = [each for token in prompt for each in (next(runs) if token == placeholder else [token])]
    blocks = _blocks(settings, np.array(tokens) != settings.token_id, pieces)
    return ImagePrompt(tokens, blocks, _rope_offsets(len(tokens), blocks) if settings.multi_axis else None)


def adds_special_tokens(chat: str, start_token: str | None) -> bool:
    """Whether a processor adds the tokenizer's own tokens to a rendered chat. A tokenizer alone never does."""
    return not (start_token and chat.startswith(start_token))


def require_placeholders(settings: VisionSettings, found: int, images: int) -> None:
    if found != images:
        raise InputError(
            f"The prompt has {found} of the image placeholder {settings.placeholder}, and comes with {images}"
            f" image{'s' * (images != 1)}. Give one image for each placeholder."
        )


def _with_texts(settings: VisionSettings, prompt: str, texts: Sequence[str]) -> str:
    parts = prompt.split(settings.placeholder)
    if settings.text_start:
        parts = [""] * len(texts) * (len(parts) == 1) + parts
        parts[-1] = f"{settings.text_start}{parts[-1]}\n"
    require_placeholders(settings, len(parts) - 1, len(texts))
    return "".join(part + text for part, text in zip(parts, [*texts, ""], strict=True))


def _blocks(settings: VisionSettings, is_text: Array, pieces: Sequence[Piece]) -> list[Block]:
    places, ends = np.flatnonzero(~is_text), np.cumsum([piece.tokens for piece in pieces])
    if len(places) != ends[-1]:
        raise InputError(f"The prompt has {len(places)} of the token {settings.token}, and its images have {ends[-1]}.")
    if settings.bidirectional == "prompt":
        return [Block(0, is_text, pieces)]
    pairs = zip(np.split(places, ends[:-1]), pieces, strict=True)
    blocks = [Block(int(own[0]), is_text[own[0] : own[-1] + 1], [piece]) for own, piece in pairs]
    if not (settings.has_grid and settings.row_break) and any(block.is_text.any() for block in blocks):
        raise InputError(f"The prompt has other tokens among the {settings.token} of one image.")
    return blocks


def _rope_offsets(length: int, blocks: Sequence[Block]) -> Array:
    """An image's tokens count its rows and columns from where it starts. The text goes on after the larger count."""
    offsets = np.zeros((length + 1, 3), np.int32)
    for start, _, (piece,) in blocks:
        numbers = np.arange(piece.tokens, dtype=np.int32)
        own = np.stack([0 * numbers, *np.divmod(numbers, piece.grid[1])], 1)
        offsets[start : start + piece.tokens] += own - numbers[:, None]
        offsets[start + piece.tokens :] += max(piece.grid) - piece.tokens
    return offsets

"""A text as tokens. `Pipeline`, `LLM`, the server, calibration and the compile's check all come through here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field

from anychip.core.records import replace
from anychip.errors import InputError

Side = Literal["left", "right"]
_Length = Annotated[int, Meta(gt=0)]
_SLICE, _MARGIN = 8192, 128  # characters: that are counted at a time, and that a cut may disturb


class TextSettings(Struct, frozen=True):
    """The settings for texts in a model's folder, beside its tokenizer.json."""

    max_length: _Length | None = field(name="max_length", default=None)  # tokens that the model takes
    max_seq_length: _Length | None = field(name="max_seq_length", default=None)  # where sentence-transformers cuts
    truncation_side: Side = field(name="truncation_side", default="right")
    padding_side: Side = field(name="padding_side", default="right")
    pad_id: int | None = field(name="pad_id", default=0)  # `None` if a text cannot be padded
    pad_type_id: int = field(name="pad_type_id", default=0)
    # SigLIP's tokenizer gives no attention mask, so the model reads its padding.
    mask_padding: bool = field(name="mask_padding", default=True)
    # The model's answer changes with padding, in spite of the mask.
    padding_matters: bool = field(name="padding_matters", default=False)
    # A token that gets no position of its own, even within a text, as RoBERTa's padding token.
    unnumbered_id: int | None = field(name="unnumbered_id", default=None)
    token_types: bool = field(name="token_types", default=False)
    split_special_tokens: bool = field(name="split_special_tokens", default=False)
    # A generated text loses its spaces before punctuation and in contractions.
    clean_up_spaces: bool = field(name="clean_up_spaces", default=False)
    # An empty second text is still a second text, as for a CrossEncoder.
    empty_pairs: bool = field(name="empty_pairs", default=False)
    prompts: dict[str, str] = field(name="prompts", default_factory=dict)
    default_prompt_name: str | None = field(name="default_prompt_name", default=None)
    # By name, if the model has several.
    chat_templates: dict[str, str] = field(name="chat_templates", default_factory=dict)
    # Which the tokenizer's sanitize_control_tokens takes for plain text.
    control_tokens: tuple[str, ...] = field(name="control_tokens", default=())
    # Why it takes no "texts", "pairs", "chats" or "images".
    refusals: dict[str, str] = field(name="refusals", default_factory=dict)

    def require(self, kind: str) -> None:
        if cause := self.refusals.get(kind):
            raise InputError(f"This model takes no {kind}: {cause}. Prepare its inputs yourself, and give arrays.")

    def prompt(self, prompt: str | None = None, name: str | None = None) -> str:
        """The prefix of a text: `prompt`, or the folder's of that name, or its default."""
        if prompt is not None and name is not None:
            raise InputError("Give a prompt or a prompt_name, but not both.")
        if prompt is not None:
            return check_text(prompt)
        if name is not None and check_text(name) not in self.prompts:
            raise InputError(f"This model has no prompt {name!r:.60}. It has {', '.join(self.prompts) or 'none'}.")
        return self.prompts.get(name or self.default_prompt_name or "", "")


@dataclass(frozen=True)
class Tokens:
    """A text or a pair, with the tokens that the model expects around it."""

    ids: list[int]
    type_ids: list[int]
    names: list[str]
    offsets: list[tuple[int, int]]
    sources: list[int | None]  # 0 for a token of the text, 1 for one of its pair, `None` for one that was added
    words: list[int | None]  # the number of each token's word in its text

    @classmethod
    def of_ids(cls, ids: Sequence[int]) -> Self:
        return cls(list(ids), [0] * len(ids), [""] * len(ids), [(0, 0)] * len(ids), [0] * len(ids), [None] * len(ids))

    def __len__(self) -> int:
        return len(self.ids)

    def places(self, source: int | None) -> list[int]:
        return [place for place, its in enumerate(self.sources) if its == source]

    def spans(self, prompt: str = "") -> dict[int, tuple[int, int]]:
        """The characters of each token in its text, by its place. The prompt's and the added ones are left out."""
        found = {}
        for place, (source, (start, end)) in enumerate(zip(self.sources, self.offsets, strict=True)):
            before = len(prompt) * (source == 0)
            if source is not None and (end > before or not before):
                found[place] = max(start - before, 0), end - before
        return found

    def windows(self, own: Sequence[int], maximum: int, stride: int = 0) -> list[Self]:
        """Parts of at most `maximum` tokens, which divide the places in `own` and all have the others.

        Each part repeats the last `stride` of the one before.
        """
        if len(self) <= maximum:
            return [self]
        shared = sorted({*range(len(self))} - {*own})
        if (room := maximum - len(shared)) <= stride:
            beside = f" beside {len(shared)} others and a stride of {stride}" * bool(stride)
            raise InputError(f"The model takes {maximum} tokens, which leaves no room for a text{beside}.")
        return [
            self.only([*shared, *own[start : start + room]]) for start in range(0, len(own) - stride, room - stride)
        ]

    def only(self, places: Sequence[int]) -> Self:
        kept = sorted(places)
        return replace(self, **{name: [values[place] for place in kept] for name, values in vars(self).items()})

    def truncated(self, maximum: int, side: Side, only: int | None = None) -> Self:
        """Truncate to `maximum` tokens.

        The longer text of a pair loses tokens first, as with transformers' `truncation=True`, or `only` that source.
        """
        if len(self) <= maximum:
            return self
        added, (shorter, longer) = self.places(None), sorted((self.places(0), self.places(1)), key=len)
        if only is not None:
            added, shorter, longer = added + self.places(1 - only), [], self.places(only)
        if (room := maximum - len(added)) < 1:
            raise InputError(f"The model takes {maximum} tokens, which leaves no room for a text.")
        short = min(len(shorter), room // 2)
        for places, count in ((shorter, short), (longer, room - short)):
            added += places[:count] if side == "right" else places[len(places) - count :]
        return self.only(added)

    def padded(self, length: int, settings: TextSettings) -> tuple[dict[str, list[int]], slice]:
        """A row of each of the model's inputs, and where the tokens are in it."""
        missing = length - len(self)
        if missing and settings.pad_id is None:
            raise InputError(
                f"The file takes {length} tokens and the text has {len(self)}, but the model has no padding token."
                " Compile it with a dynamic length."
            )
        before = missing if settings.padding_side == "left" else 0
        rows = {"input_ids": (self.ids, settings.pad_id or 0)}
        rows["attention_mask"] = [1] * len(self), int(not settings.mask_padding)
        if settings.token_types:
            rows["token_type_ids"] = self.type_ids, settings.pad_type_id
        filled = {name: [fill] * before + row + [fill] * (missing - before) for name, (row, fill) in rows.items()}
        return filled, slice(before, before + len(self))


class Tokenizer:
    """A tokenizer with its folder's settings. It changes no state, so threads may share it."""

    def __init__(self, backend: Any, settings: TextSettings):
        """`backend` is a `tokenizers.Tokenizer`, which becomes this one's own."""
        self.backend, self.settings = backend, settings
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = settings.split_special_tokens

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        return {n: token.content for n, token in self.backend.get_added_tokens_decoder().items() if token.special}

    def encode(self, text: str, special: bool = True) -> list[int]:
        """A text's token ids. `special` adds what the model expects around a text, such as its start token."""
        self.settings.require("texts")
        return list(_encoded(self.backend.encode_batch_fast, [check_text(text)], special)[0].ids)

    def tokens(self, text: str, pair: str | None = None, prompt: str = "") -> Tokens:
        """All of them, however many."""
        return self.batch([(text, pair)], prompt)[0]

    def batch(self, texts: Sequence[tuple[str, str | None]], prompt: str = "") -> list[Tokens]:
        """The tokens of each text with its pair, if it has one."""
        self.settings.require("texts")
        given: list[str | tuple[str, str]] = []
        for text, pair in texts:
            given.append(prompt + check_text(text))
            if pair is not None and (check_text(pair) or self.settings.empty_pairs):
                self.settings.require("pairs")
                given[-1] = prompt + text, pair
        return [_as_tokens(found) for found in _encoded(self.backend.encode_batch, given, True)]

    def exceeds(self, text: str, maximum: int) -> bool:
        """Whether a long text has more than `maximum` tokens, from as little of it as shows that. It may miss a few."""
        count = 0
        for start in range(0, len(check_text(text)) if len(text) > _SLICE else 0, _SLICE):
            piece = text[start : start + _SLICE]
            try:
                found = _encoded(self.backend.encode_batch, [piece], False)[0]
            except InputError:  # half a word may be unknown
                return False
            count += sum(first >= _MARGIN and end <= len(piece) - _MARGIN for first, end in found.offsets)
            if count > maximum:
                return True
        return False

    def windows(self, text: str, maximum: int) -> Iterator[Tokens]:
        """Consecutive parts of a text. Each has the default prompt and the added tokens, as a text of its own would."""
        prompt = self.settings.prompt()
        whole = self.tokens(text, prompt=prompt)
        return iter(whole.windows(own, maximum) if (own := list(whole.spans(prompt))) else ())


def _as_tokens(found: Any) -> Tokens:
    rows = zip(found.special_tokens_mask, found.sequence_ids, strict=True)
    sources = [None if added else number or 0 for added, number in rows]
    return Tokens(found.ids, found.type_ids, found.tokens, found.offsets, sources, found.word_ids)


def _encoded(encode_batch: Callable[..., Any], texts: Sequence[str | tuple[str, str]], special: bool) -> Any:
    """Even one text goes as a batch, which lets go of the GIL."""
    try:
        return encode_batch(texts, add_special_tokens=special)
    except Exception as error:  # the library has no kind of its own
        raise InputError(f"The model's tokenizer cannot read this text: {error}.") from error


def check_text(text: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"A text is a str, not a {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The text has half of a surrogate pair, so it is not valid Unicode.") from None
    return text

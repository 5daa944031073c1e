"""Parity checks: our preprocessing must give transformers' inputs for awkward texts, pairs, chats and images.

Each function gives words for the first difference, or `None`.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from anychip.models.huggingface.preprocessing import pixel_values
from anychip.preprocessing.batches import Batcher
from anychip.preprocessing.chat import Templates
from anychip.preprocessing.images import ImageTransform
from anychip.preprocessing.tokenizer import Tokenizer

_TEXTS = {
    "an empty text": "",
    "spaces at the ends": "  Two  spaces\tand a tab. \r\n\n",
    "capitals": "The QUICK brown fox's İstanbul, STRAßE and ΟΔΟΣ",
    "accents": "café cafe\u0301 naïve ﬁn \uff21\uff22 ½",
    "other scripts": "空は青い 한국어 Привет مرحبا नमस्ते",
    "emoji": "🙂 👩\u200d👩\u200d👧 🇫🇷",
    "numbers and code": "1234567.89 x=f(a_1);  # it's $5, isn't it ?",
    "control characters": "\ufeffa\x00b\u200bc\xa0d\ufffd\x7f",
    "a long word": "pneumonoultramicroscopic" * 5,
}
_MAX_LENGTH = 8192  # tokens in a probe
_RESIZED = 2.5  # levels. Pillow and torchvision round a resized pixel differently
_LONG, _SHORT = " ".join(f"the {n} sky{' is' * n}" for n in range(8)), "Why blue?"  # its two ends differ
_ASK, _ANSWER = {"role": "user", "content": ' Why is <é> "blue"?\n'}, {"role": "assistant", "content": "It scatters "}
_CLOCK = {"name": "clock", "description": "The <time> in Zürich.", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _CLOCK}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "clock", "arguments": {"city": "Zürich"}}}
_CALLED = [_ASK, {"role": "assistant", "content": None, "tool_calls": [_CALL]}]
_CHATS: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "a user's message": ([_ASK], {}),
    "a system message": ([{"role": "system", "content": "Be brief. "}, _ASK], {}),
    "several turns": ([_ASK, {**_ANSWER, "reasoning": "Hm."}, _ASK], {"enable_thinking": False}),
    "content in parts": ([{"role": "user", "content": [{"type": "text", "text": t} for t in ("Why ", "is")]}], {}),
    "a continued message": ([_ASK, _ANSWER], {"continue_final_message": True, "add_generation_prompt": False}),
    "tools": ([_ASK], {"tools": _TOOLS}),
    "a tool's result": ([*_CALLED, {"role": "tool", "tool_call_id": "call00001", "content": "12"}], {"tools": _TOOLS}),
    "documents": ([_ASK], {"documents": [{"title": "Sky", "text": "Air & light"}]}),
}


def text_difference(ours: Tokenizer, theirs: Any) -> str | None:
    named = [str(token) for token in theirs.special_tokens_map.values() if isinstance(token, str)]
    special = {"special tokens": "".join(f"a{token} b {token}" for token in named[:8])}
    for name, text in (_TEXTS | special).items():
        for added in (True, False):
            wanted = partial(theirs.encode, text, add_special_tokens=added)
            if difference := _compare(name, partial(ours.encode, text, added), wanted):
                return difference
        if difference := _row_difference(name, ours, theirs, text, None):
            return difference
    return _row_difference("a long text", ours, theirs, _LONG, None)


def length_difference(ours: Tokenizer, batcher: Batcher, theirs: Any, room: int) -> str | None:
    """Words for a difference in truncation, if the tokenizer's limit is within the `room` that the model has."""
    if not 0 < theirs.model_max_length <= min(room, _MAX_LENGTH):
        return None
    text = _LONG + " a" * int(theirs.model_max_length)
    wanted, side = partial(theirs.encode, text, truncation=True), ours.settings.truncation_side
    return _compare("a text that is too long", lambda: ours.tokens(text).truncated(batcher.cut, side).ids, wanted)


def pair_difference(ours: Tokenizer, theirs: Any) -> str | None:
    pairs = {"a pair": (_SHORT, " It IS."), "a long first text": (_LONG, _SHORT), "a long second text": (_SHORT, _LONG)}
    return next(filter(None, (_row_difference(name, ours, theirs, *pair) for name, pair in pairs.items())), None)


def _row_difference(name: str, ours: Tokenizer, theirs: Any, text: str, pair: str | None) -> str | None:
    """Words for a difference in a text that is cut or padded to one length, as for a model with fixed shapes."""
    length, pads = 24 + theirs.num_special_tokens_to_add(pair is not None), theirs.pad_token_id is not None

    def found() -> dict[str, list[int]]:
        tokens = ours.tokens(text, pair).truncated(length, ours.settings.truncation_side)
        return tokens.padded(length if pads else len(tokens), ours.settings)[0]

    def wanted() -> dict[str, list[int]]:
        rows = theirs(text, pair, truncation=True, max_length=length, padding="max_length" if pads else False)
        rows = {"attention_mask": [1] * len(rows["input_ids"]), **rows}
        return {name: rows[name] for name in ("input_ids", "attention_mask", "token_type_ids") if name in rows}

    return _compare(f"{name}, cut or padded to {length} tokens", found, wanted)


def chat_difference(templates: Templates, ours: Tokenizer, theirs: Any) -> str | None:
    for name, (messages, variables) in _CHATS.items():
        apply = partial(theirs.apply_chat_template, messages, **{"add_generation_prompt": True, **variables})
        try:
            text = apply(tokenize=False)
        except Exception:  # the template does not take such a chat
            continue
        if "Why" not in text or "{'type': 'text'" in text:  # nor its form of content, which we change into the other
            continue

        def found(messages: Any = messages, variables: Any = variables) -> list[int]:
            return ours.encode(templates.render(messages, variables), special=False)

        compare = partial(_compare, name, found, partial(apply, return_dict=False))
        if difference := compare() and compare():  # twice, since a template may write the time
            return difference
    return None


def image_difference(steps: ImageTransform, processor: Any) -> str | None:
    from transformers.image_utils import load_image

    for name, image, tolerance in _images():
        found, wanted = steps.apply(image), pixel_values(processor, load_image(image).convert(steps.mode))
        if found.shape != wanted.shape:
            return f"{name} becomes {list(found.shape)} here, and {list(wanted.shape)} in transformers"
        levels = np.abs(found - wanted) / (steps.scale / min(steps.deviation))
        if not (levels.max() <= tolerance and levels.mean() <= tolerance * 0.3):
            return f"the pixels of {name} are up to {levels.max():.3g} levels from transformers'"
    return None


def _images() -> Iterator[tuple[str, Any, float]]:
    """Each with the levels, of 255, by which a pixel may differ."""
    from PIL import ExifTags, Image

    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(13, 19, 4), dtype=np.uint8))
    photo = noise.convert("RGB").resize((517, 333), Image.Resampling.BICUBIC)
    yield "a photo", photo, _RESIZED
    turned, exif = photo.resize((201, 120)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned.info["exif"] = exif.tobytes()
    yield "a photo that was taken on its side", turned, _RESIZED
    yield "a small transparent image", noise.resize((57, 39), Image.Resampling.BILINEAR), _RESIZED
    yield "a wide grey image", photo.resize((301, 67)).convert("L"), _RESIZED
    for colour in ((0, 0, 0), (255, 250, 245)):  # which show the constants alone
        yield "an image of one colour", Image.new("RGB", (64, 48), colour), 0.01


def _outcome(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Exception as error:
        return error


def _compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any]) -> str | None:
    found, wanted = _outcome(ours), _outcome(theirs)
    if isinstance(wanted, Exception):  # both fail on a word that is unknown, if no token stands for those
        return None if isinstance(found, Exception) else f"transformers fails on {name} ({type(wanted).__name__})"
    if isinstance(found, Exception):
        return f"{name} fails here, but not in transformers ({found})"
    if found == wanted:
        return None
    kind = "input_ids"
    if isinstance(wanted, Mapping):
        kind = next(key for key in (*wanted, *found) if found.get(key) != wanted.get(key))
        found, wanted = found.get(kind, []), wanted.get(kind, [])
    at = next(n for n in range(len(found) + 1) if found[n : n + 1] != wanted[n : n + 1])
    return (
        f"for {name}, its {kind} from position {at} are {found[at : at + 4]} here, and {wanted[at : at + 4]} in"
        " transformers"
    )

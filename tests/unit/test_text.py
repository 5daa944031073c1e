"""Streamed text."""

import re
from copy import copy
from types import SimpleNamespace

import pytest
from cases import language_models
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerBase

from anychip.artifact.metadata import Metadata
from anychip.generation.detokenizer import IncrementalDetokenizer, Vocabulary
from anychip.preprocessing import tokenizer


def with_pieces():
    """As Llama 2's: a marker for spaces, which is dropped at the start, and bytes for unknown characters."""
    names = [*(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "b", "▁a"]
    made = Tokenizer(models.BPE(dict(map(reversed, enumerate(names))), [("▁", "a")], byte_fallback=True))
    made.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    return made


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def vocabulary(request):
    made = Vocabulary(SimpleNamespace(manifest=SimpleNamespace(metadata=Metadata()), sections={}))
    backend = language_models.tokenizer().backend_tokenizer if request.param == "bytes" else with_pieces()
    backend.add_special_tokens(["<s>"])
    made.tokenizer = tokenizer.Tokenizer(backend, made.settings)
    return made


TEXTS = st.text("ab \nß空🙂", min_size=1)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(TEXTS, TEXTS, st.lists(TEXTS, max_size=2))
def test_pieces_are_whole_characters_and_end_before_a_stop(vocabulary, prompt, text, stops):
    stream, tokens, pieces = (
        IncrementalDetokenizer(vocabulary, vocabulary.encode(prompt), stops),
        vocabulary.encode(text),
        [],
    )
    for number, token in enumerate(tokens, 1):
        pieces.append(stream.add(token, number == len(tokens)))
        if stream.stopped:
            text = text[: len(b"".join(map(vocabulary.spelling, tokens[:number])).decode(errors="ignore"))]
            break
    assert "".join(pieces) == text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
    assert stream.stopped == any(stop in text for stop in stops)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([" ", " ", "'", *"ntsa.,", " n", "ve", "re"]), min_size=1).map("".join))
def test_spaces_are_cleaned_up_as_in_transformers(vocabulary, text):
    tidy = copy(vocabulary)
    tidy.settings = tokenizer.TextSettings(clean_up_spaces=True)
    stream, tokens = IncrementalDetokenizer(tidy, tidy.encode("b"), ()), tidy.encode(text)
    found = "".join(stream.add(token, number == len(tokens)) for number, token in enumerate(tokens, 1))
    assert found == PreTrainedTokenizerBase.clean_up_tokenization(None, text)


def test_an_unfinished_character_shows_only_at_the_end(vocabulary):
    first, second, *_ = vocabulary.encode("🦊")
    stream = IncrementalDetokenizer(vocabulary, vocabulary.encode("a"), ())
    assert stream.add(first, False) == "" and {*stream.add(second, True)} == {"\ufffd"}


def test_a_stray_byte_after_a_whole_character_does_not_end_the_stream(vocabulary):
    """With byte fallback, `tokenizers.decoders.DecodeStream` raises "Invalid prefix" here, from 0.21 to 0.23."""
    stream = IncrementalDetokenizer(vocabulary, vocabulary.encode("a"), ())
    tokens = vocabulary.encode("ß") + vocabulary.encode("🦊")[:1] + vocabulary.encode("ab")
    text = "".join(stream.add(token, number == len(tokens)) for number, token in enumerate(tokens, 1))
    assert re.fullmatch("ß\ufffd+ab", text)


@pytest.mark.parametrize(
    ("stop", "shown", "stopped"),
    [("<s>", "ab", True), ("b<s>a", "a", True), ("<s>aa", "ab", True), ("ba", "a", True), ("b<s>b", "abaab", False)],
)
def test_a_stop_string_may_hold_a_special_token(vocabulary, stop, shown, stopped):
    stream, tokens, text = (
        IncrementalDetokenizer(vocabulary, vocabulary.encode("b"), [stop]),
        vocabulary.encode("ab<s>aab"),
        "",
    )
    for number, token in enumerate(tokens, 1):
        text += "" if stream.stopped else stream.add(token, number == len(tokens))
    assert (text, stream.stopped) == (shown, stopped)


def test_a_far_too_long_text_is_known_from_its_start(vocabulary, monkeypatch):
    text, backend, read = "ab 空" * 5000, vocabulary.tokenizer.backend, []
    count = len(vocabulary.encode(text))
    assert not vocabulary.exceeds(text, count) and vocabulary.exceeds(text, count * 9 // 10)

    def encode_batch(texts, **options):
        read.extend(texts)
        return backend.encode_batch(texts, **options)

    monkeypatch.setattr(vocabulary.tokenizer, "backend", SimpleNamespace(encode_batch=encode_batch))
    assert vocabulary.exceeds(text * 100, 1000) and sum(map(len, read)) < 10_000

"""Streamed text, and chat templates."""

import language_models
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

import anychip
from anychip.generation.chat import Template
from anychip.generation.text import TextStream, Vocabulary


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
    made = Vocabulary(anychip.Artifact(None, {}))
    made.tokenizer = language_models.tokenizer().backend_tokenizer if request.param == "bytes" else with_pieces()
    return made


TEXTS = st.text("ab \nß空🙂", min_size=1)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(TEXTS, TEXTS, st.lists(TEXTS, max_size=2))
def test_pieces_are_whole_characters_and_end_before_a_stop(vocabulary, prompt, text, stops):
    stream, tokens, pieces = TextStream(vocabulary, vocabulary.encode(prompt), stops), vocabulary.encode(text), []
    for number, token in enumerate(tokens, 1):
        pieces.append(stream.add(token, number == len(tokens)))
        if stream.stopped:
            text = text[: len(b"".join(map(vocabulary.spelling, tokens[:number])).decode(errors="ignore"))]
            break
    assert "".join(pieces) == text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
    assert stream.stopped == any(stop in text for stop in stops)


def test_an_unfinished_character_shows_only_at_the_end(vocabulary):
    first, second, *_ = vocabulary.encode("🦊")
    stream = TextStream(vocabulary, vocabulary.encode("a"), ())
    assert stream.add(first, False) == "" and {*stream.add(second, True)} == {"\ufffd"}


def test_a_template_renders_as_in_transformers():
    source = "{{ bos_token }}\n{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}\n"
    source += "{% if tools is none %}{% break %}{% endif %}{% endfor %}{{ mood }}{{ add_generation_prompt }}"
    messages, theirs = [{"role": "user", "content": "<é>"}] * 2, language_models.tokenizer()
    expected = theirs.apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=True, mood="glad"
    )
    assert Template(source, theirs.special_tokens_map).render(messages, {"mood": "glad"}) == expected


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}", "{% if %}"])
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(anychip.InputError, match="chat template"):
        Template(source, {}).render([{"role": "user", "content": ""}], {})

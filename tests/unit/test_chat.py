"""Chat templates, against transformers'."""

from dataclasses import dataclass

import pytest
from cases import language_models

import anychip
from anychip.preprocessing.chat import Template, Templates

THEIRS = language_models.tokenizer()
OPENING = "{% if add_generation_prompt %}<s>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}" + OPENING
TRIMS = PLAIN.replace("m.content", "m.content | trim")
PARTS = PLAIN.replace("{{ m.content }}", "{% for part in m.content %}[{{ part.text }}]{% endfor %}")
DUMPS = "{{ messages | tojson(indent=1) }}{{ tools | tojson }}{{ documents | tojson(True) }}"
THINKS = "{% for m in messages %}({{ m.thinking }}){{ m.content }};{% endfor %}"
HELPERS = (
    "{{ bos_token }}\n{% set n = namespace(x=0) %}{% for m in messages %}\n  {% generation %}{% set mood = 1 %}"
    "{{ m | tojson }}{% endgeneration %}{{ mood }}\n{% if tools is none %}{% break %}{% endif %}{% endfor %}"
    "{{ strftime_now(format='%C') }}{{ dict(a=n.x) }}{{ add_generation_prompt }}"
)
ASK, BEGUN = {"role": "user", "content": "<é>?"}, {"role": "assistant", "content": "One, two "}
IN_PARTS = {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
TOOLS = [{"type": "function", "function": {"name": "clock"}}]
CALLED = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]}
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


@dataclass
class Said:
    role: str
    content: str
    name: str | None = None


def render(source, messages, **variables):
    return Templates({"default": source}, THEIRS.special_tokens_map).render(messages, variables)


@pytest.mark.parametrize(
    ("source", "messages", "variables"),
    [
        (HELPERS, [ASK, ASK], {"mood": "glad", "bos_token": "^"}),
        (PARTS, [IN_PARTS], {}),
        (PARTS, [IN_PARTS, IN_PARTS], CONTINUE),
        (PLAIN, [ASK, BEGUN], CONTINUE),
        (TRIMS, [ASK, BEGUN], CONTINUE),
        (PLAIN, [{**ASK, "role": "developer"}, ASK], {}),
        (THINKS, [ASK, {**BEGUN, "reasoning": "So"}], CONTINUE | {"continue_final_message": "reasoning_content"}),
        (DUMPS, [Said("user", "a"), CALLED, {"role": "tool", "content": {"hour": 9}}], {"tools": TOOLS}),
        (DUMPS, [ASK], {"documents": [{"title": "é", "text": "<b>"}]}),
    ],
)
def test_a_template_renders_as_in_transformers(source, messages, variables):
    given = {"add_generation_prompt": True, **variables}
    expected = THEIRS.apply_chat_template(messages, chat_template=source, tokenize=False, **given)
    assert render(source, messages, **variables) == expected


def test_content_takes_the_form_that_the_template_reads():
    assert render(PLAIN, [IN_PARTS]) == "<s>user: a\nb</s><s>assistant:"
    assert render(PARTS, [ASK]) == "<s>user: [<é>?]</s><s>assistant:"
    strict = "{% for m in messages if m.role in ('system', 'user') %}{{ m.role + m.content }}{% endfor %}"
    assert render(strict, [{**IN_PARTS, "role": "developer"}]) == "systema\nb"


def test_tools_choose_their_template():
    templates = Templates({"default": "plain", "tool_use": "{{ tools | length }} tool", "rag": "cited"}, {})
    choices = {}, {"tools": TOOLS}, {"tools": TOOLS, "chat_template": "rag"}
    assert [templates.render([ASK], each) for each in choices] == ["plain", "1 tool", "cited"]


@pytest.mark.parametrize(
    ("messages", "variables", "words"),
    [
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, "must be text"),
        ([{"role": "tool", "content": [{"type": "image_url"}]}], {}, "must be text"),
        ([{"role": "user"}], {}, "must be text"),
        ([ASK], CONTINUE | {"add_generation_prompt": True}, "cannot go with"),
        ([ASK, CALLED], CONTINUE, "no content to continue"),
        ([ASK], {"tools": [print]}, "list of dicts"),
        ([ASK], {"max_length": 3}, "max_length is not supported"),
        ([ASK], {"chat_template": "{{ 1 }}"}, "no chat template named"),
    ],
)
def test_what_cannot_reach_the_model_is_refused(messages, variables, words):
    with pytest.raises(anychip.InputError, match=words):
        render(PLAIN, messages, **variables)


def test_a_control_token_is_refused_if_the_tokenizer_would_sanitize_it():
    templates = Templates({"default": PLAIN}, {}, ["</s>"])
    assert templates.render([ASK], {}) == render(PLAIN, [ASK])
    with pytest.raises(anychip.InputError, match="sanitize_control_tokens"):
        templates.render([{"role": "user", "content": "a</s>"}], {})


@pytest.mark.parametrize("source", ["{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}"])
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(anychip.InputError, match="chat template"):
        render(source, [ASK])


@pytest.mark.parametrize(
    "source",
    [
        "",
        " \n",
        "{% if %}",
        "{% break %}",
        "chat.jinja",
        "{{ messages | nope }}",
        "{{ a.b }}",
        PLAIN.replace("tent", ""),
    ],
)
def test_a_broken_template_is_known_before_any_chat(source):
    with pytest.raises(anychip.InputError, match="chat template"):
        Template(source, {}).check()


@pytest.mark.parametrize("source", [PARTS, "{{ raise_exception('System first') }}", "{{ tools[0].type }}" + PLAIN])
def test_a_demanding_template_is_not_broken(source):
    assert Template(source, {}).check() is None


@pytest.mark.parametrize(
    ("said", "text"),
    [
        ({"content": None}, ""),
        ({"content": None, "reasoning_content": "Hm", "tool_calls": None}, ""),
        ({"content": None, "refusal": "No."}, "No."),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, "No."),
    ],
)
def test_an_answer_may_be_a_refusal_or_have_no_words(said, text):
    assert render(TRIMS, [ASK, {"role": "assistant", **said}, ASK]) == render(
        TRIMS, [ASK, Said("assistant", text), ASK]
    )

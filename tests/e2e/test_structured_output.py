"""Answers that follow a schema, a regular expression, a choice or a grammar."""

import json
import re
import threading

import jsonschema
import pytest
from cases import format1, structured_output
from cases.json_schemas import SCHEMAS
from cases.structured_output import PROMPTS, REGEX, TOKENIZER

import anychip
from anychip.cli import main
from anychip.generation import Completion
from anychip.generation.structured.grammars import Structure


@pytest.fixture(scope="module")
def llm(chat_model):
    with anychip.LLM(chat_model[1], max_model_len=600) as made:
        yield made


def test_the_tokens_are_transformers_under_the_same_rule(chat_model):
    structured_output.assert_follows_its_grammar(*chat_model, "cpu")


def test_drafts_change_no_token(chat_model):
    structured_output.assert_drafts_change_nothing(chat_model[1], "cpu")


def test_beams_are_transformers_under_the_same_rule(chat_model, llm):
    (answer,) = llm.generate(PROMPTS[2], regex=REGEX, num_beams=3, max_tokens=14)
    expected = structured_output.greedy(chat_model[0], PROMPTS[2], 14, num_beams=3)
    assert answer.token_ids == expected != structured_output.greedy(chat_model[0], PROMPTS[2], 14)
    (answer,) = llm.generate(PROMPTS[2], regex=REGEX, num_beams=3)
    assert answer.finish_reason == "stop" and re.fullmatch(REGEX, answer.text)


@pytest.mark.parametrize("name", ["nested", "list of records", "enum beyond ASCII"])
def test_answers_to_a_schema_are_valid_whole_and_streamed(llm, name):
    for answer in llm.generate(["a"] * 6, json_schema=SCHEMAS[name], temperature=1):
        jsonschema.validate(json.loads(answer.text), SCHEMAS[name])
    options = {"json_schema": json.dumps(SCHEMAS[name]), "temperature": 1, "seed": 1, "logprobs": 1}
    assert Completion.joined(list(llm.stream("a", **options))) == llm.generate("a", **options)[0]


def test_the_other_forms(llm):
    closing = {"logit_bias": dict.fromkeys(TOKENIZER.encode('"}'), 9), "temperature": 1, "seed": 0}
    assert isinstance(json.loads(llm.generate("a", json_object=True, **closing)[0].text), dict)
    choices = ["yes", "yes, but", 'nö "x"\n']
    answers = llm.generate(["a"] * 40, choice=choices, temperature=100)
    assert {each.text for each in answers} == {*choices}
    (answer,) = llm.generate("a", grammar='start: /[a-z]{3}/ <s> %json {"enum": [[1]]} </s>', json_object=False)
    assert re.fullmatch(r"[a-z]{3}\[\s*1\s*]", answer.text) and 0 in answer.token_ids
    assert (answer.token_ids[-1], answer.finish_reason) == (1, "stop")


def test_an_answer_stops_only_where_its_grammar_may_end(llm):
    (comma,) = TOKENIZER.encode(",")
    eager = {"logit_bias": {comma: 100}, "stop_token_ids": [comma]}
    assert llm.generate("a", regex="a,b,c+", **eager)[0].text == "a,b,c"
    assert llm.generate("a", regex="a+", min_tokens=5, **eager)[0].text == "aaaaa"
    assert llm.generate("a", regex="a,", **eager)[0].text == "a,"
    for options in [{"min_tokens": 9}, {"ignore_eos": True}, {"max_tokens": 2}]:
        (answer,) = llm.generate("a", regex="XY", **options)
        assert (answer.text, answer.finish_reason) == ("XY", "stop")
    assert llm.generate("a", regex="XY", max_tokens=1)[0].finish_reason == "length"


def test_a_generation_config_neither_breaks_a_grammar_nor_is_lost(chat_model):
    config = {"forced_bos_token_id": 0, "forced_eos_token_id": 1, "stop_strings": [","], "epsilon_cutoff": 0.01}
    with anychip.LLM(chat_model[1], override_generation_config=config, max_model_len=64) as llm:
        for options in [{}, {"temperature": 1}, {"num_beams": 2}]:
            (answer,) = llm.generate([7], regex="X,Y", **options)
            assert (answer.token_ids[0], answer.text) == (0, "X,Y")
            (answer,) = llm.generate([7, 7], regex="X,Y", max_tokens=2, **options)
            assert (answer.text, answer.finish_reason) == ("X,", "length")


def test_a_file_of_format_1_is_masked_on_the_host():
    with anychip.LLM(format1.path("chat")) as llm:
        answers = llm.generate(["a", "b"], regex=REGEX, temperature=1, max_tokens=40)
    assert all(re.fullmatch(REGEX, each.text) for each in answers), answers


def test_the_command_takes_a_schema_as_windows_saves_it(chat_model, tmp_path, capsys):
    (tmp_path / "schema.json").write_text('{"const":\n"größe"}\n', "utf-8-sig", newline="\r\n")
    for flags in (["--json-schema", str(tmp_path / "schema.json")], ["--regex", '"größe"']):
        assert main(["generate", str(chat_model[1]), "Why?", *flags]) == 0
        assert capsys.readouterr().out == '"größe"\n'


def test_others_go_on_while_a_grammar_compiles(llm, monkeypatch):
    llm.generate("a", regex="ready")
    entered, answered, grammar = threading.Event(), threading.Event(), Structure.grammar
    monkeypatch.setattr(Structure, "grammar", lambda self: (entered.set(), answered.wait(60), grammar(self))[2])
    (slow := threading.Thread(target=llm.generate, args=["a"], kwargs={"regex": "slow"})).start()
    assert entered.wait(60) and llm.generate("a", regex="ready")[0].text == "ready" and slow.is_alive()
    answered.set()
    slow.join()


def test_a_grammar_that_fails_on_its_way_fails_only_its_request(llm):
    beside = llm.stream("a", max_tokens=300, ignore_eos=True)
    next(beside)
    with pytest.raises(anychip.InputError, match="cannot be enforced"):
        llm.generate("a", grammar='start: "XY" <[300]> "Z"', ignore_eos=True)
    assert len(list(beside)) == 299


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": {"not": {"type": "null"}}}, "'not' is not supported"),
        ({"json_schema": 3}, "json_schema must be a JSON schema"),
        ({"regex": "a", "json_object": True}, "only one of json_object and regex"),
        ({"choice": []}, "one or more strings"),
        ({"choice": "ab"}, "one or more strings"),
    ],
)
def test_bad_options_are_refused(llm, options, words):
    with pytest.raises(anychip.InputError, match=words):
        llm.generate("a", **options)

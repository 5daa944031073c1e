"""Grammars and their masks, with tokens that are drawn at random in place of a model's."""

import contextlib
import enum
import functools
import json
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers
from cases import language_models
from cases.json_schemas import BOOLEAN, SCHEMAS, array, record
from tokenizers import decoders, models, pre_tokenizers, trainers

import anychip
from anychip.core.sampling import allowed
from anychip.generation.detokenizer import Vocabulary
from anychip.generation.structured import grammars, json_schemas
from anychip.generation.structured.compiler import GrammarCompiler
from anychip.generation.structured.matcher import masks_of
from anychip.preprocessing.tokenizer import TextSettings, Tokenizer

TEXT = ['yes no maybe so , the sky is blue . {"a": [1, true]} the theme, then the end yy ss'] * 3
FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
UNUSED = 5  # ids of the model that its tokenizer lacks


def trained(model, trainer, splitter, decoder, **options):
    made = tokenizers.Tokenizer(model)
    made.pre_tokenizer, made.decoder = splitter, decoder
    made.train_from_iterator(TEXT, trainer(special_tokens=["<s>", "</s>", "<unk>"], show_progress=False, **options))
    return made


def byte_fallback():
    names = ["<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "e", "▁yes", "▁the", "sky", '▁{"', "é"]
    made = tokenizers.Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    made.decoder = decoders.Sequence(steps)
    made.add_special_tokens(names[:2])
    return made


KINDS = {
    "bytes": lambda: language_models.tokenizer().backend_tokenizer,
    "byte fallback": byte_fallback,
    "unigram": lambda: trained(
        models.Unigram(), trainers.UnigramTrainer, pre_tokenizers.Metaspace(), decoders.Metaspace()
    ),
    "word pieces": lambda: trained(
        models.WordPiece(), trainers.WordPieceTrainer, pre_tokenizers.Whitespace(), decoders.WordPiece()
    ),
    "word endings": lambda: trained(
        models.BPE(), trainers.BpeTrainer, pre_tokenizers.Whitespace(), decoders.BPEDecoder(), end_of_word_suffix="</w>"
    ),
    "words": lambda: trained(models.WordLevel(), trainers.WordLevelTrainer, pre_tokenizers.Whitespace(), None),
}


@functools.cache
def model_of(kind):
    backend, vocabulary = KINDS[kind](), Vocabulary.__new__(Vocabulary)
    backend.add_tokens(["<think>", "</think>"])
    vocabulary.settings = TextSettings(clean_up_spaces=True)
    vocabulary.tokenizer, size = Tokenizer(backend, vocabulary.settings), backend.get_vocab_size() + UNUSED
    return SimpleNamespace(backend=backend, size=size, compiler=GrammarCompiler(vocabulary, size))


def start(kind="bytes", **options):
    return model_of(kind).compiler.start(grammars.Structure.of(options), frozenset([1]), (), 0)


def walk(kind, seed, **options):
    """The text and the tokens of an answer, which likes to close what it has opened."""
    (matcher, text), model, random = start(kind, **options), model_of(kind), np.random.default_rng(seed)
    spellings = model.compiler.prepare().spellings.tokens
    weights = np.array([25.0 if each in (b'"', b"}", b"]", b",", b"</s>") else 1.0 for each in spellings])
    pieces, tokens = [], []
    while not (matcher.stopped or matcher.complete):
        chances = allowed(matcher.mask(), model.size) * weights
        assert not chances[-UNUSED:].any()
        tokens.append(int(np.argmax(chances / random.exponential(size=model.size))))
        matcher.advance(tokens[-1])
        pieces.append(text.add(None if matcher.stopped else tokens[-1], matcher.stopped or matcher.complete))
    return "".join(pieces), tokens


@pytest.mark.parametrize("kind", ["bytes", "byte fallback"])
def test_whatever_the_masks_allow_is_valid(kind):
    assert len(SCHEMAS) == 50
    for name, schema in SCHEMAS.items():
        validator = jsonschema.validators.validator_for(schema)(schema, format_checker=FORMATS)
        for seed in range(4):
            text, tokens = walk(kind, seed, json_schema=schema)
            assert validator.is_valid(json.loads(text)), (name, text)
            assert text == model_of(kind).backend.decode(tokens)


def model(name, **fields):
    return pydantic.create_model(name, **fields)


def union(branches, key="kind"):
    return Annotated[branches, pydantic.Field(discriminator=key)]


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"


class Node(pydantic.BaseModel):
    kind: Literal["node"] = "node"
    child: union("Node | Leaf")


CATS = [model(f"Cat{n}", kind=Literal["cat"], lives=(Literal[n], n)) for n in (1, 9)]
TYPES = {
    "tags with defaults": union(Node | Leaf),
    "unions in unions": union(union(CATS[0] | CATS[1], "lives") | Leaf),
    "keys of an enum": dict[enum.StrEnum("Colour", {"a": "grün", "b": "空"}), bool],
    "one key": dict[Literal["a"], bool],
    "int64": pydantic.conint(ge=-(2**63), le=2**63 - 1),
    "wide floats": pydantic.confloat(gt=-1e308, lt=1e308),
    "uuid4": pydantic.UUID4,
    "base64": pydantic.Base64Bytes,
    "any text": tuple[Path, bytes, pydantic.SecretStr],
}


@pytest.mark.parametrize("name", TYPES)
def test_pydantic_reads_the_answers_to_its_schemas(name):
    answer = model("Answer", value=TYPES[name])
    schema = answer.model_json_schema()
    for seed in range(6):
        text = walk("bytes", seed, json_schema=schema)[0]
        answer.model_validate_json(text)
        jsonschema.validate(json.loads(text), schema)


def passes(schema, value):
    matcher = start(json_schema=array(schema, 1, 1)).matcher
    with contextlib.suppress(anychip.InputError):
        for token in model_of("bytes").backend.encode(json.dumps([value])).ids:
            matcher.advance(token)
    return matcher.complete


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@x$"}, ["a.b@x"], [".a@x", "a..b@x", "A@x"]),
        ({"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+$"}, ["a.b", "a."], [".a", "a..b"]),
        ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-.5", "1."], ["", "-.", "1a"]),
        ({"type": "string", "format": "starts_with", "pattern": "^ab.*"}, ["abc"], ["cab"]),
        ({"anyOf": [{"not": {}}, BOOLEAN]}, [True], [1, None]),
        ({"propertyNames": {"type": "string", "pattern": "^a"}, "additionalProperties": BOOLEAN},
         [{"ab": True}], [{"b": True}, {"a": 1}]),
    ],
)  # fmt: skip
def test_the_idioms_of_libraries_keep_their_meaning(schema, good, bad):
    assert [value for value in good + bad if passes(schema, value)] == good


@pytest.mark.parametrize("kind", KINDS)
def test_the_text_is_what_each_kind_of_tokenizer_decodes(kind):
    pattern = "(the|sky|yes)( ?(the|sky|yes)){2}"
    answers = [walk(kind, seed, regex=pattern) for seed in range(30)]
    for text, tokens in answers:
        assert re.fullmatch(pattern, text) and text == model_of(kind).backend.decode(tokens).removeprefix("##")
    assert len({text for text, _ in answers}) > 3


def test_a_first_space_is_dropped_only_if_the_grammar_has_none():
    spaced = model_of("byte fallback").backend.token_to_id("▁yes")
    for choice in ["yes", " yes"]:
        answers = [walk("byte fallback", seed, choice=[choice]) for seed in range(30)]
        assert {text for text, _ in answers} == {choice} and (choice, [spaced]) in answers
    assert walk("bytes", 0, choice=["a , b ."])[0] == "a , b ."


def test_a_grammar_names_added_tokens_and_text_does_not_match_them():
    lark = 'start: <think> /[^{]{0,9}/ </think> %json {"type": "boolean"} // not %json {'
    opening, closing = map(model_of("bytes").backend.token_to_id, ["<think>", "</think>"])
    text, tokens = walk("bytes", 0, grammar=lark)
    assert re.fullmatch("<think>[^{]*</think>(true|false)", text) and tokens[0] == opening and closing in tokens
    assert not allowed(start(regex=".+").matcher.mask(), model_of("bytes").size)[[0, 1, opening, closing]].any()


def test_masks_after_drafts_leave_the_answer_where_it_was():
    x, y, z = map(model_of("bytes").backend.token_to_id, "XYZ")
    first, second = (start(regex="XYZ?").matcher for _ in range(2))
    masks = masks_of([(first, [x, y, 1, z]), (second, [y, x])])
    found = [np.flatnonzero(allowed(mask, model_of("bytes").size)).tolist() for mask in masks[[0, 1, 2, 5]]]
    assert found == [[x], [y], [1, z], [x]] and len(masks) == 8
    assert np.array_equal(first.mask(), masks[0])


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"^\d{2}/\d$"}, "[0-9]{2}/[0-9]"),
        ({"regex": ""}, ""),
        ({"regex": 'a\n"b#'}, 'a\n"b#'),
        ({"choice": ["", "a/*"]}, r"|a/\*"),
        ({"choice": ["\x7f\x00é"]}, "\x7f\x00é"),
        ({"choice": [f"label {n}" for n in range(20_000)]}, r"label \d+"),
        ({"json_schema": array(BOOLEAN, 2, 2) | {"x-guidance": {"whitespace_flexible": False}}}, r"\[\w+,\w+]"),
        ({"grammar": 'start: "%json " /%json /'}, "%json %json "),
    ],
)
def test_users_text_stays_text(options, pattern):
    assert all(re.fullmatch(pattern, walk("bytes", seed, **options)[0]) for seed in range(3))


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", ["2024-02-29", "2000-02-29", "2023-02-28", "0001-12-31"], ["2023-02-29", "1900-02-29", "0000-01-01"]),
        ("time", ["23:59:59Z"], ["10:30:60Z"]),
        ("date-time", ["2024-02-29T00:00:09Z", "1999-02-09T10:00:00Z"],
         ["2023-02-29T00:00:00Z", "2023-01-01T01:01:60Z"]),
    ],
)  # fmt: skip
def test_dates_and_times_exist(name, good, bad):
    assert [text for text in good + bad if passes({"type": "string", "format": name}, text)] == good


def test_whitespace_is_bounded():
    matcher, (newline, space) = start(json_object=True).matcher, map(model_of("bytes").backend.token_to_id, "ĊĠ")
    for token in [model_of("bytes").backend.token_to_id("{"), newline, *[space] * 40]:
        matcher.advance(token)
    assert not allowed(matcher.mask(), 300)[[newline, space]].any()


def nested(depth):
    return functools.reduce(lambda inner, _: record(a=inner), range(depth), BOOLEAN)


def test_a_schema_may_be_as_large_as_its_limits():
    assert walk("bytes", 0, json_schema=nested(json_schemas.MAX_DEPTH))[0].count("{") == json_schemas.MAX_DEPTH
    optional = {"type": "object", "properties": {f"k{n}": BOOLEAN for n in range(json_schemas.MAX_KEYS)}}
    assert walk("bytes", 0, json_schema=optional | {"additionalProperties": False})[0].startswith("{")


def test_the_longest_chains_do_not_overflow_the_stack():
    count = json_schemas.MAX_SUBSCHEMAS - 2
    chain = {f"{n}": {"$ref": f"#/$defs/{n + 1}"} for n in range(count)} | {f"{count}": {"const": 1}}
    assert walk("bytes", 0, json_schema={"$ref": "#/$defs/0", "$defs": chain})[0] == "1"
    rules = "".join(f"r{n:x}:r{n + 1:x}\n" for n in range(8000))
    assert walk("bytes", 0, grammar=f'start: r0\n{rules}r{8000:x}: "a"')[0] == "a"


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (record(a=array(BOOLEAN) | {"uniqueItems": True}), "at '#/properties/a', the keyword 'uniqueItems'"),
        ({"type": "object", "dependencies": {"a": ["b"]}}, "'dependencies' is not supported"),
        ({"anyOf": [{"type": "string", "maxlength": 3}]}, "'maxlength' is not supported"),
        ({"name": "person", "schema": BOOLEAN}, "'name' is not supported"),
        ({"if": BOOLEAN, "then": False}, "'if' is not supported"),
        ({"$ref": "#/x-parts/a", "x-parts": {"a": {"maxlength": 3}}}, "x-parts"),
        ({"$ref": "other.json"}, "must point"),
        ({"type": "string", "format": "isbn"}, "Unknown format: isbn"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        (SCHEMAS["tagged union"] | {"oneOf": [{"$ref": "#/$defs/Cat"}] * 2}, "oneOf"),
        (record(a={"$id": "inner", "items": {"$ref": "#"}}), "inner .id"),
        ({"oneOf": [BOOLEAN, BOOLEAN], "x-guidance": {"lenient": True}}, "may set only"),
        ({"oneOf": [{"type": "integer", "maximum": 2**60}, {"const": 1e17}]}, "oneOf"),
        ({"type": "string", "format": "iri", "pattern": "a"}, "Unknown format: iri"),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, "'propertyNames' is not supported"),
        ({"type": "object", "minProperties": 2}, "repeating a key"),
        ({"enum": [2**53 + 1]}, "would be rounded"),
        ({"prefixItems": [BOOLEAN], "additionalItems": False}, "older draft"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "nsatisfiable"),
        ({"type": "text"}, "Invalid type"),
        ({"const": {1, 2}}, "is not JSON"),
        ({"maximum": float("inf")}, "is not JSON"),
        ({"const": "\ud800"}, "surrogate"),
        ("{", "not valid JSON"),
        ("[1]", "must be an object"),
        ("[" * 200_000, "not valid JSON"),
        (nested(json_schemas.MAX_DEPTH + 1), "nested up to"),
        ({"anyOf": [BOOLEAN] * json_schemas.MAX_SUBSCHEMAS}, "subschemas"),
        ({"required": [*map(str, range(json_schemas.MAX_KEYS + 1))]}, "required may have 1000 items"),
        ({"allOf": [{"required": [*map(str, range(1000))]}] * 6}, "5000 keys in all"),
        ({"description": "x" * grammars.MAX_CHARS}, "characters, and may have"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused(schema, words):
    with pytest.raises(anychip.InputError, match=words):
        start(json_schema=schema)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        ("bytes", {"regex": "(a"}, "unclosed group"),
        ("bytes", {"regex": r"(a)\1"}, "backreferences"),
        ("bytes", {"grammar": "start: missing"}, "missing"),
        ("bytes", {"grammar": "start: <nothing>"}, "<nothing>"),
        ("bytes", {"grammar": 'start: %json {"maxlength": 3}'}, "'maxlength' is not supported"),
        ("bytes", {"grammar": '\\"' * (grammars.MAX_CHARS // 2)}, "beside its schemas"),
        ("unigram", {"choice": ["空"]}, "no token"),
    ],
)
def test_so_is_any_other_grammar(kind, options, words):
    with pytest.raises(anychip.InputError, match=words):
        walk(kind, 0, **options)

"""A request's options for structured output, as one grammar for llguidance."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from anychip.errors import InputError
from anychip.generation.structured.json_schemas import SchemaReader, enforceable
from anychip.preprocessing.tokenizer import check_text

OPTIONS = ("json_schema", "json_object", "regex", "choice", "grammar")
MAX_CHARS, MAX_LARK_CHARS = 500_000, 100_000  # the second is without a grammar's JSON schemas
# In Lark: a string, a comment, a regular expression, a special token, or the start of a JSON schema.
_LARK = re.compile(r'"(?:\\.|[^"\\])*+"?|(?:#|//).*|/(?:\\.|[^/\\])*+/?|<[^<>\s]+>|(?P<schema>%json\s*)')


def named(given: Mapping[str, Any]) -> list[str]:
    """Those of a request's options that ask for structured output."""
    return [option for option in OPTIONS if given.get(option, False) is not False]


class Structure(NamedTuple):
    """The form that an answer must have."""

    option: str
    text: str  # the option's value, in JSON unless it is a string

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Structure | None":
        """From a request's options. This is quick, and leaves most checks to `grammar`."""
        if not (options := named(given)):
            return None
        if len(options) > 1:
            raise InputError(f"Give only one of {' and '.join(options)}.")
        option, value = options[0], given[options[0]]
        if option == "json_object":
            option, value = "json_schema", {"type": "object"}
        try:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"{option} is not JSON: {error!s:.200}.") from None
        if len(text) > MAX_CHARS:
            raise InputError(f"{option} has {len(text)} characters, and may have {MAX_CHARS}.")
        return Structure(option, check_text(text))

    def grammar(self) -> dict[str, Any]:
        """One item of llguidance's list of `grammars`."""
        from llguidance import regex_to_lark

        try:
            if self.option == "json_schema":
                return {"json_schema": enforceable(json.loads(self.text))}
            if self.option == "grammar":
                return {"lark_grammar": _with_enforceable_schemas(self.text)}
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"The schema in {self.option} is not valid JSON: {error!s:.200}.") from None
        if self.option == "regex":
            return {"lark_grammar": f"start: /{regex_to_lark(self.text, 'd') or '()'}/"}
        choices = (json.dumps(each, ensure_ascii=False).replace("\x7f", r"\u007f") for each in json.loads(self.text))
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(choices)}"}


def _with_enforceable_schemas(lark: str) -> str:
    parts, copied, place, reader = [], 0, 0, SchemaReader()
    while found := _LARK.search(lark, place):
        place = found.end()
        if found["schema"]:
            schema, end = json.JSONDecoder().raw_decode(lark, place)
            parts += [lark[copied:place], json.dumps(reader.enforceable(schema))]
            copied = place = end
    if (length := sum(map(len, parts[::2])) + len(lark) - copied) > MAX_LARK_CHARS:
        raise InputError(f"grammar has {length} characters beside its schemas, and may have {MAX_LARK_CHARS}.")
    return "".join([*parts, lark[copied:]])

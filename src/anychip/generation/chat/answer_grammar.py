"""The grammar of a whole answer in a chat, in llguidance's Lark: free reasoning, and then tool calls or content."""

import json
import re
from collections.abc import Mapping
from typing import Any

from anychip.errors import InputError
from anychip.generation.chat.formats import CallSyntax, Reasoning
from anychip.generation.chat.tools import ToolUse
from anychip.generation.structured.grammars import Structure
from anychip.generation.structured.json_schemas import enforceable
from anychip.generation.structured.spellings import Spellings

_ANY = "/(?s:.*)/"
_MARK = re.compile(r"(<[^<>\s]+>|\[[A-Z_/]+\])")  # what may be a token of its own
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}


class AnswerGrammar:
    """The writer of one grammar."""

    def __init__(self, spellings: Spellings):
        self._tokens = {spellings.tokens[n].decode(): n for n in spellings.special}  # which match only if it names them
        self._rules = list[str]()

    def lark(
        self, reasoning: Reasoning | None, is_reasoning: bool, tools: ToolUse, syntax: CallSyntax | None,
        content: Structure | None,
    ) -> str:  # fmt: skip
        """`is_reasoning` says that the prompt has opened the reasoning. Without a `syntax` there are no calls."""
        heading, answers = self._literal(reasoning.answer if reasoning else ""), []
        if content and not tools.required:
            answers.append(f"{heading} {self._nested(content)}")
        if syntax and content and not tools.required and syntax.before.startswith("{") and not syntax.start:
            answers.append(self._calls_beside_json(tools, syntax))
        elif syntax and (tools.required or content):
            answers.append(self._calls(tools, syntax))
        elif syntax:
            answers += self._words_and_calls(tools, syntax, heading)
        first = ""
        if reasoning:
            first = f"{self._text_until(reasoning.close)} /\\s{{1,4}}/?"
            first = first if is_reasoning else f"({self._literal(reasoning.open)} {first})?"
        return "\n".join([f"start: {first} ({' | '.join(answers)})", *self._rules])

    def _words_and_calls(self, tools: ToolUse, syntax: CallSyntax, heading: str) -> list[str]:
        """The words must have nothing that would be read as a call, since its arguments would be free."""
        if syntax.tag:
            calls = f"{self._text_until(syntax.tag)} {self._calls(tools, syntax, skipped=syntax.tag)}"
            return [self._text_without(syntax.tag) + "?", calls]
        words = self._text_without(syntax.giveaway, _ANY if heading else "/[^{](?s:.*)/")
        return [f"{heading} {words}?", self._calls(tools, syntax)]

    def _calls(self, tools: ToolUse, syntax: CallSyntax, skipped: str = "") -> str:
        """One call or more, without the `skipped` text at their start."""
        names = [tools.only] if tools.only else list(tools.offered)
        options = (f"{self._literal(name + syntax.middle)} {self._arguments(tools, name)}" for name in names)
        call = f"{self._rule(' | '.join(options))} {self._literal(syntax.after)}"
        more = ""
        if tools.parallel and syntax.separator is not None:
            more = f"({self._literal(syntax.separator + syntax.before)} {call})*"
        opening = (syntax.start + syntax.before).removeprefix(skipped)
        return f"{self._literal(opening)} {call} {more} {self._literal(syntax.end)}"

    def _calls_beside_json(self, tools: ToolUse, syntax: CallSyntax) -> str:
        """One bare call. The lexer never goes back, so its start has JSON's own lexemes, as the content's may."""
        options = []
        for name in tools.offered:
            lexemes = re.findall(r'"[^"]*"|.', syntax.before + name + syntax.middle)
            options.append(f"{' '.join(map(json.dumps, lexemes))} {self._arguments(tools, name)}")
        return f"{self._rule(' | '.join(options))} {self._literal(syntax.after)}"

    def _arguments(self, tools: ToolUse, name: str) -> str:
        function = tools.offered[name]
        schema: dict[str, Any] = {"type": "object"}
        if tools.required or function.get("strict"):
            schema |= function["parameters"] or {"properties": {}}
        is_plain = "properties" in schema and schema.keys() <= _PLAIN_KEYWORDS
        if is_plain and all(
            isinstance(key, str) and key in schema["properties"] for key in _listed(schema, "required")
        ):
            schema["additionalProperties"] = False  # the function would not take them
        try:
            return self._rule(f"%json {json.dumps(enforceable(schema))}")
        except InputError as error:
            raise InputError(f"The parameters of the tool {name}: {error}") from error

    def _nested(self, content: Structure) -> str:
        grammar = content.grammar()
        if "json_schema" in grammar:
            return self._rule(f"%json {json.dumps(grammar['json_schema'])}")
        return self._rule(f"%lark {{\n{grammar['lark_grammar']}\n}}")

    def _rule(self, body: str, name: str = "part_{}") -> str:
        self._rules.append(f"{(named := name.format(len(self._rules)))}: {body}")
        return named.partition("[")[0]

    def _literal(self, text: str) -> str:
        parts = filter(None, self._split(text))
        return " ".join(f"<[{self._tokens[part]}]>" if part in self._tokens else json.dumps(part) for part in parts)

    def _split(self, text: str) -> list[str]:
        """Plain texts, with a named token between each two."""
        parts = [""]
        for part in _MARK.split(text):
            if part in self._tokens:
                parts += [part, ""]
            else:
                parts[-1] += part
        return parts

    def _text_without(self, mark: str, text: str = _ANY) -> str:
        return self._rule(f"{text} & ~({_ANY} {json.dumps(mark)} {_ANY})", "TEXT_{}")

    def _text_until(self, end: str) -> str:
        """Any text, and then the first `end`."""
        plain, *others = self._split(end)
        if not plain:
            return f"{self._text_without(others[0])}? {self._literal(end)}"
        return f"{self._rule(f'{_ANY} {json.dumps(plain)}', 'part_{}[lazy]')} {self._literal(''.join(others))}"


def _listed(schema: Mapping[str, Any], keyword: str) -> list[Any]:
    return schema[keyword] if isinstance(schema.get(keyword), list) else []

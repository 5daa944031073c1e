"""The assistant's next turn in a conversation: its prompt, its grammar, and the parser of its answer."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from anychip.errors import InputError
from anychip.generation.chat import formats, history
from anychip.generation.chat.answer_grammar import AnswerGrammar
from anychip.generation.chat.formats import CallFormat, Reasoning
from anychip.generation.chat.response_parser import ResponseParser
from anychip.generation.chat.response_template import ResponseTemplate
from anychip.generation.chat.template_traits import TemplateTraits
from anychip.generation.chat.tools import ToolUse
from anychip.generation.detokenizer import Vocabulary
from anychip.generation.structured import grammars
from anychip.generation.structured.spellings import Spellings
from anychip.preprocessing.chat import REASONING, Message, Templates


@dataclass(frozen=True)
class Turn:
    """A conversation that is ready for its answer."""

    text: str  # in the model's template
    images: list[Any]
    tools: ToolUse
    traits: TemplateTraits | None  # if it has tools
    continued: str | None  # the field of the final message that the answer continues
    begun: str  # that field's text
    prompt: Any = None  # the text's tokens with its images, once it is encoded
    grammars: dict[Any, str] = field(default_factory=dict)  # by the structure of the content, for a request's copies


class ChatFormat:
    """How one model's conversations are written, and how its answers are read."""

    def __init__(self, templates: Templates, response_template: Mapping[str, Any] | None, vocabulary: Vocabulary):
        self._templates, self._given, self._vocabulary = templates, response_template, vocabulary
        added = vocabulary.tokenizer.backend.get_added_tokens_decoder() if vocabulary.tokenizer else {}
        self._special = frozenset(token.content for token in added.values() if token.special)
        written = "\n".join([*map(str, templates.sources.values()), json.dumps(response_template, default=str)])
        self._signs = "\n".join([written, *(token.content for token in added.values())])
        # A vocabulary may have the marks of reasoning although its model does not reason. No grammar offers it those.
        self._reasoning = next((each for each in formats.REASONINGS if each.sign in written), None)
        self._marks = self._reasoning or next((x for x in formats.REASONINGS if x.sign in self._signs), None)
        self._traits: dict[str | None, TemplateTraits] = {}

    @functools.cached_property
    def response_template(self) -> ResponseTemplate | None:
        return None if self._given is None else ResponseTemplate.of(self._given)

    def turn(self, messages: Any, images: list[Any], variables: Mapping[str, Any], tools: ToolUse) -> Turn:
        """`messages` are plain, and `variables` are for the template."""
        is_listed = isinstance(messages, list) and all(
            isinstance(x, dict) and isinstance(x.get("role"), str) for x in messages
        )
        if not (is_listed and messages and isinstance(variables, Mapping)):
            self._templates.render(messages, variables)  # which says what is wrong with them
        traits = None
        if tools.offered or any("tool_calls" in each for each in messages):
            traits = self._traits_of(variables.get("chat_template"))
            messages = history.adapted(messages, traits, tools)
        if traits and tools.offered:
            if variables.get("tools") is not None:
                raise InputError("Give tools either by themselves or in chat_template_kwargs, but not in both.")
            if traits.shows_tools:
                variables = {**variables, "tools": tools.listed}
            else:
                messages = history.with_instructions(messages, tools, traits.shows_system)
        text = self._templates.render(messages, variables)
        if not (continued := variables.get("continue_final_message")):
            return Turn(text, images, tools, traits, None, "")
        name = continued if isinstance(continued, str) else "content"
        return Turn(text, images, tools, traits, name, _last_text(messages[-1], name))

    def plan(
        self, turn: Turn, options: dict[str, Any], spellings: Callable[[], Spellings]
    ) -> tuple[dict[str, Any], ResponseParser | None]:
        """The request's options with the grammar of the whole answer, and its parser, unless it is all content."""
        tools, content = turn.tools, grammars.Structure.of(options)
        is_bound = content is not None or tools.is_enforced
        calls = self._calls(turn, is_bound)
        if calls and (end := self._vocabulary.id_of(calls.end_token or "")) and not options.get("ignore_eos"):
            options = options | {"stop_token_ids": frozenset([*options.get("stop_token_ids", ()), end])}
        if not is_bound and (own := self._own_template(turn)):
            return options, ResponseParser(own.fields, own.begun(turn.text), tools, self._special)
        marks = self._reasoning if is_bound else self._marks
        is_open = marks is not None and _is_reasoning(turn, marks)
        reasoning = marks if is_open or (marks and _may_reason(turn, marks)) else None
        if is_bound and (reasoning or calls):
            if content not in turn.grammars:
                syntax = calls.syntax if calls else None
                turn.grammars[content] = AnswerGrammar(spellings()).lark(reasoning, is_open, tools, syntax, content)
            options = {name: value for name, value in options.items() if name not in grammars.OPTIONS}
            options["grammar"] = turn.grammars[content]
        if not (reasoning or calls):
            return options, None
        fields = [*(calls.fields if calls else ()), *([reasoning.field] if reasoning else ())]
        begun = reasoning.open + turn.begun.removeprefix(reasoning.open) if reasoning and is_open else ""
        return options, ResponseParser([*fields, formats.content_field(marks)], begun, tools, self._special)

    def _own_template(self, turn: Turn) -> ResponseTemplate | None:
        """The model's response template, unless it would miss this turn's calls."""
        own = self.response_template
        if own and turn.traits and turn.tools.offered:
            return own if turn.traits.shows_tools and any(each.kind == "tool_calls" for each in own.fields) else None
        return own

    def _calls(self, turn: Turn, is_bound: bool) -> CallFormat | None:
        """The format of the turn's calls. Where the model's own is not known, a grammar makes them bare JSON."""
        if not (turn.tools.offered and turn.traits):
            return None
        calls = turn.traits.calls
        if is_bound and not (calls and calls.syntax):
            if turn.tools.required:
                return formats.BARE
            raise InputError(
                "No grammar is known for this model's tool calls, so it cannot choose freely among strict tools, or"
                ' between tools and structured output. Set tool_choice to "required", "none" or a name.'
            )
        if not calls and not self._own_template(turn):
            raise InputError(
                "This model writes tool calls in a format that is not known. Give it a response_template, or set"
                ' tool_choice to "required" or a name.'
            )
        return calls

    def _traits_of(self, name: Any) -> TemplateTraits:
        def render(messages: list[Message], variables: dict[str, Any]) -> str:
            return self._templates.render(messages, variables | {"chat_template": name})

        name = name if isinstance(name, str) and name in self._templates.sources else None
        if name not in self._traits:
            self._traits[name] = TemplateTraits.of(render, self._signs)
        return self._traits[name]


def _last_text(message: Message, continued: str) -> str:
    values = map(message.get, REASONING if continued in REASONING else [continued])
    value = next(each for each in values if each is not None)
    return str((value[-1]["text"] if value else "") if isinstance(value, list | tuple) else value)


def _is_reasoning(turn: Turn, marks: Reasoning) -> bool:
    """Whether the prompt ends inside the reasoning."""
    if turn.continued is None:
        return turn.text.rstrip().endswith(marks.open.rstrip())
    return turn.continued in REASONING or (turn.begun.startswith(marks.open) and marks.close not in turn.begun)


def _may_reason(turn: Turn, marks: Reasoning) -> bool:
    """A template that turns reasoning off writes its end. gpt-oss's end is that of every message."""
    return turn.continued is None and bool(marks.answer or not turn.text.rstrip().endswith(marks.close))

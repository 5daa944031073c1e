"""A conversation as a prompt, by the model's own template. That is the file's code, so it runs in Jinja's sandbox."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from anychip.errors import InputError

Message = dict[str, Any]
MARKER = {"type": "image"}  # the part that a template gets for an image
REASONING = ("reasoning_content", "thinking", "reasoning")  # names for one field
_END = "70431END "  # stands where a message is to be continued. Filters for case leave its digits alone
_PROBE = "58213"
_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
# Arguments of transformers' apply_chat_template that change the tokens, and are not the template's to read.
_UNSUPPORTED = ("padding", "truncation", "max_length", "tokenizer_kwargs")


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and gives that text as it is."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_body"), [], [], body).set_lineno(line)

    def _body(self, caller: Callable[[], str]) -> str:
        return caller()


class _RejectionError(Exception):
    """The template itself says that it does not take these messages."""


def _reject(message: str) -> NoReturn:
    raise _RejectionError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Template:
    """One template, with the settings and the helpers that transformers gives it."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]):
        if not isinstance(source, str) or not source.strip():
            raise InputError("The chat template is empty, or is not a text.")
        extensions = [loopcontrols, _Generation]
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        jinja.filters["tojson"] = _to_json
        helpers = {"raise_exception": _reject, "strftime_now": lambda format: datetime.now().strftime(format)}
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            self._template = jinja.from_string(source, {**special_tokens, **helpers, **defaults})
        except Exception as error:  # Python's compiler has errors of its own, as for a misplaced `break`
            raise InputError(f"The chat template is not valid Jinja: {error}.") from error
        self._shown: dict[tuple[str, bool], bool] = {}

    def check(self) -> None:
        """Refuses a template that fails on a user's message, or takes no notice of it."""
        problems = []
        for variables in ({}, {"tools": [_TOOL], "documents": [{"title": "", "text": ""}]}):
            for parts in (False, True):
                talks = ([{"role": "user", "content": _content(text, parts)}] for text in (_PROBE, "Is it?"))
                try:
                    if len({self._template.render(variables, messages=talk) for talk in talks}) > 1:
                        return
                    problems.append("it leaves out what the user says")
                except _RejectionError:
                    return
                except Exception as error:  # a template fails as any program does
                    problems.append(str(error))
        raise InputError(f"The chat template is broken: {problems[0]}.")

    def render(self, messages: Any, variables: Mapping[str, Any]) -> str:
        """The prompt, up to the assistant's answer, or with `continue_final_message` to the end of the last text."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
        talk, given = [self._readable(_message(each)) for each in plain(messages)], plain(variables)
        for name in ("tools", "documents"):
            listed = given.get(name) or []
            if not isinstance(listed, list | tuple) or not all(isinstance(each, dict) for each in listed):
                raise InputError(f"{name} must be a list of dicts, as JSON would give them.")
        if continued := given.pop("continue_final_message", False):
            if given.setdefault("add_generation_prompt", False):
                raise InputError("continue_final_message cannot go with add_generation_prompt, which starts another.")
            last = _mark_end(talk[-1], continued if isinstance(continued, str) else "content")
        try:
            text = self._template.render({**given, "messages": talk})
        except Exception as error:
            raise InputError(f"The model's chat template does not take these messages: {error}") from error
        if not continued:
            return text
        if (end := text.rfind(_END.strip())) < 0 or last.strip() not in text:
            raise InputError("The model's chat template leaves out the final message, so it cannot be continued.")
        return text[:end] if text.startswith(_END, end) else text[:end].rstrip()

    def _readable(self, message: Message) -> Message:
        """The message as it is, unless the template would lose its words and has another way to take them."""
        role, content = message["role"], message.get("content")
        if role == "developer" and not self._knows(role):
            role = "system"
        parts, probed = _is_text_parts(content), role if self._knows(role) else "user"
        if (parts or isinstance(content, str)) and not self._shows(probed, parts) and self._shows(probed, not parts):
            texts = [part["text"] for part in message["content"]] if parts else [message["content"]]
            message = {**message, "content": _content("\n".join(texts), not parts)}
        return {**message, "role": role}

    def _knows(self, role: str) -> bool:
        usual = role in ("system", "developer", "user", "assistant", "tool")
        return usual and (self._shows(role, False) or self._shows(role, True))

    def _shows(self, role: str, parts: bool) -> bool:
        """Whether the text of such a message reaches the prompt, and not as a Python list."""
        if (role, parts) not in self._shown:
            talk: list[Message] = [{"role": role, "content": _content(_PROBE, parts)}]
            if role != "user":
                user = {"role": "user", "content": _content("Is it?", not self._shows("user", False))}
                before = {"assistant": [user], "tool": [user, {**user, "role": "assistant", "tool_calls": [_CALL]}]}
                talk = [*before.get(role, ()), *talk, user]
            text = self._attempt(talk, None) or self._attempt(talk, [_TOOL])
            self._shown[role, parts] = _PROBE in text and f"'text': '{_PROBE}'" not in text
        return self._shown[role, parts]

    def _attempt(self, talk: list[Message], tools: Any) -> str:
        try:
            return self._template.render(messages=talk, tools=tools)
        except Exception:
            return ""


class Templates:
    """A model's templates by name, and transformers' choice among them."""

    def __init__(
        self, sources: Mapping[str, str], special_tokens: Mapping[str, str], control_tokens: Sequence[str] = ()
    ):
        self.sources, self._special_tokens, self._control_tokens = sources, special_tokens, control_tokens
        self._compiled: dict[str, Template] = {}

    def check(self) -> None:
        for name in self.sources:
            self._template(name).check()

    def render(self, messages: Any, variables: Mapping[str, Any]) -> str:
        if not isinstance(variables, Mapping):
            raise InputError(f"chat_template_kwargs must be a dict, not {variables!r:.60}.")
        if unsupported := [name for name in _UNSUPPORTED if variables.get(name)]:
            raise InputError(f"{unsupported[0]} is not supported in chat_template_kwargs.")
        given = dict(variables)
        uses_tools = given.get("tools") is not None and "tool_use" in self.sources
        template = self._template(given.pop("chat_template", None) or ("tool_use" if uses_tools else "default"))
        sanitize = given.pop("sanitize_control_tokens", None)
        if sanitize and not self._control_tokens:
            raise InputError("sanitize_control_tokens is not supported in chat_template_kwargs.")
        text = template.render(messages, given)
        if self._control_tokens and sanitize is not False:
            written = json.dumps(plain([messages, given]), ensure_ascii=False, default=str)
            if found := [each for each in self._control_tokens if _to_json(each)[1:-1] in written]:
                raise InputError(
                    f"The messages hold the control token {found[0]}, and the tokenizer sets sanitize_control_tokens,"
                    " which is not supported. Take the token out."
                )
        return text

    def _template(self, name: Any) -> Template:
        if not self.sources:
            raise InputError("This model has no chat template. Continue a text, or give a template.")
        if not isinstance(name, str) or name not in self.sources:
            raise InputError(f"This model has no chat template named {name!r:.60}. It has {', '.join(self.sources)}.")
        if name not in self._compiled:
            self._compiled[name] = Template(self.sources[name], self._special_tokens)
        return self._compiled[name]


def _content(text: str, parts: bool) -> Any:
    return [{"type": "text", "text": text}] if parts else text


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list | tuple) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    )


def plain(value: Any, depth: int = 0) -> Any:
    """A copy, with dicts for dataclasses and for pydantic's models, such as the messages of OpenAI's client."""
    if depth > 100:
        raise InputError("The messages are nested too deeply.")
    if isinstance(value, str):
        return str.__str__(value)  # an enum's value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _message(given: Any) -> Message:
    """The message without fields that are `None`, and with its reasoning under the names that templates read."""
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError(f"A message must have a role and a content, and not be {given!r:.60}.")
    message = {name: value for name, value in given.items() if value is not None}
    if reasoning := [message[name] for name in REASONING if name in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    if (
        message["role"] == "assistant"
        and "content" in given
        and not any(map(message.get, ("tool_calls", "function_call")))
    ):
        message["content"] = _said(message)
    content = message.get("content")
    if content is None:
        fits = bool(message.keys() - {"role", "name"})  # such as tool_calls
    elif message["role"] in ("tool", "ipython"):  # a result may be any JSON, but not a sound or a video
        fits = not isinstance(content, list) or not any(_is_media(part) and part != MARKER for part in content)
    else:
        words = [part for part in content if part != MARKER] if isinstance(content, list) else content
        fits = isinstance(content, str) or _is_text_parts(words)
    if not fits:
        raise InputError("A message's content must be text, or a list of parts that are text or images.")
    return message


def _said(message: Message) -> Any:
    """OpenAI's clients give a refusal apart from the content, and null for an answer without words."""
    content = message.get("content", message.get("refusal", ""))
    if not isinstance(content, list):
        return content
    return [{"type": "text", "text": x["refusal"]} if isinstance(x, dict) and "refusal" in x else x for x in content]


def _is_media(part: Any) -> bool:
    return isinstance(part, dict) and any(kind in str(part.get("type")) for kind in ("image", "audio", "video"))


def _mark_end(message: Message, name: str) -> str:
    """Puts the mark after the text that is to be continued, and gives that text."""
    value = message.get(name)
    if isinstance(value, list | tuple) and value and _is_text_parts(value[-1:]):
        message, name = value[-1], "text"
    if not isinstance(text := message.get(name), str):
        raise InputError(f"continue_final_message is set, but the final message has no {name:.60} to continue.")
    for alias in REASONING if name in REASONING else (name,):
        if message.get(alias) == text:
            message[alias] = text + _END
    return text

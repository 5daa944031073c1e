"""A conversation as a prompt, by the model's own template. That is the file's code, so it runs in Jinja's sandbox."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from anychip.errors import InputError


class _Marks(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> list[nodes.Node]:
        next(parser.stream)
        return list(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


class Template:
    """It has the settings and the helpers that templates for transformers rely on."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]):
        jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Marks])
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = jinja.from_string(source, {**special_tokens, **helpers, "tools": None, "documents": None})
        except TemplateError as error:
            raise InputError(f"The chat template is not valid Jinja: {error}.") from error

    def render(self, messages: Any, variables: Mapping[str, Any]) -> str:
        """Up to the start of the assistant's answer."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError('messages must be a list such as [{"role": "user", "content": "Hello"}].')
        given = {"add_generation_prompt": True, **variables, "messages": [_plain(message) for message in messages]}
        try:
            return self._template.render(given)
        except Exception as error:  # a template fails as any program does
            raise InputError(f"The model's chat template does not take these messages: {error}") from error


def _plain(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"A message must have a role and a content, and not be {message!r:.60}.")
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content
    ):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError("A message's content must be text, or a list of parts that are text.")
    return {**message, "content": content, "role": "system" if message["role"] == "developer" else message["role"]}

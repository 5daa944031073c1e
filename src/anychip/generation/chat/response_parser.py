"""Split an answer into its reasoning, its content and its tool calls, while it is generated.

Nothing is handed out that later text could change. So the result is the same wherever the text is cut.
"""

import functools
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from anychip.generation.chat.response_template import Field
from anychip.generation.chat.tools import ToolUse
from anychip.generation.outputs import ToolCall

_BREAK = (
    "\ufdd0"  # no character at all. It is put into a text that spells a special token, so that no delimiter matches
)


@dataclass
class Delta:
    """What an answer has gained."""

    content: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class _JsonValue:
    """Finds the end of an object or a list, since a delimiter may stand in one of its strings."""

    def __init__(self, start: int):
        self._next, self._depth, self._in_string = start, 0, False
        self._end: int | None = None

    def end(self, text: str) -> int | None:
        while self._end is None and self._next < len(text):
            letter = text[self._next]
            if not (self._depth or letter in "{[" or letter.isspace()):
                self._end = self._next
            self._next += 2 if self._in_string and letter == "\\" else 1
            if letter == '"':
                self._in_string = not self._in_string
            elif letter in "{[]}" and not self._in_string and self._end is None:
                self._depth += 1 if letter in "{[" else -1
                self._end = None if self._depth else self._next
        return self._end


@dataclass
class _Region:
    """One stretch of a field."""

    field: Field | None
    start: int  # of its opening delimiter
    body: int  # where that ends
    captures: dict[str, str]
    json: _JsonValue | None = None
    has_text: bool = False
    spaces: str = ""  # at its end so far, which a field that strips holds back


class ResponseParser:
    """The parser of one answer. A call is handed out once it is whole, and one that cannot be read is content."""

    def __init__(self, fields: Sequence[Field], begun: str, tools: ToolUse, special_tokens: frozenset[str]):
        """`begun` is the start of the answer that is in the prompt, and so is not handed out."""
        self._between = next((each for each in fields if each.open is None), None)
        ignored = "tool_calls" if self._between and not tools.offered else ""
        self._fields, self._tools = [each for each in fields if each.open and each.kind != ignored], tools
        self._special, self._special_lengths = special_tokens, _lengths_by_last_letter(special_tokens)
        self._text, self._visible, self._begun = begun, bytearray(len(begun)), len(begun)
        self._read, self._plain_from = 0, len(begun)  # where the parser is, and where the last special token ends
        self._region, self._delta = _Region(self._between, 0, 0, {}), Delta()
        self._kinds_shown, self._has_call = set[str](), False
        self._length = sys.maxsize  # without the token that ends it
        self._is_cut = False
        self._empty_matches = set[tuple[int, Field | None]]()

    def add(self, text: str) -> None:
        """Add ordinary text."""
        if self._special_lengths.keys().isdisjoint(text):
            self._append(text, visible=True)
        else:
            for letter in text:
                self._append(_BREAK * self._completes_special_token(letter), visible=False)
                self._append(letter, visible=True)
        self._advance(is_whole=False)

    def add_special_token(self, token: str) -> None:
        """A special token may be a delimiter, and is never shown."""
        self._append(token, visible=False)
        self._plain_from = len(self._text)
        self._advance(is_whole=False)

    def finish(self, end_token: str = "", is_cut: bool = False) -> None:
        """The special token that ended the answer may close a region, and is no part of one.

        An answer `is_cut` by a limit or a stop string.
        """
        self._length, self._is_cut = len(self._text), is_cut
        self._append(end_token, visible=False)
        self._advance(is_whole=True)
        self._close(len(self._text), len(self._text), {})

    def take(self) -> Delta:
        """What is new since the last time."""
        delta, self._delta = self._delta, Delta()
        return delta

    def _append(self, text: str, visible: bool) -> None:
        self._text += text
        self._visible += bytes([visible]) * len(text)

    def _completes_special_token(self, letter: str) -> bool:
        starts = (len(self._text) + 1 - length for length in self._special_lengths.get(letter, ()))
        return any(start >= self._plain_from and self._text[start:] + letter in self._special for start in starts)

    def _advance(self, is_whole: bool) -> None:
        while self._step(is_whole):
            pass

    def _step(self, is_whole: bool) -> bool:
        """Read up to the next delimiter. Returns whether there was one that no later text can change."""
        region, start, undecided = self._region, self._read, len(self._text) + is_whole
        if region.json and region.field:
            if (end := region.json.end(self._text)) is None:
                return False
            if region.field.close is None:
                self._close(end, end, {})
                return True
            start = max(start, end)
        watched = [(each, each.open) for each in self._fields] if region.field is self._between else []
        matches = []
        for opened, delimiter in [*watched, (None, region.field and region.field.close)]:
            if delimiter:
                found, place = delimiter.search(self._text, start, is_whole)
                if found and found.end() == start and (start, opened) in self._empty_matches:  # it would loop
                    found, place = delimiter.search(self._text, start + 1, is_whole)
                    found = found if start < len(self._text) else None
                undecided = min(undecided, place)
                matches += [(found, opened)] if found else []
        found, opened = min(matches, key=lambda each: (each[0].start(), -each[0].end()), default=(None, None))
        if found is None or found.start() >= undecided:
            self._show_until(min(undecided, len(self._text)))
            return False
        if found.start() == found.end():
            self._empty_matches.add((found.end(), opened))
        captures = {name: text for name, text in found.groupdict().items() if text is not None}
        if opened is None:
            self._close(found.start(), found.end(), captures)
        else:
            self._close(found.start(), found.end(), {})
            value = _JsonValue(found.end()) if opened.is_json else None
            self._region = _Region(opened, found.start(), found.end(), captures, value)
        return True

    def _close(self, body_end: int, end: int, captures: dict[str, str]) -> None:
        region = self._region
        self._show_until(body_end)
        self._read, self._region = end, _Region(self._between, end, end, {})
        if region.field is None or region.field.kind != "tool_calls" or body_end <= self._begun:
            return
        body = self._text[region.body : min(body_end, self._length)]
        # Where the syntax has no brackets, the first half of a call would be read as a call with fewer arguments.
        is_half = self._is_cut and body_end == end and not region.field.quotes_strings
        calls = self._calls(region.field, body, region.captures | captures) if self._tools.offered else []
        if calls and not is_half:
            self._delta.tool_calls += calls if self._tools.parallel else calls[: not self._has_call]
            self._has_call = True
        elif text := self._shown(region.start, end):
            self._delta.content += text
            self._region.has_text = True
            self._kinds_shown.add("content")

    def _calls(self, kind: Field, text: str, captures: dict[str, str]) -> list[ToolCall]:
        try:
            written = json.dumps(kind.value(text, captures), ensure_ascii=False)
            value: Any = json.loads(written.replace(_BREAK, ""))
            return [self._tools.call(each, kind) for each in (value if isinstance(value, list) else [value])]
        except (ValueError, TypeError, LookupError, RecursionError):
            return []

    def _shown(self, start: int, end: int) -> str:
        return "".join(compress(self._text[start:end], self._visible[start:end]))

    def _show_until(self, end: int) -> None:
        region, start, self._read = self._region, self._read, max(end, self._read)
        if region.field is None or (kind := region.field.kind) not in ("content", "reasoning_content"):
            return
        region.has_text |= bool(self._text[start : min(end, self._begun)].strip())
        text = self._shown(start, end)
        if region.field.strips:
            whole = region.spaces + text if region.has_text else text.lstrip()
            text = whole.rstrip()
            region.spaces = whole[len(text) :]
        if text:
            gap = region.field.join if kind in self._kinds_shown and not region.has_text else ""
            setattr(self._delta, kind, getattr(self._delta, kind) + gap + text)
            region.has_text = True
            self._kinds_shown.add(kind)


@functools.lru_cache(8)
def _lengths_by_last_letter(tokens: frozenset[str]) -> dict[str, set[int]]:
    lengths: dict[str, set[int]] = {}
    for token in tokens:
        lengths.setdefault(token[-1:], set()).add(len(token))
    return lengths

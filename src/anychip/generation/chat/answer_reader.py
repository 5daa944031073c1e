"""Turn the pieces of a completion into those of a message, with its reasoning and its tool calls apart."""

from collections import deque

from anychip.core.records import replace
from anychip.generation.chat.response_parser import ResponseParser
from anychip.generation.detokenizer import Vocabulary
from anychip.generation.outputs import Completion
from anychip.generation.request import Request


class AnswerReader:
    """Stands between a request and its listener.

    The parser gets the text token by token, however it is joined into pieces, and with its special tokens.
    """

    def __init__(self, request: Request, parser: ResponseParser, vocabulary: Vocabulary):
        self._listener, self._parser = request.listener, parser
        self._special_tokens = vocabulary.tokenizer.special_tokens if vocabulary.tokenizer else {}
        self._tokens = request.text.trace = deque[tuple[int, str]]()
        self._text, self._unread, self._has_calls = request.text, "", False

    def __call__(self, news: Completion | Exception) -> None:
        if isinstance(news, Completion):
            try:
                news = self._read(news)
            except Exception as error:  # the engine would end the request, and tell nobody
                self._listener(error)
                raise
        self._listener(news)

    def _read(self, piece: Completion) -> Completion:
        parser, tokens, text = self._parser, self._tokens, self._unread + piece.text
        start, special = 0, ""
        while tokens and start + tokens[0][0] <= len(text):  # a stop string may hold text back
            length, special = tokens.popleft()
            if length:
                parser.add(text[start : (start := start + length)])
            if special:
                parser.add_special_token(special)
        self._unread = text[start:]
        if piece.finish_reason:
            parser.add(self._unread)
            is_undecoded = piece.token_ids and not special and not tokens
            end_token = self._special_tokens.get(piece.token_ids[-1], "") if is_undecoded else ""
            parser.finish(end_token, is_cut=piece.finish_reason == "length" or self._text.stopped)
        delta = parser.take()
        self._has_calls |= bool(delta.tool_calls)
        reason = "tool_calls" if self._has_calls and piece.finish_reason == "stop" else piece.finish_reason
        return replace(
            piece,
            text=delta.content,
            finish_reason=reason,
            reasoning_content=delta.reasoning_content,
            tool_calls=delta.tool_calls,
        )

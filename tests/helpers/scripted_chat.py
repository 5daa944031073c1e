"""A chat without a model: the real prompt, request, grammar and parser, with tokens that a test chooses."""

import numpy as np

from anychip.core import sampling
from anychip.generation.chat.answer_reader import AnswerReader
from anychip.generation.chat.tools import ToolUse
from anychip.generation.chat.turns import ChatFormat
from anychip.generation.detokenizer import Vocabulary
from anychip.generation.outputs import Completion
from anychip.generation.prompts import Prompt
from anychip.generation.request import Request
from anychip.generation.sampling_params import SamplingParams
from anychip.generation.structured.compiler import GrammarCompiler
from anychip.generation.structured.grammars import Structure
from anychip.preprocessing.chat import Templates
from anychip.preprocessing.tokenizer import TextSettings, Tokenizer

ASK = [{"role": "user", "content": "Is it warm?"}]


class ScriptedChat:
    def __init__(self, tokenizer, template, response_template=None, end="</s>"):
        self.vocabulary = vocabulary = object.__new__(Vocabulary)
        vocabulary.settings, vocabulary.tokenizer = TextSettings(), Tokenizer(tokenizer, TextSettings())
        self.size, self.end = tokenizer.get_vocab_size(), tokenizer.token_to_id(end)
        templates = Templates({"default": template}, {"bos_token": "<s>", "eos_token": end})
        self._format = ChatFormat(templates, response_template, vocabulary)
        self._grammars = GrammarCompiler(vocabulary, self.size)

    def turn(self, messages=ASK, tools=None, tool_choice=None, parallel=None, **variables):
        return self._format.turn(messages, [], variables, ToolUse.of(tools, tool_choice, parallel))

    def parser(self, turn):
        return self._format.plan(turn, {}, None)[1]

    def pieces(self, turn, choose, streams=True, **options):
        """`choose` gets the allowed tokens as flags, and the request, and gives the next token."""
        options, parser = self._format.plan(turn, options, lambda: self._grammars.prepare().spellings)
        ends = frozenset([*options.pop("stop_token_ids", ()), self.end])
        params, pieces = SamplingParams(**{"max_tokens": 2000, **options}, stop_token_ids=ends), []
        request = Request(Prompt([0], 1), params, "", self.vocabulary, pieces.append, True, streams)
        if structure := Structure.of(options):
            request.constrain(self._grammars.start(structure, ends, params.stop, 0), True)
        if parser:
            request.listener = AnswerReader(request, parser, self.vocabulary)
        while not (pieces and pieces[-1].finish_reason):
            matcher = request.matcher
            allowed = sampling.allowed(matcher.mask(), self.size) if matcher else np.ones(self.size, bool)
            if piece := request.advance(np.array([choose(allowed, request), 0], np.int32), None, None):
                request.listener(piece)
        return pieces

    def answer(self, turn, written, streams=True, **options):
        """The completion of a model that writes this text or these tokens. A grammar must allow them."""
        tokens = iter([*(self.vocabulary.encode(written, False) if isinstance(written, str) else written), self.end])

        def choose(allowed, request):
            if not allowed[token := next(tokens)]:
                raise ForbiddenError(self.vocabulary.tokenizer.backend.decode([*request.tokens[1:], token], False))
            return token

        return Completion.joined(self.pieces(turn, choose, streams, **options))


class ForbiddenError(Exception):
    """The grammar does not allow the last token of this text."""


def parts(answer):
    return answer.reasoning_content, answer.text, [call["function"] for call in answer.tool_calls]

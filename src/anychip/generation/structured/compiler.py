"""Compile the grammars of a model's requests. The caller waits for that, while the engine goes on."""

import functools
import itertools
import json
import threading
from concurrent.futures import Future
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anychip.core import sampling
from anychip.generation.detokenizer import Vocabulary
from anychip.generation.structured.grammars import Structure
from anychip.generation.structured.matcher import Matcher, require_working
from anychip.generation.structured.spellings import SpelledDetokenizer, Spellings
from anychip.support.threads import usable_cores

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CACHED = 32  # grammars
_COPIES, _ANSWERS = 12, 4  # of a grammar at most, and that take one copy in a row
_MAX_ITEMS = 8000  # of the parser at one place, which an object with the most optional keys needs
# llguidance 1.9 recurses along each chain of rules or of $ref, and an overflow would end the process. The limits on a
# grammar's size keep it well within so many bytes of stack, which cost nothing until they are touched.
_STACK, _STACK_LOCK = 255 << 20, threading.Lock()
# Sets of tokens that a mask takes whole, if it allows all their texts. Near a `maxLength`, only short ones fit.
_IN_A_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(f"{_IN_A_STRING}{{1,{n}}}" for n in (*range(1, 13), 16, 20, 30, ""))]
_AFTER_A_SPACE = {"lark_grammar": 'start: " "? @answer'}
# Any one grammar sets this for all. Without it, llguidance calls a tokenizer in Python from the threads that mask.
_NO_FORCING = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}


class Constraint(NamedTuple):
    """What a request needs for structured output."""

    matcher: Matcher
    text: SpelledDetokenizer


class GrammarCompiler:
    """The compiler for a model with `size` tokens. Threads may share it. It does nothing until it is first used."""

    def __init__(self, vocabulary: Vocabulary, size: int):
        self._vocabulary, self._size, self._lock = vocabulary, size, threading.Lock()
        self._tables: _Tables | None = None
        self._compiled = functools.lru_cache(_CACHED)(_Copies)

    def prepare(self) -> "_Tables":
        """Index the vocabulary, unless that has been done. llguidance holds the GIL for much of that time."""
        with self._lock:
            self._tables = self._tables or _Tables(Spellings(self._vocabulary, self._size))
            return self._tables

    def start(self, structure: Structure, stop_tokens: frozenset[int], stops: tuple[str, ...], free: int) -> Constraint:
        """The constraint of a new answer, whose first `free` tokens need not follow it."""
        tables = self.prepare()
        state, drops_space = self._compiled(tables, structure).next()
        matcher = Matcher(state.deep_copy(), tables.executor, self._size, stop_tokens, free)
        return Constraint(matcher, SpelledDetokenizer(self._vocabulary, stops, tables.spellings, drops_space))


class _Copies:
    """One grammar, compiled again for every few answers. Answers of one copy share a lexer, and mask one at a time."""

    def __init__(self, tables: "_Tables", structure: Structure):
        self._compiled, self._answers = functools.cache(lambda _: _compiled(tables, structure)), itertools.count()
        self._compiled(0)

    def next(self) -> tuple["LLMatcher", bool]:
        return self._compiled(next(self._answers) // _ANSWERS % min(usable_cores(), _COPIES))


def _compiled(tables: "_Tables", structure: Structure) -> tuple["LLMatcher", bool]:
    """Compile on a thread with a large stack. A pool would refuse that once the main thread has ended."""
    future: Future[tuple[LLMatcher, bool]] = Future()

    def work() -> None:
        try:
            future.set_result(tables.compile(structure))
        except BaseException as error:
            future.set_exception(error)

    with _STACK_LOCK:
        usual = threading.stack_size(_STACK)
        try:
            threading.Thread(target=work, name="anychip-grammar").start()
        finally:
            threading.stack_size(usual)
    return future.result()


class _Tables:
    """llguidance's index of a vocabulary. It gets an end token of its own, since each request has its stop tokens."""

    def __init__(self, spellings: Spellings):
        import llguidance

        self.spellings, self._size = spellings, len(spellings.tokens)
        described = SimpleNamespace(
            tokens=spellings.tokens, special_token_ids=spellings.special, eos_token_id=None, bos_token_id=None
        )
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(described), slices=_SLICES)
        self.executor = llguidance.LLExecutor()

    def compile(self, structure: Structure) -> tuple["LLMatcher", bool]:
        """The grammar at its start, and whether an answer may begin with a space that is no part of it."""
        state = self._started(grammar := structure.grammar())
        if drops_space := self.spellings.drops_first_space and not self._takes_space(state):
            state = self._started(_AFTER_A_SPACE, grammar | {"name": "answer"})
        state.compute_bitmask()  # which refuses a grammar that cannot start, and leaves less for the engine to do
        require_working(state)
        return state, drops_space

    def _started(self, *grammars: dict[str, Any]) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(max_items_in_row=_MAX_ITEMS, verbose_errors=False)
        state = LLMatcher(
            self._tokenizer, json.dumps({"grammars": [*grammars, _NO_FORCING]}), log_level=0, limits=limits
        )
        require_working(state)
        return state

    def _takes_space(self, state: "LLMatcher") -> bool:
        mask = np.frombuffer(state.deep_copy().compute_bitmask(), np.int32)
        return bool(sampling.allowed(mask, self._size)[self.spellings.spaced].any())

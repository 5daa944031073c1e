"""Compile the grammars of a model's requests. That is done on the caller's thread, while the engine goes on."""

import functools
import json
import os
import threading
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anychip.core import sampling
from anychip.generation.detokenizer import Vocabulary
from anychip.generation.structured.grammars import Structure
from anychip.generation.structured.matcher import Matcher, require_working
from anychip.generation.structured.spellings import SpelledDetokenizer, Spellings

if TYPE_CHECKING:
    from llguidance import LLMatcher

_CACHED, _MAX_THREADS = 32, 8  # grammars; and threads that compute masks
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
        self._compiled: Any = None

    def prepare(self) -> "_Tables":
        """Index the vocabulary, unless that has been done."""
        with self._lock:
            if self._tables is None:
                self._tables = _Tables(Spellings(self._vocabulary, self._size))
                self._compiled = functools.lru_cache(_CACHED)(self._tables.compile)
            return self._tables

    def start(self, structure: Structure, stop_tokens: frozenset[int], stops: tuple[str, ...], free: int) -> Constraint:
        """The constraint of a new answer, whose first `free` tokens are the model's own affair."""
        tables = self.prepare()
        state, drops_space = self._compiled(structure)
        matcher = Matcher(state.deep_copy(), tables.executor, self._size, stop_tokens, free)
        return Constraint(matcher, SpelledDetokenizer(self._vocabulary, stops, tables.spellings, drops_space))


class _Tables:
    """llguidance's index of a vocabulary. It gets an end token of its own, since each request has its stop tokens."""

    def __init__(self, spellings: Spellings):
        import llguidance

        self.spellings, self._size = spellings, len(spellings.tokens)
        described = SimpleNamespace(
            tokens=spellings.tokens, special_token_ids=spellings.special, eos_token_id=None, bos_token_id=None
        )
        self._tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(described))
        self.executor = llguidance.LLExecutor(min(os.cpu_count() or 1, _MAX_THREADS))

    def compile(self, structure: Structure) -> tuple["LLMatcher", bool]:
        """The grammar at its start, and whether an answer may begin with a space that is no part of it."""
        state = self._started(grammar := structure.grammar())
        if self.spellings.drops_first_space and not self._takes_space(state):
            state = self._started(_AFTER_A_SPACE, grammar | {"name": "answer"})
            drops_space = True
        else:
            drops_space = False
        self._mask(state)  # which refuses a grammar that cannot start, and leaves less for the engine to do
        require_working(state)
        return state, drops_space

    def _started(self, *grammars: dict[str, Any]) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        state = LLMatcher(
            self._tokenizer, json.dumps({"grammars": [*grammars, _NO_FORCING]}), log_level=0, limits=limits
        )
        require_working(state)
        return state

    def _mask(self, state: "LLMatcher") -> Any:
        return np.frombuffer(state.compute_bitmask(), np.int32)

    def _takes_space(self, state: "LLMatcher") -> bool:
        return bool(sampling.allowed(self._mask(state.deep_copy()), self._size)[self.spellings.spaced].any())

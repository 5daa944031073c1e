"""Drafts by prompt lookup: what followed the sequence's last tokens, where those last occurred.

A guess is scored against the real token whether or not it was drafted, so learning its rate costs no step.
"""

import sys
from bisect import bisect_right
from collections.abc import Mapping
from itertools import cycle, islice

from anychip.generation.request import Request
from anychip.generation.speculation.proposer import MAX_DRAFTS, AcceptanceRate, Proposer

# By the least length of a match, the share of right guesses that is assumed until a request has shown its own.
# They are a little under SmolLM2's in answers to questions.
_PRIORS = {1: 0.12, 2: 0.28, 3: 0.4, 4: 0.5, 6: 0.65, 10: 0.85, 20: 0.92}
_LENGTHS, _PRIOR_WEIGHT, _MEMORY = tuple(_PRIORS), 8, 32


class Lookup:
    """One sequence's longest match with its own past. Each token is a character, so that `str` does the searching."""

    def __init__(self) -> None:
        self._text, self._rates = "", {length: AcceptanceRate(_MEMORY) for length in _PRIORS}
        self.source, self.length = 0, 0  # the place after the match, and its tokens

    def follow(self, tokens: list[int]) -> None:
        if len(tokens) - len(self._text) > 2 * (MAX_DRAFTS + 1) or not self._text:
            self._text += "".join(map(_letter, tokens[len(self._text) :]))
            self._search()
        for token in tokens[len(self._text) :]:
            self._text += _letter(token)
            right = bool(self.length) and tokens[self.source] == token
            if self.length:
                self._rates[_band(self.length)].add(right)
            if right:
                self.source, self.length = self.source + 1, self.length + 1
            else:
                self._search()

    def chance(self, ahead: int) -> float:
        band = _band(self.length + ahead)
        return self._rates[band].estimate(_PRIORS[band], _PRIOR_WEIGHT)

    def _search(self) -> None:
        text, end, self.length = self._text, len(self._text) - 1, 0
        while self.length < _LENGTHS[-1] and (start := text.rfind(text[-1 - self.length :], 0, end)) >= 0:
            self.length += 1
            self.source = end = start + self.length


def _letter(token: int) -> str:
    return chr(token % (sys.maxunicode + 1))


def _band(length: int) -> int:
    return _LENGTHS[bisect_right(_LENGTHS, length) - 1]


class NgramProposer(Proposer):
    """The proposer that needs no model."""

    def __init__(self) -> None:
        self._lookups: dict[Request, Lookup] = {}

    def chances(self, request: Request, count: int) -> list[float]:
        if (lookup := self._lookups.get(request)) is None:
            lookup = self._lookups[request] = Lookup()
        lookup.follow(request.tokens)
        return list(map(lookup.chance, range(count))) if lookup.length else []

    def propose(self, counts: Mapping[Request, int]) -> None:
        for request, count in counts.items():
            source = self._lookups[request].source
            request.drafts = list(islice(cycle(request.tokens[source : source + count]), count))

    def forget(self, request: Request) -> None:
        self._lookups.pop(request, None)

    def reset(self) -> None:
        self._lookups = {}

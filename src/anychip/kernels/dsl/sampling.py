"""Top-k, top-p and min-p sampling in passes over the row, without sorting it. CPUs and shaders share this.

The choice is the token whose score plus noise is greatest. If that one is outside top-p, so are all that score no
higher, and the choice is made again among the rest. `core.sampling` defines the result.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from anychip.core import paging
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Type, Value, at_least, at_most, log, where

MAX_DRAWS = 48  # each leaves, on average, half of the last one's chance of missing
_I32, _F32, _LARGEST = Type("i32"), Type("f32"), 2**31 - 1
Term = Callable[[Value, Value], Value]  # of some elements of the row, and their tokens


class RowWorkers(ABC):
    """The lanes of a vector or the threads of a workgroup, which share one row. All of them know each scalar."""

    f: Function
    lanes: int  # of the values that `sweep` gives, or 0 for scalars

    @abstractmethod
    def sweep(self, edited: bool, carry: list[Value]) -> Iterator[tuple[Value, Value]]:
        """A loop over the logits or the edited scores, with their tokens. Past the row's end they are -inf."""

    @abstractmethod
    def fold(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value: ...

    @abstractmethod
    def at(self, edited: bool, token: Value) -> Value: ...

    @abstractmethod
    def copy(self) -> None:
        """Make the scores a copy of the logits."""

    @abstractmethod
    def edits(self, first: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        """A loop over this worker's share of the edits, as bits. Its stores come after all earlier ones."""

    @abstractmethod
    def alone(self) -> AbstractContextManager[object]:
        """A block that only one of the workers runs."""

    @abstractmethod
    def store(self, token: Value, score: Value) -> None: ...

    @abstractmethod
    def penalties(self) -> list[Value] | None:
        """The row's penalties as bits, and then its own token, if the site has those."""

    @abstractmethod
    def mask_number(self) -> Value | None:
        """The number of the row's mask, if the site has masks."""

    @abstractmethod
    def rule_out(self, mask: Value) -> None:
        """Make the scores -inf where the mask at this index has no bit. That comes after all earlier stores."""

    @abstractmethod
    def setting(self, column: int) -> Value: ...

    @abstractmethod
    def put(self, column: Index, bits: Value) -> None: ...

    @abstractmethod
    def exp(self, x: Value) -> Value: ...

    def total(self, edited: bool, term: Term) -> Value:
        sums = [self.f.constant(0, Type("f32", self.lanes))]
        for scores, tokens in self.sweep(edited, sums):
            sums[0] += term(scores, tokens)
        return self.fold(sums[0], Value.__add__)

    def best(self, edited: bool, term: Term = lambda scores, _: scores) -> tuple[Value, Value]:
        """The greatest term, and the first token that has it. That is a token even if every term is NaN."""
        state = [self.f.constant(-math.inf, Type("f32", self.lanes)), self.f.constant(0, Type("i32", self.lanes))]
        for scores, tokens in self.sweep(edited, state):
            better = (terms := term(scores, tokens)) > state[0]
            state[:] = where(better, terms, state[0]), where(better, tokens, state[1])
        peak = self.fold(state[0], at_least)
        return peak, self.fold(where(state[0].equals(peak), state[1], _LARGEST), at_most)


def is_allowed(words: Value, tokens: Value) -> Value:
    """Whether each token's bit is set in its word of a mask."""
    return (words >> (tokens & 31) & 1) > 0


def _edit(team: RowWorkers, latest: Value, repetition: Value, presence: Value, frequency: Value) -> None:
    """Make the scores. The `latest` token is first taken to be new, and an edit for it then overwrites that."""

    def store(token: Value, divisor: Value, addend: Value) -> None:
        logit = team.at(False, place := _index(token))
        team.store(place, where(logit < 0, logit * divisor, logit / divisor) + addend)

    team.copy()
    for _ in _if(team.f, latest > -1, []):
        with team.alone():
            store(latest, repetition, 0 - (frequency + presence))
    for token, divisor, addend in team.edits(*(_index(team.setting(n)) for n in (paging.FIRST_EDIT, paging.EDITS))):
        again, more = token.equals(latest), frequency + where(divisor > 0, presence, 0.0)
        store(token, where(again, repetition, _float(divisor & _LARGEST)), _float(addend) - where(again, more, 0.0))


def sample_row(team: RowWorkers) -> None:
    f, temperature = team.f, _float(team.setting(paging.TEMPERATURE))
    peak, likeliest = team.best(False)
    normaliser = peak + log(team.total(False, lambda logits, _: team.exp(logits - peak)))
    edits, state = team.setting(paging.EDITS), [likeliest]
    *bits, token = team.penalties() or [f.constant(0, _I32)] * (paging.PENALTIES + 1)
    min_p, repetition, presence, frequency = map(_float, bits)
    latest = where(repetition > 0, token, -1)
    changes, number = (edits > 0) | (temperature > 0) | (latest > -1), team.mask_number()
    for _ in _if(f, changes if number is None else changes | (number > 0), state):
        _edit(team, latest, repetition, presence, frequency)
        if number is not None:
            for _ in _if(f, number > 0, []):
                team.rule_out(_index(number - 1))
        top, state[0] = team.best(True)
        for _ in _if(f, temperature > 0, state):
            state[0] = _draw(team, top, 1 / temperature, state[0], min_p)

    def report(place: Index, token: Value) -> None:
        team.put(2 * place, token)
        team.put(2 * place + 1, (team.at(False, _index(token)) - normaliser).cast("bitcast", "i32"))

    report(0, state[0])
    last = [f.constant(math.inf, _F32), f.constant(-1, _I32)]

    def after_last(logits: Value, tokens: Value) -> Value:
        return where((logits < last[0]) | (logits.equals(last[0]) & (tokens > last[1])), logits, -math.inf)

    for place in f.range(0, _index(team.setting(paging.TOP_LOGPROBS)), carry=last):
        last[:] = team.best(False, after_last)
        report(place + 1, last[1])


def _draw(team: RowWorkers, top: Value, rate: Value, likeliest: Value, min_p: Value) -> Value:
    f, top_p, keys = team.f, _float(team.setting(paging.TOP_P)), [team.setting(paging.KEY + n) for n in range(2)]
    floor = _below_top_k(team, team.setting(paging.TOP_K))
    least = where(min_p > 0, at_most(log(at_least(min_p, 1e-37)), 0.0), -math.inf)

    def mass_above(bound: Value) -> Value:
        return team.total(True, lambda scores, _: where(scores > bound, team.exp((scores - top) * rate), 0.0))

    def noisy(scores: Value, tokens: Value) -> Value:
        scaled = (scores - top) * rate
        return where((scores > state[0]) & ~(scaled < least), scaled - log(_exponential(tokens, keys)), -math.inf)

    nucleus = [f.constant(math.inf, _F32)]
    for _ in _if(f, top_p < 1, nucleus):
        nucleus[0] = mass_above(floor) * top_p
    state = [floor, likeliest, f.constant(1, _I32)]  # the last says that no token has been accepted
    for _ in f.range(0, MAX_DRAWS, carry=state):
        for _ in _if(f, state[2] > 0, state):
            token, above = team.best(True, noisy)[1], [f.constant(0, _F32)]
            score = team.at(True, _index(token))
            for _ in _if(f, top_p < 1, above):
                above[0] = mass_above(score)
            inside = above[0] < nucleus[0]
            state[:] = score, where(inside, token, state[1]), where(inside, 0, state[2])
    return state[1]


def _below_top_k(team: RowWorkers, wanted: Value) -> Value:
    """A number that exactly the `wanted` greatest scores are above, and those that tie with them. By bisection."""
    f, count = team.f, wanted.cast("sitofp", "f32")
    state = [_ordered(f.constant(x, _F32).cast("bitcast", "i32")) for x in (-math.inf, math.inf)]
    for _ in f.range(0, _index(where(wanted > 0, 32, f.constant(0, _I32))), carry=state):
        for _ in _if(f, state[0] + 1 < state[1], state):
            middle = (state[0] & state[1]) + (state[0] ^ state[1]).signed_shift(1)
            bound, one = _float(_ordered(middle)), f.constant(1, _F32)
            above = team.total(True, lambda scores, _: where(scores > bound, one, 0.0))  # noqa: B023
            state[:] = where(above < count, state[0], middle), where(above > count, state[1], middle)
    return _float(_ordered(state[0]))


def _exponential(tokens: Value, keys: list[Value]) -> Value:
    """Exponential noise for each token. The small values decide, and a driver's logarithm is not accurate for those."""
    bits = tokens
    for key in keys:
        bits = bits ^ key
        for shift, multiplier in paging.MIXERS:
            bits = (bits ^ bits >> shift) * multiplier
    uniform = at_most(((bits >> 1).cast("sitofp", "f32") + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return where(uniform < 2.0**-6, uniform * (1 + uniform * (0.5 + uniform * (1 / 3))), -log(1 - uniform))


def _ordered(bits: Value) -> Value:
    """A float's bits as an integer of the same order, and back."""
    return bits ^ bits.signed_shift(31) & _LARGEST


def _float(bits: Value) -> Value:
    return bits.cast("bitcast", "f32")


def _index(number: Value) -> Value:
    return number.cast("index_cast", "index")


def _if(f: Function, condition: Value, carry: list[Value]) -> Iterator[Value]:
    """A branch that can change `carry`."""
    return f.range(0, where(condition, f.constant(1), 0), carry=carry)

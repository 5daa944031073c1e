"""The choice of how many tokens to draft: those that give the step the most expected tokens a second."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from anychip.generation.request import Request
from anychip.generation.speculation.proposer import Proposer
from anychip.generation.speculation.step_times import StepTimes

_MIN_CHANCE, _MIN_GAIN = 0.1, 1.05
_HOST_SECONDS, _HOST_SECONDS_EACH = 2e-4, 2e-5  # that a device waits between two steps that cannot overlap


class Speculator:
    """The policy of speculation. A sequence gets up to `max_drafts`, and a step has up to `max_rows`.

    A device `overlaps` if it otherwise starts a step before the host has seen the last one's tokens.
    """

    def __init__(self, proposer: Proposer, times: StepTimes, max_drafts: int, max_rows: int, overlaps: bool):
        self.proposer, self._times, self._overlaps = proposer, times, overlaps
        self._max_drafts, self._max_rows = max_drafts, max_rows

    def is_keen(self, requests: Sequence[Request]) -> bool:
        """Whether to wait for these requests' latest tokens, since drafts would have paid a token earlier."""
        return bool(self._plan(requests, len(requests)))

    def draft(self, running: Sequence[Request]) -> None:
        """Give drafts to those that gain by it. No step is in flight."""
        decoding = [each for each in running if each.num_computed_tokens + 1 == len(each.tokens) < each.limit]
        if counts := self._plan(decoding, len(running)):
            self.proposer.propose(counts)

    def _waiting(self, rows: int) -> float:
        return _HOST_SECONDS + _HOST_SECONDS_EACH * rows if self._overlaps else 0.0

    def _has_slack(self, count: int) -> bool:
        """Whether drafts that were mostly right would gain anything. Under load, they cost what other tokens do."""
        if not 0 < count < self._max_rows:
            return False
        more = min(count * self._max_drafts, self._max_rows - count)
        seconds = self._times(count + more) + self._waiting(count + more)
        return (count + 0.8 * more) / seconds > _MIN_GAIN * count / self._times(count)

    def _plan(self, requests: Sequence[Request], running: int) -> Counter[Request]:
        """The number of drafts for each. The likeliest to be accepted are taken first, whoever's they are."""
        if not self._has_slack(count := len(requests)):
            return Counter()
        offers = [(chance, depth, each) for each in requests for depth, chance in enumerate(self._chances(each), 1)]
        offers = sorted(offers, key=lambda offer: -offer[0])[: max(self._max_rows - running, 0)]
        keys = sum(len(each.tokens) for each in requests)
        best, taken, expected = _MIN_GAIN * count / self._times(count, keys), 0, float(count)
        sequences, deepest, joining = 0, 0, 0.0
        for number, (chance, depth, request) in enumerate(offers, 1):
            expected, keys, deepest = expected + chance, keys + len(request.tokens), max(deepest, depth)
            if depth == 1:
                sequences, joining = sequences + 1, joining + self.proposer.seconds_to_join(request)
            drafting = joining + self.proposer.seconds(sequences, deepest)
            rate = expected / (self._times(count + number, keys) + self._waiting(count + number) + drafting)
            if rate > best:
                best, taken = rate, number
        return Counter(request for *_, request in offers[:taken])

    def _chances(self, request: Request) -> list[float]:
        """For each draft, the probability that it is accepted."""
        count = min(self._max_drafts, request.limit - len(request.tokens) - 1)
        if count < 1 or request.ended or request.reads_logits:
            return []
        return [chance for chance in accumulate(self.proposer.chances(request, count), mul) if chance > _MIN_CHANCE]

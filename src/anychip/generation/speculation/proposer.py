"""The interface of whatever drafts tokens, and the estimate of how often those are accepted."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from anychip.generation.request import Request

MAX_DRAFTS = 15  # of one sequence in one step


class Proposer(ABC):
    """A source of drafts. It may keep state for each request."""

    @abstractmethod
    def chances(self, request: Request, count: int) -> list[float]:
        """For up to `count` drafts, the probability that each is accepted if those before it are."""

    @abstractmethod
    def propose(self, counts: Mapping[Request, int]) -> None:
        """Give each request up to so many `drafts`."""

    def seconds(self, sequences: int, depth: int) -> float:
        """The time that drafting takes, if the longest draft has `depth` tokens."""
        return 0.0

    def seconds_to_join(self, request: Request) -> float:
        """What a step should be charged for the work that must come before a request's first draft."""
        return 0.0

    def verified(self, request: Request, drafted: int, accepted: int) -> None:  # noqa: B027
        """Learn from a step."""

    @abstractmethod
    def forget(self, request: Request) -> None: ...

    @abstractmethod
    def reset(self) -> None:
        """Forget every request, after a failure."""

    def close(self) -> None:  # noqa: B027
        """Free what it has on a device."""


class AcceptanceRate:
    """The share of guesses that were right, among about the last `memory`."""

    def __init__(self, memory: int):
        self._kept, self._right, self._count = 1 - 1 / memory, 0.0, 0.0

    def add(self, right: bool) -> None:
        self._right, self._count = self._right * self._kept + right, self._count * self._kept + 1

    def fade(self, factor: float) -> None:
        self._right, self._count = self._right * factor, self._count * factor

    def estimate(self, prior: float, weight: float) -> float:
        """The prior counts as `weight` guesses."""
        return (self._right + prior * weight) / (self._count + weight)

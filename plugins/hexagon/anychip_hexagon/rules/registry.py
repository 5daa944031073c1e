"""The table of rules. A rule takes the graph, the result's `Type`, and the op's arguments and attributes.

Its result need only have the right elements in the right order, since it is then given the result's shape.
"""

from collections.abc import Callable
from typing import TypeVar

from anychip_hexagon.graph import Tensor

Rule = Callable[..., Tensor]
R = TypeVar("R", bound=Rule)
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register

"""How each op becomes nodes. An op without a rule is refused, unless it reads no input and `folding` has it."""

# Importing a family registers its rules.
from anychip_hexagon.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    indexing,
    layers,
    logic,
    movement,
    reductions,
)
from anychip_hexagon.rules.registry import RULES

__all__ = ["RULES"]

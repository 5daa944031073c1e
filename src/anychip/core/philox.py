"""Philox4x32-10 (Salmon et al., 2011), the counter-based generator behind every random op.

A model's generator is two i64: the seed, and how many draws it has made. A draw is one op's whole tensor. Each element
has a counter of its own, so no backend's order of work can change it.
"""

from typing import Any

GENERATOR = "anychip_generator"  # the name of that state

_WORD = 0xFFFFFFFF
_FACTORS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def philox(seed: Any, draw: Any, places: Any) -> tuple[Any, Any, Any, Any]:
    """Four 32-bit words for each place. The operands are i64 tensors or arrays, whose products may wrap round."""
    (a, b), (c, d), (first, second) = map(_halves, (places, draw, seed))
    for _ in range(10):
        (low, high), (other_low, other_high) = _halves(a * _FACTORS[0]), _halves(c * _FACTORS[1])
        a, b, c, d = other_high ^ b ^ first, other_low, high ^ d ^ second, low
        first, second = (first + _KEY_STEPS[0]) & _WORD, (second + _KEY_STEPS[1]) & _WORD
    return a, b, c, d


def _halves(x: Any) -> tuple[Any, Any]:
    return x & _WORD, (x >> 32) & _WORD

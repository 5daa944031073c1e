"""Find out whether what a model changes in Python during a call is state, a cache, or a note that nothing reads.

The model is called a few times in eager PyTorch. State is carried in buffers, or refused by name.
"""

from collections.abc import Collection
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from anychip.core.records import replace
from anychip.errors import AnychipError
from anychip.frontend.exporting.examples import Examples
from anychip.frontend.state.dry_run import (
    INPUT,
    RESULT,
    CallEffects,
    changed_in,
    dry_running,
    kind_of,
    nonzero_copy,
    refusal,
    same_values,
)
from anychip.frontend.state.lifting import lifted
from anychip.frontend.state.snapshot import NUMBERS, Snapshot


def find(module: nn.Module, example: Examples, suspects: Collection[str]) -> dict[str, Any]:
    """The slots that have to be carried, and their first values. `suspects` are those that a trace changed."""
    with dry_running(module, example) as dry:
        calls = dry.until_settled(suspects)
        changed = changed_in(calls)
        moving = [
            name for name in changed if not all(same_values(a.value(name), b.value(name)) for a, b in pairwise(calls))
        ]
        flows = dry.flows(changed, moving, calls)
    live = _reached({RESULT}, {(name, source) for source, name in flows})
    varying = _reached({INPUT, *moving}, flows)  # any other is a cache
    initial, state = {name: slot.value for name, slot in Snapshot(module).slots.items()}, {}
    for name in changed:
        if name in live & varying or (name in calls[0].written and name in initial):
            state[name] = first_value(name, initial, calls[-2].value(name), calls[-1].value(name), dry.has_weights)
    if state or not all(same_values(calls[0].results, call.results) for call in calls[1:]):
        _simulate(module, example, state, calls, changed)
    if any(initial[name] is None for name in state):
        for factor in (-1, 100):
            simulate_scaled(module, example, state, factor)
    return state


def _reached(start: set[str], edges: Collection[tuple[str, str]]) -> set[str]:
    while more := {end for name, end in edges if name in start} - start:
        start = start | more
    return start


def first_value(name: str, initial: dict[str, Any], first: Any, second: Any, has_weights: bool) -> Any:
    """The initial value of a slot's buffer. `None` mostly stands for zeros, which `_simulate` tests."""
    if name not in initial:
        raise refusal([name], "a call adds it, and later calls read it")
    value = initial[name]
    if not all(isinstance(leaf, (Tensor, *NUMBERS)) for leaf in pytree.tree_leaves(first)):
        raise refusal([name], "it holds other things than tensors and numbers")
    if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in pytree.tree_leaves(value)):
        raise refusal([name], "its first value is on the meta device")
    if value is None and has_weights:
        value = pytree.tree_map(lambda leaf: torch.zeros_like(leaf) if isinstance(leaf, Tensor) else leaf * 0, first)
    elif type(value) in NUMBERS and isinstance(first, Tensor):
        value = torch.full_like(first, value)
    elif type(value) in NUMBERS and type(second) in NUMBERS:
        value = type(second)(value)
    series = [pytree.tree_flatten(each) for each in (value, first, second)]
    if any(nesting != series[0][1] for _, nesting in series) or None in map(kind_of, series[0][0]):
        raise refusal([name], "the first call changes its structure")
    for leaves in zip(*(leaves for leaves, _ in series), strict=True):
        if len(set(map(kind_of, leaves))) > 1:
            raise refusal([name], "its shape or type changes from call to call")
    return value


def _simulate(
    module: nn.Module, example: Examples, state: dict[str, Any], calls: list[CallEffects], changed: list[str]
) -> None:
    """Does as the compiled model will, which forgets all but its buffers, and compares that with `calls`."""
    with dry_running(lifted(module, state, symbolic=True) if state else module, example) as dry:
        for number, call in enumerate(calls):
            try:
                agrees = same_values(dry.call(()).results, call.results)
            except AnychipError:
                raise
            except Exception as error:
                raise refusal(state or changed, f"as a tensor it gives {error!r:.100}") from error
            dry.start.restore()
            if not agrees:
                forgotten = [name for name in changed if name not in state] if number else []
                raise refusal(forgotten or state or changed, "later calls do other steps than the first")


def simulate_scaled(module: nn.Module, example: Examples, state: dict[str, Any], factor: int) -> None:
    """Repeat the check on scaled inputs.

    On the example, zeros can pass for `None` where they are not the same, as in a running maximum or a clamp.
    """

    def scaled(x: Tensor) -> Tensor:
        return factor * nonzero_copy(x, torch.Generator().manual_seed(0)) if x.is_floating_point() else x

    example = replace(example, unrounded=pytree.tree_map_only(Tensor, scaled, example.unrounded))
    with dry_running(module, example) as dry:
        try:
            first = dry.call(())
        except Exception:  # the model takes no such inputs
            return
    _simulate(module, example, state, [first], [])

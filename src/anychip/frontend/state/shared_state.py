"""Find the state that a model keeps in Python, also where one method sets it and only another reads it.

The methods are called in turn in eager PyTorch: as they are, and with what they change forgotten after each call.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from anychip.core.methods import alternations, in_method
from anychip.frontend.exporting.examples import Examples
from anychip.frontend.module.methods import calling
from anychip.frontend.state import python_state
from anychip.frontend.state.dry_run import INPUT, RESULT, CallEffects, changed_in, dry_running, refusal, same_values
from anychip.frontend.state.lifting import lifted
from anychip.frontend.state.snapshot import Snapshot


def find(module: nn.Module, examples: Mapping[str, Examples], suspects: Mapping[str, list[str]]) -> dict[str, Any]:
    """The slots that have to be carried, and their first values. `suspects` are those that each trace changed."""
    several, state = len(examples) > 1, dict[str, Any]()
    for name, changed in suspects.items():
        if changed:
            with in_method(name):
                state |= python_state.find(calling(module, name) if several else module, examples[name], changed)
    if not several or not any(suspects.values()):
        return state
    turns = _Turns(module, examples, [slot for its in suspects.values() for slot in its])
    initial = {name: slot.value for name, slot in Snapshot(module).slots.items()}
    for name in turns.needed(state):
        values = [value for call in turns.calls if name in call.changed and (value := call.value(name)) is not None]
        first, last = (values[0], values[-1]) if values else (initial.get(name),) * 2
        state[name] = python_state.first_value(name, initial, first, last, turns.has_weights)
    if state and not turns.repeated_by(lifted(module, state, symbolic=True), kept=()):
        raise refusal(state, "as a buffer, it gives other results when the methods are called in turn")
    for name, example in examples.items() if any(initial[slot] is None for slot in state) else ():
        for factor in (-1, 100):
            with in_method(name):
                python_state.simulate_scaled(calling(module, name), example, state, factor)
    return state


class _Turns:
    """The model's own behaviour in a few series of calls. A series ends where the model refuses a call."""

    def __init__(self, module: nn.Module, examples: Mapping[str, Examples], watched: Collection[str]):
        self._module, self._examples = module, examples
        self._series: list[list[tuple[str, CallEffects]]] = []
        for names in alternations(list(examples)):
            self._series.append(series := [])
            with dry_running(module, examples[names[0]]) as dry, suppress(Exception):
                self.has_weights = dry.has_weights
                for name in names:
                    dry.turn_to(name, examples[name])
                    series.append((name, dry.call(watched)))
        self.calls = [call for series in self._series for _, call in series]

    def needed(self, known: Collection[str]) -> list[str]:
        """The other slots that a later call depends on."""
        others = [name for name in changed_in(self.calls) if name not in known]
        read = {name for call in self.calls for name in call.sources[RESULT]}
        # The examples may happen to give such a one the value that it had.
        sure = [name for name in others if name in read and any(self._is_fed(call, name) for call in self.calls)]
        if self.repeated_by(self._module, [*known, *sure]):
            return sure
        while spare := self._spare(known, others, sure):
            others.remove(spare)
        return others

    def _spare(self, known: Collection[str], others: Sequence[str], sure: Collection[str]) -> str | None:
        doubtful = (name for name in others if name not in sure)
        return next((name for name in doubtful if self.repeated_by(self._module, {*known, *others} - {name})), None)

    @staticmethod
    def _is_fed(call: CallEffects, name: str) -> bool:
        return name in call.changed and INPUT in call.sources.get(name, ())

    def repeated_by(self, module: nn.Module, kept: Collection[str]) -> bool:
        """Whether `module` gives the same results if it remembers only its buffers and the slots that are `kept`."""
        for series in filter(None, self._series):
            with dry_running(module, self._examples[series[0][0]]) as dry:
                for name, expected in series:
                    dry.turn_to(name, self._examples[name])
                    try:
                        results = dry.call(()).results
                        dry.forget(kept)
                    except Exception:
                        return False
                    if not same_values(results, expected.results):
                        return False
        return True

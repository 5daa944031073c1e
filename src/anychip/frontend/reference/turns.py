"""PyTorch's answers when the methods of a model with state are called in turn, each on what the others have left."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anychip.artifact.reference import Answer, ReferenceCall, Turn
from anychip.core.dtypes import NUMPY, Array, to_numpy
from anychip.core.methods import alternations
from anychip.core.philox import GENERATOR
from anychip.core.program import Signature
from anychip.core.records import replace
from anychip.core.tolerances import SIXTEEN_BITS, difference, tolerance_for
from anychip.errors import RefusalError
from anychip.frontend.capture import Capture
from anychip.frontend.module.copying import named_tensors
from anychip.frontend.reference.eager import EagerRunner, GraphRunner
from anychip.frontend.reference.oracle import Reference, with_seeded_weights

# Makes one call of a method, from its inputs and its state. It gives all that `Signature.result_names` names.
Caller = Callable[[str, list[Array], list[Array]], list[Array]]
_MAX_STATES = 3  # that a method is offered


class _EagerTurn(NamedTuple):
    method: str
    inputs: list[Array]
    results: list[Array]


def in_turn(
    turns: Sequence[Turn], signatures: Mapping[str, Signature], first: Mapping[str, Array], call: Caller
) -> list[list[Array]]:
    """The results of each turn, with the state passed on by its name. `first` is what a series starts from."""
    state, results = dict(first), []
    for method, turn in turns:
        state, names = state if turn.continues else dict(first), signatures[method].state
        results.append(made := call(method, turn.inputs, [state[name] for name in names]))
        state |= zip(names, made[len(made) - len(names) :], strict=True)
    return results


class TurnReference:
    """The reference for methods that are called in turn.

    `turns` has the calls, with eager PyTorch's answers. Making it checks that the exported graphs give those.
    """

    def __init__(self, captures: Mapping[str, Capture], references: Mapping[str, Reference]):
        self._captures, self._references = captures, references
        self._signatures = signatures = {name: each.signature for name, each in references.items()}
        self.has_weights = all(each.has_weights for each in captures.values())
        module, sources = next(iter(captures.values())).original, [dict[str, Tensor]()] * len(captures)
        if not self.has_weights:
            module, sources = with_seeded_weights(list(captures.values()))
        self._sources, held = dict(zip(captures, sources, strict=True)), dict(named_tensors(module))
        held[GENERATOR] = torch.zeros(2, dtype=torch.int64)
        dtypes = {
            key: each.program.weights[key].dtype for each in captures.values() for key in each.program.signature.state
        }
        self.first = {key: to_numpy(held[key]).astype(NUMPY[dtype]) for key, dtype in dtypes.items()}
        self._wide = torch.float64 if any(x.dtype == torch.float64 for x in held.values()) else torch.float32
        precisions = [each.program.precision for each in captures.values()]
        self._precision = next((each for each in (*SIXTEEN_BITS[::-1], "tf32", "f32") if each in precisions), "f64")
        turns, expected = [], []
        for names in alternations(list(captures)):
            for number, made in enumerate(
                self._eagerly(module, names, self._wide) or self._eagerly(module, names, None)
            ):
                turns.append(Turn(made.method, ReferenceCall(made.inputs, None, continues=number > 0, stored=False)))
                expected.append(made.results)
        jitters = (None, 1, 2) if any(each.workloads.has_jumps for each in references.values()) else (None,)
        graphs = [in_turn(turns, signatures, self.first, partial(self._traced, None, jitter)) for jitter in jitters]
        exact = graphs[0]
        with suppress(NotImplementedError):
            first = {key: to_numpy(held[key]) for key in dtypes}
            exact = in_turn(turns, signatures, first, partial(self._traced, self._wide, None))
        self._require_alike(turns, exact, expected)
        self.turns = [self._answered(*each) for each in zip(turns, expected, *graphs, strict=True)]
        self._states = self._left_behind(module, self._wide) or self._left_behind(module, None)

    def states(self, method: str) -> list[list[Array]]:
        """A few values that the methods leave in this one's state. Those least like its first values come first."""
        names = self._signatures[method].state

        def changes(state: Mapping[str, Array]) -> int:
            return sum(state[name].tobytes() != self.first[name].tobytes() for name in names)

        ranked = sorted(self._states, key=changes, reverse=True)[:_MAX_STATES] if names else []
        return [[state[name] for name in names] for state in ranked]

    def _left_behind(self, module: nn.Module, wide: torch.dtype | None) -> list[dict[str, Array]]:
        """All of the state after each call of two rounds, on inputs that a file may store."""
        signatures = {name: replace(each, state=tuple(self.first)) for name, each in self._signatures.items()}
        first, states = next(iter(signatures)), []
        eager = EagerRunner(module, self._captures[first].example, signatures[first], wide)
        for name in [*signatures] * 2:
            with suppress(Exception), np.errstate(over="ignore"):
                eager.turn_to(name, self._captures[name].example, signatures[name])
                results = eager(next(call.inputs for call in self._references[name].calls if call.stored))
                values = zip(self.first.items(), results[-len(self.first) :], strict=True)
                states.append({key: new.astype(old.dtype) for (key, old), new in values})
        return states

    def _eagerly(self, module: nn.Module, names: Sequence[str], wide: torch.dtype | None) -> list[_EagerTurn]:
        """Call the methods `names` in eager PyTorch.

        The series ends where the model refuses a call, as when its cache is full.
        """
        everything = replace(self._signatures[names[0]], state=tuple(self.first))
        eager, made = EagerRunner(module, self._captures[names[0]].example, everything, wide), []
        inputs = {
            name: itertools.cycle([call.inputs for call in each.calls if not call.work])
            for name, each in self._references.items()
        }
        with suppress(Exception):
            for name in names:
                eager.turn_to(name, self._captures[name].example, self._signatures[name])
                made.append(_EagerTurn(name, given := next(inputs[name]), eager(given)))
        return made

    def _traced(
        self, wide: torch.dtype | None, jitter: int | None, name: str, inputs: list[Array], state: list[Array]
    ) -> list[Array]:
        run_graph = partial(self._captures[name].run_graph, sources=self._sources[name])
        (traced := GraphRunner(run_graph, self._signatures[name], wide, jitter)).set_state(state)
        return traced(inputs)

    def _require_alike(self, turns: Sequence[Turn], traced: list[list[Array]], expected: list[list[Array]]) -> None:
        for number, (turn, *results) in enumerate(zip(turns, traced, expected, strict=True)):
            for name, ours, theirs in zip(self._signatures[turn.entry].result_names, *results, strict=True):
                found = difference(ours, theirs)
                if turn.call.continues and not found.within(16 * tolerance_for(theirs.dtype, self._precision)):
                    raise RefusalError(
                        f"After a call of {turns[number - 1].entry}, the exported {turn.entry} disagrees with PyTorch:"
                        f" {name} has {found}.\nKeep what the methods share in buffers, with register_buffer."
                    )

    def _answered(self, turn: Turn, expected: list[Array], *noisy: list[Array]) -> Turn:
        """A turn with its answers.

        `noisy` was computed in the compiled types. Where that is too far off, only the shape is compared.
        """
        answers = []
        for name, exact, *others in zip(self._signatures[turn.entry].result_names, expected, *noisy, strict=True):
            found = [difference(other, exact) for other in others]
            tolerance = 3 * tolerance_for(exact.dtype, self._precision, found[0].relative, typical=False)
            answer = Answer(name, exact.shape, exact, tolerance)
            answers.append(answer if all(each.within(tolerance / 2) for each in found) else answer.sampled(0))
        return Turn(turn.entry, replace(turn.call, answers=answers))

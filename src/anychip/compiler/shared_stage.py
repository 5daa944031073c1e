"""Run the shared passes on each method, so that the methods that read a weight all read it in one form."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path

from anychip.core.dtypes import Array
from anychip.core.methods import FORWARD, in_method
from anychip.core.program import Program
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.lowering.pipeline import optimise
from anychip.support.checksums import checksum

Programs = Mapping[str, Program]  # by method


def dump_folder(dump: Path | None, entry: str) -> Path | None:
    """The folder for one entry's IR."""
    return dump and dump / ("" if entry == FORWARD else entry)


class SharedStage:
    """The target-independent passes, run on all the methods of a model.

    `kinds` and `frozen` are as in `Module`. `values` has each method's sources.

    Layers are joined only if the same methods read them. Where the methods still make different weights of a matrix,
    it is first kept from being joined or folded, and then from being transposed.
    """

    def __init__(
        self,
        exported: Programs,
        values: Mapping[str, Mapping[str, Array]],
        kinds: Mapping[str, Hashable],
        frozen: Collection[str],
    ):
        self._exported, self._values, self._fixed = exported, values, frozenset(frozen)
        readers = defaultdict[str, tuple[str, ...]](tuple)
        for method, program in exported.items():
            for source in program.sources:
                readers[source] += (method,)
        self._kinds: dict[str, Hashable] = {source: (kinds.get(source), its) for source, its in readers.items()}
        self._apart: set[str] = set()
        self._verbatim: set[str] = set()

    def optimise(self, program: Program, passes: Sequence[Pass], dump: Path | None) -> Program:
        """Run the passes on any program on these weights, under the rules that `of_methods` has come to."""
        kinds = self._kinds | {source: source for source in self._apart}
        return optimise(program, passes, dump, kinds, self._fixed | self._apart, self._verbatim)

    def of_methods(self, passes: Mapping[str, Sequence[Pass]], dump: Path | None, stage: str) -> dict[str, Program]:
        """Run the passes on every method. `stage` names the folder of their IR."""
        self._apart, self._verbatim = set(), set()
        programs, due = dict[str, Program](), list(self._exported)
        while due:
            for method in due:
                folder = dump_folder(dump, method)
                with in_method(method):
                    programs[method] = self.optimise(self._exported[method], passes[method], folder and folder / stage)
            disputed = _disputed(programs)
            new = disputed - self._apart or disputed - self._verbatim - self._fixed
            (self._verbatim if new <= self._apart else self._apart).update(new)
            due = [method for method, program in self._exported.items() if not new.isdisjoint(program.sources)]
        return self._named_alike(programs) if len(programs) > 1 else programs

    def _named_alike(self, programs: Programs) -> dict[str, Program]:
        """Rename the programs' weights.

        Weights of two methods get one name if they have the same values, and only then.
        """
        names, result = dict[str, str](), {}  # by what a weight is made of
        for method, program in programs.items():
            renames = {}
            for name, derivation in program.weights.items():
                constants = (each for each in derivation.source_names() if program.sources[each].constant)
                making = repr([derivation, *(checksum(self._values[method][each]) for each in constants)])
                if making not in names:
                    free = name
                    while free in names.values() or (free != name and free in program.weights):
                        free += "'"
                    names[making] = free
                if names[making] != name:
                    renames[name] = names[making]
            result[method] = _renamed(program, renames)
        return result


def _disputed(programs: Programs) -> set[str]:
    """The matrices of which two methods each make a weight that the other lacks. Vectors are too small to matter."""
    forms = defaultdict[str, list[set[str]]](list)
    for program in programs.values():
        own = defaultdict[str, set[str]](set)
        for derivation in program.weights.values():
            for name in derivation.source_names():
                if len(program.sources[name].shape) > 1 and not program.sources[name].constant:
                    own[name].add(repr(derivation))
        for name, made in own.items():
            forms[name].append(made)
    return {name for name, made in forms.items() if len(set().union(*made)) > max(map(len, made))}


def _renamed(program: Program, names: Mapping[str, str]) -> Program:
    def rule(op: Op, b: Builder) -> Value | None:
        if (old := op.attribute("key")) not in names:
            return None
        b.module.weights[names[old]] = program.weights[old]
        return b.anychip("weight", result=op.result.type, key=names[old])

    return (
        optimise(program, [Pass("rename_weights", frozenset({"anychip.weight"}), rule, once=True)])
        if names
        else program
    )

"""Checkpoints that have a tensor for each expert, where the model has one for all.

The model's tensor then also has a name such as `mlp.experts.*.{gate_proj,up_proj}.weight`. The star is an expert's
number, and the tensors in braces make up its rows.
"""

import re
from collections.abc import Container, Iterable
from functools import partial

import numpy as np

from anychip.checkpoints.reading import Readers
from anychip.core.dtypes import Array
from anychip.core.program import Source
from anychip.errors import WeightsError

_PATTERN = re.compile(r"(.*\.)\*\.\{(.*)\}(.*)")


def pieces(name: str, experts: int, among: Container[str]) -> list[str]:
    """The tensors whose rows make up the one of this name, if it is such a name and `among` has them all."""
    if not (found := _PATTERN.fullmatch(name)):
        return []
    names = [f"{found[1]}{expert}.{part}{found[3]}" for expert in range(experts) for part in found[2].split(",")]
    return names if all(each in among for each in names) else []


def merged(readers: Readers, sources: Iterable[Source]) -> Readers:
    """With one reader for each source that the checkpoint has in pieces, in place of theirs."""
    result = dict(readers)
    for source in (source for source in sources if len(source.shape) == 3):
        for name in source.names:
            if names := pieces(name, source.shape[0], result):
                result[name] = partial(_stacked, source, {each: result.pop(each) for each in names})
    return result


def _stacked(source: Source, readers: Readers) -> Array:
    experts, rows, columns = source.shape
    shape, parts = (experts * rows // len(readers), columns), {name: read() for name, read in readers.items()}
    for name, part in parts.items():
        if part.shape != shape:
            raise WeightsError(f"{name}: compiled for shape {list(shape)}, but the weights have {list(part.shape)}.")
    return np.concatenate(list(parts.values())).reshape(source.shape)

"""The quantization recipe, as data."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from anychip.errors import CompileError
from anychip.support.options import checked_fields, whole
from anychip.weights.packing import MXFP4, Packing

FLOAT = "float"
SCHEMES = ("int8", "w8a8", "int4", "fp8", "mxfp4")
WIDER = {"int4": "int8", "mxfp4": "int8", "w8a8": "int8", "fp8": "int8", "int8": FLOAT}

_Scheme = Annotated[str, Meta(description='the name of a scheme, such as "int8" or "int4"')]
_GroupSize = Annotated[
    int, Meta(ge=8, le=2**20, multiple_of=8, description="a multiple of 8 up to 2**20, such as 32 or 128")
]
_Patterns = Annotated[str | Sequence[str], Meta(description='patterns of module names, such as ["lm_head"]')]
_Schemes = Annotated[Mapping[str, str], Meta(description='a scheme by pattern, such as {"*.v_proj": "int8"}')]
_Error = Annotated[float, Meta(gt=0, le=sys.float_info.max, description="a relative error above 0, such as 0.05")]


@dataclass(frozen=True)
class Quantization:
    """A recipe for `anychip.compile(quantize=...)`.

    A pattern is a module's name, with `*` for any text: "*.down_proj". It also covers the modules inside that one.
    """

    scheme: _Scheme
    group_size: _GroupSize = 32  # int4 weights that share a scale
    skip: _Patterns = ()  # of layers that stay in floating point
    wider: _Schemes = field(default_factory=dict)  # another scheme, by pattern; the first match counts
    embeddings: _Scheme = "int8"  # for tables, and the layers that are tied to them: "int8", "int4" or "float"
    max_error: _Error | None = None  # layers are widened until the outputs' relative error is no more than this
    samples: Annotated[int, whole(1)] = 64  # the most calibration calls that are used

    def __post_init__(self) -> None:
        values = checked_fields(Quantization, vars(self), CompileError)
        values["scheme"] = _one_of(self.scheme, SCHEMES)
        values["skip"] = (self.skip,) if isinstance(self.skip, str) else tuple(values["skip"])
        values["wider"] = {pattern: _one_of(scheme, (*SCHEMES, FLOAT)) for pattern, scheme in self.wider.items()}
        values["embeddings"] = _one_of(self.embeddings, ("int8", "int4", FLOAT))
        vars(self).update(values)

    @staticmethod
    def of(given: Any) -> "Quantization":
        """A recipe from a scheme's name, a dict of the fields, or a JSON file of them."""
        if isinstance(given, Quantization):
            return given
        if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith(".json")):
            given = _read(Path(given))
        if not isinstance(given, Mapping):
            return Quantization(given)
        if "scheme" not in given:
            raise CompileError(f'A recipe needs a scheme, as in {{"scheme": "int4"}}. This one has {list(given)}.')
        return Quantization(**checked_fields(Quantization, given, CompileError))

    def named_scheme(self, weights: Iterable[str]) -> str | None:
        """The scheme that the patterns give a weight with these names."""
        names = list(weights)
        rules = [*((pattern, FLOAT) for pattern in self.skip), *self.wider.items()]
        return next((scheme for pattern, scheme in rules if any(_covers(pattern, name) for name in names)), None)

    def check_patterns(self, weights: Sequence[str]) -> None:
        for pattern in (*self.skip, *self.wider):
            if not any(_covers(pattern, name) for name in weights):
                examples = ", ".join(
                    dict.fromkeys(name.rpartition(".")[0] or name for name in weights[:: len(weights) // 3 + 1])
                )
                raise CompileError(f"The pattern {pattern!r} matches no layer. Layers have names such as {examples}.")

    def packing(self, scheme: str) -> Packing:
        if scheme == "int4":
            return Packing("int4", self.group_size, "bf16", zeros=True)
        if scheme == "mxfp4":
            return MXFP4
        return Packing("fp8" if scheme == "fp8" else "int8", rounds=scheme != "int8")


def _covers(pattern: str, weight: str) -> bool:
    return any(fnmatchcase(weight, f"{outer}{pattern}{inner}") for outer in ("", "*.") for inner in ("", ".*"))


def _one_of(scheme: object, valid: Sequence[str]) -> str:
    name = str(scheme).strip().lower()
    if name not in valid:
        raise CompileError(f"There is no quantization scheme {scheme!r} here. Use one of {', '.join(valid)}.")
    return name


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # which detects the encoding, and drops a byte-order mark
    except OSError as error:
        raise CompileError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise CompileError(f'{path} is not JSON ({error}). A recipe looks like {{"scheme": "int4"}}.') from error

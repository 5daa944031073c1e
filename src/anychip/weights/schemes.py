"""What a user asks of quantization, as data."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from anychip.errors import CompileError
from anychip.weights.packing import Packing

FLOAT = "float"
SCHEMES = ("int8", "w8a8", "int4", "fp8")
WIDER = {"int4": "int8", "w8a8": "int8", "fp8": "int8", "int8": FLOAT}


@dataclass(frozen=True)
class Quantization:
    """A recipe for `anychip.compile(quantize=...)`.

    A pattern is a module's name, with `*` for any text: "*.down_proj". It also covers the modules inside that one.
    """

    scheme: str
    group_size: int = 32  # int4 weights that share a scale
    skip: Sequence[str] = ()  # patterns of layers that stay in floating point
    wider: Mapping[str, str] = field(default_factory=dict)  # another scheme, by pattern; the first match counts
    embeddings: str = "int8"  # for tables, and the layers that are tied to them: "int8", "int4" or "float"
    max_error: float | None = None  # layers are widened until the outputs' relative error is no more than this
    samples: int = 64  # the most calibration calls that are used

    def __post_init__(self) -> None:
        skip = (self.skip,) if isinstance(self.skip, str) else self.skip
        if not isinstance(skip, list | tuple | set) or not all(isinstance(pattern, str) for pattern in skip):
            raise CompileError(f'skip takes patterns of module names, such as ["lm_head"], not {self.skip!r}.')
        if not isinstance(self.wider, Mapping) or not all(isinstance(pattern, str) for pattern in self.wider):
            raise CompileError(f'wider takes a scheme by pattern, such as {{"*.v_proj": "int8"}}, not {self.wider!r}.')
        if type(self.group_size) is not int or not 8 <= self.group_size <= 2**20 or self.group_size % 8:
            raise CompileError(
                f"group_size must be a multiple of 8 up to 2**20, such as 32 or 128, not {self.group_size!r}."
            )
        if type(self.samples) is not int or self.samples < 1:
            raise CompileError(f"samples must be a positive whole number, not {self.samples!r}.")
        budget = self.max_error
        if budget is True or not (budget is None or (isinstance(budget, int | float) and 0 < budget < math.inf)):
            raise CompileError(f"max_error must be a relative error above 0, such as 0.05, not {budget!r}.")
        normal = {
            "scheme": _one_of(self.scheme, SCHEMES),
            "skip": tuple(skip),
            "wider": {pattern: _one_of(scheme, (*SCHEMES, FLOAT)) for pattern, scheme in self.wider.items()},
            "embeddings": _one_of(self.embeddings, ("int8", "int4", FLOAT)),
        }
        for name, value in normal.items():
            object.__setattr__(self, name, value)

    @staticmethod
    def of(given: Any) -> "Quantization":
        """From a scheme's name, a dict of the fields, or a JSON file of them."""
        if isinstance(given, Quantization):
            return given
        if isinstance(given, os.PathLike) or (isinstance(given, str) and given.lower().endswith(".json")):
            given = _read(Path(given))
        if not isinstance(given, Mapping):
            return Quantization(given)
        known = [each.name for each in fields(Quantization)]
        if "scheme" not in given or any(name not in known for name in given):
            raise CompileError(f"A recipe has a scheme, and may have {', '.join(known[1:])}; not {list(given)}.")
        return Quantization(**given)

    def named_scheme(self, weights: Iterable[str]) -> str | None:
        """What the patterns say of a weight with these names."""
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

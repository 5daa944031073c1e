"""The frontend's input: one method of a model, with its example inputs and its dynamic axes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from anychip.core.methods import FORWARD
from anychip.weights.packing import PackedWeight


@dataclass(frozen=True)
class Axis:
    """A dynamic axis, which may stand for a `torch.export.Dim`.

    The model may narrow its range, and axes with one name are one size.
    """

    name: str | None = None
    min_size: int | None = None
    max_size: int | None = None
    may_be_fixed: bool = False  # no error if the model takes only the example's size


@dataclass(frozen=True)
class Subject:
    """One method of a model, with its example inputs. The subjects of one compile have the same `model`."""

    name: str
    model: torch.nn.Module | torch.export.ExportedProgram
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    dynamic_shapes: Any = None
    fills: Mapping[str, int] = field(default_factory=dict)  # optional inputs, and the value that equals leaving one out
    implied: Mapping[str, Any] = field(default_factory=dict)  # arguments that a call may repeat, or leave out
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # other names of a weight, in checkpoints
    absent: frozenset[str] = frozenset()  # tensors that the checkpoint lacked, so that their values are random
    packed: Mapping[str, PackedWeight] = field(
        default_factory=dict
    )  # the codes that a quantized checkpoint has for a tensor
    decompositions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # for the user's ops, by name
    donated: int = 0  # as in the signature
    trusted: bool = False  # its caller gives only indices that are in range
    method: str = FORWARD

"""The inputs that an ONNX graph declares, and examples of them."""

import itertools
import keyword
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anychip.core.dtypes import torch_dtype
from anychip.errors import CompileError
from anychip.frontend.exporting.examples import own_tensor
from anychip.frontend.subject import Axis
from anychip.models.onnx.reading import check_type
from anychip.models.reshaping import Shapes

# For axes that are dynamic, the usual ones first: batches, lengths, and images' heights and widths.
_BATCHES, _LENGTHS, _IMAGES = (3, 1), (67, 2048, 512, 16000), ((224, 224), (48, 320), (32, 128), (640, 640))
_BLOWN_UP = 1e6  # a result
_RATES = re.compile(r"(^|_)(sr|sampl(e|ing)_rate)$")
_FILLS = {"attention_mask": 1, "token_type_ids": 0}


@dataclass(frozen=True)
class Input:
    """An input that the graph declares."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None


def identifier(name: str) -> str:
    plain = re.sub(r"\W+", "_", name, flags=re.ASCII)
    return plain if plain.isidentifier() and not keyword.iskeyword(plain) and plain != "self" else f"input_{plain}"


def declared(graph: Any) -> dict[str, Input]:
    """The graph's inputs, by the name of `forward`'s parameter."""
    found: dict[str, Input] = {}
    weights = {tensor.name for tensor in graph.initializer}
    for value in (value for value in graph.input if value.name not in weights):
        kind, key = value.type.tensor_type, identifier(value.name)
        while key in found:
            key += "_"
        sizes = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param.strip("?") or None
            for dim in kind.shape.dim
        )
        found[key] = Input(
            value.name, check_type(kind.elem_type, value.name), sizes if kind.HasField("shape") else None
        )
    return found


def dynamic_axes(inputs: Mapping[str, Input]) -> dict[str, dict[int, Axis]]:
    return {
        key: {
            n: Axis(size and identifier(size), may_be_fixed=True)
            for n, size in enumerate(each.shape or ())
            if not isinstance(size, int)
        }
        for key, each in inputs.items()
    }


def with_followers(inputs: Mapping[str, Input], shapes: Shapes) -> Shapes:
    """A size that is given for one input goes for every input that has all its dynamic axes' names."""
    given = {key if key in inputs else identifier(key): sizes for key, sizes in shapes.items()}
    by_name = {
        name: size
        for key, sizes in given.items()
        for name, size in zip((inputs[key].shape if key in inputs else None) or (), sizes, strict=False)
        if isinstance(name, str)
    }
    followers = {
        key: [by_name[size] if size in by_name else size if isinstance(size, int) else (1, None) for size in each.shape]
        for key, each in inputs.items()
        if each.shape and by_name.keys() & set(each.shape)
    }
    return {**followers, **given}


def fills(inputs: Mapping[str, Input]) -> dict[str, int]:
    ids = inputs.get("input_ids")
    return {key: fill for key, fill in _FILLS.items() if ids and key in inputs and inputs[key].shape == ids.shape}


def example(
    graph: Any,
    inputs: Mapping[str, Input],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    largest: Callable[[Mapping[str, Tensor]], float | None] | None = None,
) -> dict[str, Tensor]:
    """The example: what was given, and made-up values for the rest, at the first sizes that the model takes.

    `largest` gives the largest magnitude among the model's results, or `None` if it does not take some inputs.
    """
    keys = {each.name: key for key, each in inputs.items()}
    given = dict(zip(inputs, args, strict=False)) | {keys.get(name, name): value for name, value in kwargs.items()}
    if len(args) > len(inputs) or given.keys() - inputs.keys():
        raise CompileError(f"The example inputs do not fit the model, which takes ({', '.join(inputs)}).")
    found = {
        key: torch.as_tensor(own_tensor(value, None)).to(torch_dtype(inputs[key].dtype)) for key, value in given.items()
    }
    guesses = [(batch, *sides) for batch in _BATCHES for sides in zip(_LENGTHS, _IMAGES, strict=True)]
    guesses.append((_BATCHES[0], _BATCHES[0], _IMAGES[0]))  # for lengths along a first axis, as in a recurrent layer
    trials = (_completed(graph, inputs, found, *guess, ends) for guess in guesses for ends in (False, True))
    first = next(trials)
    if not largest or found.keys() == inputs.keys():
        return first

    def result(trial: Mapping[str, Tensor]) -> float | None:
        return largest({inputs[key].name: trial[key] for key in inputs})

    results = ((trial, result(trial)) for trial in itertools.chain([first], trials))
    chosen, size = next((each for each in results if each[1] is not None), (first, 0.0))
    if size is None or size < _BLOWN_UP:
        return chosen
    # Numbers near 1 are far too large for some inputs, such as a voice's embedding.
    drawn = {key: x for key, x in chosen.items() if key not in found and x.is_floating_point() and (x < 0).any()}
    smaller = (chosen | {key: x * scale for key, x in drawn.items()} for scale in (0.1, 0.01))
    sized = ((trial, size) for trial in smaller if (size := result(trial)) is not None and size < _BLOWN_UP)
    return min(sized, key=lambda each: each[1], default=(chosen,))[0]


def _completed(
    graph: Any, inputs: Mapping[str, Input], given: Mapping[str, Tensor],
    batch: int, length: int, image: tuple[int, int], only_ends: bool,
) -> dict[str, Tensor]:  # fmt: skip
    """With `only_ends`, every axis but an input's last is a batch, as the second is in a recurrent layer's state."""
    found, random = dict(given), torch.Generator().manual_seed(0)
    sizes = {
        name: size for key, x in found.items() for name, size in zip(inputs[key].shape or (), x.shape, strict=False)
    }
    for key, each in inputs.items():
        if key in found:
            continue
        if each.shape is None:
            raise CompileError(f"The model does not say what shape {key} has. Give an example of it in Python.")
        usual = [batch, *[batch if only_ends else length] * (len(each.shape) - 2), length]
        if len(each.shape) == 4 and each.shape[1] in (1, 3):
            usual[2:] = image
        elif len(each.shape) == 4 and each.shape[3] in (1, 3) and only_ends:
            usual[1:3] = image
        shape = [
            size if isinstance(size, int) else sizes.setdefault(size, guess) if size else guess
            for size, guess in zip(each.shape, usual, strict=False)
        ]
        found[key] = _invented(graph, each, shape, length, random)
    return {key: found[key] for key in inputs}


def _invented(graph: Any, each: Input, shape: list[int], length: int, random: torch.Generator) -> Tensor:
    dtype = torch_dtype(each.dtype)
    if "mask" in each.name:
        mask = torch.ones(shape, dtype=dtype)
        if len(shape) == 2:
            mask[1:, (shape[1] + 1) // 2 :] = 0
        return mask
    if _RATES.search(each.name):
        return torch.full(shape, 16000, dtype=dtype)
    if len(shape) == 1 and re.search("len(gth)?s?$", each.name) and not dtype.is_floating_point:
        return (length - torch.arange(shape[0])).clamp(min=1).to(dtype)
    if dtype.is_floating_point and each.shape == tuple(shape) and len(shape) <= 1 and math.prod(shape) <= 4:
        return torch.ones(shape, dtype=dtype)  # settings, such as a speed or a scale
    if dtype.is_floating_point:
        return torch.randn(shape, generator=random).to(dtype)
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    lookups = (node.input[0] for node in graph.node if node.op_type == "Gather" and node.input[1] == each.name)
    return torch.randint(min((rows[t] for t in lookups if t in rows), default=2), shape, generator=random).to(dtype)

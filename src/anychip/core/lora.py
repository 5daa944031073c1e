"""LoRA adapters as a step reads them. These arrays are part of the format.

Each adapted layer has a *pool*, with a row for each rank of each loaded adapter. A row has that row of A for each of
the layer's parts, and then that column of B for each, already scaled. An adapter has the same rows in every pool.

| Input | Shape | Holds |
| `lora.N` | [ranks, width] | The pool of layer N. A pool of one row is zeros, since no adapter changes that layer |
| `lora_ranks` | [tokens, 2] | The first row of the token's adapter, and its rank. Rank 0 is no adapter |
| `lora_tiles` | [tiles, HEAD + TILE] | The same two, a count, and so many tokens that have this adapter |

Each token with an adapter is in one tile. A step without any has one tile, and other steps have more.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct, field

from anychip.core.dtypes import NUMPY, Array
from anychip.core.sizes import round_up

POOLS, RANKS, TILES = "lora", "lora_ranks", "lora_tiles"
FIRST, RANK, COUNT = range(HEAD := 3)
TILE, MAX_RANK = 16, 512


class Part(Struct, frozen=True):
    """The outputs of a layer that one PyTorch module gives."""

    outputs: int = field(name="outputs")
    modules: tuple[str, ...] = field(name="modules", default=())  # its names, if an adapter may change it
    swapped: bool = field(name="swapped", default=False)  # the halves of its outputs are


class AdaptedLayer(Struct, frozen=True):
    """A linear layer of the step that takes a low-rank term. It has several parts if modules were joined."""

    weight: str = field(name="weight")  # or its codes
    dtype: str = field(name="dtype")
    inputs: int = field(name="inputs")
    parts: tuple[Part, ...] = field(name="parts")

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(part.outputs for part in self.parts)

    @property
    def pool_width(self) -> int:
        return pool_width(self.inputs, self.widths)


class AdapterRoom(Struct, frozen=True):
    """The adapters that a step has room for."""

    max_rank: int = field(name="max_rank")
    layers: tuple[AdaptedLayer, ...] = field(name="layers")

    @property
    def modules(self) -> list[str]:
        return [part.modules[0] for layer in self.layers for part in layer.parts if part.modules]

    @property
    def bytes_per_rank(self) -> int:
        """Of an adapter that changes every layer."""
        return sum(layer.pool_width * NUMPY[layer.dtype].itemsize for layer in self.layers)


class Term(NamedTuple):
    """What an adapter adds to one module's result: `x @ a.T @ b.T`."""

    a: Array  # [rank, inputs]
    b: Array  # [outputs, rank]


Adapter = Mapping[str, Term]  # by the first name of a `Part`


def pool_name(layer: int) -> str:
    return f"{POOLS}.{layer}"


def pool_width(inputs: int, widths: Sequence[int]) -> int:
    return round_up(inputs * len(widths) + sum(widths), 8)


def rows_of(adapters: Sequence[Adapter]) -> Array:
    """Each adapter's first row and its rank, by its number. Number 0 is no adapter."""
    ranks = np.array([0, *(max(len(term.a) for term in adapter.values()) for adapter in adapters)])
    return np.stack([ranks.cumsum() - ranks, ranks], 1).astype(np.int32)


def pool(layer: AdaptedLayer, adapters: Sequence[Adapter], rows: Array) -> Array:
    """One layer's pool. `rows` is from `rows_of`."""
    names = [part.modules[0] if part.modules else "" for part in layer.parts]
    is_changed = any(name in adapter for name in names for adapter in adapters)
    made = np.zeros((max(rows[-1].sum(), 2) if is_changed else 1, layer.pool_width), NUMPY[layer.dtype])
    start = layer.inputs * len(names)
    for number, (name, part) in enumerate(zip(names, layer.parts, strict=True)):
        for adapter, first in zip(adapters, rows[1:, FIRST], strict=True):
            if term := adapter.get(name):
                own = made[first : first + len(term.a)]
                own[:, number * layer.inputs : (number + 1) * layer.inputs] = term.a
                own[:, start : start + part.outputs] = np.roll(term.b.T, part.swapped * part.outputs // 2, 1)
        start += part.outputs
    return made


def index(numbers: Array, rows: Array) -> dict[str, Array]:
    """A step's `RANKS` and `TILES`, from the number of each token's adapter."""
    counts = np.bincount(numbers)
    tokens = np.argsort(numbers, kind="stable")[counts[0] :]
    counts[0], sorted_numbers = 0, numbers[tokens]
    tile_counts = -(-counts // TILE)
    place = (
        np.arange(len(tokens))
        + (TILE * (tile_counts.cumsum() - tile_counts) - counts.cumsum() + counts)[sorted_numbers]
    )
    tiles, (tile, lane) = np.zeros((max(tile_counts.sum(), 2), HEAD + TILE), np.int32), np.divmod(place, TILE)
    tiles[tile, :COUNT], tiles[tile, HEAD + lane] = rows[sorted_numbers], tokens
    tiles[:, COUNT] = np.bincount(tile, minlength=len(tiles))
    return {RANKS: rows[numbers], TILES: tiles}

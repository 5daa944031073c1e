"""The tokens and the columns that one task of a LoRA term has, on a CPU or in a shader."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from anychip.core import lora
from anychip.core.sizes import ceil_div
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Value, at_most, where
from anychip.kernels.lora_sites import LoraExpand

GROUP = 4  # tokens at a time
Reader = Callable[[Index], Value]  # of a list's elements, as indices


@dataclass(frozen=True)
class Tile:
    """Some tokens of one adapter. `token` gives the one at a place, and whether this tile is to write it."""

    first: Value
    rank: Value
    count: Value
    token: Callable[[Value], tuple[Value, Value]]

    def groups(self, f: Function) -> Iterator[tuple[list[Value], list[Value]]]:
        """A loop over `GROUP` tokens at a time, each with its condition. The last one fills up the last group."""
        for top in f.range(0, self.count, GROUP):
            found = [self.token(at_most(top + n, self.count - 1)) for n in range(GROUP)]
            yield [token for token, _ in found], [live & (top + n < self.count) for n, (_, live) in enumerate(found)]


def listed(tile_list: Reader, number: Value) -> Tile:
    start = number * (lora.HEAD + lora.TILE)
    first, rank, count = (tile_list(start + field) for field in (lora.FIRST, lora.RANK, lora.COUNT))
    return Tile(first, rank, count, lambda place: (tile_list(start + lora.HEAD + place), place < count))


def busy(f: Function) -> Value:
    """As `lora_sites.busy_tiles`."""
    tiles, ranks = (f.value(f.size(name)) for name in ("tiles", "ranks"))
    return where((tiles > 1) & (ranks > 1), tiles, 0)


def any_tile(f: Function, tile_list: Reader, rank_list: Reader | None, number: Value) -> Tile:
    """One of `LoraExpand.all_tiles`."""
    if rank_list is None:
        return listed(tile_list, number)
    is_listed = number < (count := busy(f))
    tile, top = listed(tile_list, where(is_listed, number, 0)), (number - count) * lora.TILE

    def token(place: Value) -> tuple[Value, Value]:
        found = where(is_listed, tile.token(place)[0], top + place)
        return found, is_listed | count.equals(0) | rank_list(found * 2 + lora.RANK).equals(0)

    others = at_most(f.size("tokens") - top, lora.TILE)
    return Tile(tile.first, where(is_listed, tile.rank, 0), where(is_listed, tile.count, others), token)


def columns(f: Function, site: LoraExpand, block: Value, size: int) -> tuple[Value, Value, Value]:
    """For a block of up to `size` outputs: its piece, its first column, and their count."""
    part, left, end = f.value(0), block * size, f.value(site.pieces[0])
    blocks = start = 0
    for number, (earlier, width) in enumerate(zip(site.pieces, site.pieces[1:], strict=False), 1):
        blocks, start = blocks + ceil_div(earlier, size), start + earlier
        is_later = block > blocks - 1
        part, end = where(is_later, number, part), where(is_later, start + width, end)
        left = where(is_later, (block - blocks) * size + start, left)
    return part, left, at_most(end - left, size)


def halves(site: LoraExpand, part: Value) -> list[tuple[Value, int]]:
    """The part and the first sum of the outputs, and then of their factors if the layer is gated."""
    return [(part, 0), *[(part + (len(site.widths) - 1), site.outputs)] * site.gated]

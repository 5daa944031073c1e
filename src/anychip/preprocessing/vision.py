"""An image as the inputs of a language model's vision tower, and as the text that stands for it in a prompt."""

import math
from itertools import product
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field

from anychip.core.dtypes import Array
from anychip.core.sizes import ceil_div
from anychip.errors import InputError
from anychip.preprocessing.images import ImageTransform

PIXELS = "pixel_values"  # the tower's input: [rows, columns, 3, height, width], for a grid of cells
_Count = Annotated[int, Meta(ge=0)]
_MAX_RATIO, _MAX_TILED_EDGE = 200, 4096


class Piece(NamedTuple):
    """What the tower takes in one call: an image, or one of its tiles."""

    pixels: Array  # [height, width, 3], in bytes
    grid: tuple[int, int]
    tokens: int


class VisionSettings(Struct, frozen=True):
    """A processor's settings for the images in a prompt.

    | `resizing` | The image becomes | Tokens |
    | fixed | What `transform` makes of it | `tokens` |
    | tiles | Tiles within `longest_edge`, and then the whole as one more | `tokens` for each tile |
    | crops | `min_tiles` to `max_tiles` in about its shape, and then the whole | `tokens` for each tile |
    | area | The nearest whole cells, from `min_pixels` to `max_pixels` | One for each cell |
    | budget | As many whole cells as `max_pixels` holds | One for each cell |
    | edge | Whole cells that cover it, once it is within `longest_edge` | One for each cell |
    """

    transform: ImageTransform = field(name="transform")
    resizing: Literal["fixed", "tiles", "crops", "area", "budget", "edge"] = field(name="resizing")
    placeholder: Annotated[str, Meta(min_length=1)] = field(name="placeholder")  # stands for an image in a prompt
    token: str = field(name="token")  # stands for a row of embeddings
    token_id: int = field(name="token_id")
    cell: Annotated[int, Meta(gt=0)] = field(name="cell", default=1)  # the side of a token's pixels, or of a tile
    tokens: _Count = field(name="tokens", default=0)
    min_pixels: _Count = field(name="min_pixels", default=0)
    max_pixels: _Count = field(name="max_pixels", default=0)
    longest_edge: _Count = field(name="longest_edge", default=0)
    min_tiles: _Count = field(name="min_tiles", default=0)
    max_tiles: _Count = field(name="max_tiles", default=0)
    on_white: bool = field(name="on_white", default=False)  # what shows through a transparent Pillow image
    # The text around an image's tokens, between their rows, and before a tile's. Without the last, there is one tile.
    before: str = field(name="before", default="")
    after: str = field(name="after", default="")
    row_break: str = field(name="row_break", default="")
    tile_label: str = field(name="tile_label", default="")
    multi_axis: bool = field(name="multi_axis", default=False)  # an image's tokens have a row and a column as positions
    # The tokens that also see later ones: those of an image, or all of a prompt that has images.
    bidirectional: Literal["none", "image", "prompt"] = field(name="bidirectional", default="none")
    # If set, the images come first, and the text stands between this token and a line break.
    text_start: str = field(name="text_start", default="")

    @property
    def has_grid(self) -> bool:
        return self.resizing not in ("fixed", "tiles", "crops")

    @property
    def min_chunk(self) -> int:
        """The most tokens that one step may have to take together."""
        most = self.tokens or self.max_pixels // self.cell**2 or ceil_div(self.longest_edge, self.cell) ** 2
        return {"none": 1, "image": most, "prompt": 1 << 30}[self.bidirectional]

    def cut(self, image: Any) -> tuple[list[Piece], str]:
        """The pieces of a Pillow image in RGB, and the text that replaces its placeholder."""
        if self.resizing == "tiles":
            return self._tiles(image)
        if not self.has_grid:
            tiles = self._crops(image) if self.resizing == "crops" else [np.asarray(self.transform.resized(image))]
            text = self.before + self.token * self.tokens * len(tiles) + self.after
            return [Piece(tile, (1, 1), self.tokens) for tile in tiles], text
        rows, columns = self.grid(image.height, image.width)
        if not rows * columns:
            raise InputError(f"An image of {image.width}x{image.height} is too narrow for this model. Crop it.")
        pixels = np.asarray(image.resize((columns * self.cell, rows * self.cell), self.transform.resample))
        text = self.before + self.row_break.join([self.token * columns] * rows) + self.after
        return [Piece(pixels, (rows, columns), rows * columns)], text

    def grid(self, height: int, width: int) -> list[int]:
        """The rows and the columns of an image's tokens."""
        return {"area": self._by_area, "budget": self._by_budget, "edge": self._by_edge}[self.resizing](height, width)

    def cells(self, piece: Piece) -> Array:
        """The tower's input."""
        (rows, columns), planes = piece.grid, self.transform.normalized(piece.pixels)
        cells = planes.reshape(3, rows, planes.shape[1] // rows, columns, -1)
        return np.ascontiguousarray(cells.transpose(1, 3, 0, 2, 4))

    def _by_area(self, *sides: int) -> list[int]:
        cell, area, nearest = self.cell, math.prod(sides), [round(side / self.cell) for side in sides]
        if max(sides) > _MAX_RATIO * min(sides):
            return [0, 0]
        if math.prod(nearest) * cell**2 > self.max_pixels:
            return [max(math.floor(side / math.sqrt(area / self.max_pixels) / cell), 1) for side in sides]
        if math.prod(nearest) * cell**2 < self.min_pixels:
            return [math.ceil(side * math.sqrt(self.min_pixels / area) / cell) for side in sides]
        return nearest

    def _by_budget(self, *sides: int) -> list[int]:
        factor = math.sqrt(self.max_pixels / math.prod(sides))
        if all(counts := [math.floor(factor * side / self.cell) for side in sides]):
            return counts
        return [min(side // min(sides), self.max_pixels // self.cell**2) for side in sides]

    def _by_edge(self, *sides: int) -> list[int]:
        ratio = max(max(sides) / self.longest_edge, 1)
        return [ceil_div(math.floor(side / ratio), self.cell) for side in sides]

    def _crops(self, image: Any) -> list[Array]:
        """Among grids of the nearest shape, it takes the largest that the image fills more than half of."""
        sides, cell, resample = range(1, self.max_tiles + 1), self.cell, self.transform.resample
        grids = sorted(
            (x for x in product(sides, sides) if self.min_tiles <= math.prod(x) <= self.max_tiles), key=math.prod
        )
        gaps = {grid: abs(image.width / image.height - grid[0] / grid[1]) for grid in grids}
        first, *others = (grid for grid in grids if gaps[grid] == min(gaps.values()))
        columns, rows = [first, *(x for x in others if 2 * math.prod(image.size) > math.prod(x) * cell**2)][-1]
        bands = np.split(np.asarray(image.resize((columns * cell, rows * cell), resample)), rows)
        tiles = [tile for band in bands for tile in np.split(band, columns, 1)]
        return tiles + [np.asarray(image.resize((cell, cell), resample))] * (len(tiles) > 1)

    def _tiles(self, image: Any) -> tuple[list[Piece], str]:
        cell, resample, run = self.cell, self.transform.resample, self.token * self.tokens
        if self.longest_edge:
            size = _scaled(image.size, self.longest_edge, 2)
            image = image.resize(_scaled(size, _MAX_TILED_EDGE, 1) if max(size) > _MAX_TILED_EDGE else size, resample)
        tiles, text = [], ""
        if self.tile_label:
            image = image.resize(_scaled(image.size, ceil_div(max(image.size), cell) * cell, cell), resample)
        if self.tile_label and max(image.size) > cell:
            for row, band in enumerate(np.split(np.asarray(image), image.height // cell), 1):
                for column, tile in enumerate(np.split(band, image.width // cell, 1), 1):
                    tiles.append(tile)
                    text += self.tile_label.replace("{row}", str(row)).replace("{column}", str(column)) + run
                text += self.row_break
            text += self.row_break
        tiles.append(np.asarray(image.resize((cell, cell), resample)))
        return [Piece(tile, (1, 1), self.tokens) for tile in tiles], text + self.before + run + self.after


def _scaled(size: tuple[int, int], longer: int, multiple: int) -> tuple[int, int]:
    """A width and a height of the same ratio. The shorter one is rounded down, and then up to a `multiple`."""
    ratio, is_wide = size[0] / size[1], size[0] >= size[1]
    shorter = ceil_div(int(longer / ratio if is_wide else longer * ratio), multiple) * multiple
    shorter = shorter or (multiple if multiple > 2 else 1)
    return (longer, shorter) if is_wide else (shorter, longer)

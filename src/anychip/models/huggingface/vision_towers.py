"""The method that makes the embeddings of one image: the model's own `get_image_features`, for a grid of any size.

That code is written for a padded batch of images, and reads their sizes on the host. With one image and no padding,
every size follows from the input's shape.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anychip.preprocessing.vision import VisionSettings

METHOD = "image_embeddings"


class _Whole:
    """Stands for the lengths of a batch's segments, so that a tensor is left in one piece."""

    def _itself(self, *_: Any) -> "_Whole":
        return self

    __getitem__ = __sub__ = tolist = _itself


class _Windows(_Whole):
    """The same for attention within square windows of `size` cells. The patches stay in their order."""

    def __init__(self, rows: int, columns: int, patches: int, size: int):
        """Each cell has so many `patches`. There is a spare window, since export takes no size to be 1."""
        across, slots = columns // size + 1, torch.arange(size**2 * patches)
        windows = torch.arange((rows // size + 1) * across + 1)[:, None]
        row = windows // across * size + slots // patches // size
        column = windows % across * size + slots // patches % size
        inside = (row < rows) & (column < columns)
        self._members = torch.where(inside, (row * columns + column) * patches + slots % patches, 0)
        self._mask = (inside | (slots == 0))[:, None, None]
        row, column = torch.arange(rows)[:, None, None], torch.arange(columns)[:, None]
        cell = (row // size * across + column // size) * size**2 + row % size * size + column % size
        self._slots = (cell * patches + torch.arange(patches)).flatten()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        q, k, v = (x[0].transpose(0, 1)[self._members].transpose(1, 2) for x in (q, k, v))
        found = functional.scaled_dot_product_attention(q, k, v, self._mask, scale=scale)
        return found.transpose(1, 2).flatten(0, 1)[self._slots].transpose(0, 1)[None]


class _OneImage(TorchFunctionMode):
    """Answers what a tower asks about its batch, for one image of so many `patches`."""

    def __init__(self, patches: int):
        super().__init__()
        self._patches, self._segments, self.order = patches, _Whole(), torch.arange(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        padded: list[Any] = [*args, None, None]
        x, other = padded[:2]
        if name == "tolist" and x.shape == (1,):
            return _Whole()
        if name == "split" and (isinstance(other, _Whole) or (isinstance(other, list) and len(other) == 1)):
            self._segments = other if isinstance(other, _Whole) else _Whole()
            return (x,)
        if name == "scaled_dot_product_attention" and isinstance(self._segments, _Windows):
            return self._segments.attend(x, other, args[2], kwargs.get("scale"))
        if name == "__getitem__" and torch.is_tensor(other) and other.dtype == torch.bool:  # which drops padding
            return x.flatten(0, other.ndim - 1)
        if name == "argsort" and x is self.order:
            return x
        if name == "repeat_interleave" and torch.is_tensor(other) and x.shape == other.shape == (1,):
            return x.expand(self._patches)
        if name == "arange" and len(args) == 1 and torch.is_tensor(x):
            return func(self._patches, **kwargs)
        if name == "as_tensor" and isinstance(x, list) and isinstance(x[0], torch.Size):
            return torch.stack([torch.full((1,), size) for size in x[0]], 1)
        if (
            name == "unfold"
            and func is functional.unfold
            and (side := other or kwargs["kernel_size"]) == kwargs["stride"]
        ):
            blocks = x.unflatten(3, (-1, side)).unflatten(2, (-1, side))
            return blocks.permute(0, 1, 3, 5, 2, 4).flatten(4).flatten(1, 3)
        if name == "one_hot" and other is not None and type(other) is not int:
            return (x[..., None] == torch.arange(other)).long()
        return func(*args, **kwargs)


def embeddings(model: Any, cells: Tensor, settings: VisionSettings, rank: int) -> Tensor:
    """[tokens, width], with the features for later layers side by side. `rank` is that of the processor's pixels."""
    owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
    rows, columns, _, height, width = cells.shape
    config, mode = model.config.vision_config, _OneImage(1)
    if not settings.has_grid:
        given: dict[str, Any] = {"pixel_values": cells.reshape(*[1] * (rank - 3), 3, height, width)}
    elif rank == 4:
        image = cells.permute(2, 0, 3, 1, 4).reshape(1, 3, rows * height, columns * width)
        given = {"pixel_values": image, "image_sizes": [image.shape[2:]]}
    else:
        size, side = config.patch_size, height // config.patch_size
        patches = cells.reshape(rows * columns, 3, side, size, side, size)
        mode, places = _OneImage(rows * columns * side**2), _places(rows, columns, side)
        if "image_position_ids" in inspect.signature(owner.get_image_features).parameters:
            pixels = patches.permute(0, 2, 4, 3, 5, 1).reshape(1, -1, 3 * size**2)
            given = {"pixel_values": pixels, "image_position_ids": torch.stack(places[::-1], 1)[None]}
        else:
            frames = getattr(config, "temporal_patch_size", 1)
            pixels = patches.permute(0, 2, 4, 1, 3, 5).reshape(-1, 3, 1, size**2).expand(-1, -1, frames, -1)
            given = {"pixel_values": pixels.flatten(1), **_precomputed(config, rows, columns, side, places)}
            mode.order = given.get("window_index", mode.order)
    with mode:
        found = owner.get_image_features(**given, return_dict=True)
    parts = [found.pooler_output, *(getattr(found, "deepstack_features", None) or ())]
    parts = [part if torch.is_tensor(part) else part[0] for part in parts]
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts], 1)


def _places(rows: int, columns: int, side: int) -> list[Tensor]:
    """The row and the column of each patch, cell by cell."""
    within, shape = torch.arange(side), (rows, columns, side, side)
    down = torch.arange(rows)[:, None, None, None] * side + within[:, None]
    across = torch.arange(columns)[:, None, None] * side + within
    return [each.expand(shape).flatten() for each in (down, across)]


def _precomputed(config: Any, rows: int, columns: int, side: int, places: list[Tensor]) -> dict[str, Any]:
    """The grid, and the arguments that transformers' vision utilities take in place of reading it."""
    grid = torch.cat([torch.full((1,), size) for size in (1, rows * side, columns * side)])[None]
    given = {"image_grid_thw": grid, "position_ids": torch.stack(places, 1)}
    given["cu_seqlens"] = functional.pad(torch.full((1,), rows * columns * side**2), (1, 0))
    if not getattr(config, "window_size", None):
        return given
    windows = _Windows(rows, columns, side**2, config.window_size // side // config.patch_size)
    return given | {"window_index": torch.arange(rows * columns), "cu_window_seqlens": windows}

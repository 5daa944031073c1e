"""ONNX's random ops. While a translation is compared with ONNX Runtime, each gives one fixed draw on both sides."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from anychip.models.onnx.registry import Context, op

KINDS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_DRAW = 0.25
_is_fixed = ContextVar("is_fixed", default=False)


@contextmanager
def fixed() -> Iterator[None]:
    token = _is_fixed.set(True)
    try:
        yield
    finally:
        _is_fixed.reset(token)


def _scaled(draws: Any, *, mean: float = 0, scale: float = 1, low: float = 0, high: float = 1, seed: float = 0) -> Any:
    """The standard leaves open which numbers a `seed` gives."""
    return draws * (scale * (high - low)) + (mean + low)


def fixed_value(attributes: Mapping[str, Any]) -> float:
    return float(_scaled(_DRAW, **{key: x for key, x in attributes.items() if key not in ("dtype", "shape")}))


def _register(kind: str) -> None:
    @op(kind)
    def draw(like: Any = None, *, context: Context, dtype: int = 0, shape: Any = None, **spread: Any) -> Tensor:
        shape = shape if like is None else like.shape
        wanted = context.dtype_for(dtype or 1) if dtype or like is None else like.dtype
        if _is_fixed.get():
            return torch.full(shape, fixed_value(spread), dtype=wanted)
        return _scaled((torch.randn if "Normal" in kind else torch.rand)(shape, dtype=wanted), **spread)  # type: ignore[no-any-return]


for _kind in KINDS:
    _register(_kind)

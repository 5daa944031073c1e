"""PyTorch's random ops, each made of one draw of random words. Export and the reference both use these rules."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anychip.core.philox import philox
from anychip.frontend.decompositions.axes import NARROW
from anychip.frontend.decompositions.registry import AT_EXPORT, Rule, aten, rule

_library = torch.library.Library("anychip_random", "DEF")
_library.define("draw(SymInt[] shape) -> (Tensor, Tensor)", tags=[torch.Tag.nondeterministic_seeded])
_library.define("words(Tensor generator, int later, SymInt[] shape) -> (Tensor, Tensor)")
DRAW: Any = torch.ops.anychip_random.draw.default  # the next draw
WORDS: Any = torch.ops.anychip_random.words.default  # the draw that comes `later` than the generator's next
SAMPLERS: dict[Any, Rule] = {}


def _unknown_words(*operands: Any) -> tuple[Tensor, Tensor]:
    first, second = (torch.empty(operands[-1], dtype=torch.int64) for _ in range(2))
    return first, second


for _op in (DRAW, WORDS):
    torch.library.register_fake(_op, _unknown_words, lib=_library)


@rule(WORDS)
def words(generator: Tensor, later: int, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    places = torch.arange(math.prod(shape)).reshape(shape)
    return philox(generator[0], generator[1] + later, places)[:2]


def _sampler(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule for each functional overload of these ops. Of an op's keywords, it gets those that it names."""

    def register(function: Rule) -> Rule:
        wanted = function.__code__.co_varnames[: function.__code__.co_argcount + function.__code__.co_kwonlyargcount]

        def sample(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("generator") is not None:
                raise ValueError("It draws from a torch.Generator of its own. Drop that, and give seed= to load")
            return function(*args, **{key: value for key, value in kwargs.items() if key in wanted})

        for name in names:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            SAMPLERS[op] = AT_EXPORT[op] = sample
        return function

    return register


def _draw(shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    return DRAW(list(shape))  # type: ignore[no-any-return]


def _unit(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Uniform in [0, 1), in f32 or f64. The two agree to f32's precision."""
    first, second = _draw(shape)
    if dtype == torch.float64:
        return ((first >> 8 << 29) + (second >> 3)).double() * 2**-53
    return (first >> 8).int().float() * 2**-24


def _exponential(word: Tensor, dtype: torch.dtype) -> Tensor:
    """Never 0, and never infinite."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    return -(((word >> 9).int().to(wide) + 0.5) * 2**-23).log()


def _normal(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """By the Box-Muller transform."""
    if dtype.is_complex:
        raise ValueError("It draws complex numbers. Draw their two parts")
    first, second = _draw(shape)
    radius = (2 * _exponential(first, dtype)).sqrt()
    return radius * ((second >> 8).int().to(radius.dtype) * (2 * math.pi * 2**-24) - math.pi).cos()


def _integers(shape: Sequence[int]) -> Tensor:
    """Uniform in [0, 2 ** 63)."""
    first, second = _draw(shape)
    return (first << 31) | (second >> 1)


@_sampler("rand", "rand.generator")
def rand(shape: Sequence[int], *, dtype: Any = None) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    unit = _unit(shape, dtype)
    return (unit.clamp(max=1 - torch.finfo(dtype).eps / 2) if dtype in NARROW else unit).to(dtype)


@_sampler("randn", "randn.generator")
def randn(shape: Sequence[int], *, dtype: Any = None) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    return _normal(shape, dtype).to(dtype)


@_sampler("randint", "randint.low", "randint.generator", "randint.low_generator")
def randint(*operands: Any, dtype: Any = None) -> Tensor:
    low, high = operands[:2] if len(operands) == 3 else (0, operands[0])
    return torch.add(_integers(operands[-1]) % (high - low), low).to(dtype or torch.int64)


_sampler("rand_like")(lambda x, dtype=None: rand(x.shape, dtype=dtype or x.dtype))
_sampler("randn_like")(lambda x, dtype=None: randn(x.shape, dtype=dtype or x.dtype))
_sampler("randint_like", "randint_like.low_dtype")(
    lambda x, *ends, dtype=None: randint(*ends, x.shape, dtype=dtype or x.dtype)
)
_sampler("random.from", "random.to")(lambda x, *ends: randint(*ends, x.shape, dtype=x.dtype))
_sampler("randperm", "randperm.generator")(lambda n, dtype=None: _integers([n]).argsort().to(dtype or torch.int64))
_sampler("uniform")(lambda x, low=0.0, high=1.0: rand(x.shape, dtype=x.dtype) * (high - low) + low)
_sampler("normal_functional")(lambda x, mean=0.0, std=1.0: (_normal(x.shape, x.dtype) * std + mean).to(x.dtype))
_sampler("normal.float_float")(lambda mean, std, shape, dtype=None: randn(shape, dtype=dtype) * std + mean)
_sampler("log_normal")(lambda x, mean=1.0, std=2.0: (_normal(x.shape, x.dtype) * std + mean).exp().to(x.dtype))
_sampler("exponential")(lambda x, rate=1.0: (_exponential(_draw(x.shape)[0], x.dtype) / rate).to(x.dtype))
_sampler("geometric")(lambda x, p: (_exponential(_draw(x.shape)[0], x.dtype) / -math.log1p(-p)).ceil().to(x.dtype))


@_sampler("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor")
def normal(mean: Any, std: Any = 1.0) -> Tensor:
    like, *_ = torch.broadcast_tensors(*(x for x in (mean, std) if isinstance(x, Tensor)))
    if isinstance(std, Tensor):
        torch._assert_async((std >= 0).all(), "A standard deviation is negative or NaN")
    return (_normal(like.shape, like.dtype) * std + mean).to(like.dtype)  # type: ignore[no-any-return]


@_sampler("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def bernoulli(x: Tensor, p: Any = None) -> Tensor:
    if isinstance(chance := x if p is None else p, Tensor):
        torch._assert_async(((chance >= 0) & (chance <= 1)).all(), "A probability is outside 0 <= p <= 1")
    return (_unit(x.shape, torch.float32) < chance).to(x.dtype)


@_sampler("native_dropout")
def dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _unit(x.shape, torch.float32) < 1 - p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


@_sampler("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    weights = weights.float()
    is_valid = ((weights >= 0) & (weights < math.inf)).all() & (weights.sum(-1) > 0).all()
    torch._assert_async(is_valid, "multinomial has weights that are negative, not finite, or all zero")
    if replacement and count > 1:
        edges = weights.cumsum(-1)
        points = _unit([*weights.shape[:-1], count], torch.float32) * edges[..., -1:]
        return torch.searchsorted(edges, points, right=True)
    race = weights / _exponential(_draw(weights.shape)[0], torch.float32)
    return race.argmax(-1, keepdim=True) if count == 1 else race.sort(descending=True, stable=True).indices[..., :count]

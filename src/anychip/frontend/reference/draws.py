"""Give PyTorch the random numbers that compiled code draws."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from anychip.frontend.decompositions.random import DRAW, SAMPLERS, words

aten = torch.ops.aten

_UNLIKELY_SEED = 0x616E7963686970
_FUNCTIONAL = {
    aten.normal_.default: aten.normal_functional.default,
    aten.bernoulli_.float: aten.bernoulli.p,
    aten.bernoulli_.Tensor: aten.bernoulli.Tensor,
    **{getattr(aten.random_, name): getattr(aten.random, name) for name in ("from", "to")},
    **{
        getattr(aten, f"{name}_").default: getattr(aten, name).default
        for name in ("uniform", "exponential", "log_normal", "geometric")
    },
}


class SameDraws(TorchDispatchMode):
    """A dispatch mode in which random ops draw from `generator`, which they advance."""

    def __init__(self, generator: Tensor):
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = generator

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `module` in this mode. PyTorch's own generator has a seed by which we notice another."""
        with torch.random.fork_rng([]), self:
            torch.default_generator.manual_seed(_UNLIKELY_SEED)
            return module(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is DRAW:
            if torch.initial_seed() != _UNLIKELY_SEED:
                raise ValueError(
                    "It seeds PyTorch's generator as it runs. Give seed= to load, or keep the noise in a buffer"
                )
            drawn = words(self._generator, 0, *args)
            self._generator[1] += 1
            return drawn
        if (sample := SAMPLERS.get(_FUNCTIONAL.get(func, func))) is None:
            return func(*args, **kwargs or {})
        if func is aten.bernoulli_.float and len(args) == 1:  # the dispatcher leaves out a default
            args = *args, 0.5
        with self:
            result = sample(*args, **kwargs or {})
        return args[0].copy_(result) if func in _FUNCTIONAL else result

"""Run a model in eager PyTorch on flat NumPy inputs: as it is, in a wider type, or with its roundings disturbed."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from anychip.core.dtypes import Array, to_numpy, to_torch
from anychip.core.philox import GENERATOR
from anychip.core.program import Signature
from anychip.frontend.decompositions.axes import NARROW
from anychip.frontend.exporting.examples import Examples
from anychip.frontend.module.copying import named_tensors, on_cpu, private_copy
from anychip.frontend.module.methods import turn_to
from anychip.frontend.reference.control_flow import IN_PYTHON
from anychip.frontend.reference.draws import SameDraws

aten = torch.ops.aten

_PRODUCTS = {getattr(aten, name) for name in ("mm", "bmm", "addmm", "baddbmm", "convolution")}
_SUMS = _PRODUCTS | {aten.sum, aten.mean, aten.cumsum, aten._softmax, aten._log_softmax}
_FUNCTIONS = {
    aten.div,
    aten.pow,
    aten.sqrt,
    aten.rsqrt,
    aten.exp,
    aten.log,
    aten.sin,
    aten.cos,
    aten.tanh,
    aten.sigmoid,
}
_BLOCK = 1 << 18  # elements of a weight that are widened at a time
_TOPK = (torch.topk, Tensor.topk, aten.topk.default)
_JITTER = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-5}  # a few times the rounding error


def _widened(tensor: Tensor, wide: torch.dtype) -> Tensor:
    return tensor.to(wide) if tensor.is_floating_point() and tensor.itemsize < wide.itemsize else tensor


class _Arithmetic(TorchFunctionMode):
    """Widens operands one op at a time, so that no wide copy of the whole model is needed."""

    def __init__(self, wide: torch.dtype | None):
        super().__init__()
        self._wide = wide

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator) and name in IN_PYTHON:
            with self:
                return IN_PYTHON[name](*args, **kwargs)
        if func in _TOPK and "out" not in kwargs:
            func = _first_of_equals
        if (wide := self._wide) is None or (name == "__get__" and func.__self__ in (Tensor.shape, Tensor.device)):
            return func(*args, **kwargs)
        if name == "view" and _splits_floats(args[0], args[-1], wide):
            raise NotImplementedError("the bits of a wider value are other bits")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        kept = args[:1] if in_place else ()
        rest, kwargs = pytree.tree_map_only(Tensor, lambda x: _widened(x, wide), (args[len(kept) :], kwargs))
        result = func(*kept, *rest, **kwargs)
        # A new tensor is widened at once. Otherwise a write through a view of it would go to a copy.
        return _widened(result, wide) if isinstance(result, Tensor) and not in_place else result


def _splits_floats(x: Tensor, dtype: Any, wide: torch.dtype) -> bool:
    return x.is_floating_point() and isinstance(dtype, torch.dtype) and dtype.itemsize < wide.itemsize


def _first_of_equals(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """`topk`, for which PyTorch leaves the order of equal values open."""
    picked = input.topk(k, dim, largest, sorted)  # for its errors, and its type
    ordered = input.sort(dim=dim, descending=largest, stable=True)
    values, indices = (each.narrow(dim, 0, k).contiguous() if input.ndim else each for each in ordered)
    return type(picked)((values, indices))


class FastMatmulMode(TorchDispatchMode):
    """A dispatch mode that computes 16-bit matmuls in f32.

    PyTorch's 16-bit products take minutes on most CPUs. A rounded f32 product is what a GPU gives.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _PRODUCTS or args[0].dtype not in NARROW:
            return func(*args, **kwargs or {})
        if func in (aten.mm.default, aten.addmm.default) and args[-1].ndim == 2 and args[-1].numel() > _BLOCK:
            return _by_columns(partial(func, **kwargs or {}), *args)
        wide = pytree.tree_map_only(Tensor, lambda x: _widened(x, torch.float32), args)
        return func(*wide, **kwargs or {}).to(args[0].dtype)


def _by_columns(product: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Widening a large weight takes longer than a few rows' products with it, unless each block stays in the cache."""
    *biases, x, weight = operands
    step, wide = max(_BLOCK // len(weight), len(x), 16), x.float()
    split = [*(bias.expand(len(x), weight.shape[1]).split(step, 1) for bias in biases), weight.split(step, 1)]
    blocks = [product(*map(Tensor.float, bias), wide, part.float()) for *bias, part in zip(*split, strict=True)]
    return torch.cat(blocks, 1).to(x.dtype)


class _Widening(TorchDispatchMode):
    """A dispatch mode that widens a graph, whose ops name their types."""

    def __init__(self, wide: torch.dtype):
        super().__init__()  # type: ignore[no-untyped-call]
        self._wide = wide

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(leaf: Any) -> Any:
            if isinstance(leaf, torch.dtype) and leaf.is_floating_point and leaf.itemsize < self._wide.itemsize:
                return self._wide
            return _widened(leaf, self._wide) if isinstance(leaf, Tensor) else leaf

        if func is aten.view.dtype:
            raise NotImplementedError("the bits of a wider value are other bits")
        args, kwargs = pytree.tree_map(widen, (args, kwargs or {}))
        if func is aten._to_copy.default and kwargs.get("dtype") == args[0].dtype:
            return args[0]  # no op of the graph writes to it, and a copy of every weight would double the memory
        return func(*args, **kwargs)


class _Jitter(FastMatmulMode):
    """Moves results a little, as another order of a sum would, or a 16-bit rounding that fused code leaves out."""

    def __init__(self, seed: int):
        super().__init__()
        self._random = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if not isinstance(result, Tensor) or result.dtype not in _JITTER:
            return result
        if func.overloadpacket not in (_SUMS | _FUNCTIONS if result.dtype in NARROW else _SUMS):
            return result
        factors = 1 + _JITTER[result.dtype] * (2 * torch.rand(result.shape, generator=self._random) - 1)
        return result.copy_(torch.where(result == result.round(), result, result * factors))


class GraphRunner:
    """Runs the exported graph, in the types that were compiled or a wider one. It keeps its state between calls."""

    def __init__(
        self,
        run_graph: Callable[..., Sequence[Tensor]],
        signature: Signature,
        wide: torch.dtype | None = None,
        jitter: int | None = None,
    ):
        self._run_graph, self._signature = run_graph, signature
        self._mode = _Widening(wide) if wide else FastMatmulMode() if jitter is None else _Jitter(jitter)
        self._state: list[Tensor] | None = None

    def set_state(self, state: Sequence[Array]) -> None:
        self._state = [to_torch(value.copy()) for value in state]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, then the mutated inputs, then the state."""
        with torch.no_grad(), self._mode:
            results = self._run_graph([to_torch(array.copy()) for array in inputs], self._state)
        results = results[: len(self._signature.result_names)]
        self._state = list(results[len(results) - len(self._signature.state) :])
        return [to_numpy(result).copy() for result in results]


class EagerRunner:
    """A copy of a module. Like the user's own, it keeps whatever its calls change."""

    def __init__(
        self,
        module: nn.Module,
        example: Examples,
        signature: Signature,
        wide: torch.dtype | None = None,
        jitter: int | None = None,
    ):
        self._signature, self._wide, self._jitter = signature, wide, jitter
        self._leaves, self._spec = pytree.tree_flatten((example.args, example.kwargs))
        self.module = private_copy(module, lambda _, tensor: on_cpu(tensor))
        self._narrow, self._generator = False, torch.zeros(2, dtype=torch.int64)
        for name, tensor in named_tensors(self.module):
            if name in signature.state or not isinstance(tensor, nn.Parameter):
                tensor.data = _widened(tensor.data, wide or tensor.dtype).clone()
            self._narrow |= tensor.dtype in NARROW and wide is None

    def turn_to(self, method: str, example: Examples, signature: Signature) -> None:
        """Later calls run that method."""
        turn_to(self.module, method)
        self._signature = signature
        self._leaves, self._spec = pytree.tree_flatten((example.args, example.kwargs))

    def _held(self) -> dict[str, Tensor]:
        return dict(named_tensors(self.module)) | {GENERATOR: self._generator}

    def set_state(self, state: Sequence[Array]) -> None:
        held = self._held()
        for name, value in zip(self._signature.state, state, strict=True):
            held[name].data.copy_(to_torch(value))

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, then the mutated inputs, then the state."""
        tensors = [to_torch(array.copy()) for array in inputs]
        tensors = [_widened(tensor, self._wide or tensor.dtype) for tensor in tensors]
        feed = iter(tensors)
        args, kwargs = self._spec.unflatten([next(feed) if isinstance(x, Tensor) else x for x in self._leaves])
        with ExitStack() as modes:
            # Export does not trace nn.Transformer's fast path, which answers differently at padded positions.
            modes.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            modes.enter_context(torch.compiler.set_stance("force_eager"))  # torch.cond would compile its bodies
            if self._jitter is not None:
                modes.enter_context(_Jitter(self._jitter))
            elif self._narrow or any(tensor.dtype in NARROW for tensor in tensors):
                modes.enter_context(FastMatmulMode())
            call = (
                partial(SameDraws(self._generator), self.module) if GENERATOR in self._signature.state else self.module
            )
            with torch.no_grad(), warnings.catch_warnings(action="ignore"), _Arithmetic(self._wide):
                results = [x for x in pytree.tree_leaves(call(*args, **kwargs)) if isinstance(x, Tensor)]
        held = self._held() if self._signature.state else {}
        results += [tensors[position] for position in self._signature.mutated_inputs]
        return [to_numpy(result).copy() for result in [*results, *(held[name] for name in self._signature.state)]]

"""Ask PyTorch what the compiled model should answer."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from anychip import sizes
from anychip.artifact.reference import Answer, Call, storable
from anychip.dtypes import NUMPY, Array, is_float, to_numpy, to_torch
from anychip.errors import CompileError
from anychip.frontend import origins
from anychip.frontend.capture import Capture
from anychip.frontend.isolation import named_tensors, on_cpu, private_copy
from anychip.frontend.subject import Subject
from anychip.numerics import difference, tolerance_for
from anychip.program import Signature

_LONGEST = 67  # past one tile of every kernel, with a tail
_NARROW = (torch.float16, torch.bfloat16)
_PRODUCTS = {getattr(torch.ops.aten, name) for name in ("mm", "bmm", "addmm", "baddbmm", "convolution")}


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _NARROW else tensor


class _InFullPrecision(TorchFunctionMode):
    """Widens 16-bit operands one op at a time, so that no f32 copy of the whole model is needed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__")) or name.startswith("__i")
        kept = args[:1] if in_place else ()
        rest, kwargs = pytree.tree_map_only(Tensor, _widen, (args[len(kept) :], kwargs or {}))
        return func(*kept, *rest, **kwargs)


class _QuickProducts(TorchDispatchMode):
    """PyTorch's 16-bit products take minutes on most CPUs. A rounded f32 product is what a GPU gives."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _PRODUCTS or args[0].dtype not in _NARROW:
            return func(*args, **kwargs or {})
        return func(*pytree.tree_map_only(Tensor, _widen, args), **kwargs or {}).to(args[0].dtype)


class Oracle:
    def __init__(self, subject: Subject, captured: Capture):
        self._captured = captured
        self._signature, self._typical = captured.program.signature, True
        self._has_weights = captured.program.sources.keys() <= captured.values.keys()
        self._original = subject.model if isinstance(subject.model, nn.Module) else captured.module
        self._leaves, self._spec = pytree.tree_flatten((captured.example.args, captured.example.kwargs))
        self._example = [to_numpy(leaf) for leaf in self._leaves if isinstance(leaf, Tensor)]
        shapes = zip(self._signature.inputs, self._example, strict=True)
        self._sizes = sizes.solve([(spec.shape, array.shape) for spec, array in shapes])

    def consult(self) -> tuple[Signature, list[Call]]:
        """The signature, narrowed if the trace is wrong at size 1, and calls at a few sizes. The first is typical."""
        small = self._small_sizes()
        first = self._attempt(small, noisy=True) or self._attempt(small) or self._attempt(self._sizes)
        first = first or self._call(self._example, must_work=True)
        assert first is not None
        calls, self._typical = [first], False
        self._exclude_misread_ones(small)
        symbols = self._signature.symbols
        least = {symbol.name: symbol.least for symbol in symbols}
        grown = {symbol.name: min(small[symbol.name] + 3, symbol.most or 1 << 62) for symbol in symbols}
        calls += [call for trial in (least, grown) if trial != small and (call := self._attempt(trial, noisy=True))]
        return self._signature, calls

    def _small_sizes(self) -> dict[str, int]:
        batches = {spec.shape[0] for spec in self._signature.inputs if spec.shape}
        small = dict(self._sizes)
        for symbol in self._signature.symbols:
            trial = small | {symbol.name: min(small[symbol.name], 3 if symbol.name in batches else _LONGEST)}
            small = trial if self._allowed(trial) else small
        return small

    def _allowed(self, values: Mapping[str, int]) -> bool:
        in_range = all(values[symbol.name] >= symbol.least for symbol in self._signature.symbols)
        return in_range and all(sizes.holds(condition, values) for condition in self._signature.conditions)

    def _inputs(self, values: Mapping[str, int], noisy: bool) -> list[Array]:
        random, inputs = np.random.default_rng(0), []
        for spec, array in zip(self._signature.inputs, self._example, strict=True):
            for axis, size in enumerate(spec.shape):
                array = array.take(np.arange(sizes.evaluate(size, values)), axis, mode="wrap") if array.size else array
            if noisy and is_float(array.dtype) and array.size > 1 and (array == array.flat[0]).all():
                # An example of zeros or ones would let most faults through.
                array = (random.random(array.shape, np.float32) + array.astype(np.float32)).astype(array.dtype)
            inputs.append(array)
        return storable(inputs)

    def _attempt(self, values: Mapping[str, int], noisy: bool = False) -> Call | None:
        return self._call(self._inputs(values, noisy)) if self._allowed(values) else None

    def _call(self, inputs: list[Array], must_work: bool = False) -> Call | None:
        if not self._has_weights:
            return Call(inputs, None)
        module = private_copy(self._captured.module)
        try:
            outputs = self._run(module, inputs)
        except Exception as error:
            if must_work:
                raise CompileError(
                    f"The model fails in PyTorch on the example inputs {origins.of_error(error, module)}: {error}"
                ) from error
            return None
        precision = self._captured.program.precision
        exact = (precision in ("f16", "bf16") and self._run_wide(inputs, outputs)) or outputs
        answers = []
        for name, rounded, best in zip(self._signature.result_names, outputs, exact, strict=True):
            tolerance = tolerance_for(rounded.dtype, precision, difference(rounded, best).relative, self._typical)
            answers.append(Answer(name, best.shape, best, tolerance))
        return Call(inputs, answers)

    def _run_wide(self, inputs: list[Array], rounded: list[Array]) -> list[Array] | None:
        """PyTorch's own 16-bit result is as noisy as ours, so the yardstick is the user's model computed in f32."""
        module = private_copy(self._original, lambda _, tensor: on_cpu(tensor))
        for buffer in module.buffers():
            buffer.data = _widen(buffer.data)
        wide = [array.astype(np.float32) if array.dtype in (NUMPY["f16"], NUMPY["bf16"]) else array for array in inputs]
        try:
            outputs = self._run(module, wide, wide=True)
        except Exception:  # the model insists on its dtype
            return None
        return outputs if [output.shape for output in outputs] == [output.shape for output in rounded] else None

    def _run(self, module: nn.Module, inputs: Sequence[Array], wide: bool = False) -> list[Array]:
        """The outputs, then the mutated inputs, then the state. Changes `module`'s state."""
        tensors = [to_torch(array.copy()) for array in inputs]
        feed = iter(tensors)
        args, kwargs = self._spec.unflatten([next(feed) if isinstance(x, Tensor) else x for x in self._leaves])
        for name, tensor in named_tensors(module):
            if name in self._signature.state:
                tensor.data = tensor.data.clone()
        narrow = self._captured.program.precision in ("f16", "bf16")
        mode = _InFullPrecision() if wide else _QuickProducts() if narrow else nullcontext()
        # Export does not trace nn.Transformer's fast path, which answers differently at padded positions.
        fast_path = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"), mode:
                results = [leaf for leaf in pytree.tree_leaves(module(*args, **kwargs)) if isinstance(leaf, Tensor)]
        finally:
            torch.backends.mha.set_fastpath_enabled(fast_path)
        held = dict(named_tensors(module))
        results += [tensors[position] for position in self._signature.mutated_inputs]
        return [to_numpy(result) for result in [*results, *(held[name] for name in self._signature.state)]]

    def _exclude_misread_ones(self, small: Mapping[str, int]) -> None:
        """Export assumes that a dynamic size is not 1, which `squeeze()` or an `if` in the model may depend on."""
        suspects = [symbol for symbol in self._signature.symbols if symbol.least == 1]
        ones = {**small, **{symbol.name: 1 for symbol in suspects}}
        if not self._has_weights or self._trace_holds(ones):
            return
        wrong = [symbol for symbol in suspects if not self._trace_holds({**small, symbol.name: 1})]
        if not wrong and self._attempt(ones):  # unless PyTorch itself refuses them, as an instance norm does
            wrong = suspects
        if self._trace_holds(small):  # otherwise size 1 is not the cause, and the check will say what is
            narrowed = tuple(
                replace(symbol, least=2) if symbol in wrong else symbol for symbol in self._signature.symbols
            )
            self._signature = replace(self._signature, symbols=narrowed)

    def _trace_holds(self, values: Mapping[str, int]) -> bool:
        if not values or not self._allowed(values):
            return True
        inputs = self._inputs(values, noisy=True)
        try:
            eager = self._run(private_copy(self._captured.module), inputs)
            with torch.no_grad(), _QuickProducts():
                replayed = self._captured.replay([to_torch(array.copy()) for array in inputs])
        except Exception:
            return False
        precision = self._captured.program.precision
        return all(
            difference(to_numpy(ours), theirs).within(4 * tolerance_for(theirs.dtype, precision))
            for ours, theirs in zip(replayed, eager, strict=False)
        )

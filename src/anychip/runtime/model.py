"""The model that `load` returns."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType, SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from anychip.artifact import Artifact
from anychip.core.dtypes import Array
from anychip.core.methods import FORWARD
from anychip.core.philox import GENERATOR
from anychip.core.program import Signature, TensorSpec
from anychip.errors import InputError
from anychip.runtime.checking.verification import STATUSES
from anychip.runtime.executor import Executor
from anychip.runtime.interop import arguments
from anychip.runtime.interop.device_array import DeviceArray
from anychip.runtime.method import Method


class Model:
    """A loaded model. It is called like the PyTorch module, whose compiled methods it has too.

    NumPy in gives NumPy out; torch in gives torch out, on the same device. It may be called from several threads. The
    calls of one method take turns, and so do those of all methods that have state.
    """

    def __init__(self, artifact: Artifact, methods: Sequence[Method], seed: int | None = None):
        self.artifact = artifact
        self.methods: Mapping[str, Method] = MappingProxyType({method.entry.name: method for method in methods})
        self.device, self.target = methods[0].device, methods[0].target
        self.status = min((method.status for method in methods), key=STATUSES.index)  # how the device was checked
        self._forward = self.methods.get(FORWARD)
        self.load_options: Mapping[str, Any] = {}  # with which a `Pipeline` starts an encoder-decoder's `LLM`
        self.closing = ExitStack()  # what closes with the model
        for name in sorted(self.methods):
            _attach(self, name.split("."), self.methods[name])
        self._seed = secrets.randbits(64) if seed is None else seed
        if GENERATOR in artifact.state:
            self.reset()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        method = self._forward or self._required_forward()
        outputs, values = method._run(method._arguments.flatten(args, kwargs))  # as `Method.__call__`, a call sooner
        return arguments.rebuild(method.signature.result, outputs, values)

    @property
    def signature(self) -> Signature:
        return self._required_forward().signature

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A call with the flat names of `signature.inputs` and `signature.outputs`, as in .npz files."""
        return self._required_forward().run(inputs)

    def to_device(self, value: Any) -> DeviceArray:
        """A copy of an array or a tensor on the model's device. A call that is given one leaves its results there."""
        return next(iter(self.methods.values())).to_device(value)

    def reset(self) -> None:
        """Put the state back to its first values. Random numbers start again from the seed."""
        for executor, specs in self._stores():
            with executor.lock:
                executor.reset()
                if GENERATOR in specs:
                    with executor.guard:
                        executor.state.write({GENERATOR: np.array([self._seed, 0], np.uint64).view(np.int64)})

    def state_dict(self) -> dict[str, Array]:
        """A copy of each tensor that calls change, by the module's name for it, in the type that was compiled."""
        found: dict[str, Array] = {}
        for executor, specs in self._stores():
            with executor.guard:
                found |= zip((spec.name for spec in specs.values()), executor.state.read(list(specs)), strict=True)
        return found

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Set the state, from arrays or tensors. With `strict=False`, names may be missing or unknown.

        If a value does not fit, nothing changes.
        """
        if not isinstance(state_dict, Mapping):
            raise InputError(f"Expected the state in a dict, not a {type(state_dict).__name__}.")
        stores = list(self._stores())
        names = [spec.name for _, specs in stores for spec in specs.values()]
        causes = [f"lacks {name}" for name in names if name not in state_dict]
        causes += [f"has {name!r}, which is no state" for name in state_dict if name not in names]
        if strict and causes:
            raise InputError(
                f"The dict {causes[0]}. The state is {', '.join(names) or 'empty'}. strict=False sets a part of it."
            )
        due = [
            {key: _fitted(state_dict[spec.name], spec) for key, spec in specs.items() if spec.name in state_dict}
            for _, specs in stores
        ]
        for (executor, _), values in zip(stores, due, strict=True):
            with executor.guard:
                executor.state.write(values)

    def close(self) -> None:
        """Release the weights and the state. Results stay valid."""
        self.closing.close()
        for method in self.methods.values():
            method._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        calls = "".join(f"{f' .{name}' * (name != FORWARD)}{each._arguments}" for name, each in self.methods.items())
        return f"<anychip.Model {self.artifact.manifest.name}{calls} on {self.device}, {self.status}>"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def _executor(self) -> Executor:
        """The first method's."""
        return next(iter(self.methods.values()))._open()

    def _required_forward(self) -> Method:
        if self._forward is None:
            raise InputError(f"This model was compiled without forward. Call its methods: {', '.join(self.methods)}.")
        return self._forward

    def _stores(self) -> Iterator[tuple[Executor, dict[str, TensorSpec]]]:
        """An executor for each state store, with what that holds: by the file's names, with the module's."""
        executors, owners = (method._open() for method in self.methods.values()), self.artifact.state
        for executor in {each.state: each for each in executors}.values():
            specs = {}
            for key in executor.state.first:
                source, first = owners[key].program.sources[key], owners[key].program.weights[key]
                specs[key] = TensorSpec(source.attribute or key, first.dtype, first.shape)
            yield executor, specs


def _attach(owner: object, path: Sequence[str], method: Method) -> None:
    """Set a method as an attribute, by its path. None that is there already is replaced."""
    name, *others = path
    if name not in dir(owner):
        setattr(owner, name, SimpleNamespace() if others else method)
    if others and isinstance(inner := vars(owner).get(name), SimpleNamespace | Method):
        _attach(inner, others, method)


def _fitted(value: Any, spec: TensorSpec) -> Array:
    if (array := arguments.on_host(value, spec)).shape != spec.shape:
        raise InputError(f"{spec.name}: the state is {spec}, and the value has shape {list(array.shape)}.")
    return array

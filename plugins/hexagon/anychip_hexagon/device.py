"""The device half: the NPU or its emulator, and a function that is loaded there. Buffers are NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import msgpack

from anychip import InputError
from anychip.extend import BAKED, Device, Entry, Executable, Memory, Module
from anychip_hexagon import qnn
from anychip_hexagon.binary import Binary, compile_binary
from anychip_hexagon.graph import FLOOR, LARGEST, LARGEST_INTEGER, held_as
from anychip_hexagon.listing import NUMPY, Array, Listing
from anychip_hexagon.translation import input_name


def discover(backend: str) -> list[Device]:
    emulated = qnn.is_emulated()
    description = f"Hexagon {'emulator' if emulated else 'NPU'}, QNN {qnn.VERSION}"
    return [HexagonDevice(backend, 0, description, emulated=emulated)]


class HexagonDevice(Device):
    def load(
        self, memory: Memory[Any], entry: Entry, module: Module, code: Array, weights: Mapping[str, Array]
    ) -> Executable[Any]:
        if BAKED in weights:
            binary = msgpack.decode(weights[BAKED].data, type=Binary)
        else:
            binary = compile_binary(msgpack.decode(code.data, type=Listing), module.target, weights.__getitem__)
        return HexagonExecutable(binary, entry, module.target)


class HexagonExecutable(Executable[Array]):
    def __init__(self, binary: Binary, entry: Entry, target: str):
        self._results, self._guards, self._signature, self._target = (
            binary.results,
            binary.guards,
            entry.signature,
            target,
        )
        self._session = qnn.session(binary.context, target) if binary.context else None
        self._inputs = {each.name: each.shape for each in self._session.get_inputs()} if self._session else {}
        self._outputs = [each.name for each in self._session.get_outputs()] if self._session else []

    def launch(self, operands: Sequence[Array], shapes: object) -> list[Array]:
        feed = {
            name: self._narrowed(array, spec.name, spec.dtype).reshape(self._inputs[name])
            for position, (array, spec) in enumerate(zip(operands, self._signature.inputs, strict=True))
            if (name := input_name(position)) in self._inputs
        }
        feed |= {FLOOR: np.full(1, -LARGEST, np.float16)} if FLOOR in self._inputs else {}
        found = dict(zip(self._outputs, self._session.run(self._outputs, feed), strict=True)) if self._session else {}
        results = []
        for result in self._results:
            dtype = NUMPY[result.type.dtype]
            array = found[result.output] if result.output else np.frombuffer(result.constant, dtype)
            results.append(array.astype(dtype).reshape(result.type.shape))
        if not (self._signature.faults and results[-1].any()):  # the model's own fault tells more, and is raised later
            self._check_guards(found)
        return results

    def _narrowed(self, array: Array, name: str, dtype: str) -> Array:
        if dtype == "f16" and not np.isfinite(array).all():
            raise self._refusal(f"{name} has an infinity or a NaN")
        if dtype in ("i32", "i64") and not -LARGEST_INTEGER <= array.min() <= array.max() <= LARGEST_INTEGER:
            raise self._refusal(f"{name} has a value outside {-LARGEST_INTEGER}..{LARGEST_INTEGER}")
        return array.astype(held_as(dtype), copy=False)

    def _check_guards(self, found: Mapping[str, Array]) -> None:
        for output, guards in self._guards.items():
            for guard, number in zip(guards, found[output].tolist(), strict=True):
                if not guard.holds(number):
                    raise self._refusal(guard.message)

    def _refusal(self, problem: str) -> InputError:
        return InputError(f"{self._target} would get this call wrong, so use another device. {problem}.")

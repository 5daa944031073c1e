"""Give a module its weights. On a GPU, the modules that are given the same array read the same buffer.

A module's initializer asks the module `io_parameters` for each weight. Ours has that name, and stands in front of
IREE's own: it answers with a buffer that is on the device already, and passes on the requests for the others.
"""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from anychip.core.dtypes import Array, as_bytes
from anychip.core.program import KEPT_WEIGHTS
from anychip.runtime.iree import api
from anychip.runtime.iree.api import HalBuffer, VmContext, VmInstance, VmModule, VmRef, VmVariantList
from anychip.runtime.iree.opening import OpenDevice

_LOAD = "0rIrrrIiirrr_r"  # the calling convention of `io_parameters.load`
_KEY, _SPAN = struct.Struct("<II"), struct.Struct("<QQQ")  # rows of its two tables


@dataclass(eq=False)
class ResidentWeight:
    """A weight on a device. It stays there while some session holds this."""

    array: Array  # whose `id` it is known by
    buffer: HalBuffer


def parameter_index(weights: Mapping[str, Array]) -> api.ParameterIndex:
    index = api.new_index()
    for key, weight in weights.items():
        index.add_buffer(key, as_bytes(weight))
    return index


def started(
    instance: VmInstance, opened: OpenDevice, program: VmModule, weights: Mapping[str, Array], uploads: bool
) -> tuple[VmContext, list[ResidentWeight]]:
    """The program's context, and the weights that it shares. Without `uploads`, it reads the arrays in place."""
    provider = api.parameters_module(instance, parameter_index(weights).create_provider(scope="model"))
    hal, main = api.hal_module(instance, opened.hal), program.lookup_function("main")
    # A weight that only the initializer reads is freed after that. Format 1 lists none.
    kept = str(main.reflection.get(KEPT_WEIGHTS, "")).split() if main and uploads else []
    if not kept:
        return api.new_context(instance, [provider, hal, program]), []
    loader = _Loader(instance, provider, opened, {key: weights[key] for key in kept})
    interface = api.python_module("io_parameters", lambda _: loader)
    interface.export("load", _LOAD, _Loader.load)
    try:
        context = api.new_context(instance, [interface.create(), hal, program])
        opened.weights.update({id(each.array): each for each in loader.residents})  # whose uploads have now ended
        return context, loader.residents
    except RuntimeError:
        if loader.failure is None:
            raise
        raise loader.failure from None
    finally:
        vars(loader).clear()  # IREE keeps it for as long as the context, out of the garbage collector's sight


class _Loader:
    def __init__(self, instance: VmInstance, provider: VmModule, opened: OpenDevice, kept: Mapping[str, Array]):
        self._context, self._load = api.new_context(instance, [provider]), provider.lookup_function("load")
        self._there, self._kept = opened.weights, kept
        self.residents: list[ResidentWeight] = []
        self.failure: BaseException | None = None

    def load(self, *arguments: VmRef | int) -> VmRef:
        try:
            return self._buffers(*arguments).ref  # type: ignore[arg-type]
        except BaseException as error:  # of which IREE would keep only a text
            self.failure = error
            raise

    def _buffers(self, device: VmRef, queue: int, wait: VmRef, signal: VmRef, *others: VmRef) -> VmVariantList:
        *settings, table, names, spans = others
        text, rows = api.bytes_of(names), list(_KEY.iter_unpack(api.bytes_of(table)))
        extents = list(_SPAN.iter_unpack(api.bytes_of(spans)))
        arrays = [self._kept.get(text[start : start + length].decode()) for start, length in rows]
        arrays = [
            x if x is not None and each == (0, 0, x.nbytes) else None for x, each in zip(arrays, extents, strict=True)
        ]
        found = [None if array is None else self._there.get(id(array)) for array in arrays]
        missing = [position for position, resident in enumerate(found) if resident is None]
        loaded: Iterator[HalBuffer] = iter(())
        if missing:
            table = api.buffer_of(b"".join(_KEY.pack(*rows[position]) for position in missing))
            spans = api.buffer_of(b"".join(_SPAN.pack(*extents[position]) for position in missing))
            loaded = iter(self._uploaded(device, queue, wait, signal, *settings, table, names, spans))
        else:
            api.pass_on(wait, signal)
        buffers = api.new_list(len(arrays))
        for array, resident in zip(arrays, found, strict=True):
            buffers.push_ref(buffer := resident.buffer if resident else next(loaded))
            if array is not None:
                self.residents.append(resident or ResidentWeight(array, buffer))
        return buffers

    def _uploaded(self, *arguments: VmRef | int) -> list[HalBuffer]:
        assert self._load is not None
        given, returned = api.list_of(arguments), api.new_list(1)
        self._context.invoke(self._load, given, returned)
        buffers = returned.get_as_list(0)
        return [api.buffer_at(buffers, position) for position in range(len(buffers))]

"""A module that uses no device, such as the one that computes a standalone plan's numbers."""

from collections.abc import Sequence

import numpy as np

from anychip.core.dtypes import Array
from anychip.runtime.iree import api


class HostCode:
    """The module, started. It is not safe to share between threads."""

    def __init__(self, code: bytes):
        self._program = api.bytecode_module(api.instance(), code)
        self._context = api.new_context(api.instance(), [self._program])

    def numbers(self, name: str, arguments: Sequence[int] = ()) -> list[int]:
        returned = self._call(name, arguments)
        return list(map(returned.get_variant, range(len(returned))))

    def constant(self, name: str) -> Array:
        return np.frombuffer(api.bytes_of(self._call(name, ()).get_as_ref(0)), np.uint8)

    def _call(self, name: str, arguments: Sequence[int]) -> api.VmVariantList:
        if (function := self._program.lookup_function(name)) is None:
            raise ValueError(f"the host's code lacks {name}, which its launch plan names")
        self._context.invoke(function, api.list_of(arguments), returned := api.new_list(1))
        return returned

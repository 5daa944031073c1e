"""Users' kernels: as they were given, and as a file keeps them, which is compiled and without their Python."""

import base64
from dataclasses import dataclass, field
from typing import Any

from anychip.core import sizes
from anychip.core.shapes import Dim, parse_dim
from anychip.kernels.launch import CodeObject, Launch, Ptx, Sizes
from anychip.kernels.triton.custom import Formula, Operator


@dataclass(frozen=True)
class CompiledKernel:
    """A launch as plain values. It is part of the file's schema, so a field may be added, with a default."""

    kernel: str
    config: str
    name: str
    inputs: tuple[str, ...]
    sizes: dict[str, str]  # passed at run time, in this order. Each is a product of the program's sizes.
    grid: tuple[str, ...]  # arithmetic on those
    scratch: str | None
    is_ptx: bool
    text: str
    binary: str  # in base 64
    threads: int
    shared_memory: int
    waits: bool

    @staticmethod
    def of(launch: Launch, dims: dict[str, Dim]) -> "CompiledKernel":
        code, symbols = launch.code, {name: Formula(name) for name in launch.sizes}
        assert isinstance(code, Ptx | CodeObject)
        return CompiledKernel(
            kernel=launch.kernel,
            config=launch.config,
            name=launch.name,
            inputs=launch.inputs,
            sizes={name: str(dims[name]) for name in launch.sizes},
            grid=tuple(map(str, launch.grid(symbols))),
            scratch=str(launch.scratch(symbols)) if launch.scratch else None,
            is_ptx=isinstance(code, Ptx),
            text=code.text,
            binary=base64.b64encode(code.cubin if isinstance(code, Ptx) else code.data).decode(),
            threads=code.threads,
            shared_memory=code.shared_memory,
            waits=isinstance(code, Ptx) and code.waits,
        )

    @property
    def dims(self) -> dict[str, Dim]:
        return {name: parse_dim(text) for name, text in self.sizes.items()}

    def launch(self) -> Launch:
        def grid(known: Sizes) -> Any:
            return tuple(sizes.evaluate(count, known) for count in self.grid)

        def scratch(known: Sizes) -> Any:
            return sizes.evaluate(self.scratch or 0, known)

        parts = self.text, self.threads, self.shared_memory, base64.b64decode(self.binary)
        code = Ptx(*parts, self.waits) if self.is_ptx else CodeObject(*parts)
        passed = tuple(self.sizes)
        return Launch(
            self.kernel, self.config, self.name, code, self.inputs, passed, grid, scratch if self.scratch else None
        )


@dataclass(frozen=True)
class UserKernels:
    given: dict[str, Operator] = field(default_factory=dict)  # by the op's name
    # By the target and the use of an op. Lowering adds what it compiles, and uses these for an op that was not given.
    compiled: dict[str, CompiledKernel] = field(default_factory=dict)

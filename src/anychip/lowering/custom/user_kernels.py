"""Users' kernels: as they were given, and as a file keeps them, which is generated and without their Python."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, field

from anychip import kernels
from anychip.core import sizes
from anychip.core.shapes import parse_dim
from anychip.core.target import Target
from anychip.errors import RefusalError
from anychip.kernels.formulas import Formula
from anychip.kernels.launch import Declined, KernelCode, Launch, Sizes
from anychip.kernels.registry import Kernel
from anychip.kernels.sites import Call


class CompiledKernel(Struct, frozen=True):
    """A launch as plain values. It is part of the file's schema."""

    kernel: str = field(name="kernel")
    config: str = field(name="config")
    name: str = field(name="name")
    code: KernelCode = field(name="code")
    inputs: tuple[str, ...] = field(name="inputs")
    results: int = field(name="results")
    dims: dict[str, str] = field(name="dims")  # each is a product of the program's sizes
    passed: tuple[str, ...] = field(name="passed")  # those that the code takes at run time, in this order
    grid: tuple[str, ...] = field(name="grid")  # arithmetic on `dims`, which are called `n0`, `n1` and so on
    scratch: str | None = field(name="scratch")

    @staticmethod
    def of(launch: Launch) -> "CompiledKernel":
        """Write a launch down. Raises whatever the launch's formulas do, if they are more than arithmetic."""
        dims = launch.dims.items()
        symbols = {name: dim if isinstance(dim, int) else Formula(f"n{n}") for n, (name, dim) in enumerate(dims)}
        counts = launch.grid(symbols)
        if len(counts) != 3 or not all(isinstance(count, int | Formula) for count in counts):
            raise TypeError("its counts are not integers, or are too many or too few")
        return CompiledKernel(
            kernel=launch.kernel,
            config=launch.config,
            name=launch.name,
            code=launch.code,
            inputs=launch.inputs,
            results=launch.results,
            dims={name: str(dim) for name, dim in dims},
            passed=launch.sizes,
            grid=tuple(map(str, counts)),
            scratch=str(launch.scratch(symbols)) if launch.scratch else None,
        )

    def launch(self) -> Launch:
        def evaluate(formula: str, known: Sizes) -> Any:
            return sizes.evaluate(formula, {f"n{n}": known[name] for n, name in enumerate(self.dims)})

        def grid(known: Sizes) -> Any:
            return tuple(evaluate(count, known) for count in self.grid)

        def scratch(known: Sizes) -> Any:
            return evaluate(self.scratch or "0", known)

        return Launch(
            kernel=self.kernel,
            config=self.config,
            name=self.name,
            code=self.code,
            inputs=self.inputs,
            sizes=self.passed,
            grid=grid,
            scratch=scratch if self.scratch else None,
            results=self.results,
            dims={name: parse_dim(text) for name, text in self.dims.items()},
        )


@dataclass(frozen=True)
class UserKernels:
    """The users' kernels that a build may use."""

    given: dict[str, tuple[Kernel, ...]] = dataclasses.field(default_factory=dict)  # by the op's name
    # By the target and the use of an op. Lowering adds what it compiles, and uses these for an op that was not given.
    compiled: dict[str, CompiledKernel] = dataclasses.field(default_factory=dict)

    def offer(self, site: Call, target: Target) -> Launch | Declined:
        """A mistake in a kernel raises `RefusalError`, so that it is not hidden behind the fallback."""
        tensors = [[x.dtype, *map(str, x.shape)] for x in (*site.inputs.values(), *site.results)]
        key = json.dumps([target.name, site.name, [*site.inputs], tensors, site.attributes], sort_keys=True)
        if site.name not in self.given and not target.plain:
            return kept.launch() if (kept := self.compiled.get(key)) else Declined("its kernel was not given")
        try:
            answer = kernels.offer(site, target, given=self.given.get(site.name, ()))
        except RefusalError:
            raise
        except Exception as error:
            raise RefusalError(f"The kernel for {site.name} on {target.name} failed: {error!r}") from error
        if isinstance(answer, Declined):
            return answer
        if mistake := _mistake(answer, site):
            raise RefusalError(f"The kernel for {site.name} on {target.name} {mistake}.")
        try:
            self.compiled[key] = CompiledKernel.of(answer)
        except Exception as error:
            raise RefusalError(
                f"The grid for {site.name} failed: {error!r}\nIt is a function of the sizes that gives counts made with"
                " +, -, * and //."
            ) from error
        return self.compiled[key].launch()  # so that a rebuild gives the same code


def _mistake(answer: object, site: Call) -> str | None:
    if not isinstance(answer, Launch) or not isinstance(answer.code, KernelCode):
        return f"returns a {type(answer).__name__}, and not a launch or Declined"
    if unknown := [name for name in answer.inputs if name not in site.inputs]:
        return f"reads {unknown[0]!r}, which is not one of the op's tensors ({', '.join(site.inputs)})"
    if answer.results != len(site.results):
        return f"writes {answer.results} of the op's {len(site.results)} results"
    return "asks for a layout, which only weights have" if answer.layouts else None

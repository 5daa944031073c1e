"""The `Operator` class."""

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from anychip.core.shapes import Dim
from anychip.errors import CompileError
from anychip.kernels import sites
from anychip.kernels.launch import Declined
from anychip.ops.base.pytorch import torch
from anychip.ops.base.request import Operand, Request
from anychip.ops.base.schema import Schema, SchemaError

if TYPE_CHECKING:
    from anychip.lowering.ir.graph import Op, Value


@dataclass(frozen=True, eq=False)
class Operator:
    """An op: its name, its one definition in PyTorch, and its kernels.

    Traced, the definition is the fallback, which runs wherever no kernel does. Called, it is the simulation and the
    reference for the kernels, and autograd gives its gradient.

    `op` is a new name such as "mine::swish", or an op of `torch.library`. The ops in `anychip.ops` are named as a
    program has them, as in "anychip.linear", and are subclasses where their kernels need more than dense operands.
    """

    op: Any
    fallback: Callable[..., Any]  # the definition
    kernel: Any = None  # with `configure`, short for `kernels=[triton_kernel(kernel, configure)]`
    configure: Callable[..., Any] | None = None
    kernels: Sequence[Any] = ()

    version: ClassVar[int] = 1  # a release refuses a stored program that has a later one
    later_operands: ClassVar[int] = 0  # its last so many are optional, and programs of version 1 lack them
    types: ClassVar[str]  # of the tensors, as `schema` describes
    label: ClassVar[str | None] = None  # what `inspect` calls it. Without one, it is not offered to kernels.
    widens: ClassVar[bool] = False  # it computes in at least f32, and rounds its result once
    strided: ClassVar[bool] = False  # its kernels read operands through views, without a copy
    channels_last: ClassVar[bool] = False  # its kernels read and write images that way
    fused_into_reader: ClassVar[bool] = False  # the kernel of the op that reads its result does its work
    fallback_needs: ClassVar[tuple[str, ...]] = ()  # what the runtime must do where no kernel took it

    def __post_init__(self) -> None:
        if isinstance(self.op, str) and "::" in self.op:
            _ = self.torch_op  # defined now, since doing so during an export would look like a change of state

    @property
    def name(self) -> str:
        return self.op if isinstance(self.op, str) else str(self.torch_op.name())

    @functools.cached_property
    def schema(self) -> Schema:
        return Schema(self.fallback, self.types)

    @functools.cached_property
    def torch_op(self) -> Any:
        """The op as `torch.export` records it. It is defined here, unless `op` was one."""
        op = self._define() if isinstance(self.op, str) else self.op
        op = getattr(op, "_opoverload", None) or getattr(op, "default", op)
        if not hasattr(op, "_schema"):
            raise CompileError(f"{op!r} is not a torch.library op. Name it as torch.ops.namespace.name.")
        return op

    def _define(self) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:  # PyTorch refuses a result that shares an operand's memory
            return _each(lambda x: x.clone(memory_format=torch.contiguous_format), self._eager(*args, **kwargs))

        library, own = importlib.import_module("torch.library"), "::" not in self.op
        try:
            schema = self.schema.torch_schema() if own else library.infer_schema(self.fallback, mutates_args=())
            op = library.custom_op(self.op.replace(".", "::"), run, mutates_args=(), schema=schema)
        except (ValueError, RuntimeError, NotImplementedError) as error:
            raise CompileError(f"Cannot define the op {self.op}: {str(error).partition('. ')[0]}.") from error
        op.register_fake(self.empty_results if own else run)
        return op

    def empty_results(self, *operands: Any) -> Any:
        """Uninitialised results of the right types, for an export."""
        return self.schema.empty_results(*operands)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Its results for these tensors. In a model that is being exported, a user's op stays one op."""
        if "::" in self.name and torch.compiler.is_exporting():
            return self.torch_op(*args, **kwargs)
        return self._eager(*args, **kwargs)

    @property
    def _eager(self) -> Callable[..., Any]:
        """A user's definition gets every argument, whatever its name."""
        return self.fallback if "::" in str(self.op) or not isinstance(self.op, str) else self.compute

    def compute(self, *operands: Any, result_dtype: Any = None, **attributes: Any) -> Any:
        """Run or trace the definition. If it `widens`, the result is in `result_dtype`, or else the first operand's."""
        if not self.widens:
            return self.fallback(*operands, **attributes)
        dtype = result_dtype or operands[0].dtype
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        widened = (x.to(wide) if getattr(x, "dtype", torch.bool) != torch.bool else x for x in operands)
        return _each(lambda x: x.to(dtype), self.fallback(*widened, **attributes))

    def simulate(self, *operands: Any, **attributes: Any) -> Any:
        """The results for PyTorch's tensors, which are in f32 or wider. This runs for every op of a whole model."""
        return self.fallback(*operands, **attributes)

    # The rest is about one use of the op in a program. A method that takes operands also takes the attributes.

    def attributes(self, op: "Op") -> dict[str, Any]:
        """The op's attributes, which the definition takes by keyword."""
        return self.schema.read(op.attributes) if self.name.startswith("anychip.") else {}

    def verify(self, op: "Op") -> None:
        """Check an op. Raises `SchemaError` unless `op` fits the schema."""
        self.attributes(op)
        operands = [x.type if getattr(x, "is_tensor", False) else x for x in op.args]
        operands += [None] * (self.later_operands if (op.attribute("version") or 1) == 1 else 0)
        if not all(result.is_tensor for result in op.results):
            raise SchemaError("a result is not a tensor")
        self.schema.check(operands, [result.type for result in op.results])

    def expand(self, op: "Op", *operands: Any, **attributes: Any) -> Any:
        """The replacement for an op that no kernel took. `None` leaves it as it is."""
        return self.compute(*operands, result_dtype=op.result.dtype, **attributes)

    def requests(self, op: "Op", *operands: Any, **attributes: Any) -> Iterator[Request | Declined]:
        """The ways in which kernels could do the op, the best first. By default, one call on dense tensors."""
        given = {each.name: operand for each, operand in zip(self.schema.operands, operands, strict=True)}
        tensors = {name: x for name, x in given.items() if name in self.schema.tensors and x is not None}
        constants = {name: x for name, x in given.items() if name not in tensors}
        yield self.call_request(op, self.name, tensors, constants | attributes)

    @staticmethod
    def call_request(
        op: "Op", name: str, tensors: Mapping[str, Operand], constants: Mapping[str, Any], optional: Sequence[str] = ()
    ) -> Request:
        inputs, results = {key: x.value.type for key, x in tensors.items()}, tuple(x.type for x in op.results)
        return Request(sites.Call(name, inputs, results, dict(constants), tuple(optional)), tensors, {})

    def split(self, op: "Op", offer: Callable[..., Operand], *operands: Any, **attributes: Any) -> Operand | None:
        """If every request was declined, the result by way of a simpler use of the op, or `None`.

        `offer(*operands, result=type, **changed_attributes)` makes that use, and offers it to the kernels.
        """
        return None

    def layout(self, op: "Op") -> tuple[int, ...]:
        """The order in which its kernels write the axes of the first result."""
        return (0, 2, 3, 1) if self.channels_last else tuple(range(op.result.rank))

    def absorbs(self, op: "Op") -> list["Value"]:
        """The operands that its kernels may compute themselves."""
        return []

    def cost(self, op: "Op") -> Dim:
        """Roughly, the operations for one element of a result."""
        return 10


def _each(function: Callable[[Any], Any], results: Any) -> Any:
    if isinstance(results, list):
        return list(map(function, results))
    return tuple(map(function, results)) if isinstance(results, tuple) else function(results)

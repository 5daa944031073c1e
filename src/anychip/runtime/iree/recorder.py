"""The part of a `Recorder` that is the same for every module that IREE built: its functions and its memory."""

from collections.abc import Mapping, Sequence

from anychip.artifact.launch_plan import LaunchPlan, Part
from anychip.runtime.iree.api import HalBufferView, VmVariantList, new_view
from anychip.runtime.iree.executable import IreeExecutable
from anychip.runtime.replay.recorder import Recorder


class IreeRecorder(Recorder):
    """The base of the recorders of IREE's modules."""

    def __init__(self, executable: IreeExecutable, plan: LaunchPlan):
        self._plan, self._session, self._memory = plan, executable.session, executable.memory
        self._workspace, entry = executable.workspace, executable.entry
        self._dtypes = [spec.dtype for spec in entry.signature.inputs]
        self._dtypes += [entry.program.weights[name].dtype for name in entry.signature.state]

    def numbers(self, part: LaunchPlan | Part, arguments: Sequence[int]) -> list[int]:
        return list(map(self._query(part.numbers_function, arguments).get_variant, range(part.numbers)))

    def globals(self) -> list[int]:
        if not (count := self._plan.globals):
            return []
        views = self._query(self._plan.globals_function, ())
        return [self.address(views.get_as_object(n, new_view)) for n in range(count)]

    def workspace_size(self, key: object, shapes: Sequence[Sequence[int]], buffers: Mapping[int, HalBufferView]) -> int:
        assert self._workspace is not None
        if (need := self._workspace.needs.get(key)) is not None:
            return need
        operands = enumerate(zip(shapes, self._dtypes, strict=True))
        return self._workspace.ask([buffers.get(n) or self.allocate([*shape], dtype) for n, (shape, dtype) in operands])

    def workspace(self, size: int, shrinks: bool) -> int:
        assert self._workspace is not None
        if not self._workspace.suits(size, shrinks):
            self.synchronize()  # a graph may be using the old memory
            self._workspace.resize(size)
        return self._workspace.address or self._workspace.find_address()

    def allocate(self, shape: list[int], dtype: str) -> HalBufferView:
        return self._memory.lasting(shape, dtype, zeros=False)

    def address(self, buffer: HalBufferView) -> int:
        return self._memory.address(buffer)

    def _query(self, name: str, sizes: Sequence[int]) -> VmVariantList:
        if (function := self._session.program.lookup_function(name)) is None:
            raise ValueError(f"the module lacks {name}, which its launch plan names")
        return self._session.query(function, sizes)

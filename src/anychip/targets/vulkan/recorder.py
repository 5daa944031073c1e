"""Load a module from its standalone launch plan, and record its calls. IREE only computes the plan's numbers."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anychip.artifact.launch_plan import (
    Allocation,
    Command,
    Constant,
    Initializer,
    Launch,
    LaunchPlan,
    Part,
    Place,
    Weight,
)
from anychip.core.dtypes import Array
from anychip.core.program import TRIP_COUNT_FUNCTION
from anychip.runtime.iree.host_code import HostCode
from anychip.runtime.replay.planned import PlannedExecutable
from anychip.runtime.replay.recorder import Recorder
from anychip.runtime.replay.resolve import resolved
from anychip.runtime.replay.runner import Block
from anychip.targets.vulkan.graphs import Graph
from anychip.targets.vulkan.loop_limit import check_steps, limits_loops
from anychip.targets.vulkan.memory import VulkanBuffer, VulkanMemory
from anychip.targets.vulkan.pipelines import Pipeline
from anychip.targets.vulkan.queue import Queue


class VulkanExecutable(PlannedExecutable):
    """A module on a device that anychip drives itself."""

    def __init__(self, memory: VulkanMemory, code: Array, weights: Mapping[str, Array]):
        super().__init__(memory)
        self._parts = memory, code, weights

    def recorder(self, plan: LaunchPlan) -> Recorder:
        return _Recorder(plan, *self._parts)


class _Event:
    def __init__(self, queue: Queue):
        self._queue, self._tick = queue, 0

    def record(self, stream: int) -> None:
        with self._queue.lock:
            self._tick = self._queue.submit()

    def wait(self) -> None:
        self._queue.wait(self._tick)


class _Recorder(Recorder):
    stream = 0  # there is one queue

    def __init__(self, plan: LaunchPlan, memory: VulkanMemory, code: Array, weights: Mapping[str, Array]):
        if plan.standalone is None:
            raise ValueError("its launch plan does not say how the module starts")
        self._plan, self._memory, self._code = plan, memory, code
        self._host, self._workspace_number = HostCode(plan.standalone.host_code), plan.standalone.workspace_size
        self._pipelines: dict[str, Pipeline] = {}
        self._workspace: Block | None = None
        self.max_buffer_bytes, self.limits_loops = memory.device.max_buffer_bytes(), limits_loops(memory.device)
        self._initialize(plan.standalone.initializer, weights)

    def _initialize(self, initializer: Initializer, weights: Mapping[str, Array]) -> None:
        memory, numbers = self._memory, self._numbers(initializer.numbers_function, ())

        def made(source: Weight | Constant | Allocation) -> VulkanBuffer:
            if isinstance(source, Weight):
                return memory.weight(weights[source.key])
            if isinstance(source, Constant):
                return memory.upload(self._host.constant(source.function), "u8")
            memory.device.check_size(numbers[source.size], "The constants")
            return memory.allocate([numbers[source.size]], "u8")

        def locate(place: Place) -> Place:
            return Place(place.buffer, (sum(numbers[n] for n in place.offsets),))

        buffers = list(map(made, initializer.buffers))
        commands = [found for command in initializer.commands if (found := resolved(command, numbers, locate))]
        self.record(commands, [buffer.address for buffer in buffers], timed=False).launch(self.stream)
        self.synchronize()
        places = list(map(locate, initializer.globals))
        self._kept = [buffers[place.buffer] for place in places]
        self._globals = [buffers[place.buffer].address + place.offsets[0] for place in places]

    def _numbers(self, function: str, sizes: Sequence[int]) -> list[int]:
        self._host.numbers(TRIP_COUNT_FUNCTION)  # which starts the count again
        numbers = self._host.numbers(function, sizes)
        check_steps(self._memory.device, *self._host.numbers(TRIP_COUNT_FUNCTION))
        return numbers

    def numbers(self, part: LaunchPlan | Part, arguments: Sequence[int]) -> list[int]:
        numbers, check_size = self._numbers(part.numbers_function, arguments), self._memory.device.check_size
        if part is self._plan:
            check_size(numbers[self._workspace_number], "The intermediate values")
        check_size(max((numbers[n] for n in part.allocations), default=0), "A result")
        return numbers

    def globals(self) -> list[int]:
        return self._globals

    def workspace_size(self, key: object, shapes: Sequence[Sequence[int]], buffers: Mapping[int, Any]) -> int:
        return self.numbers(self._plan, [shapes[n][axis] for n, axis in self._plan.sizes])[self._workspace_number]

    def workspace(self, size: int, shrinks: bool) -> int:
        self._workspace = self._workspace or Block(weakref.proxy(self), shrinks)
        return self._workspace.address(size)

    def allocate(self, shape: list[int], dtype: str) -> VulkanBuffer:
        return self._memory.allocate(shape, dtype)

    def address(self, buffer: VulkanBuffer) -> int:
        return buffer.address

    def record(self, commands: Sequence[Command], addresses: list[int], timed: bool) -> Graph:
        queue = self._memory.queue
        for launch in commands:
            if isinstance(launch, Launch) and launch.kernel not in self._pipelines:
                with queue.lock:
                    pipeline = Pipeline(queue, self._code, self._plan.kernels[launch.kernel], launch)
                self._pipelines[launch.kernel] = pipeline
        return Graph(self._memory, self._pipelines, commands, addresses, timed)

    def upload(self, target: int, array: Array, stream: int) -> None:
        self._memory.write(target, array)

    def download(self, array: Array, source: int, stream: int) -> None:
        self._memory.read(array, source)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        self._memory.copy(target, source, size)

    def pinned(self, size: int) -> Array:
        return np.empty(size, np.uint8)  # every copy is staged

    def event(self) -> _Event:
        return _Event(self._memory.queue)

    def synchronize(self, stream: int | None = None) -> None:
        self._memory.queue.synchronize()

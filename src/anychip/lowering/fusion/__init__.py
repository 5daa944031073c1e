"""Fusion: everything between the heavy ops becomes a few generated kernels.

The ops are read as a graph of nodes, the planner chooses which nodes get memory and in what layout, and each group of
them is written as a `LoopNest` for the target's kernel family. An op that has no rule here stays for IREE.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from anychip.artifact.manifest import KernelCost
from anychip.core.shapes import Product
from anychip.core.target import KernelFamily
from anychip.kernels.launch import Launch
from anychip.kernels.loops.generators import Generator
from anychip.kernels.loops.nest import size_arguments
from anychip.lowering import costs
from anychip.lowering.fusion.inlining import Inliner
from anychip.lowering.fusion.planner import Kernel, Planner
from anychip.lowering.fusion.reading import Reader
from anychip.lowering.fusion.sizes import Sizes
from anychip.lowering.ir import rewriter, tensors
from anychip.lowering.ir.graph import Block, Module, Op, Value
from anychip.lowering.ir.rewriter import Builder, Pass
from anychip.lowering.iree import executables, native
from anychip.lowering.placeholders import PLACEHOLDER, Heavy, Placeholders


@dataclass
class Fusion:
    """The passes for one target, and the kernels that they made."""

    generator: Generator
    family: KernelFamily
    translation: str
    launches: dict[str, Launch] = field(default_factory=dict)
    costs: list[KernelCost] = field(default_factory=list)
    placeholders: Placeholders = field(default_factory=Placeholders)

    def passes(self) -> list[Pass | Callable[[Module], None]]:
        host = self.generator.host
        inlining = Inliner(host, self.family, self.placeholders).passes() if host else []
        return [self.fuse_loops, *inlining, Pass("launch_kernels", frozenset({PLACEHOLDER}), self._launch, once=True)]

    def fuse_loops(self, module: Module) -> None:
        with rewriter.editing(module):
            blocks = [(module.main, Sizes(module))]
            for block, sizes in blocks:
                blocks += self._fuse(block, sizes)
        rewriter.remove_dead_ops(module)

    def _fuse(self, block: Block, sizes: Sizes) -> list[tuple[Block, Sizes]]:
        """Returns the blocks inside it."""
        reader = Reader(block, sizes)
        planner = Planner(reader.algebra, sizes, self.generator, (demand.node for demand in reader.demands))
        for demand in reader.demands:
            old = demand.user.operands[demand.position]
            b = sizes.builder(demand.before, old.op)
            buffer, kernels = planner.memory_of(demand.node)
            for kernel in kernels:
                self._postpone(b, kernel)
            rewriter.set_operand(demand.user, demand.position, tensors.view(b, buffer.value, *old.shape))
        for user, position, size in reader.size_reads():
            rewriter.set_operand(user, position, sizes.builder(user).operand(size))
        return reader.inner

    def _postpone(self, b: Builder, kernel: Kernel) -> None:
        inputs = {f"in{n}": buffer.value for n, buffer in enumerate(kernel.inputs)}
        dims = (Product(1, (name,)) for name in size_arguments(kernel.nest))
        values = self.placeholders.make(b, kernel.nest, inputs, [buffer.kind for buffer in kernel.results], dims)
        for buffer, value in zip(kernel.results, values, strict=True):
            buffer.value = value

    def _launch(self, op: Op, b: Builder) -> list[Value]:
        waiting, written = self.placeholders.read(op), [result.type for result in op.results]
        b.learn_sizes(waiting.sizes)
        if isinstance(work := waiting.work, Heavy):
            kernels, host = work.kernels, self.generator.host
            if host and work.inlined:
                kernels = [(site, host.inline(site, launch, work.inlined, self.family)) for site, launch in kernels]
            return work.launch(b, kernels, waiting.buffers, written)
        launch = self.generator.generate(work, self.family)
        self.launches[launch.name] = launch
        self.costs.append(costs.of_nest(launch.name, work, [x.type for x in waiting.buffers.values()], written))
        b.declare(launch.name, executables.declare(launch, True, self.translation))
        return native.launch(b, [(None, launch)], waiting.buffers, {}, written)[0]

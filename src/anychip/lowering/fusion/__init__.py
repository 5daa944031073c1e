"""Fusion: everything between the heavy ops becomes a few generated kernels.

The ops are read as a graph of nodes, the planner chooses which nodes get memory and in what layout, and each group of
them is written as a `LoopNest` for the target's kernel family. An op that has no rule here stays for IREE.
"""

from dataclasses import dataclass, field

from anychip.artifact.manifest import KernelCost
from anychip.core.target import KernelFamily
from anychip.kernels.launch import Launch
from anychip.kernels.loops.generators import Generator
from anychip.lowering import costs
from anychip.lowering.fusion.planner import Kernel, Planner
from anychip.lowering.fusion.reading import Reader
from anychip.lowering.fusion.sizes import Sizes
from anychip.lowering.ir import rewriter, tensors
from anychip.lowering.ir.graph import Block, Module
from anychip.lowering.ir.rewriter import Builder
from anychip.lowering.iree import executables, native


@dataclass
class Fusion:
    """The pass for one target, and the kernels that it made."""

    generator: Generator
    family: KernelFamily
    translation: str
    launches: dict[str, Launch] = field(default_factory=dict)
    costs: list[KernelCost] = field(default_factory=list)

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
                self._launch(b, kernel)
            rewriter.set_operand(demand.user, demand.position, tensors.view(b, buffer.value, *old.shape))
        for user, position, size in reader.size_reads():
            rewriter.set_operand(user, position, sizes.builder(user).operand(size))
        return reader.inner

    def _launch(self, b: Builder, kernel: Kernel) -> None:
        launch = self.generator.generate(kernel.nest, self.family)
        self.launches[launch.name] = launch
        read, written = ([buffer.kind for buffer in buffers] for buffers in (kernel.inputs, kernel.results))
        self.costs.append(costs.of_nest(launch.name, kernel.nest, read, written))
        b.declare(launch.name, executables.declare(launch, True, self.translation))
        inputs = {f"in{n}": buffer.value for n, buffer in enumerate(kernel.inputs)}
        values, _ = native.launch(b, [(None, launch)], inputs, {}, written)
        for buffer, value in zip(kernel.results, values, strict=True):
            buffer.value = value

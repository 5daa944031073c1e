"""The most multiply-adds that this machine does in a second: a kernel with nothing else in it."""

from functools import cache, partial

import iree.runtime as rt
import numpy as np
from iree.compiler import compile_str

from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import fma
from anychip.lowering.iree.executables import declare, entry_point
from anychip.targets import devices, parse_targets
from benchmarks import harness

_CHAINS, _STEPS, _TASKS = 12, 1 << 18, 64


@cache
def peak(threads: int) -> float:
    """In f32 operations, two for each multiply-add."""
    cpu = devices.host()
    target = max((t for t in parse_targets("cpu") if t.requires <= cpu.features), key=lambda t: t.rank)
    f = Function(target.vectors, {})
    x, out = f.input("x", "f32"), f.result("f32")
    with f.task():
        sums = [x.load() + n for n in range(_CHAINS)]
        for _ in f.range(0, _STEPS, carry=sums):
            sums[:] = [fma(total, 0.5, 1.5) for total in sums]
        out.store(0, sum(sums))
    launch = f.launch("peak", "", lambda _: (_TASKS, 1))
    grid = "\n".join(f"%g{axis} = arith.constant {n} : index" for axis, n in enumerate(launch.grid({})))
    source = f"""{declare(launch)}
    func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {{
      {grid}
      %out = flow.dispatch {entry_point(launch)}[%g0, %g1, %g2](%x) : (tensor<64xf32>) -> tensor<64xf32>
      return %out : tensor<64xf32>
    }}"""
    context = rt.SystemContext(config=rt.Config(device=cpu.open(threads).opened.hal))
    context.add_vm_module(rt.VmModule.copy_buffer(context.instance, compile_str(source, extra_args=list(target.flags))))
    times = harness.turn(partial(context.modules.module.main, np.ones(64, np.float32)), 0.5)
    return 2 * f.lanes * _CHAINS * _STEPS * _TASKS / min(times)

"""Start a compiled Triton kernel on one of the tests' cases, with the arguments that IREE would give it."""

import ctypes
import os
from collections.abc import Callable

import torch
from cases import triton_builders as cases

from anychip.kernels.launch import Launch
from anychip.targets.cuda.targets import TARGETS

CHIPS = {target.triton.arch: target.triton for target in TARGETS}


def call(function, *arguments):
    status, *results = function(*arguments)
    if status.name != "CUDA_SUCCESS":
        raise RuntimeError(f"{function.__name__}: {status.name}")
    return results[0] if results else None


def bind(launch: Launch, case: cases.Case, margin: int) -> tuple[Callable, Callable]:
    """A function that starts the kernel, and one that fetches its result.

    Each buffer has `margin` bytes on either side, which also set its alignment. They read as NaN, as does the result.
    The sanitizer sees only what lies outside an allocation, so under it there are none.
    """
    from cuda.bindings import driver  # only a machine with a card needs it

    margin, buffers = 0 if "EXACT_BUFFERS" in os.environ else margin, case.laid_out(launch.layouts)
    given, results = case.operands(launch)
    lengths = [buffers[name].nbytes for name in (*given, *("out", "sums")[:results])]
    lengths += [launch.scratch(case.sizes)] if launch.scratch else []
    blocks = [torch.full((length + 2 * margin,), 255, dtype=torch.uint8, device="cuda") for length in lengths]
    insides = [block[margin : len(block) - margin] for block in blocks]
    for name, inside in zip(given, insides, strict=False):
        inside.copy_(buffers[name].flatten().view(torch.uint8))

    module = call(driver.cuModuleLoadData, launch.code.image + b"\0")
    function = call(driver.cuModuleGetFunction, module, launch.name.encode())
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(driver.cuFuncSetAttribute, function, limit, launch.code.shared_memory)
    types = (ctypes.c_void_p,) * len(blocks) + (ctypes.c_uint32,) * len(launch.sizes)
    shape = (*launch.grid(case.sizes), launch.code.threads, 1, 1, launch.code.shared_memory)

    def start() -> None:
        values = (*(inside.data_ptr() for inside in insides), *(case.sizes[name] for name in launch.sizes))
        call(driver.cuLaunchKernel, function, *shape, torch.cuda.current_stream().cuda_stream, (values, types), 0)

    def result() -> torch.Tensor:
        if margin and not all((block[:margin] == 255).all() and (block[-margin:] == 255).all() for block in blocks):
            raise RuntimeError("the kernel wrote outside a buffer")
        more = launch.scratch or results > 1
        for second in (case.buffers[name] for name in ("codes", "sums", "parts") if name in case.buffers and more):
            if second.nbytes == len(insides[-1]):
                second.view(-1).copy_(insides[-1].view(second.dtype))
        if results > 1:
            case.buffers["sums"].view(-1).copy_(insides[len(given) + 1].view(case.buffers["sums"].dtype))
        if "states" in given:
            case.buffers["states"].view(-1).copy_(insides[len(given) - 1].view(case.buffers["states"].dtype))
        out = case.buffers["out"]
        return insides[[*given, "out"].index("out")].view(out.dtype).view(out.shape)

    return start, result

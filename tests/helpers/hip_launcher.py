"""Start a Triton kernel on an AMD GPU for one of the tests' cases, with the arguments that IREE would give it."""

import ctypes

import torch

from anychip.targets.rocm import hip

_DIRECTION_FROM_ADDRESSES = 4  # hipMemcpyDefault


def call(function, *arguments):
    library = hip._library()
    if status := getattr(library, function)(*arguments):
        library.hipGetErrorString.restype = ctypes.c_char_p
        raise RuntimeError(f"{function}: {library.hipGetErrorString(status).decode()}")


def copy(target, source, length):
    call(
        "hipMemcpy",
        ctypes.c_void_p(target),
        ctypes.c_void_p(source),
        ctypes.c_size_t(length),
        _DIRECTION_FROM_ADDRESSES,
    )


def allocate(length):
    """The address of exactly that many bytes, which read as NaN."""
    call("hipMalloc", ctypes.byref(address := ctypes.c_void_p()), ctypes.c_size_t(length))
    call("hipMemset", address, 255, ctypes.c_size_t(length))
    return address.value


def run(launch, case):
    """The result, on the thread's current card. A second result is written into the case's own buffer."""
    buffers = case.laid_out(launch.layouts)
    given, results = case.operands(launch)
    lengths = [buffers[name].nbytes for name in (*given, *("out", "sums")[:results])]
    lengths += [launch.scratch(case.sizes)] if launch.scratch else []
    addresses = [allocate(length) for length in lengths]
    for name, address in zip(given, addresses, strict=False):
        dense = buffers[name].contiguous()
        copy(address, dense.data_ptr(), dense.nbytes)

    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    call("hipModuleLoadData", ctypes.byref(module), launch.code.data)
    call("hipModuleGetFunction", ctypes.byref(function), module, launch.name.encode())
    values = [ctypes.c_uint64(value or 0) for value in (*addresses, *(case.sizes[name] for name in launch.sizes))]
    arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    grid = map(int, launch.grid(case.sizes))
    call("hipModuleLaunchKernel", function, *grid, launch.code.threads, 1, 1, 0, None, arguments, None)
    call("hipDeviceSynchronize")

    out = torch.empty_like(case.buffers["out"], memory_format=torch.contiguous_format)
    copy(out.data_ptr(), addresses[[*given, "out"].index("out")], out.nbytes)
    for second in (case.buffers[name] for name in ("codes", "sums", "parts") if name in case.buffers):
        if len(addresses) > len(given) + 1 and second.nbytes == lengths[-1]:
            copy(second.data_ptr(), addresses[-1], second.nbytes)
    if results > 1:
        copy(case.buffers["sums"].data_ptr(), addresses[len(given) + 1], case.buffers["sums"].nbytes)
    if "states" in given:
        copy(case.buffers["states"].data_ptr(), addresses[len(given) - 1], case.buffers["states"].nbytes)
    call("hipModuleUnload", module)
    for address in addresses:
        call("hipFree", ctypes.c_void_p(address))
    return out

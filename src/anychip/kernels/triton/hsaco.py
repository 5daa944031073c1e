"""Make Triton's code for AMD GPUs callable by IREE, by editing its LLVM IR and assembling that again.

IREE's HIP driver asks for no dynamic shared memory, and passes exactly the buffers and the sizes.
"""

import re
from collections.abc import Sequence
from typing import Any

from anychip.kernels.launch import CodeObject

_ENTRY = re.compile(r"define amdgpu_kernel void @(?P<name>\w+)\((?P<parameters>.*?%\w+)\) ")
_SHARED = re.compile(r"@global_smem = external (.*addrspace\(3\) global) \[0 x i8\]")
_WMMA = re.compile(
    r"^  (?P<result>%[\w.]+) = (?P<call>(?:tail )?call [^<]*(?P<type><.*?>) @llvm\.amdgcn\.wmma\..*)", re.M
)


def edit(source: str, order: Sequence[int], shared_memory: int) -> str:
    """Declare just the parameters at `order`, and the shared memory as a static array."""
    (entry,) = _ENTRY.finditer(source)
    declarations, body = re.split(r"(?<=\w), (?=ptr|i32)", entry["parameters"]), source[entry.end() :]
    for position, declaration in enumerate(declarations):
        if position not in order and re.search(rf"{declaration.split()[-1]}\b", body.partition("\n}")[0]):
            raise ValueError(f"the kernel reads `{declaration}`, which IREE will not pass")
    # Unnamed values must be numbered in order, so every one gets a name.
    head = f"define amdgpu_kernel void @{entry['name']}({', '.join(declarations[n] for n in order)}) "
    function, end, rest = (head + body).partition("\n}")
    function = re.sub(r"%(\d+)\b", r"%v\1", re.sub(r"^(\d+):", r"v\1:", function, flags=re.MULTILINE))
    if body.split("\n", 2)[1].startswith(" "):  # the first block has no label of its own
        function = function.replace("{\n", f"{{\nv{len(declarations)}:\n", 1)
    before, found = _SHARED.subn(rf"@global_smem = internal \1 [{shared_memory} x i8] poison", source[: entry.start()])
    if not found and "@global_smem" in function:
        raise ValueError("the kernel's shared memory is declared in a new way")
    return before + function + end + rest


def pin_products(source: str) -> str:
    """Keep each WMMA instruction in its block, by passing its result through empty assembly that cannot be moved.

    Triton 3.6's LLVM sinks one into the branch of a masked store. There some lanes are off, and it reads them all.
    """
    pin = r'  \g<result> = call \g<type> asm "", "=v,0"(\g<type> \g<result>.loose) convergent nounwind memory(none)'
    return _WMMA.sub(rf"  \g<result>.loose = \g<call>\n{pin}", source)


def spilled_registers(code: CodeObject) -> int:
    """How many of a thread's values do not fit in its vector registers."""
    (count,) = re.findall(r"\.vgpr_spill_count: +(\d+)", code.text)
    return int(count)


def assemble(source: str, name: str, options: Any, shared_memory: int) -> CodeObject:
    from triton._C.libtriton import llvm
    from triton.backends.amd.compiler import HIPBackend

    llvm.init_targets()  # Triton has not, if it found the kernel in its cache
    source = _ENTRY.sub(lambda entry: entry[0].replace(f"@{entry['name']}(", f"@{name}("), source)
    text = HIPBackend.make_amdgcn(source, {}, options)
    return CodeObject(
        text, options.num_warps * options.warp_size, shared_memory, HIPBackend.make_hsaco(text, {}, options)
    )

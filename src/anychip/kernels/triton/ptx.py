"""Edits that make Triton's PTX callable by IREE. The body refers to parameters by name, so they can be moved."""

import hashlib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from anychip.core.target import TritonChip
from anychip.support import processes

SCRATCH_ALIGNMENT = 128  # of a TMA descriptor; IREE's buffers promise only 64

_WAIT = "griddepcontrol.wait;\n"
_ENTRY = re.compile(r"\.entry\s+(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)")


def version(chip: TritonChip) -> int:
    """A driver refuses PTX newer than itself, and Triton's default is the newest."""
    return 87 if int(chip.arch) >= 90 else 80  # CUDA 12.8, for the TMA instructions that Triton 3.9 uses; or 12.0


def strip_comments(text: str) -> str:
    lines = (line.partition("//")[0].strip() for line in text.splitlines())
    return "".join(f"{line}\n" for line in lines if line)


def parameters(text: str) -> list[str]:
    """The entry's declarations, such as `.param .u32 norm_param_4`."""
    return [declaration.strip() for declaration in _entry(text)["parameters"].split(",")]


def keep_parameters(text: str, order: Sequence[int]) -> str:
    """Declare just the parameters at these positions, in this order."""
    declarations = parameters(text)
    start, end = _entry(text).span("parameters")
    for position, declaration in enumerate(declarations):
        if position not in order and re.search(rf"\b{declaration.split()[-1]}\b", text[end:]):
            raise ValueError(f"the kernel reads `{declaration}`, which IREE will not pass")
    return text[:start] + "\n" + ",\n".join(declarations[position] for position in order) + "\n" + text[end:]


def align_pointer(text: str, position: int) -> str:
    """Round a pointer parameter up to `SCRATCH_ALIGNMENT` wherever it is read."""
    name = parameters(text)[position].split()[-1]
    rounded = rf"\g<0>\nadd.s64 \1, \1, {SCRATCH_ALIGNMENT - 1};\nand.b64 \1, \1, -{SCRATCH_ALIGNMENT};"
    edited, reads = re.subn(rf"ld\.param\S*\s+(%\w+),\s*\[{name}\];", rounded, text)
    if reads != len(re.findall(rf"\b{name}\b", text)) - 1:
        raise ValueError(f"the kernel reads `{name}` in a way that cannot be aligned")
    return edited


def redirect(text: str, position: int, other: int) -> str:
    """Read the parameter `other` wherever the one at `position` is read."""
    old, new = (parameters(text)[n].split()[-1] for n in (position, other))
    return text.replace(f"[{old}]", f"[{new}]")


def in_clusters(text: str, size: int) -> str:
    end = _entry(text).end()
    return f"{text[:end]}\n.explicitcluster\n.reqnctapercluster {size}, 1, 1{text[end:]}"


def overlapping(text: str, late: bool) -> str:
    """Wait for the previous kernel, and then let the next one be launched. Both are no-ops in an ordinary launch.

    If `late`, that is after the longest loop. Programs that come sooner crowd onto the processors that have room.
    A kernel may have its own wait, after it has read what the previous kernel does not write.
    """
    body = text.index("{\n", _entry(text).end()) + 2
    if _WAIT not in text:
        text = text[:body] + _WAIT + text[body:]
    waited = text.index(_WAIT) + len(_WAIT)
    if re.search(r"\b(st|atom|red)\.\S*global", text[body:waited]):
        raise ValueError("the kernel may write to memory before the previous one has ended")
    branches = re.finditer(r"bra(?:\.uni)?\s+(\$L__BB\w+);\n", text) if late else ()
    _, at = max([(0, waited), *((branch.end() - text.index(f"{branch[1]}:"), branch.end()) for branch in branches)])
    return f"{text[:at]}griddepcontrol.launch_dependents;\n{text[at:]}"


def drain_products(text: str) -> str:
    """End each block's wgmmas by waiting for all of them, if they read an operand from registers.

    Triton 3.6 leaves some running into a loop's next turn, which overwrites those registers (its issue 9433).
    """
    blocks = re.split(r"^(?=\$\w+:$)", text, flags=re.M)
    for number, block in enumerate(blocks):
        if re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", block):
            head, product, tail = block.rpartition("wgmma.mma_async")
            blocks[number] = head + product + re.sub(r"(wgmma\.wait_group\S*) \d+", r"\1 0", tail)
    return "".join(blocks)


def can_assemble() -> bool:
    """Whether we can make cubins. We cannot if Triton's assembler is too new for the drivers that our target names."""
    from triton import knobs

    return bool(knobs.nvidia.ptxas.version.startswith("12."))


def assemble(text: str) -> bytes:
    """Hopper's machine code, or nothing."""
    from triton import knobs
    from triton.runtime.cache import get_cache_manager

    if not can_assemble():
        return b""
    tool = knobs.nvidia.ptxas
    cache = get_cache_manager(hashlib.sha256((tool.version + text).encode()).hexdigest())
    if path := cache.get_file("kernel.cubin"):
        return Path(path).read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(text)
        command = [tool.path, "--gpu-name=sm_90a", "kernel.ptx", "-o", "kernel.cubin"]
        if (done := processes.run(command, folder=Path(folder))).returncode:
            raise ValueError(f"ptxas ended with status {done.returncode}: {done.stderr.decode(errors='replace')[:600]}")
        cubin = Path(folder, "kernel.cubin").read_bytes()
    cache.put(cubin, "kernel.cubin")
    return cubin


def rename(text: str, name: str) -> str:
    """Rename the entry, and the parameters that are named after it."""
    return re.sub(rf"\b{_entry(text)['name']}(?=\b|_param_)", name, text)


def _entry(text: str) -> re.Match[str]:
    (entry,) = _ENTRY.finditer(text)
    return entry

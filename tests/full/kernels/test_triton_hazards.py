"""A wgmma reads its registers while later instructions run. A write before the wait is wrong only on a busy card."""

import re
import subprocess
from importlib.metadata import version

import pytest
from cases.triton_builders import attention
from cases.triton_kernels import PACKINGS
from triton import knobs

from anychip import kernels
from anychip.kernels.sites import Linear, Size
from anychip.kernels.triton import compiler, ptx
from anychip.targets import TARGETS

HOPPER = TARGETS["cuda:sm_90"].triton
SITES = {
    **{name: Linear("bf16", {"rows": Size()}, 4096, 4096, packing=PACKINGS[name]) for name in ("int4", "int8", "fp8")},
    "int4, few rows": Linear("bf16", {"rows": Size(16)}, 28672, 8192, packing=PACKINGS["int4"]),
    "attention": attention("f16", 2, 2, 9, 9, 128, layout="joined").site,
    "masked attention": attention("f16", 2, 2, 200, 200, 64, mask="bool", form="full").site,
}


def instructions(text, folder):
    """With the labels among them."""
    (folder / "k.ptx").write_text(text)
    subprocess.run([knobs.nvidia.ptxas.path, "--gpu-name=sm_90a", "k.ptx", "-o", "k.cubin"], cwd=folder, check=True)
    listing = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", folder / "k.cubin"], text=True)
    return [label or line for label, line in re.findall(r"^(\.L_x_\d+):|/\*\w+\*/\s+(.*?) *;", listing, re.M)]


def written(line):
    found = re.match(r"(?:@\S+ )?(\S+) (?:P\w+, )?R(\d+)", line)
    if not found:
        return set()
    count = 4 if re.search(r"\.(128|4)\b", found[1]) else 2 if re.search(r"\.(64|WIDE|2)\b|CS2R", found[1]) else 1
    return set(range(int(found[2]), int(found[2]) + count))


def hazards(lines):
    """Along every path. A state has the registers of each group in flight, and last those of the open group."""
    found, seen, todo = set(), set(), [(0, (frozenset(),))]
    while todo:
        at, groups = state = todo.pop()
        if state in seen or at == len(lines):
            continue
        seen.add(state)
        if "GMMA" in (line := lines[at]):
            operand = re.search(r"GMMA\S* R\d+, R(\d+)", line)
            read = range(int(operand[1]), int(operand[1]) + 4) if operand else ()
            groups = (*groups[:-1], groups[-1].union(read), *[frozenset()] * ("gsb0" in line))[-32:]
        elif wait := re.search(r"DEPBAR.LE gsb0, (\w+)", line):
            groups = groups[-1 - int(wait[1], 16) :]
        elif any(group & written(line) for group in groups):
            found.add(line)
        if branch := re.search(r"BRA.*(\.L_x_\d+)", line):
            todo.append((lines.index(branch[1]), groups))
        if not re.match(r"EXIT|BRA `", line):
            todo.append((at + 1, groups))
    return found


@pytest.mark.parametrize("name", SITES)
def test_no_operand_is_overwritten_while_it_is_read(name, tmp_path):
    lines = instructions(kernels.offer(SITES[name], HOPPER).code.text, tmp_path)
    assert any(re.search(r"GMMA\S* R\d+, R", line) for line in lines)
    assert not hazards(lines)


def test_triton_3_6_needs_the_edit(monkeypatch, tmp_path):
    monkeypatch.setattr(ptx, "drain_products", lambda text: text)
    monkeypatch.setattr(compiler, "_compile", compiler._compile.__wrapped__)
    found = hazards(instructions(kernels.offer(SITES["int4"], HOPPER).code.text, tmp_path))
    assert found or not version("triton").startswith("3.6.")

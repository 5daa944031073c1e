"""The code objects for AMD GPUs, against what IREE 3.14's HIP driver does with them. None of this runs them.

That driver launches a kernel by name, with a pointer for each binding and then a 32-bit value for each constant, the
export's workgroup size, and no dynamic shared memory. It refuses an export that asks for some.
"""

import io
import re
import struct
from importlib.metadata import version

import msgpack
import pytest
from cases.triton_kernels import CASES
from cases.triton_sites import SITES
from elftools.elf.elffile import ELFFile
from helpers.amd_assembly import divergent_matrix_instructions
from packaging.version import Version

from anychip import kernels
from anychip.kernels.triton import compiler, hsaco, planner
from anychip.lowering.iree.executables import declare
from anychip.targets import TARGETS

_WAVE_32 = 1 << 10  # among a kernel descriptor's code properties
_MACHINES = {"gfx942": 0x4C, "gfx1100": 0x41, "gfx1201": 0x4E}  # in the file's header
_RELEASES = {"gfx942": "9.42", "gfx1100": "11.00", "gfx1201": "12.01"}  # as Triton 3.9 names them


def read(data):
    """The note that the loader reads, and the descriptor that the hardware does."""
    file = ELFFile(io.BytesIO(data))
    (note,) = file.get_section_by_name(".note").iter_notes()
    metadata = msgpack.unpackb(note["n_descdata"])
    (kernel,) = metadata["amdhsa.kernels"]
    (symbol,) = file.get_section_by_name(".dynsym").get_symbol_by_name(kernel[".symbol"])
    return metadata["amdhsa.target"], kernel, data[next(file.address_offsets(symbol["st_value"])) :][:64]


@pytest.mark.parametrize(
    ("name", "chip"), [*((name, "gfx942") for name in SITES), ("matmul", "gfx1100"), ("attention", "gfx1201")]
)
def test_a_code_object_suits_the_driver(name, chip):
    triton = TARGETS[f"rocm:{chip}"].triton
    launch = kernels.offer(SITES[name], triton)
    target, kernel, descriptor = read(launch.code.data)
    renamed = Version(version("triton")) >= Version("3.9")
    assert target == (f"amdgpu{_RELEASES[chip]}-amd-amdhsa-unknown-{chip}" if renamed else f"amdgcn-amd-amdhsa--{chip}")
    assert ELFFile(io.BytesIO(launch.code.data))["e_flags"] & 0xFF == _MACHINES[chip]
    assert kernel[".name"] == launch.name
    assert kernel[".vgpr_spill_count"] == kernel[".private_segment_fixed_size"] == 0
    assert not divergent_matrix_instructions(launch.code.text)

    pointers = len(launch.inputs) + 1
    expected = [("global_buffer", 8 * n, 8) for n in range(pointers)]
    expected += [("by_value", 8 * pointers + 4 * n, 4) for n in range(len(launch.sizes))]
    given = [(a[".value_kind"], a[".offset"], a[".size"]) for a in kernel[".args"]]
    assert [argument for argument in given if not argument[0].startswith("hidden")] == expected
    executable = declare(launch)
    assert executable.count("#hal.pipeline.binding<") == pointers and f"constants = {len(launch.sizes)}," in executable

    assert kernel[".wavefront_size"] == triton.warp_size
    assert bool(struct.unpack_from("<H", descriptor, 56)[0] & _WAVE_32) == (triton.warp_size == 32)
    assert kernel[".max_flat_workgroup_size"] == launch.code.threads
    assert f"workgroup_size = [{launch.code.threads} : index" in executable

    (shared,) = struct.unpack_from("<I", descriptor)
    assert shared == kernel[".group_segment_fixed_size"] == launch.code.shared_memory <= triton.shared_memory
    assert shared or name == "pooling"
    assert "workgroup_local_memory = 0>" in executable
    assert bool(re.search("v_mfma" if chip == "gfx942" else "v_wmma", launch.code.text)) == (
        name not in ("norm", "pooling")
    )


@pytest.mark.parametrize("name", ["attention, bool mask", "depthwise"])
def test_a_plan_that_spills_is_passed_over_or_widened(name):
    site, chip = CASES[name]("f16").site, TARGETS["rocm:gfx1100"].triton
    first, chosen = compiler.compile_plan(planner.plans(site, chip)[0], chip), kernels.offer(site, chip)
    assert read(first.code.data)[1][".vgpr_spill_count"] == hsaco.spilled_registers(first.code) > 0
    assert read(chosen.code.data)[1][".vgpr_spill_count"] == 0


def test_products_stay_out_of_divergent_branches_only_if_they_are_pinned(monkeypatch):
    """When the second half fails, Triton has mended this, and `pin_products` can go."""
    site, chip = CASES["attention, few queries, heads of 64"]("f16").site, TARGETS["rocm:gfx1100"].triton
    assert not divergent_matrix_instructions(kernels.offer(site, chip).code.text)
    monkeypatch.setattr(hsaco, "pin_products", lambda source: source)
    monkeypatch.setattr(compiler, "_compile", compiler._compile.__wrapped__)
    assert divergent_matrix_instructions(kernels.offer(site, chip).code.text)


def test_a_parameter_that_is_read_cannot_be_dropped():
    source = "define amdgpu_kernel void @f(ptr %0, i32 %1, ptr %2) {\n  store i32 %1, ptr %0\n  ret void\n}"
    assert "@f(i32 %v1, ptr %v0)" in hsaco.edit(source, [1, 0], 0)
    with pytest.raises(ValueError, match="i32 %1"):
        hsaco.edit(source, [0], 0)


@pytest.mark.parametrize(("label", "wanted"), [("", "v1:"), (".peeled:\n", ".peeled:")])
def test_the_first_block_has_one_label(label, wanted):
    """With two, LLVM ends the process."""
    source = f"define amdgpu_kernel void @f(ptr %0) {{\n{label}  ret void\n}}"
    assert hsaco.edit(source, [0], 0).splitlines()[1:3] == [wanted, "  ret void"]

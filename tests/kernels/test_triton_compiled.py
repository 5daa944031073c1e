"""What the Triton kernels compile to. No GPU is needed."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from cases import triton_gemv
from cases.triton_builders import attention
from cases.triton_kernels import PACKINGS
from cases.triton_sites import ATTENTION, MATMUL, NORM, SITES

from anychip import kernels
from anychip.core.records import replace
from anychip.core.target import TritonChip
from anychip.kernels.launch import Declined, Launch
from anychip.kernels.lora_sites import LoraShrink
from anychip.kernels.sites import Linear, PagedAttention, Size, serves
from anychip.kernels.triton import compiler, planner, ptx, shipped
from anychip.kernels.tuning_table import TuningTable
from anychip.targets import TARGETS

AMPERE, HOPPER = (TARGETS[name].triton for name in ("cuda:sm_80", "cuda:sm_90"))


def resized(site, **sizes: Size):
    return replace(site, sizes={**site.sizes, **sizes})


@pytest.mark.parametrize("chip", [AMPERE, HOPPER], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("name", SITES)
def test_the_code_is_what_the_launch_describes(name, chip):
    site = SITES[name]
    launch = kernels.offer(site, chip)
    assert isinstance(launch, Launch)
    text = launch.code.text
    assert re.findall(r"\.entry (\w+)", text) == [launch.name]
    assert re.search(rf"\.(reqntid|maxntid) {launch.code.threads}\b", text)
    assert launch.code.shared_memory <= chip.shared_memory
    assert ("wgmma" in text) == (chip == HOPPER and name not in ("norm", "pooling"))
    assert (".version 8.7" if chip == HOPPER else ".version 8.0") in text
    assert launch.code.waits == ("griddepcontrol.wait" in text) == (chip == HOPPER)
    assert not re.search(r"\.file|\.loc\s|\.py\b", text)

    pointers = len(launch.inputs) + launch.results + (launch.scratch is not None)
    assert [declaration.split()[1] for declaration in ptx.parameters(text)] == [".u64"] * pointers + [".u32"] * len(
        launch.sizes
    )
    assert all(site.sizes[size].value is None for size in launch.sizes)
    unknown = {name: 1 << 17 for name, size in site.sizes.items() if size.value is None}
    assert launch.grid(unknown)[1:] == (1, 1)


@pytest.mark.parametrize("site", [MATMUL, ATTENTION], ids=["matmul", "attention"])
def test_a_specialised_kernel_has_its_loading_warps(site):
    launch = kernels.offer(site, HOPPER)
    assert launch.code.threads == 12 * 32 and "setmaxnreg" in launch.code.text


def test_few_rows_of_int4_let_the_next_kernel_in_after_their_loop():
    site = Linear("bf16", {"rows": Size(1)}, 4096, 4096, packing=PACKINGS["int4"])
    order = re.findall(r"griddepcontrol\.\w+|ld\.param|mma\.sync|st\.global", kernels.offer(site, HOPPER).code.text)
    assert list(dict.fromkeys(order)) == [
        "griddepcontrol.wait", "ld.param", "mma.sync", "griddepcontrol.launch_dependents", "st.global"
    ]  # fmt: skip


def test_few_rows_of_floats_only_prefetch_before_the_previous_kernel_ends():
    text = kernels.offer(Linear("bf16", {"rows": Size(1)}, 4096, 4096), HOPPER).code.text
    order = re.findall(r"griddepcontrol\.\w+|prefetch|cp\.async\.c", text)
    assert order[:4] == ["prefetch", "griddepcontrol.wait", "griddepcontrol.launch_dependents", "cp.async.c"]
    with pytest.raises(ValueError, match="before the previous one has ended"):
        ptx.overlapping(text.replace("griddepcontrol.wait;", "st.global.b32 [%rd1], %r1;\ngriddepcontrol.wait;"), False)


def test_one_row_loads_its_weights_before_the_previous_kernel_ends_and_its_input_after():
    text = kernels.offer(triton_gemv.gemv("bf16", 256, 16, packing=triton_gemv.INT4).site, HOPPER).code.text
    order = re.findall(r"griddepcontrol\.wait|ld\.global\.(?:L1|v4)|mma\.sync", text)
    assert list(dict.fromkeys(order)) == ["ld.global.L1", "griddepcontrol.wait", "ld.global.v4", "mma.sync"]


@pytest.mark.parametrize("beside", [False, True])
def test_an_adapters_first_product_waits_first_unless_its_input_is_older(beside):
    site = LoraShrink("bf16", dict.fromkeys(("tokens", "tiles", "ranks"), Size()), 64, (8,), 16, beside)
    text = kernels.offer(site, HOPPER).code.text
    assert (text.index("mma.sync") < text.index("griddepcontrol.wait")) == beside


@pytest.mark.parametrize(("rows", "unpacks"), [(1, False), (768, False), (769, True), (2**20, True)])
def test_only_many_rows_read_an_unpacked_weight(rows, unpacks):
    site = Linear("bf16", {"rows": Size()}, 1024, 2048, packing=PACKINGS["int4"], unpacked=True)
    (band,) = (band for band in kernels.bands(site, HOPPER) if serves(band, {"rows": rows}))
    assert ("unpacked" in kernels.offer(band, HOPPER).inputs) == unpacks


def test_a_tiling_by_warp_has_no_wgmma_and_leaves_it_to_others():
    ways = kernels.candidates(Linear("bf16", {"rows": Size(16)}, 512, 64, packing=PACKINGS["int4"]), HOPPER)
    name = "int4 weights, 16x64x256, 4 warps, 3 stages"
    assert ["wgmma" in ways[config]().code.text for config in (f"{name}, by warp", name)] == [False, True]


def test_a_split_product_runs_in_clusters():
    launch = kernels.offer(Linear("f16", {"rows": Size(64)}, 8192, 256), HOPPER)
    split = int(re.search(r"split (\d)", launch.config)[1])
    assert f".reqnctapercluster {split}, 1, 1" in launch.code.text and launch.grid({})[0] % split == 0


@pytest.mark.parametrize("chip", [AMPERE, HOPPER], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("outputs", [2, 768, 128256])
def test_exactly_one_band_serves_each_size(chip, outputs):
    layers = [replace(MATMUL, outputs=outputs, packing=packing) for packing in (None, PACKINGS["int4"])]
    for site in (*layers, ATTENTION):
        bands = kernels.bands(site, chip)
        edges = [1, 2**30, *(band.band.above + step for band in bands[1:] for step in (0, 1))]
        for size in edges:
            assert sum(serves(band, {"rows": size, "queries": size}) for band in bands) == 1


def test_every_shipped_entry_is_chosen():
    for record in TuningTable.read(shipped.TABLE).records:
        site = record.site
        assert planner.plans(replace(site, dtype="bf16"), HOPPER)[0].config == record.config
        assert site.band is None or site in kernels.bands(replace(site, band=None), HOPPER)


def test_absent_buffers_are_not_passed():
    assert kernels.offer(MATMUL, AMPERE).inputs == ("x", "weight")
    assert kernels.offer(SITES["fused matmul"], AMPERE).inputs == ("x", "weight", "bias", "residual")
    assert kernels.offer(SITES["largest attention"], AMPERE).inputs == ("q", "k", "v", "mask")


@pytest.mark.parametrize(
    "sizes", [{"k_batch": Size(None, 4)}, {"v_offset": Size(4)}, {"k_row": Size(0)}, {"v_row": Size(None, 8)}]
)
def test_tma_needs_aligned_and_distinct_rows(sizes):
    assert planner.plans(ATTENTION, HOPPER)[0].in_gluon
    assert not any(plan.in_gluon or "TMA" in plan.config for plan in planner.plans(resized(ATTENTION, **sizes), HOPPER))


def test_f32_reaches_tensor_cores_only_in_pieces_and_on_hopper():
    for site in (Linear("f32", {"rows": Size(8)}, 32, 32), attention("f32", 1, 1, 9, 9, 16).site):
        assert not re.search(r"tf32|mma", kernels.offer(site, AMPERE).code.text)
        assert planner.plans(site, HOPPER)[0].constants["PRECISION"] == "bf16x6"
    assert planner.plans(Linear("f32", {"rows": Size(8)}, 256, 32), HOPPER)[0].constants["PRECISION"] == "tf32x3"


def test_an_equal_site_is_compiled_once():
    assert kernels.offer(NORM, AMPERE).code is kernels.offer(resized(NORM), AMPERE).code


def test_different_code_has_a_different_name():
    assert kernels.offer(NORM, AMPERE).name != kernels.offer(replace(NORM, epsilon=1e-6), AMPERE).name


def test_the_assemblers_complaint_is_passed_on(monkeypatch):
    monkeypatch.setattr(ptx, "can_assemble", lambda: True)
    with pytest.raises(ValueError, match="aprox"):
        ptx.assemble(kernels.offer(NORM, HOPPER).code.text.replace("ret;", "ret.aprox;"))


def test_other_threads_keep_every_stage():
    import triton

    ours, theirs = {"cubin": print}, {"cubin": print}
    with compiler._leaving_out(("cubin",)), ThreadPoolExecutor() as pool:
        hook = triton.knobs.runtime.add_stages_inspection_hook
        hook(None, ours, None, None, 90)
        pool.submit(hook, None, theirs, None, None, 90).result()
    assert ours["cubin"]("", {}) == b"" and theirs == {"cubin": print}


@pytest.mark.parametrize(
    ("site", "chip", "reason"),
    [
        (replace(MATMUL, dtype="f64"), HOPPER, "=f64"),
        (replace(MATMUL, inputs=0), HOPPER, "inputs is 0"),
        (resized(NORM, rows=Size(0)), HOPPER, "rows is 0"),
        (resized(NORM, rows=Size(2**31)), HOPPER, "32-bit index"),
        (resized(ATTENTION, keys=Size(0)), HOPPER, "keys is 0"),
        (replace(ATTENTION, value_size=513), HOPPER, "not of 513"),
        (replace(ATTENTION, heads=3), HOPPER, "do not divide"),
        (replace(ATTENTION, mask="f64"), HOPPER, "=f64"),
        (MATMUL, TritonChip("cuda", 75, 32, 65536), "sm_80 or newer"),
        (NORM, TritonChip("cuda", 80, 32, 0), "shared memory"),
    ],
)
def test_declines(site, chip, reason):
    answer = kernels.offer(site, chip)
    assert isinstance(answer, Declined)
    assert reason in answer.reason


def test_declines_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert kernels.offer(NORM, AMPERE) == Declined("Triton is not installed")


@pytest.mark.parametrize("chip", [AMPERE, HOPPER], ids=["sm_80", "sm_90"])
def test_decode_in_fp8_streams_its_codes(chip):
    """In asynchronous loads of 16 bytes, which it then reads from shared memory as whole matrices."""
    sizes = {"spans": Size(), "q_offset": Size(0), "q_head": Size(128), "q_row": Size(6144)}
    text = kernels.offer(PagedAttention("bf16", sizes, 32, 8, 128, 0.1, stage="parts", cache="fp8"), chip).code.text
    assert ("cvt.rn.f16x2.e4m3x2" in text) == (chip == HOPPER) and "x4.trans" in text
    assert len(re.findall(r"cp\.async\.cg.*0x10", text)) == 3 * 8 and not re.search(r"ld\.global\.v|shared\.\w8", text)


def test_a_parameter_that_is_read_cannot_be_dropped():
    text = ".entry f(.param .u64 f_param_0, .param .u64 f_param_1) { ld.param.b64 %rd1, [f_param_1]; }"
    assert ptx.parameters(ptx.keep_parameters(text, [1])) == [".param .u64 f_param_1"]
    with pytest.raises(ValueError, match="f_param_1"):
        ptx.keep_parameters(text, [0])


def test_a_triton_whose_gluon_has_changed_still_gives_a_kernel(monkeypatch, caplog):
    def without_gluon(plan, chip):
        if plan.in_gluon:
            raise AttributeError("renamed")
        return compile_plan(plan, chip)

    compile_plan = planner.compile_plan
    assert kernels.offer(MATMUL, HOPPER).kernel == "triton.hopper_matmul"
    monkeypatch.setattr(planner, "compile_plan", without_gluon)
    assert kernels.offer(MATMUL, HOPPER).kernel == "triton.matmul"
    assert "cannot compile hopper_matmul" in caplog.text


@pytest.mark.parametrize("chip", [AMPERE, HOPPER], ids=["sm_80", "sm_90"])
def test_f32_tiles_follow_the_size(chip):
    configs = [
        planner.plans(Linear("f32", {"rows": Size(rows)}, 768, 768), chip)[0].config for rows in (16, 4096, 16384)
    ]
    few, many = ("16x64x32", "64x64x32") if chip is HOPPER else ("32x32x32", "128x64x16")
    assert [config.partition(",")[0] for config in configs] == [few, many, many]

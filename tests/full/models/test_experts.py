"""Mixtures of experts: transformers' families, a user's own, and their checkpoints."""

import json

import pytest
import torch
import torch.nn.functional as F
from cases import experts, language_models
from helpers.harness import CPU, DYNAMIC, Lambda, assert_agrees, assert_same, dynamic
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import anychip
from anychip.kernels.vector import grouped_linear

pytestmark = pytest.mark.usefixtures("vulkan")
TARGETS, ROWS = [CPU, "vulkan"], ({0: DYNAMIC},)


def inputs(*counts):
    return [(torch.randn(count, 64),) for count in counts]


def kernels(artifact, target=CPU, op="experts"):
    return [site.kernel for site in artifact.main.module(target).sites if site.op == op]


def assert_grouped(artifact, products=2):
    for module in artifact.main.modules:
        found = kernels(artifact, module.target)
        assert len(found) == products and all(found) and not module.notes


def test_a_family_generates():
    """tests/gpu has every family, on any device."""
    model, ids = experts.build("qwen3_moe", num_hidden_layers=1), torch.randint(300, (3, 40))
    before, artifact = model.config._experts_implementation, anychip.compile(model, targets=TARGETS, strict=True)
    assert_grouped(artifact)
    for device in ("cpu", "vulkan"):
        assert_same(anychip.load(artifact, device)(ids)["logits"], model(ids).logits)
        language_models.assert_family(model, artifact, device, 8)
    assert model.config._experts_implementation == before


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_a_block_inside_a_users_module(name):
    """One row is not sorted on a GPU, and 400 give an expert several tiles."""
    first, *others = inputs(9, 1, 400)
    artifact = assert_agrees(experts.block(name), first, None, ROWS, others, TARGETS)
    assert_grouped(artifact)
    assert all(kernels(artifact, "vulkan", "routing")) and len(kernels(artifact, CPU, "routing")) in (1, 3)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_gpu_has_the_gate_and_the_router_in_its_kernels(name):
    artifact = anychip.compile(experts.block(name), torch.randn(1, 64), dtype="bf16", targets="cuda:sm_90")
    ops = artifact.program(artifact.main).mlir
    assert '"top_softmax"' in ops and not any(f"aten.{op}" in ops for op in ("sigmoid", "silu", "_softmax", "index."))
    assert kernels(artifact, "cuda:sm_90") == ["triton.grouped_gemv"] * 2


def test_experts_that_were_not_chosen_are_not_read():
    block, (x,) = experts.block("gpt_oss"), inputs(40)[0]
    block.moe.router.bias[3] = -1e4
    block.moe.experts.gate_up_proj[3] = block.moe.experts.down_proj[3] = torch.nan
    assert block(x).isfinite().all()
    assert_agrees(block, (x,))


def test_a_wrong_kernel_is_found_without_weights(monkeypatch):
    """With seeded weights the experts' share of the outputs is too small to show it, so they are checked alone."""
    store = grouped_linear._Pairs.store
    monkeypatch.setattr(
        grouped_linear._Pairs, "store", lambda self, r, c, total, *rest: store(self, r, c, total * 1.01, *rest)
    )
    with torch.device("meta"):
        block = experts.block("mixtral")
    with pytest.raises(anychip.MismatchError, match="grouped_linear"):
        anychip.compile(block, inputs(9)[0], targets=CPU, strict=True, cache=False)


def test_an_expert_that_does_not_exist_is_an_error():
    layer, x, shares = experts.block("mixtral").moe.experts, torch.randn(5, 64), torch.rand(5, 2)
    model = anychip.load(assert_agrees(layer, (x, torch.randint(4, (5, 2)), shares)))
    with pytest.raises(anychip.InputError, match="index < 4"):
        model(x, torch.full((5, 2), 7), shares)


def test_routing_orders_ties_and_nan_and_an_odd_width_falls_back():
    def run(x, scores, weight):
        values, chosen = scores.topk(3)
        return values, F.grouped_mm(x, weight, offs=torch.tensor([2, 4], dtype=torch.int32)), chosen

    scores = torch.randn(4, 150)
    scores[1, 140], scores[2, 3:], scores[3, 70] = torch.nan, -torch.inf, torch.inf
    module, x = Lambda(run, weight=nn.Parameter(torch.randn(2, 8, 20))), torch.randn(4, 8)
    artifact = assert_agrees(module, (x, scores), targets=TARGETS)
    for device in ("cpu", "vulkan"):
        assert anychip.load(artifact, device)(x, torch.zeros(4, 150))[2].tolist() == [[0, 1, 2]] * 4


def _sorted_by_hand(x, router, weight):
    chosen = router(x).argmax(1)
    order, counts = chosen.argsort(), (chosen[:, None] == torch.arange(4)).sum(0)
    return torch.zeros(len(x), 32).index_copy(0, order, F.grouped_mm(x[order], weight.mT, offs=counts.cumsum(0).int()))


def _gathered(x, router, weight):
    shares, chosen = router(x).softmax(1).topk(2)
    inner = torch.einsum("ti,taoi->tao", x, weight[chosen]).tanh()
    back = torch.bmm(inner[:, :1], weight[chosen[:, 0]]) + (weight[chosen].mT @ inner[..., None]).mT.sum(1)
    return back, shares


@pytest.mark.parametrize(("function", "products"), [(_sorted_by_hand, 1), (_gathered, 3)])
def test_a_users_own_experts(function, products):
    module = Lambda(function, router=nn.Linear(64, 4), weight=nn.Parameter(torch.randn(4, 32, 64) / 8))
    first, *others = inputs(9, 2, 150)
    assert_grouped(assert_agrees(module, first, None, dynamic((0,)), others), products)


@pytest.mark.parametrize(("scheme", "error"), [("int4", 0.15), ("mxfp4", 0.2), ("w8a8", 0.03), ("fp8", 0.1)])
@pytest.mark.slow
def test_every_scheme_quantizes_the_experts_and_not_the_router(scheme, error):
    """Compiling checks each device against the quantized model in PyTorch, at several sizes."""
    block, calibration = experts.block("gpt_oss"), inputs(64, 64) if scheme in ("int4", "w8a8") else None
    artifact = anychip.compile(
        block, inputs(9)[0], None, ROWS, TARGETS, quantize=scheme, calibration=calibration, strict=True
    )
    assert_grouped(artifact)
    assert [(layer.modules, layer.scheme) for layer in artifact.manifest.quantization.layers] == [
        ((f"moe.experts.{name}",), scheme) for name in ("gate_up_proj", "down_proj")
    ]
    for device in ("cpu", "vulkan"):
        (x,) = inputs(200)[0]
        assert 1e-3 < (anychip.load(artifact, device)(x) - block(x)).norm() / block(x).norm() < error


@pytest.mark.slow
def test_other_weights_come_from_a_folder_with_a_tensor_for_each_expert(tmp_path):
    model, ids = experts.build("mixtral", num_hidden_layers=1), torch.randint(300, (2, 9))
    artifact = anychip.compile(model, targets=CPU, generate=False)
    for tensor in model.parameters():
        tensor.mul_(torch.rand_like(tensor) + 0.5)
    model.save_pretrained(tmp_path)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.block_sparse_moe.experts.3.w3.weight"
    assert_same(anychip.load(artifact, weights=tmp_path)(ids)["logits"], model(ids).logits)
    with pytest.raises(anychip.WeightsError, match=r"experts\.3\.w3\.weight: compiled for shape"):
        anychip.load(artifact, weights=tensors | {name: tensors[name].T})
    with pytest.raises(anychip.WeightsError, match=r"experts\.4\.w3"):
        anychip.load(artifact, weights=tensors | {name.replace(".3.", ".4."): tensors[name]})


def _in_fp8_blocks(name, tensor):
    if not name.endswith("proj.weight"):
        return {name: tensor}, tensor
    codes = (tensor * 500).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand(-(-len(tensor) // 24), -(-tensor.shape[1] // 40)) + 0.5) / 500
    values = codes.float() * scales.repeat_interleave(24, 0).repeat_interleave(40, 1)[: len(codes), : codes.shape[1]]
    return {name: codes, f"{name}_scale_inv": scales}, values


def _in_mxfp4(name, tensor):
    if tensor.ndim != 3:
        return {name: tensor}, tensor
    count, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 125, blocks.shape[:3], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()


@pytest.mark.parametrize(
    ("name", "settings", "write", "element", "count"),
    [
        ("qwen3_moe", {"quant_method": "fp8", "weight_block_size": [24, 40]}, _in_fp8_blocks, "fp8", 4),
        ("gpt_oss", {"quant_method": "mxfp4"}, _in_mxfp4, "fp4", 2),
    ],
)
def test_a_quantized_checkpoint_keeps_its_codes(tmp_path, name, settings, write, element, count):
    model, ids = experts.build(name, num_hidden_layers=1), torch.randint(300, (2, 9))
    model.save_pretrained(tmp_path)
    written = {key: write(key, tensor) for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file({key: values.contiguous() for key, (_, values) in written.items()}, tmp_path / "model.safetensors")
    expected = type(model).from_pretrained(tmp_path)(ids).logits.detach()
    save_file({key: x for parts, _ in written.values() for key, x in parts.items()}, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    artifact = anychip.compile(tmp_path, targets=TARGETS, generate=False, strict=True)
    assert sum(f"{element} weights" in site.detail for site in artifact.main.module(CPU).sites) == count
    for device in ("cpu", "vulkan"):
        assert_same(anychip.load(artifact, device)(ids)["logits"], expected)

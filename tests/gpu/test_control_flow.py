"""A program with a branch, a loop and a called function agrees with PyTorch, and random draws with the CPU's."""

import torch
import torch.nn.functional as F
from cases import control_flow
from helpers.harness import Lambda, assert_same, dynamic
from helpers.on_demand import backend_of
from torch._higher_order_ops import scan

import anychip


def test_each_side_and_any_number_of_turns(device, built):
    weights, backend = control_flow.weights(), backend_of(device)

    def compile(targets):
        own = [target for target in targets if backend_of(target) == backend]
        return control_flow.build(weights, own[int(device.partition(":")[2] or 0) % len(own)])

    with anychip.load(built(f"control_flow.{device}", compile), device, weights, check=False) as model:
        control_flow.assert_agrees(model, weights)


def test_a_seed_gives_the_cpus_draws(device, built):
    def draw(x):
        stepped = scan(lambda total, row: (total + torch.rand(8), row * torch.randn(8)), torch.zeros(8), x)
        return torch.randint(1 << 40, x.shape), F.dropout(x, 0.3, True), torch.multinomial(x.abs(), 2), stepped

    def compile(targets):
        return anychip.compile(Lambda(draw), (torch.ones(5, 8),), None, dynamic((0,)), [*targets, "cpu:x86-64-v3"])

    path, x = built("draws", compile), torch.randn(50, 8)
    ours, theirs = (anychip.load(path, each, {}, check=False, seed=7) for each in (device, "cpu"))
    for _ in range(4):
        assert_same(ours(x), theirs(x))

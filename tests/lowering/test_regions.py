"""The rewriter, and all that reads a program, on ops inside branches, loops and private functions."""

from collections import Counter

import pytest
from cases import control_flow

from anychip.errors import CompileError, RefusalError
from anychip.lowering import pipeline
from anychip.lowering.instrumentation import isolated_ops, probes
from anychip.lowering.ir import rewriter, strides
from anychip.lowering.ir.graph import Module
from anychip.lowering.ir.rewriter import rewrites
from anychip.lowering.passes.legalize.inline_calls import inline_calls
from anychip.lowering.passes.legalize.scale_tiny_constants import refuse_tiny_constants
from anychip.lowering.passes.legalize.separate_crossed_reads import separate_crossed_reads
from anychip.lowering.passes.select.select_kernels import Selection
from anychip.lowering.passes.simplify.name_activations import name_activations
from anychip.ops.base.operator import Operator
from anychip.ops.base.pytorch import Tensor
from anychip.ops.base.registry import operators
from anychip.targets import TARGETS

CPU = TARGETS["cpu:x86-64-v3"]


def parse(body, before=""):
    """`body` makes %y of %x and the bool %which."""
    return Module(f"""
        !t = !torch.vtensor<[4,4],f32>
        !any = !torch.vtensor<[?],f32>
        {before}
        func.func @main(%x: !t, %which: !torch.bool) -> !t {{
          %none = torch.constant.none
          %0 = torch.constant.int 0
          %1 = torch.constant.int 1
          {body}
          return %y : !t
        }}""")


def branch(name, ops, then, otherwise="%x", kind="!t"):
    return f"""{name} = torch.prim.If %which -> ({kind}) {{
        {ops}
        torch.prim.If.yield {then} : {kind} }} else {{ torch.prim.If.yield {otherwise} : {kind} }}\n"""


def names(module):
    return [op.name for op in module.ops() if not op.name.startswith("constant.")]


def named(module, name):
    return [op for op in module.ops() if op.name == name]


@pytest.mark.parametrize("effect", ["", 'torch.runtime.assert %which, "it fails"'])
def test_a_dead_branch_goes_with_all_that_only_it_needs_unless_it_has_an_effect(effect):
    function = f"func.func private @f(%x: !t, %which: !torch.bool) -> !t {{ {effect}\n return %x : !t }}"
    call = "%b = func.call @f(%a, %which) : (!t, !torch.bool) -> !t\n %unused = torch.aten.exp %b : !t -> !t"
    body = "%a = torch.aten.cos %x : !t -> !t\n" + branch("%dead", call, "%b") + "%y = torch.aten.sin %x : !t -> !t"
    module = parse(body, function)
    rewriter.remove_dead_ops(module)
    kept = {"runtime.assert", "aten.cos", "prim.If", "prim.If.yield", "func.call"} if effect else set()
    assert set(names(module)) == {"aten.sin", "func.return", *kept}
    assert ("@f" in module.text()) == bool(effect)


def test_a_branch_can_be_replaced_while_its_ops_wait_their_turn():
    offered = []

    @rewrites("prim.If", "aten.cos")
    def drop(op, b):
        offered.append(op.name)
        return op.blocks[1].terminator.operands

    module = parse(branch("%y", "%a = torch.aten.cos %x : !t -> !t", "%a"))
    assert rewriter.apply(module, drop)
    assert (offered, names(module)) == (["prim.If"], ["func.return"])


def test_a_rule_makes_an_op_with_several_results(monkeypatch):
    def split(x: Tensor, *, marked: bool = False):
        return x.frexp()

    class Split(Operator):
        types = "T[*shape] -> T[*shape], T[*shape]"

    monkeypatch.setitem(operators(), "anychip.split", Split("anychip.split", split))

    @rewrites("aten.frexp.Tensor")
    def ours(op, b):
        return b.operator("split", op.args, [result.type for result in op.results])

    @rewrites("anychip.split")
    def mark(op, b):
        return None if op.attribute("marked") else b.amend(op, *op.args, marked=True).op.results

    both = '%a:2 = torch.operator "torch.aten.frexp.Tensor"(%x) : (!t) -> (!t, !t)'
    module = parse(branch("%y", both, "%a#1"))
    assert rewriter.apply(module, ours) and rewriter.apply(module, mark)
    (op,) = named(module, "anychip.split")
    assert op.attribute("marked") and op.block.terminator.operands == op.results[1:]


def test_a_rule_cannot_read_a_value_from_inside_a_branch():
    @rewrites("aten.sin")
    def trespass(op, b):
        return b.aten("exp", op.operands[0].incoming[0], result=op.result.type)

    module = parse(branch("%b", "%a = torch.aten.cos %x : !t -> !t", "%a") + "%y = torch.aten.sin %b : !t -> !t")
    with pytest.raises(RuntimeError, match="a value from another branch"):
        rewriter.apply(module, trespass)


def test_a_function_that_calls_itself_is_refused():
    call = "%y = func.call @f(%x) : (!t) -> !t"
    with pytest.raises(CompileError, match="calls itself"):
        rewriter.remove_dead_ops(parse(call, f"func.func private @f(%x: !t) -> !t {{ {call}\n return %y : !t }}"))


def test_a_size_is_read_off_an_argument_of_its_own_function():
    @rewrites("aten.relu")
    def zeros(op, b):
        return b.aten("full", op.result.shape, 0.0, 6, None, None, None, result=op.result.type)

    module = Module(control_flow.MLIR)  # whose two functions both have a size s1
    rewriter.apply(module, zeros)
    sizes = named(module, "aten.size.int")
    assert [op.operands[0] for op in sizes] == [op.scopes[-1].arguments[0] for op in sizes]
    assert len({op.block for op in sizes}) == len(control_flow.PLACES)


def test_an_activation_is_not_put_together_across_a_branch():
    gate, product = "%s = torch.aten.sigmoid %x : !t -> !t\n", "%p = torch.aten.mul.Tensor %x, %s : !t, !t -> !t"
    assert rewriter.apply(parse(branch("%y", gate + product, "%p")), name_activations)
    assert not rewriter.apply(parse(gate + branch("%y", product, "%p")), name_activations)


_SUM = "%s = torch.aten.add.Tensor %x, %x, %1 : !t, !t, !torch.int -> !t\n"
_NORM = """%n = torch.operator "anychip.norm"(%s, %none, %none) {epsilon = 1.0e-5, centered = true}
    : (!t, !torch.none, !torch.none) -> !t\n"""


@pytest.mark.parametrize(
    ("body", "adds"),
    [
        (_SUM + _NORM + branch("%y", "", "%n", "%s"), False),
        (_SUM + branch("%y", _NORM, "%n", "%s"), True),
        (_SUM + branch("%b", "", "%s") + _NORM + "%y = torch.aten.mul.Tensor %b, %n : !t, !t -> !t", True),
    ],
    ids=["the sum is read in a later branch", "the norm is in a branch", "the sum is read in an earlier branch"],
)
def test_a_norm_takes_its_residual_only_if_it_precedes_every_other_reader(body, adds):
    module = parse(body)
    rewriter.apply(module, Selection(TARGETS["cuda:sm_80"]).as_pass())
    assert "flow.dispatch" in names(module) and ("aten.add.Tensor" in names(module)) == adds


def test_a_slice_may_be_misaligned_after_a_branch_or_a_call():
    cut = "%c = torch.aten.slice.Tensor %x, %1, %1, %none, %1 : !t, !torch.int, !torch.int, !torch.none, !torch.int"
    same = "func.func private @f(%x: !any) -> !any { %y = torch.aten.cos %x : !any -> !any\n return %y : !any }"
    call = "%d = func.call @f(%b) : (!any) -> !any\n %y = torch.aten.exp %d : !any -> !t"
    module = parse(f"{cut} -> !any\n" + branch("%b", "", "%c", "%c", "!any") + call, same)
    rewriter.apply(module, inline_calls)
    assert strides.may_be_misaligned(named(module, "aten.cos")[0].operands[0], 16)


def test_crossed_reads_are_found_through_a_branch():
    turned = """%order = torch.prim.ListConstruct %1, %0 : (!torch.int, !torch.int) -> !torch.list<int>
        %m = torch.aten.mm %x, %x : !t, !t -> !t
        %p = torch.aten.permute %m, %order : !t, !torch.list<int> -> !t\n"""
    module = parse(turned + branch("%b", "", "%p") + "%y = torch.aten.mul.Tensor %m, %b : !t, !t -> !t")
    assert rewriter.apply(module, separate_crossed_reads)


def test_a_subnormal_constant_that_leaves_a_branch_is_refused_for_shaders():
    module = parse(branch("%y", "%c = torch.vtensor.literal(dense<1.0e-40> : tensor<4x4xf32>) : !t", "%c"))
    with pytest.raises(RefusalError, match="would read the constant 1e-40 as zero"):
        refuse_tiny_constants(module, "vulkan")


@pytest.fixture(scope="module")
def program():
    return pipeline.optimise(control_flow.program(), pipeline.SHARED)


def test_every_block_is_fused_and_keeps_its_weights(program):
    module = Module(program.mlir)
    fused = [(op.origin.module, op.attribute("activation")) for op in named(module, "anychip.linear")]
    assert fused == [(place, "relu") for place in control_flow.PLACES]
    assert len(named(module, "anychip.norm")) == len(named(module, "anychip.attention")) == len(fused)
    assert program.weights.keys() == set(control_flow.PLACES)


def test_every_block_gets_kernels_and_its_ops_are_numbered(program):
    lowered = pipeline.lower(program, CPU)
    assert all(site.kernel for site in lowered.sites)
    assert Counter(site.module for site in lowered.sites) == {"function": 6, "then": 3, "else": 3, "loop": 3}
    assert sorted(binding.weight for binding in lowered.bindings) == sorted(control_flow.PLACES)
    assert {origin.module for name, origin in lowered.ops if name == "flow.dispatch"} - {""} == set(control_flow.PLACES)
    assert "torch.operator" not in lowered.mlir and not lowered.workspace


def test_a_probe_after_a_region_stands_for_the_sites_in_it(program):
    _, found = probes.instrument(program, Selection(CPU).as_pass().roots)
    places = [(probe.op, [(site.module, site.number) for site in probe.sites]) for probe in found if probe.sites]
    assert places[0] == ("func.call", [("function", n) for n in range(3)])
    assert places[1] == ("prim.If", [(place, n) for place in ("then", "else") for n in range(3)])
    assert places[-1] == ("func.call", [("function", n) for n in range(3, 6)])
    assert found[0].id in next(probe.feeds for probe in found if probe.op == "prim.If")


def test_nested_ops_are_isolated_for_the_check(program):
    module = Module(isolated_ops.isolate(program, {"s0"}).program.mlir)
    assert not module.private and "prim.If" not in names(module)
    assert {"anychip.linear", "anychip.norm", "anychip.attention"} <= set(names(module))

"""A program with a branch, a loop and a called function, written as IR, and the same in PyTorch."""

import torch
import torch.nn.functional as F
from helpers.harness import assert_same

from anychip.core.program import Derivation, Parameter, Program, Signature, Source, Symbol, TensorSpec, Tree

WIDTH = 128
PLACES = ("function", "then", "else", "loop")
_ROWS = '{anychip.shape = "1, 1, %s, 128"}'


def _layer(place, x, rows="s0"):
    """`%<place>` is attention over the norm of `x` plus a linear layer of `x`."""
    shape, where = _ROWS % rows, f'loc("{place}"("model.py":1:0))'
    return f"""
      %{place}_w = torch.operator "anychip.weight"() {{key = "{place}"}} : () -> !w
      %{place}_y = torch.aten.linear {x}, %{place}_w, %none {shape} : !x, !w, !torch.none -> !x {where}
      %{place}_r = torch.aten.relu %{place}_y {shape} : !x -> !x {where}
      %{place}_s = torch.aten.add.Tensor %{place}_r, {x}, %one {shape} : !x, !x, !torch.int -> !x {where}
      %{place}_n = torch.aten.layer_norm %{place}_s, %axes, %none, %none, %epsilon, %false {shape}
          : !x, !torch.list<int>, !torch.none, !torch.none, !torch.float, !torch.bool -> !x {where}
      %{place} = torch.aten.scaled_dot_product_attention %{place}_n, %{place}_n, %{place}_n, %none, %dropout, %true,
          %none, %false {shape}
          : !x, !x, !x, !torch.none, !torch.float, !torch.bool, !torch.none, !torch.bool -> !x {where}"""


_CONSTANTS = """
  %none = torch.constant.none
  %true = torch.constant.bool true
  %false = torch.constant.bool false
  %zero = torch.constant.int 0
  %one = torch.constant.int 1
  %width = torch.constant.int 128
  %epsilon = torch.constant.float 1.0e-5
  %dropout = torch.constant.float 0.0
  %axes = torch.prim.ListConstruct %width : (!torch.int) -> !torch.list<int>"""

# The function is called with two sizes. Rows are written into tensors that are read again: one from outside a loop,
# one from outside a branch, and one that a loop carries, which ends by its condition or by its limit.
MLIR = f"""
!x = !torch.vtensor<[1,1,?,128],f32>
!w = !torch.vtensor<[128,128],f32>
!row = !torch.vtensor<[1,128],f32>
!number = !torch.vtensor<[1],si64>
func.func private @block(%x: !x {_ROWS % "s1"}) -> !x attributes {{torch.assume_strict_symbolic_shapes}} {{
  {_CONSTANTS}
  {_layer("function", "%x", "s1")}
  return %function : !x
}}
func.func @main(%x: !x {_ROWS % "s0"}, %y: !x {_ROWS % "s1"}, %table: !w, %count: !number)
    -> (!x, !x, !w, !x, !x, !w, !number) attributes {{torch.assume_strict_symbolic_shapes}} {{
  {_CONSTANTS}
  %turns = torch.aten.item %count : !number -> !torch.int
  %many = torch.aten.gt.int %turns, %one : !torch.int, !torch.int -> !torch.bool
  %called = func.call @block(%x) {_ROWS % "s0"} : (!x) -> !x
  %chosen = torch.prim.If %many -> (!x) {{
    {_layer("then", "%called")}
    torch.prim.If.yield %then : !x
  }} else {{
    {_layer("else", "%called")}
    torch.prim.If.yield %else : !x
  }} {_ROWS % "s0"}
  %outside = torch.aten.tanh %table : !w -> !w
  %row = torch.aten.slice.Tensor %table, %zero, %zero, %one, %one
      : !w, !torch.int, !torch.int, !torch.int, !torch.int -> !row
  %last:2 = torch.prim.Loop %turns, %true, init(%chosen, %table) {{
  ^bb0(%turn: !torch.int, %carried: !x, %total: !w):
    {_layer("loop", "%carried")}
    %place = torch.aten.add.Scalar %count, %turn, %one : !number, !torch.int, !torch.int -> !number
    %places = torch.prim.ListConstruct %place : (!number) -> !torch.list<optional<vtensor>>
    %written = torch.aten.index_put %outside, %places, %row, %false
        : !w, !torch.list<optional<vtensor>>, !row, !torch.bool -> !w
    %sum = torch.aten.add.Tensor %total, %written, %one : !w, !w, !torch.int -> !w
    torch.prim.Loop.condition %true, iter(%loop, %sum : !x, !w)
  }} {{anychip.shape = "1, 1, s0, 128", arg_attrs = [{{}}, {_ROWS % "s0"}, {{}}]}}
      : (!torch.int, !torch.bool, !x, !w) -> (!x, !w)
  %other = func.call @block(%y) {_ROWS % "s1"} : (!x) -> !x
  %counted = torch.prim.ListConstruct %count : (!number) -> !torch.list<optional<vtensor>>
  %doubled = torch.aten.add.Tensor %last#1, %last#1, %one : !w, !w, !torch.int -> !w
  %start = torch.prim.If %many -> (!w) {{
    %changed = torch.aten.index_put %doubled, %counted, %row, %false
        : !w, !torch.list<optional<vtensor>>, !row, !torch.bool -> !w
    torch.prim.If.yield %changed : !w
  }} else {{
    torch.prim.If.yield %table : !w
  }}
  %four = torch.constant.int 4
  %six = torch.constant.int 6
  %end:2 = torch.prim.Loop %four, %true, init(%start, %count) {{
  ^bb0(%step: !torch.int, %old: !w, %at: !number):
    %here = torch.prim.ListConstruct %at : (!number) -> !torch.list<optional<vtensor>>
    %added = torch.aten.index_put %old, %here, %row, %true
        : !w, !torch.list<optional<vtensor>>, !row, !torch.bool -> !w
    %new = torch.aten.add.Tensor %added, %old, %step : !w, !w, !torch.int -> !w
    %next = torch.aten.add.Scalar %at, %one, %one : !number, !torch.int, !torch.int -> !number
    %read = torch.aten.item %next : !number -> !torch.int
    %more = torch.aten.lt.int %read, %six : !torch.int, !torch.int -> !torch.bool
    torch.prim.Loop.condition %more, iter(%new, %next : !w, !number)
  }} : (!torch.int, !torch.bool, !w, !number) -> (!w, !number)
  %both = torch.aten.add.Tensor %end#0, %doubled, %one : !w, !w, !torch.int -> !w
  return %last#0, %other, %both, %x, %y, %table, %count : !x, !x, !w, !x, !x, !w, !number
}}"""


def program():
    x, y = (TensorSpec(name, "f32", (1, 1, rows, WIDTH)) for name, rows in (("x", "s0"), ("y", "s1")))
    table = TensorSpec("table", "f32", (WIDTH, WIDTH))
    inputs = x, y, table, TensorSpec("count", "i64", (1,))
    signature = Signature(
        tuple(Parameter(spec.name, Tree("tensor", n)) for n, spec in enumerate(inputs)),
        Tree("tuple", None, tuple(Tree("tensor", n) for n in range(3))),
        inputs,
        (x, y, table),
        (Symbol("s0"), Symbol("s1")),
    )
    sources = {place: Source((place,), "f32", (WIDTH, WIDTH)) for place in PLACES}
    return Program(MLIR, signature, {place: Derivation.of(source) for place, source in sources.items()}, sources)


def eager(weights, x, y, table, count):
    def layer(place, x):
        normed = F.layer_norm(F.linear(x, weights[place]).relu() + x, (WIDTH,))
        return F.scaled_dot_product_attention(normed, normed, normed, is_causal=True)

    x, total = layer("then" if count > 1 else "else", layer("function", x)), table
    for turn in range(int(count)):
        x, total = layer("loop", x), total + torch.index_put(table.tanh(), [count + turn], table[:1])
    old = torch.index_put(total * 2, [count], table[:1]) if count > 1 else table
    for step, at in enumerate(range(int(count), 6)[:4]):
        old = torch.index_put(old, [torch.tensor([at])], table[:1], True) + old * step
    return x, layer("function", y), old + total * 2


def weights():
    return {place: torch.randn(WIDTH, WIDTH) / 11 for place in PLACES}


def build(weights, target):
    from helpers.program_judge import assemble  # a GPU machine has no compiler

    from anychip.lowering import pipeline

    values = {name: weight.numpy() for name, weight in weights.items()}
    return assemble(pipeline.optimise(program(), pipeline.SHARED), values, target)


def assert_agrees(model, weights):
    """On each side of the branch, and with any number of turns."""
    for count, rows, other_rows in [(0, 5, 9), (1, 40, 3), (4, 17, 17), (2, 1, 70)]:
        x, y = torch.randn(1, 1, rows, WIDTH), torch.randn(1, 1, other_rows, WIDTH)
        inputs = x, y, torch.randn(WIDTH, WIDTH), torch.tensor([count])
        expected = eager(weights, *inputs)
        assert_same(model(*inputs), expected)

"""`methods=` up to the shared IR: what is refused, what is state, and which weights the methods share."""

import inspect
from contextlib import nullcontext

import pytest
import torch
from helpers.harness import without_code
from torch import nn
from torch.nn import functional as F

import anychip
from anychip import models
from anychip.artifact.reference import seeded_calls, stored_calls
from anychip.compiler.options import Options
from anychip.compiler.shared_stage import SharedStage
from anychip.core.methods import METHOD_ATTRIBUTES, MODEL_ATTRIBUTES, Example, parse_methods
from anychip.frontend import capture
from anychip.frontend.reference.oracle import Oracle
from anychip.frontend.reference.turns import TurnReference
from anychip.lowering.pipeline import SHARED

X = torch.randn(2, 8)


def module(methods, **parts):
    made = type("Made", (nn.Module,), methods)()
    for name, part in parts.items():
        made.register_buffer(name[1:], part) if name[0] == "_" else setattr(made, name, part)
    return made.eval()


def captured(model, dtype=None, **methods):
    examples = parse_methods({name: (args,) for name, args in methods.items()}, Example())
    return dict(zip(methods, capture.capture_methods(models.resolve(model, examples), dtype), strict=True))


def weights(model, **methods):
    captures = captured(model, **methods)
    stage = SharedStage({k: v.program for k, v in captures.items()}, {k: v.values for k, v in captures.items()}, {}, ())
    return [each.weights for each in stage.of_methods(dict.fromkeys(methods, SHARED), None, "").values()]


def turns(captures):
    return TurnReference(
        captures, {name: Oracle(each, None, False).consult(False, None) for name, each in captures.items()}
    )


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"methods": {"reset": ()}}, "has an attribute of that name"),
        ({"methods": {"layer.run": ()}}, "has an attribute of that name"),
        ({"methods": {"_secret": ()}}, "private"),
        ({"methods": {"a/b": ()}}, "not the name of a method"),
        ({"methods": {"decode": ((X,),)}}, "no method or submodule 'decode'. It has layer, encode"),
        ({"methods": {"layer.weight": ((X,),)}}, "Linear has no method or submodule 'weight'"),
        ({"methods": {"encode": X}}, r"must be \(args,\)"),
        ({"methods": {"encode": (X, X)}}, r"\(\(x, y\),\)"),
        ({"methods": {"encode": ((X, X),)}}, r"In encode: .* do not fit Made.encode\(x\)"),
        ({"methods": 3}, "takes a dict"),
        ({"args": X, "methods": {"forward": (X,)}}, "Give them once"),
        ({"shapes": {"x": "2x8"}}, "a size or a range for each axis"),
    ],
)
def test_a_mistake_is_named_before_the_export(given, words, monkeypatch):
    monkeypatch.setattr(torch.export, "export", None)
    with pytest.raises(anychip.CompileError, match=words):
        anychip.compile(module({"encode": lambda self, x: self.layer(x)}, layer=nn.Linear(8, 8)), **given)


def test_a_graph_has_no_methods():
    with pytest.raises(anychip.CompileError, match="has no method encode"):
        anychip.compile(torch.export.export(nn.ReLU(), (X,)), methods=["encode"])


def test_the_reserved_names_are_the_attributes():
    from cases import format1

    model = anychip.load(format1.path("state"), "cpu", check=False)
    assert {name for name in dir(model) if name[0] != "_"} == MODEL_ATTRIBUTES | {"forward"}
    assert {name for name in dir(model.forward) if name[0] != "_"} == METHOD_ATTRIBUTES


def test_every_option_is_in_the_caches_key():
    parameters = {*inspect.signature(anychip.compile).parameters} - {"model", *Example._fields}
    assert parameters == {*Options.__struct_fields__} == {*Options().cache_key()}
    keys = [Options.of(None, None, None, names).cache_key() for names in (["a"], ["b"], ["a"])]
    assert keys[0] == keys[2] != keys[1] and Options.of(None, None, None, {"a": (X,)}).cache_key() is None


def test_a_method_may_call_forward_and_only_that_runs_its_hooks():
    model = module({"forward": lambda _, x: x + 1, "twice": lambda self, x: self(self(x)), "bare": lambda _, x: -x})
    model.register_forward_hook(lambda _, args, result: 10 * result)
    for name, each in captured(model, forward=(X,), twice=(X,), bare=(X,)).items():
        torch.testing.assert_close(each.run_graph([X])[0], (model if name == "forward" else getattr(model, name))(X))


def test_a_buffer_that_another_method_writes_is_state_and_not_a_weight(monkeypatch):
    methods = {"store": lambda self, x: self.scale.copy_(x[0]), "apply_": lambda self, x: self.layer(x) * self.scale}
    model = module(methods, layer=nn.Linear(8, 8), _scale=torch.ones(8))
    captures = captured(model, store=(X,), apply_=(X,))
    signature = captures["apply_"].program.signature
    assert signature.state == signature.read_only == ("scale",) and len(turns(captures).turns) == 6
    apart = captured(model, store=(X,)) | captured(model, apply_=(X,))
    with pytest.raises(anychip.CompileError, match="After a call of store, the exported apply_ disagrees"):
        turns(apart)


class Delay(nn.Module):
    """It assigns its buffers, from each other and from its input."""

    def __init__(self):
        super().__init__()
        for number, name in enumerate(("first", "second", "third")):
            self.register_buffer(name, X + number)

    def forward(self, x):
        self.third, self.second, self.first = self.second, self.first, x
        return self.third * 2

    def swap(self):
        self.first, self.second = self.second[:], self.first.detach()


def test_a_buffer_that_is_assigned_another_gets_the_value_that_it_had_then():
    captures = captured(Delay(), forward=(X,), swap=())
    torch.testing.assert_close(list(captures["forward"].run_graph([-X])[:4]), [2 * (X + 1), -X, X, X + 1])
    torch.testing.assert_close(list(captures["swap"].run_graph([])[:2]), [X + 1, X])
    assert len(turns(captures).turns) == 6


@pytest.mark.parametrize("prefix", ["_", ""], ids=["buffers", "attributes"])
@pytest.mark.parametrize("copies", [False, True])
def test_a_write_that_would_reach_a_second_tensor_is_refused(prefix, copies):
    def step(self, x):
        self.now = self.now + x

    def save(self):
        self.saved = self.now.clone() if copies else self.now

    def clear(self):
        self.now.zero_()

    methods = {"read": lambda self: self.saved * 2, "step": step, "save": save, "clear": clear}
    model = module(methods, **{prefix + name: torch.zeros(2, 8) for name in ("now", "saved")})
    words = "clear changes now in place, and so also saved"
    with nullcontext() if copies else pytest.raises(anychip.CompileError, match=words):
        assert len(turns(captured(model, read=(), clear=(), save=(), step=(X,))).turns) == 28


@pytest.mark.parametrize("copies", [False, True])
def test_a_write_that_would_reach_a_parameter_is_refused_and_leaves_it_alone(copies):
    def forward(self, x):
        result = self.hidden.add_(x[0]) * 2
        self.hidden = self.start.clone()[None] if copies else self.start.detach()[None]
        return result

    model = module({"forward": forward}, start=nn.Parameter(torch.ones(8)), _hidden=torch.zeros(1, 8))
    with nullcontext() if copies else pytest.raises(anychip.CompileError, match="hidden in place, and so also start"):
        without_code(model, (X,))
    assert model.start.tolist() == [1] * 8


class Log(nn.Module):
    """Until it is written to, `read` gives zeros whatever its code does."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8, bias=False)
        self.register_buffer("rows", torch.zeros(4096, 8), persistent=False)
        self.register_buffer("count", torch.tensor(0), persistent=False)

    def read(self):
        return self.layer(self.rows[:4] * (torch.arange(4) < self.count)[:, None])

    def write(self, x):
        self.rows[self.count[None]] = x[:1]
        self.count += 1

    def clear(self):
        self.count.zero_()


@pytest.mark.parametrize("kind", ["plain", "quantized", "meta"])
def test_a_file_has_an_answer_on_the_state_that_other_methods_leave(kind, tmp_path):
    with torch.device("meta" if kind == "meta" else "cpu"):
        model = Log()
    example, options = torch.full((2, 8), 1234.5), {"quantize": "int8"} if kind == "quantized" else {}
    artifact = without_code(model, methods={"read": (), "write": (example,), "clear": ()}, **options)
    read = artifact.entries["read"]
    own, seeded = (calls(artifact, read)[-1] for calls in (stored_calls, seeded_calls))
    rows, count = own.state
    assert count > 0 and rows[:1].all() and (abs(rows[0] - 1235) > 0.5).any() and seeded.answers[0].values.any()
    assert artifact.size(read.section("reference/")) < 1e6
    if kind != "meta":
        model.rows, model.count = map(torch.tensor, own.state)
        error = 0.05 if options else 1e-4
        torch.testing.assert_close(torch.tensor(own.answers[0].values), model.read(), atol=error, rtol=error)


class Streaming(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.memory, self.hidden, self.gain, self.note, self.table = memory, None, 1.0, None, None

    def prime(self, x):
        self.memory, self.gain, self.note = x.tanh(), 3.0, x

    def step(self, x):
        self.table = torch.arange(8.0) if self.table is None else self.table
        self.hidden = x * self.gain + self.memory + (0 if self.hidden is None else self.hidden)
        return self.hidden + self.table

    def clear(self):
        self.hidden = None


def test_attributes_that_one_method_sets_and_another_reads_are_state():
    captures = captured(Streaming(torch.zeros(2, 8)), prime=(X,), step=(X,), clear=())
    written = {
        name: {program.sources[key].attribute for key in {*program.signature.state} - {*program.signature.read_only}}
        for name, program in ((name, each.program) for name, each in captures.items())
    }
    assert written == {"prime": {"memory", "gain"}, "step": {"hidden"}, "clear": {"hidden"}}
    assert len(turns(captures).turns) == 15


def test_shared_state_that_cannot_be_carried_is_refused_by_name():
    with pytest.raises(anychip.CompileError, match=r"(?s)In step: .*If it reads memory"):
        captured(Streaming(None), prime=(X,), step=(X,))
    methods = {"pick": lambda self: setattr(self, "mode", "b"), "use": lambda self, x: x if self.mode == "a" else -x}
    with pytest.raises(anychip.CompileError, match="keeps state in mode"):
        captured(module(methods, mode="a"), pick=(), use=(X,))


def test_state_that_one_method_needs_in_f32_is_f32_in_all():
    methods = {"put": lambda self, x: self.at.copy_(self.layer(x)), "get": lambda self: self.at.floor()}
    model = module(methods, layer=nn.Linear(8, 8), _at=torch.zeros(2, 8))
    assert captured(model, "bf16", put=(X,))["put"].program.weights["at"].dtype == "bf16"
    assert {each.program.weights["at"].dtype for each in captured(model, "bf16", put=(X,), get=()).values()} == {"f32"}


def test_only_a_large_buffer_that_nothing_else_may_alias_is_written_in_place():
    def write(self, x, at):
        self.large[at], self.small[at], self.copied[at] = x, x, x
        self.copy.copy_(self.copied)

    buffers = {f"_{name}": torch.zeros(4096, 8) for name in ("large", "copied", "copy")}
    (each,) = captured(
        module({"write": write}, **buffers, _small=torch.zeros(9, 8)), write=(X, torch.arange(2))
    ).values()
    assert each.program.signature.in_place == ("large",)
    for at, changes in (([1, 2], True), ([1, 5000], False)):
        assert bool(each.run_graph([X, torch.tensor(at)])[0].any()) == changes


def test_layers_are_joined_where_both_methods_can_join_them():
    methods = {
        "whole": lambda self, x: (self.q(x), self.k(x), self.v(x), self.a(x), self.b(x)),
        "part": lambda self, x: (self.k(x), self.v(x), self.a(x.sin()), self.b(x.cos())),
    }
    layers = {name: nn.Linear(8, 8, bias=False) for name in "qkv"}
    whole, part = weights(module(methods, **layers, a=nn.Linear(8, 8), b=nn.Linear(8, 8)), whole=(X,), part=(X,))
    assert part.items() <= whole.items() and sum(each.size for each in whole.values()) == 5 * 64 + 16
    methods["whole"] = lambda self, x: (self.q(x), self.k(x), self.v(x))
    methods["part"] = lambda self, x: (self.k(x), self.v(x))
    whole, part = weights(module(methods, **layers), whole=(X,), part=(X,))
    assert part.items() <= whole.items() and [each.transform for each in part.values()] == ["concatenate"]


def test_a_matrix_that_only_one_method_would_fold_or_transpose_stays_as_it_is():
    image = torch.randn(1, 4, 5, 5)
    methods = {"both": lambda self, x: self.norm(self.conv(x)), "bare": lambda self, x: self.conv(x)}
    both, bare = weights(module(methods, conv=nn.Conv2d(4, 4, 3), norm=nn.BatchNorm2d(4)), both=(image,), bare=(image,))
    assert bare.items() <= both.items()
    methods = {"encode": lambda self, x: F.linear(x, self.tied), "decode": lambda self, z: z @ self.tied}
    encode, decode = weights(module(methods, tied=nn.Parameter(torch.randn(8, 8))), encode=(X,), decode=(X,))
    assert encode == decode


def test_weights_that_differ_get_different_names():
    methods = {name: lambda self, x, n=n: self.layer(x) * torch.tensor([n] * 8) for name, n in (("a", 2.0), ("b", 3.0))}
    a, b = weights(module(methods, layer=nn.Linear(8, 8)), a=(X,), b=(X,))
    assert len(a.keys() ^ b.keys()) >= 2

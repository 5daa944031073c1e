"""What the tests share: small modules, and the comparison with eager PyTorch."""

import copy
from unittest import mock

import torch
from torch import nn
from torch.utils import _pytree as pytree

import anychip
from anychip.artifact import validation
from anychip.artifact.reference import stored_calls
from anychip.core.dtypes import to_numpy
from anychip.targets import devices, parse_targets

DYNAMIC = torch.export.Dim.DYNAMIC
# The best one that this machine runs. A plain "cpu" would build every variant.
CPU = max((t for t in parse_targets("cpu") if devices.host().runs(t)), key=lambda t: t.rank).name
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.complex64: 1e-4, torch.half: 5e-3, torch.bfloat16: 3e-2}


class Lambda(nn.Module):
    """`function(*inputs, **parts)` as a module."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.names = function, list(parts)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(*inputs, **{name: getattr(self, name) for name in self.names})


def dynamic(*axes):
    """`dynamic_shapes` for a `Lambda`, from a tuple of axes for each input."""
    return (tuple(dict.fromkeys(its_axes, DYNAMIC) for its_axes in axes),)


def assert_same(actual, expected):
    """Element by element, with dtypes and shapes. The absolute tolerance follows the result's own scale."""
    for ours, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs
            continue
        tolerance = _TOLERANCES.get(theirs.dtype, 0)
        sizes = theirs.abs()[theirs.isfinite()].double() if tolerance else torch.zeros(0)
        scale = float(sizes.median()) + float(sizes.clamp(max=1).mean()) if sizes.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def _copy(x):
    """With the same strides, so that each side may write into its own."""
    return copy.deepcopy(x.detach())


def assert_agrees(module, args, kwargs=None, dynamic_shapes=None, other_args=(), targets=(CPU,)):
    """Compile, then call with `args` and each of `other_args` in turn, beside eager PyTorch. Returns the artifact."""
    artifact = anychip.compile(module, args, kwargs, dynamic_shapes, targets)
    validation.check(artifact.manifest)  # as it will be when it is read from a file
    for target in targets:
        model, eager = anychip.load(artifact, device=target.partition(":")[0]), copy.deepcopy(module).eval()
        for inputs in (args, *other_args):
            ours, theirs = (pytree.tree_map_only(torch.Tensor, _copy, (inputs, kwargs or {})) for _ in range(2))
            with torch.no_grad():
                assert_same(model(*ours[0], **ours[1]), eager(*theirs[0], **theirs[1]))
            assert_same(*([x for x in pytree.tree_leaves(each) if torch.is_tensor(x)] for each in (ours, theirs)))
    return artifact


def without_code(module, *args, **options):
    """A compile that ends at the shared IR. Its artifact has the program and PyTorch's answers, and no target."""
    with mock.patch("anychip.compiler.stages.parse_targets", return_value=[]):
        return anychip.compile(module, *args, cache=False, **options)


def without_fusion(monkeypatch):
    """IREE then gets every op, as it gets those that fusion leaves."""
    monkeypatch.setattr("anychip.kernels.loops.generators.find", lambda target: None)


def kernels(artifact, target=CPU):
    """The kernel at each heavy op, in order."""
    return [site.kernel for module in artifact.main.modules if module.target == target for site in module.sites]


def assert_simulates(artifact, module):
    """The simulation that quantization relies on gives PyTorch's answers for this program."""
    from anychip.quantization.simulation import SimulatedCall, Simulation  # a GPU machine has no compiler

    program, held, call = artifact.program(artifact.main), module.state_dict(), stored_calls(artifact, artifact.main)[0]
    sources = {
        name: artifact.constant(artifact.main, name) if source.constant else to_numpy(held[name])
        for name, source in program.sources.items()
    }
    assert call.mismatch(Simulation(program, sources).results([SimulatedCall(call.inputs)])[0]) is None

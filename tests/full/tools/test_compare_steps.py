"""A fault is planted in one kernel of the generation step on one backend. `forward` is right everywhere."""

import pytest
from cases import format1
from cases.format1 import CPU

import anychip
from anychip.comparison import add_traced_code
from anychip.compiler import assembly
from anychip.core.records import replace
from anychip.lowering.ir import graph, rewriter, tensors
from anychip.targets import TARGETS, backend
from anychip.targets.backend import BuildOptions

pytestmark = pytest.mark.usefixtures("vulkan")
STEP, ATTENTION = "generation-step", "layers.0.self_attn"


@pytest.fixture(scope="module")
def faulty():
    """The CPU's paged attention gets a wrong query, in its ordinary and in its traced code."""
    artifact, host = anychip.Artifact.open(format1.path("chat")), backend(TARGETS[CPU].backend)

    def spoil(op, b):
        if not op.origin.module.endswith(ATTENTION):
            return None
        return b.amend(op, tensors.elementwise(b, "mul.Scalar", op.args[0], 30.0), *op.args[1:])

    def build(program, target, options, sound=host.build):
        if target.name == CPU:
            parsed = graph.Module(program.mlir, program.weights)
            roots = frozenset({"anychip.paged_attention"})
            assert rewriter.apply(parsed, rewriter.Pass("spoil", roots, spoil, once=True))
            program = replace(program, mlir=parsed.text())
        return sound(program, target, options)

    step = artifact.step()
    built = build(artifact.program(step), TARGETS[CPU], BuildOptions()).generate()
    artifact = assembly.with_code(artifact, STEP, [built], None)
    runnable = tuple(module for module in artifact.step().modules if module.target in (CPU, "vulkan"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "build", build)
        return add_traced_code(artifact.with_entry(replace(step, modules=runnable)), STEP)


@pytest.mark.slow
def test_the_fault_is_reported_for_the_step_and_that_backend_alone(faulty):
    report = anychip.compare(faulty, [CPU, "vulkan"])
    statuses = {x.device: {name: entry.status for name, entry in x.entries.items()} for x in report.verdicts}
    assert report.differs and statuses == {
        "cpu": {"forward": "agrees", STEP: "differs"},
        "vulkan:0": {"forward": "agrees", STEP: "agrees"},
    }
    wrong = {(each.output, each.against) for each in report["cpu"].measures if not each.ok}
    assert wrong == {("logits", "PyTorch"), ("prefill logits", "vulkan:0"), ("decode logits", "vulkan:0")}


@pytest.mark.slow
def test_the_fault_is_located_in_its_kernel(faulty, tmp_path):
    faulty.save(tmp_path / "traced.anychip")
    verdict = anychip.compare(tmp_path / "traced.anychip", [CPU, "vulkan"], entry=STEP, locate=True)["cpu"]
    finding = verdict.finding
    assert finding.module.endswith(ATTENTION) and finding.blamed and verdict.layers_against == "vulkan:0", finding.text
    assert "vector.paged_attention" in finding.kernels

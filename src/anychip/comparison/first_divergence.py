"""From the traces of two backends to the first module where they part, and the kernel behind it."""

import math
from collections.abc import Mapping

from anychip.artifact.manifest import Module, Probe, SiteChoice
from anychip.comparison.judging import Judge
from anychip.comparison.report import EntryVerdict, Finding, Layer
from anychip.comparison.results import WITNESS, Run, Trace
from anychip.core.records import replace

_SUDDEN = 4  # times the error of its inputs. Rounding, and error that is only passed on, grow more slowly.
_ROUNDING = 1 / 30  # of the tolerance: about what one correct op adds


def yardstick(verdicts: Mapping[str, EntryVerdict], runs: Mapping[str, Run], judge: Judge) -> str | None:
    """The first run that is right, as far as anything shows, and whose trace stands for it."""
    for name, outcome in judge.outcomes(runs).items():
        traced = outcome.trace and outcome.trace.failure is None and outcome.trace.faithful
        differs = name in verdicts and verdicts[name].status == "differs"
        if traced and not differs and all(measure.ok for measure in judge.against_pytorch(outcome)):
            return name
    return None


def locate(verdicts: Mapping[str, EntryVerdict], runs: Mapping[str, Run], judge: Judge) -> dict[str, EntryVerdict]:
    """`verdicts` with their errors by layer, and a finding for each that differs."""
    located, outcomes, first = {}, judge.outcomes(runs), yardstick(verdicts, runs, judge)
    witness = yardstick({}, {name: run for name, run in runs.items() if run.target == WITNESS}, judge)
    for name, verdict in verdicts.items():
        trusted = witness if name == first else first
        ours, theirs = outcomes[name].trace, outcomes[trusted].trace if trusted else None
        if ours and theirs and (layers := _layers(judge.name, ours, theirs)):
            verdict = replace(verdict, layers=layers, layers_against=trusted)
        if verdict.status == "differs" and not all(measure.ok for measure in verdict.measures):
            verdict = replace(verdict, finding=_finding(name, verdict, runs, judge))
        located[name] = verdict
    return located


def _layers(entry: str, ours: Trace, theirs: Trace) -> tuple[Layer, ...]:
    """Each probe's worst error over the calls that both made. Another release may have chosen other probes."""
    places = {probe.id: place for place, probe in enumerate(theirs.probes)}
    calls = [(mine, other) for mine, other in zip(ours.sketches, theirs.sketches, strict=False) if mine and other]
    layers = []
    for place, probe in enumerate(ours.probes):
        if probe.id in places and calls:
            error = max(mine[place].error(other[places[probe.id]]) for mine, other in calls)
            layers.append(Layer(entry, probe.id, probe.origin.module, _plain(probe.op), error))
    return tuple(layers)


def _finding(name: str, verdict: EntryVerdict, runs: Mapping[str, Run], judge: Judge) -> Finding:
    entry, tolerance = judge.workload.entry, judge.layer_tolerance
    trace, other = runs[name].entries[entry.name].trace, verdict.layers_against
    if trace is None:
        return Finding("Not located: these results have no trace. Save them again with --locate.")
    if trace.failure is not None:
        return Finding(f"Not located: the traced code could not be run. {trace.failure}")
    if other is None:
        return Finding(
            "Not located: no backend with a trace gives the right answers, so there are no right values for the layers."
            " Add one with --devices, or --load its results, saved with --locate."
        )
    errors = {layer.id: layer.error for layer in verdict.layers}
    growth = {probe: _growth(probe, errors, tolerance) for probe in trace.probes if probe.id in errors}
    over = [probe for probe in growth if errors[probe.id] > tolerance]
    rebuilt = "" if trace.same_kernels else " The traced code has other kernels than the file's code."
    if not over and not trace.faithful:
        return Finding(
            f"Not located: the fault vanishes in the traced code, where every layer agrees with {other}.{rebuilt}\n"
            "That points to how ops were fused, to a race or uninitialised memory, or to a compiler fault that has been"
            " fixed since. Build the target again with `anychip compile FILE -t TARGET -o FILE`, and compare again."
        )
    probe = next((probe for probe in over if growth[probe] >= _SUDDEN), None) or max(growth, key=growth.__getitem__)
    if growth[probe] < _SUDDEN:
        passes = f" It passes the tolerance {over[0].origin}." if over else ""
        return Finding(f"Not located: against {other}, the error grows suddenly in no layer.{passes}")
    module = entry.module(runs[name].target)
    lines = [*_describe(probe, errors, tolerance, other), _kernels(name, probe, module)]
    if verdict.wrong_by_pytorch:
        lines.append(f"PyTorch's stored answers show that {name} is the wrong side, not {other}.")
    else:
        lines.append(_kernels(other, probe, next((x for x in entry.modules if x.target == runs[other].target), None)))
        lines.append("Either side may be the wrong one: PyTorch's stored answers do not tell them apart.")
    if rebuilt or not trace.faithful:
        changed = "" if trace.faithful else " The traced code gives other outputs than the file's code."
        lines.append(f"This may not be the only fault.{changed}{rebuilt}")
    return Finding("\n".join(lines), probe.origin.module, probe.id, _sites(probe, module), verdict.wrong_by_pytorch)


def _inherited(probe: Probe, errors: Mapping[str, float]) -> float:
    return max((errors.get(feed, 0.0) for feed in probe.feeds), default=0.0)


def _growth(probe: Probe, errors: Mapping[str, float], tolerance: float) -> float:
    before = max(_inherited(probe, errors), _ROUNDING * tolerance)
    return 1.0 if math.isinf(before) else errors[probe.id] / before


def _describe(probe: Probe, errors: Mapping[str, float], tolerance: float, other: str) -> list[str]:
    error, origin = errors[probe.id], probe.origin
    heading = "First module to diverge" if error > tolerance else "Still within tolerance, the error grows most in"
    measured = "has NaNs, infinities or a shape unlike" if math.isinf(error) else f"is off by {error:.1e} from"
    return [
        f"{heading}: {origin.module or 'the top module'}" + (f" ({origin.file}:{origin.line})" if origin.line else ""),
        f"Its {_plain(probe.op)} {measured} that of {other}; its inputs are off by {_inherited(probe, errors):.1e}.",
    ]


def _sites(probe: Probe, module: Module) -> tuple[SiteChoice, ...]:
    """The sites behind a probe, in the file's ordinary code, which is what gave the wrong answer."""
    in_module = (
        [site for site in module.sites if site.module == wanted.module][wanted.number :] for wanted in probe.sites
    )
    return tuple(sites[0] for sites in in_module if sites)


def _kernels(name: str, probe: Probe, module: Module | None) -> str:
    """Words for the kernels behind a probe. The witness has no `module` among the file's ordinary code."""
    own = f"{module.compiler if module else 'the compiler'}'s own code for"
    sites = _sites(probe, module) if module else ()
    words = [f"{site.kernel} ({site.detail})" if site.kernel else f"{own} {site.op}" for site in sites]
    return f"Kernel on {name}: {', '.join(words) or f'{own} {_plain(probe.op)} and the ops that lead to it'}."


def _plain(op: str) -> str:
    return op.removeprefix("anychip.").removeprefix("aten.").partition(".")[0]

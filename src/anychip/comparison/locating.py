"""From the traces of two backends to the first module where they part, and the kernel behind it."""

import math
from collections.abc import Mapping, Sequence

from anychip.artifact.manifest import Entry, SiteChoice
from anychip.artifact.tracing import Probe
from anychip.comparison.judging import Judge
from anychip.comparison.report import Finding, Layer, Verdict
from anychip.comparison.results import WITNESS, Run, Trace
from anychip.core.records import replace

_SUDDEN = 4  # times the error of its inputs. Rounding, and error that is only passed on, grow more slowly.
_ROUNDING = 1 / 30  # of the tolerance: about what one correct op adds


def yardstick(verdicts: Sequence[Verdict], runs: Mapping[str, Run], judge: Judge) -> str | None:
    """The first run that is right, as far as anything shows, and whose trace stands for it."""
    statuses = {verdict.name: verdict.status for verdict in verdicts}
    for name, run in runs.items():
        traced = run.trace and run.trace.failure is None and run.trace.faithful
        if traced and statuses.get(name) != "differs" and all(measure.ok for measure in judge.against_pytorch(run)):
            return name
    return None


def locate(verdicts: Sequence[Verdict], runs: Mapping[str, Run], judge: Judge, tolerance: float) -> list[Verdict]:
    """`verdicts` with their errors by layer, and a finding for each that differs."""
    located = []
    for verdict in verdicts:
        run = runs[verdict.name]
        trusted = yardstick(verdicts, runs, judge)
        if trusted == verdict.name:  # it has a curve of its own only against the witness
            trusted = yardstick((), {name: other for name, other in runs.items() if other.target == WITNESS}, judge)
        ours, theirs = run.trace, runs[trusted].trace if trusted else None
        if ours and theirs and (layers := _layers(ours, theirs)):
            verdict = replace(verdict, layers=layers, layers_against=trusted)
        if verdict.status == "differs":
            finding = _finding(verdict, runs, judge.entry, tolerance)
            verdict = replace(verdict, finding=finding)
        located.append(verdict)
    return located


def _layers(ours: Trace, theirs: Trace) -> tuple[Layer, ...]:
    """Each probe's worst error over the calls. Another release may have chosen other probes."""
    places = {probe.id: place for place, probe in enumerate(theirs.probes)}
    layers = []
    for place, probe in enumerate(ours.probes):
        if probe.id in places:
            calls = zip(ours.sketches, theirs.sketches, strict=True)
            error = max(mine[place].error(other[places[probe.id]]) for mine, other in calls)
            layers.append(Layer(probe.id, probe.origin.module, _plain(probe.op), error))
    return tuple(layers)


def _finding(verdict: Verdict, runs: Mapping[str, Run], entry: Entry, tolerance: float) -> Finding:
    trace, other = runs[verdict.name].trace, verdict.layers_against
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
    sites = _sites(probe, entry, verdict.target)
    lines = [*_describe(probe, errors, tolerance, other), _kernels(verdict.name, probe, sites)]
    if verdict.wrong_by_pytorch:
        lines.append(f"PyTorch's stored answers show that {verdict.name} is the wrong side, not {other}.")
    else:
        lines.append(_kernels(other, probe, _sites(probe, entry, runs[other].target)))
        lines.append("Either side may be the wrong one: PyTorch's stored answers do not tell them apart.")
    if rebuilt or not trace.faithful:
        changed = "" if trace.faithful else " The traced code gives other outputs than the file's code."
        lines.append(f"This may not be the only fault.{changed}{rebuilt}")
    return Finding("\n".join(lines), probe.origin.module, probe.id, sites, verdict.wrong_by_pytorch)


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


def _sites(probe: Probe, entry: Entry, target: str) -> tuple[SiteChoice, ...]:
    """From the file's ordinary code, which is what gave the wrong answer."""
    everyone = [site for module in entry.modules if module.target == target for site in module.sites]
    in_module = ([site for site in everyone if site.module == wanted.module][wanted.number :] for wanted in probe.sites)
    return tuple(sites[0] for sites in in_module if sites)


def _kernels(name: str, probe: Probe, sites: Sequence[SiteChoice]) -> str:
    words = [f"{site.kernel} ({site.detail})" if site.kernel else f"IREE's own code for {site.op}" for site in sites]
    own = f"IREE's own code for {_plain(probe.op)} and the ops that lead to it"
    return f"Kernel on {name}: {', '.join(words) or own}."


def _plain(op: str) -> str:
    return op.removeprefix("anychip.").removeprefix("aten.").partition(".")[0]

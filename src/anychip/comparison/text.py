"""A report in words and tables."""

import textwrap
from collections.abc import Sequence

from anychip.comparison.report import Measure, Report, Verdict

COLUMNS = ("call", "output", "against", "largest", "relative", "tolerance", "cosine", "NaN", "inf", "top-1", "")
_MOST_ROWS = 12


def cells(measure: Measure) -> list[str]:
    found = measure.difference
    verdict = "ok" if measure.ok else "DIFFERS"
    if found.misplaced:
        verdict += ": misplaced NaN or inf"
    elif not measure.ok and found.relative <= measure.tolerance:
        verdict += ": a few elements are far off"
    return [
        measure.call,
        measure.output,
        measure.against + (" (sample)" if measure.sampled else ""),
        f"{found.largest:.1e}",
        f"{found.relative:.1e}",
        f"{measure.tolerance:.1e}",
        f"{found.cosine:.6f}",
        str(found.nans),
        str(found.infinities),
        "-" if found.top1 is None else f"{found.top1:.1%}",
        verdict,
    ]


def conclusion(report: Report) -> str:
    def names(*statuses: str) -> str:
        return ", ".join(verdict.name for verdict in report.verdicts if verdict.status in statuses)

    if report.ok:
        words = f"OK. Agreeing with {report.baseline}: {names('agrees')}."
    elif report.differs:
        groups = {"Differing": names("differs"), "Failed": names("failed"), "Agreeing": names("agrees")}
        words = "NOT OK. " + " ".join(f"{title}: {members}." for title, members in groups.items() if members)
    elif report.verdicts:
        words = f"NOT COMPARED. Only {names('not compared')} ran. Add a device, or --load results from another machine."
    else:
        words = "NOT COMPARED. Nothing ran. Use --save on a machine that can run this file, and --load here."
    return words + (f" Not run: {', '.join(report.not_run)}." if report.not_run else "")


def render(report: Report) -> str:
    blocks = [[f"{report.model}: {report.why}"], *map(_backend, report.verdicts)]
    blocks.append([f"{target}: not run. {reason}" for target, reason in report.not_run.items()])
    blocks += [quantization(report)]
    blocks.append([conclusion(report)])
    return "\n\n".join("\n".join(map(_printable, block)) for block in blocks if block)


def quantization(report: Report) -> list[str]:
    """What it costs, which no backend is to blame for."""
    cost, lines = report.quantization, [str(report.fluency)] if report.fluency else []
    if cost is None:
        return lines
    noisiest = sorted((layer for layer in cost.layers if layer.alone is not None), key=lambda layer: layer.alone or 0)
    shown = [layer for layer in cost.layers if layer in noisiest[:_MOST_ROWS]]
    rows = [(_joined(x.modules), x.scheme, f"{x.alone:.1f}", f"{x.so_far:.1f}") for x in shown]
    table = _table([("layer", "scheme", "signal to noise, dB: alone", "with the layers before"), *rows]) if rows else []
    hidden = len(noisiest) - len(shown)
    return [
        f"The model is {cost}",
        *table,
        *[f"  and {hidden} cleaner ones; --json has them all"] * bool(hidden),
        *lines,
    ]


def _joined(modules: Sequence[str]) -> str:
    parent = modules[0].rpartition(".")[0]
    return " + ".join([modules[0], *(module.removeprefix(f"{parent}.") for module in modules[1:])])


def _backend(verdict: Verdict) -> list[str]:
    lines = [f"{verdict.name}: {verdict.status}  [{verdict.target} on {verdict.description}]"]
    # A model may have hundreds of outputs: the wrong ones are shown first, and then the nearest to being wrong.
    ranked = sorted(verdict.measures, key=lambda measure: (measure.ok, -measure.difference.relative))
    shown = [measure for measure in verdict.measures if measure in ranked[:_MOST_ROWS]]
    if shown:
        lines += _table([COLUMNS, *map(cells, shown)])
    if hidden := ranked[_MOST_ROWS:]:
        lines.append(f"  and {len(hidden)} more, of which {sum(not m.ok for m in hidden)} differ; --json has them all")
    for words in (verdict.failure, verdict.finding and verdict.finding.text):
        lines += textwrap.indent(words or "", "  ").splitlines()
    if verdict.status == "differs" and verdict.finding is None:
        lines.append("  --locate names the layer where this starts.")
    return lines


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _printable(line: str) -> str:
    """Names come from the model and from result files, and must not control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)

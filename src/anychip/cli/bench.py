"""`anychip bench`."""

import argparse
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import anychip
from anychip.cli import bench_load
from anychip.cli import options as shared
from anychip.support.progress import log, printable

if TYPE_CHECKING:
    from anychip.artifact import Artifact
    from anychip.artifact.manifest import Entry
    from anychip.profiling.timing import Timing

_Adder = Callable[[argparse.ArgumentParser], None]
_LINES = 20  # of each table
HELP = "Time each entry of a compiled model, or generation under load, by a file or by a running server."
EXAMPLES = (
    "bench model.anychip --device cuda --inputs in.npz",
    "bench model.anychip --profile",
    "bench chat.anychip --entry generation-step --prompt-tokens 1024 --batch-size 8",
    "bench chat.anychip --num-prompts 500 --input-len 512 --output-len 128",
    "bench --base-url http://127.0.0.1:8000 --num-prompts 500 --request-rate 20",
)


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_llm(parser)
    (file,) = (action for action in parser._actions if action.dest == "file")
    file.nargs, file.required = "?", False
    _add_entries(parser)
    shared.add_json(parser)
    bench_load.add_load(parser)
    bench_load.add_server(parser)


def _add_entries(parser: argparse.ArgumentParser) -> None:
    shared.add_inputs(parser)
    shared.add_entry(parser)
    parser.add_argument(
        "--seconds", type=float, default=2.0, metavar="S", help="the length of each measurement (default: 2)"
    )
    parser.add_argument("--profile", action="store_true", help="also show the time by kernel and by PyTorch module")
    parser.add_argument(
        "--prompt-tokens", type=int, metavar="N", help="the prompt's length for prefill (default: 512, if that fits)"
    )
    parser.add_argument("--batch-size", type=int, default=1, metavar="N", help="sequences in decode (default: 1)")


def run(options: argparse.Namespace) -> int:
    from anychip.artifact.selection import selected
    from anychip.loading import opened

    if (options.file is None) == (options.base_url is None):
        raise anychip.InputError("Give either a FILE or --base-url.")
    if options.base_url is not None:
        _refuse(options, "does not apply to --base-url", shared.add_llm, _add_entries)
        return bench_load.run(options)
    _refuse(options, "needs --base-url, in place of FILE", bench_load.add_server)
    if options.num_prompts is not None:
        _refuse(options, "does not apply with --num-prompts", _add_entries)
        return bench_load.run(options)
    _refuse(options, "needs --num-prompts", bench_load.add_load, shared.add_llm, keep=shared.add_model)
    _check(options)
    artifact = opened(options.file)
    entries, reports = selected(artifact, options.entry), {}
    for name, report in _reports(artifact, entries, options):
        reports[name] = report
        if not options.json:
            lines = [""] * (len(reports) > 1) + [*_lines(name, report)]
            print("\n".join(map(printable, lines)), flush=True)
    if options.json:  # the first entry's keys are also at the top
        print(json.dumps(next(iter(reports.values())) | {"entries": reports}))
    return 0


def _actions(*adders: _Adder) -> list[argparse.Action]:
    parser = argparse.ArgumentParser(add_help=False)
    for add in adders:
        add(parser)
    return parser._actions


def _refuse(options: argparse.Namespace, why: str, *adders: _Adder, keep: _Adder = lambda _: None) -> None:
    """Refuse the options of `adders` that are not at their defaults."""
    kept = {action.dest for action in _actions(keep)}
    for action in _actions(*adders):
        if action.dest not in kept and getattr(options, action.dest) != action.default:
            raise anychip.InputError(f"{'/'.join(action.option_strings)} {why}.")


def _check(options: argparse.Namespace) -> None:
    from anychip.core.paging import MAX_ROWS

    if not math.isfinite(options.seconds):
        raise anychip.InputError(f"--seconds must be a finite number, not {options.seconds}.")
    if options.prompt_tokens is not None and not 1 <= options.prompt_tokens <= 1 << 20:
        raise anychip.InputError(f"--prompt-tokens must be from 1 to {1 << 20}, not {options.prompt_tokens}.")
    if not 1 <= options.batch_size <= MAX_ROWS:
        raise anychip.InputError(f"--batch-size must be from 1 to {MAX_ROWS}, not {options.batch_size}.")


def _reports(
    artifact: "Artifact", entries: "list[Entry]", options: argparse.Namespace
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The methods are closed before the step is loaded, on the same device."""
    from anychip.artifact import selection
    from anychip.support import npz

    device, methods = options.device, [entry for entry in entries if entry.kind == "method"]
    given = {selection.method(artifact, options.entry).name: npz.read(options.inputs)} if options.inputs else {}
    if methods:
        with shared.load_model(artifact, options) as model:
            device = model.device
            for entry in methods:
                if len(methods) > 1 and not entry.cases and entry.name not in given:
                    log.warning("%s has no reference inputs. Time it with --entry and --inputs.", entry.name)
                    continue
                inputs = given[entry.name] if entry.name in given else shared.reference_inputs(artifact, entry)
                yield entry.name, _method(model, entry, inputs, options)
    for entry in (entry for entry in entries if entry.kind == "step"):
        try:
            yield entry.name, _step(artifact, device, options)
        except anychip.DeviceError as error:
            if not methods:
                raise
            log.warning("%s is left out. %s", entry.name, error)


def _method(model: "anychip.Model", entry: "Entry", inputs: Any, options: argparse.Namespace) -> dict[str, Any]:
    from anychip.profiling import profile
    from anychip.profiling.timing import Budget, time_method

    method = model.methods[entry.name]
    timing = time_method("inputs", method, inputs, Budget(options.seconds), model.reset)
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    report = {"device": method.device, "target": method.target, "inputs": shapes, **_figures(timing)}
    if options.profile:
        model.reset()
        report["profile"] = asdict(profile(model, inputs, options.seconds, entry.name))
    return report


def _step(artifact: "Artifact", device: str, options: argparse.Namespace) -> dict[str, Any]:
    from anychip.loading import load_step
    from anychip.profiling import Profile
    from anychip.profiling.timing import Budget, SyntheticSteps
    from anychip.runtime.weight_store import WeightStore

    stepper, _ = load_step(
        artifact, device, WeightStore(artifact, options.weights), options.threads, not options.no_check
    )
    steps = SyntheticSteps(stepper, artifact, options.prompt_tokens, options.batch_size)
    report: dict[str, Any] = {"device": stepper.device.name, "target": stepper.module.target}
    report |= {"prompt_tokens": steps.prompt_tokens, "batch_size": steps.sequences}
    for timing in steps.timings(Budget(options.seconds)):
        report[timing.call] = {"tokens_per_second": timing.tokens_per_second, **_figures(timing)}
    for phase, batch in {"prefill": steps.prefill[0], "decode": steps.decode}.items() if options.profile else ():
        report[phase]["profile"] = asdict(Profile.of(stepper.profile(batch, options.seconds), stepper.module))
    return report


def _figures(timing: "Timing") -> dict[str, Any]:
    return {name: getattr(timing, name) for name in ("calls", "median_ms", "min_ms", "p90_ms")}


def _lines(name: str, report: dict[str, Any]) -> Iterator[str]:
    heading = f"{name}: {report['target']} on {report['device']}"
    if "inputs" in report:
        yield ", ".join([heading, *(f"{each} {shape}" for each, shape in report["inputs"].items())])
        yield from _measured("", report)
        return
    yield f"{heading}, prompts of {report['prompt_tokens']} tokens, decode in batches of {report['batch_size']}"
    for phase in ("prefill", "decode"):
        yield from _measured(f"{phase} {report[phase]['tokens_per_second']:.1f} tokens/s: ", report[phase])


def _measured(start: str, report: dict[str, Any]) -> Iterator[str]:
    figures = ", ".join(f"{key} {report[f'{key}_ms']:.3f} ms" for key in ("median", "min", "p90"))
    yield f"  {start}{figures} ({report['calls']} calls)"
    for title in ("kernel", "module") if "profile" in report else ():
        lines = report["profile"][f"by_{title}"]
        yield from ("", f"{'ms':>9} {'share':>6} {'calls':>6} {'of its limit':>15}  {title}")
        for x in lines[:_LINES]:
            limit = f"{x['of_limit']:.0%} {x['limit']:10}" if x["limit"] else ""
            yield f"{x['ms']:9.3f} {x['share']:6.1%} {x['calls']:6} {limit:>15}  {x['name']}"
        if rest := lines[_LINES:]:
            yield f"{sum(line['ms'] for line in rest):9.3f} {'':29}  {len(rest)} more, which --json lists"
    yield from [""] * (bool(start) and "profile" in report)

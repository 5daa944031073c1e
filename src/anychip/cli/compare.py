"""`anychip compare`."""

import argparse
import json
from pathlib import Path

import anychip
from anychip.cli.options import add_entry, add_inputs, add_json, add_weights
from anychip.support.files import replacing
from anychip.support.overwrites import check_outputs

HELP = "Run each entry of a file on several backends, and say whether they agree and how long they take."
EXAMPLES = (
    "compare model.anychip --devices cpu,vulkan --html report.html",
    "compare model.anychip --save here.results",
    "compare model.anychip --load there.results",
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "--devices", metavar="D,...", help="devices or targets, or none (default: every one that can run the file)"
    )
    add_entry(parser)
    add_inputs(parser)
    add_weights(parser)
    parser.add_argument("--save", metavar="R", help="write the results, for --load on another machine")
    parser.add_argument("--load", metavar="R", nargs="+", action="extend", default=[], help="add saved results")
    parser.add_argument(
        "--timeout", metavar="S", type=float, default=600, help="seconds for one entry on a backend (default: 600)"
    )
    parser.add_argument("--locate", action="store_true", help="name the first module that diverges, and its kernel")
    parser.add_argument(
        "--trace", metavar="OUT", help="only write a copy of FILE on which --locate works without the compiler"
    )
    parser.add_argument("--html", metavar="F", help="write a page with the table and a plot of error by layer")
    parser.add_argument("--text", metavar="F", help="a text on which to measure a quantized language model")
    parser.add_argument(
        "--float", metavar="MODEL", help="what --text measures against (default: the model that was compiled)"
    )
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    if options.trace is not None:
        return _write_traced(options)

    read = [options.file, options.inputs, options.weights, options.text, options.float, *options.load]
    check_outputs(read, (options.save, ".results"), (options.html, ".html"))
    report = anychip.compare(
        options.file,
        options.devices,
        options.inputs,
        options.weights,
        save=options.save,
        load=options.load,
        locate=options.locate or (options.html is not None and "if possible"),
        timeout=options.timeout,
        text=options.text,
        float_model=options.float,
        entry=options.entry,
    )
    print(json.dumps(report.as_dict(), indent=2) if options.json else report)
    if options.html is not None:
        with replacing(Path(options.html)) as file:
            file.write(report.html().encode(errors="replace"))
    if report.differs:
        return 1
    # Saving one backend's results is the first half of a comparison, and all that was asked of this machine.
    return 0 if report.ok or (options.save and report.verdicts) else 2


def _write_traced(options: argparse.Namespace) -> int:
    from anychip.comparison import add_traced_code

    others = ("devices", "inputs", "weights", "save", "load", "locate", "html", "text", "json")
    if given := [f"--{name}" for name in others if getattr(options, name)]:
        raise anychip.AnychipError(f"--trace only writes a file. Give {', '.join(given)} when you compare that file.")
    check_outputs([options.file], (options.trace, ".anychip"))
    add_traced_code(options.file, options.entry).save(options.trace)
    print(f"Wrote {options.trace}. On the other machine, run: anychip compare {options.trace} --locate")
    return 0

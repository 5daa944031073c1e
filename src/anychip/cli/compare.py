"""`anychip compare`."""

import argparse
import json

import anychip
from anychip.cli.options import add_json, add_weights

HELP = "run a file on several backends, and say whether they agree"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "--devices", metavar="D,...", help="devices or targets, or none (default: every one that can run the file)"
    )
    parser.add_argument(
        "--inputs", metavar="in.npz", help="arrays named like forward's parameters (default: the reference)"
    )
    add_weights(parser)
    parser.add_argument("--save", metavar="R", help="write the results, for --load on another machine")
    parser.add_argument("--load", metavar="R", nargs="+", action="extend", default=[], help="add saved results")
    parser.add_argument("--timeout", metavar="S", type=float, default=600, help="seconds for each backend (600)")
    add_json(parser)


def run(options: argparse.Namespace) -> int:
    report = anychip.compare(
        options.file,
        options.devices,
        options.inputs,
        options.weights,
        save=options.save,
        load=options.load,
        timeout=options.timeout,
    )
    print(json.dumps(report.as_dict(), indent=2) if options.json else report)
    if report.differs:
        return 1
    # Saving one backend's results is the first half of a comparison, and all that was asked of this machine.
    return 0 if report.ok or (options.save and report.verdicts) else 2

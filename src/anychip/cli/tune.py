import argparse
import re
from pathlib import Path

import anychip
from anychip.cli.options import add_entry
from anychip.support.overwrites import check_outputs

HELP = "Time the configurations of a file's kernels on this machine, for `anychip compile --tuning`."
EXAMPLES = ("tune model.anychip -o tuning.json", "compile model.anychip --tuning tuning.json -o model.anychip")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "-o", "--output", metavar="tuning.json", required=True, help="the tuning file to write or update"
    )
    parser.add_argument("--device", default="auto", help="auto (default), cpu, cuda or cuda:1")
    parser.add_argument(
        "--at",
        action="append",
        default=[],
        type=_point,
        metavar="SIZES",
        help="dynamic sizes to tune for, such as batch=8,sequence=128; may be repeated"
        " (default: those of the reference, and of a decode and a prefill)",
    )
    add_entry(parser)
    parser.add_argument("--seconds", type=float, default=300.0, metavar="S", help="the time budget (default: 300)")
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: every core that may be used)")


def _point(text: str) -> dict[str, int]:
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*(\d+)\s*", part) for part in text.split(",")]
    if not all(pairs):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes such as batch=8,sequence=128")
    return {pair[1]: int(pair[2]) for pair in pairs if pair}


def run(options: argparse.Namespace) -> int:
    from anychip.kernels.tuning_table import USUAL, TuningTable

    check_outputs([options.file], (output := Path(options.output), ".json"))
    earlier = TuningTable.read(output).records if output.exists() else []
    found = anychip.tune(
        options.file,
        options.device,
        at=options.at,
        seconds=options.seconds,
        threads=options.threads,
        entry=options.entry,
    )
    TuningTable([*earlier, *found.records]).save(output)
    quicker = sum(record.config != USUAL for record in found.records)
    print(f"{output}: {quicker} of {len(found.records)} sites have a quicker configuration")
    return 0

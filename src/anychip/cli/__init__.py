"""The `anychip` command. Results go to stdout and progress to stderr."""

import argparse
import errno
import importlib
import io
import logging
import sys
import textwrap
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import anychip
from anychip.support.progress import log

_COMMANDS = ("compile", "run", "compare", "inspect", "devices", "bench", "tune", "generate", "serve", "completion")
_STATUSES = "Exit status: 0 good, 1 results differ, 2 the command could not be done."
_EXAMPLES = ("compile microsoft/resnet-50 -o resnet.anychip", "run resnet.anychip --image cat.jpg", "compile --help")
_FAILED, _INTERRUPTED = 2, 130


def _texts(description: str, examples: Sequence[str]) -> dict[str, Any]:
    epilog = "\n  anychip ".join(["examples:", *examples])
    formatter = argparse.RawDescriptionHelpFormatter
    return {"description": textwrap.fill(description, 78), "epilog": epilog, "formatter_class": formatter}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="anychip", **_texts(f"{anychip.__doc__} {_STATUSES}", _EXAMPLES))
    parser.add_argument("--version", action="version", version=f"anychip {anychip.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    everywhere = [parser]
    for name in _COMMANDS:
        command = importlib.import_module(f"anychip.cli.{name}")
        everywhere.append(commands.add_parser(name, help=command.HELP, **_texts(command.HELP, command.EXAMPLES)))
        command.configure(everywhere[-1])
        everywhere[-1].set_defaults(run=command.run, parsers=everywhere)
    for each in everywhere:
        each.add_argument(
            "-v", "--verbose", action="store_true", default=argparse.SUPPRESS, help="show details and tracebacks"
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    verbose = getattr(options, "verbose", False)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's text may not fit the terminal's encoding
    handler, level = logging.StreamHandler(sys.stderr), log.level
    log.addHandler(handler)
    log.propagate = False  # a library may give the root logger a handler, which would print every line again
    log.setLevel(logging.DEBUG if verbose else logging.INFO)
    try:
        status = int(options.run(options))
        with suppress(BrokenPipeError):
            sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        return 0
    except Exception as error:
        if verbose:
            traceback.print_exc()
        known = isinstance(error, anychip.AnychipError) or (isinstance(error, OSError) and error.errno == errno.ENOSPC)
        message = (
            error if known else f"{type(error).__name__}: {error}\nThis is a bug in anychip; --verbose shows where."
        )
        print(f"anychip: error: {message}", file=sys.stderr)
        return 1 if isinstance(error, anychip.MismatchError) else _FAILED
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True

import argparse
from typing import Any

HELP = "Print a script that completes anychip's commands, options and files in a shell."
EXAMPLES = (
    "completion bash > ~/.local/share/bash-completion/completions/anychip",
    "completion zsh > ~/.zfunc/_anychip",
)
_FILES = (
    "FILE",
    "MODEL",
    "PATH",
    "R",
    "F",
    "OUT",
    "tuning.json",
    "in.npz",
    "out.npz",
)  # as the options call their values


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "tcsh"])


def run(options: argparse.Namespace) -> int:
    import shtab

    from anychip.targets import TARGETS, backend_names
    from anychip.weights.schemes import SCHEMES

    words = {
        "targets": sorted({*backend_names(), *TARGETS}),
        "device": ["auto", *backend_names()],
        "dtype": ["f32", "tf32", "f16", "bf16"],
        "quantize": list(SCHEMES),
    }
    actions: list[Any] = [action for parser in options.parsers for action in parser._actions]
    for action in actions:
        if action.dest in words:
            action.choices = words[action.dest]  # as suggestions, since the parsers have done their work
        elif action.metavar in (*_FILES, "DIR"):
            action.complete = shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE
    print(shtab.complete(options.parsers[0], options.shell))
    return 0

"""Names for files that say nothing about the machine that they are on."""

import os
import re
from pathlib import Path, PureWindowsPath

_START = re.compile(r"(?<![\w./~-])/(?=[^\s/])")  # of an absolute path
_MAX_LENGTH = 4096  # characters in a path


def source_name(file: str) -> str:
    """A Python file's path from its top package, or else its name."""
    path = Path(file)
    names = [PureWindowsPath(file).name]  # an exported program may come from any system
    for folder in path.parents if path.is_absolute() else ():
        if not os.path.exists(folder / "__init__.py"):
            break
        names.insert(0, folder.name)
    return "/".join(names)


def without_folders(text: str) -> str:
    """`text` with each absolute path cut down to what follows its folder.

    A name may have spaces, and text such as an ONNX node's name may look like a path, so the file system decides.
    """
    kept, position = [], 0
    while found := _START.search(text, position):
        start = end = found.start()
        while (slash := text.find("/", end + 1, start + _MAX_LENGTH)) > 0 and os.path.isdir(text[start:slash]):
            end = slash
        kept.append(text[position:start] if end > start else text[position : start + 1])
        position = end + 1
    return "".join([*kept, text[position:]])

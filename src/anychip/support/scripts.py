"""Run a user's Python file."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anychip.errors import CompileError


@contextmanager
def running(path: Path, name: str) -> Iterator[Any]:
    """Run a file and give its module, which may import its neighbours.

    A failure in the file or in the block is reported under `name`.
    """
    spec = importlib.util.spec_from_file_location(f"anychip_script_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise CompileError(f"There is no file {path}.")
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        spec.loader.exec_module(script)
        yield script
    except Exception as error:
        raise CompileError(f"{name} failed: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)

"""Many transformers layers clamp their result only if it has overflowed, a decision that no graph can hold."""

import linecache
import sys
import traceback
from typing import Any

from torch.overrides import TorchFunctionMode


class AlwaysClamp(TorchFunctionMode):
    """Takes the branch that clamps. Where nothing has overflowed, that changes only f16 values beyond 64,504."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "__bool__":
            frames = traceback.walk_stack(sys._getframe())
            frame, line = next(pair for pair in frames if _package(pair[0]) not in ("torch", "anychip"))
            test, branch = (linecache.getline(frame.f_code.co_filename, line + n).strip() for n in (0, 1))
            if _package(frame) == "transformers" and branch.startswith("clamp_value = torch.finfo"):
                if "not torch.isfinite(" in test:
                    return False
                if "torch.isinf(" in test:
                    return True
        return func(*args, **kwargs or {})


def _package(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]

"""The process's limit on open files, which is often 1,024."""

import sys
from contextlib import suppress

_MACOS_OPEN_MAX = 10240


def raise_limit() -> int | None:
    """Raise it as far as the system allows. Returns the limit, if there is one."""
    if sys.platform == "win32":
        return None
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (max(soft, _MACOS_OPEN_MAX), hard):  # the last one that is accepted holds
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return None if soft == resource.RLIM_INFINITY else soft

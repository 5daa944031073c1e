"""This process's usable memory, as the operating system reports it."""

import re
import sys
from pathlib import Path


def read_report(path: str) -> str:
    """A file of /proc or /sys, or nothing where the system has none."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def usable_bytes() -> int | None:
    """The memory that this process could still take, capped by its container's limit."""
    if sys.platform in ("darwin", "win32"):
        import psutil

        return int(psutil.virtual_memory().available)
    free = [int(kilobytes) << 10 for kilobytes in re.findall(r"MemAvailable:\s*(\d+)", read_report("/proc/meminfo"))]
    for limit, report in (("memory.max", "memory.stat"), ("memory/memory.limit_in_bytes", "memory/memory.stat")):
        maximum = read_report(f"/sys/fs/cgroup/{limit}").strip()
        used = re.search(r"^(?:anon|total_rss) (\d+)", read_report(f"/sys/fs/cgroup/{report}"), re.M)
        free += [int(maximum) - int(used[1])] if maximum.isdigit() and used else []
    return min(free, default=None)

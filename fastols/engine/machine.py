"""The cores and memory that this process may use, which a container's control groups can limit."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_ROOT = Path("/")


def _words(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Give the folders of this process's control group and of those above it, which all bind it."""
    for line in _words(_ROOT / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            # Version 1 has a tree for each controller. Version 2 has one, and names none.
            tree = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
            path = PurePosixPath(group.lstrip("/"))
            yield from (tree / folder for folder in (path, *path.parents))


@functools.cache
def _core_quota() -> float:
    quotas = [math.inf]
    for folder in _cgroup_folders("cpu"):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        words = [word for name in files for word in _words(folder / name)]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas.append(math.ceil(int(words[0]) / int(words[1])))  # time allowed in each period
    return min(quotas)


def usable_cores() -> int:
    """Count the cores that this process may run on, up to its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return int(min(cores or 1, _core_quota()))


@functools.cache
def usable_memory() -> float:
    """Give the bytes of memory, up to this process's quota, or infinity if that is unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError):  # not every system can say
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for folder in _cgroup_folders("memory"):
        words = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        limits += map(int, filter(str.isdecimal, words))
    return min(limit for limit in limits if limit > 0)

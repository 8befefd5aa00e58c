"""Files of compiled code: where they lie, and a checksum that shows when one is damaged."""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import uuid
from pathlib import Path

from numba import config


def _user_folder() -> Path:
    usual = {"win32": "~/AppData/Local", "darwin": "~/Library/Caches"}.get(sys.platform, "~/.cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "fastols")


def _make_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


@functools.cache
def _folders() -> tuple[Path | None, list[Path]]:
    """Give the first folder that can be written, and the others that are read-only.

    An image may have had its kernels compiled into one of those.
    """
    folders = [Path(config.CACHE_DIR, "fastols").absolute()] if config.CACHE_DIR else []
    folders += filter(Path.is_absolute, [Path(__file__).parents[1] / "__pycache__", _user_folder()])
    first = next((at for at, folder in enumerate(folders) if _make_writable(folder)), len(folders))
    later = [folder for folder in folders[first + 1 :] if not os.access(folder, os.W_OK)]
    return next(iter(folders[first:]), None), folders[:first] + later


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def read(name: str) -> bytes | None:
    """Give a file's content, unless every copy is missing or damaged."""
    writable, read_only = _folders()
    for folder in filter(None, [writable, *read_only]):
        with contextlib.suppress(OSError):
            stored = (folder / name).read_bytes()
            if stored[:32] == _checksum(name, stored[32:]):
                return stored[32:]
    return None


def write(name: str, content: bytes) -> None:
    """Replace a file in one step. A failure only costs the next process a compile."""
    if (folder := _folders()[0]) is None:
        return
    partial = folder / f"{uuid.uuid4().hex}.tmp"
    with contextlib.suppress(OSError):
        try:
            partial.write_bytes(_checksum(name, content) + content)
            partial.replace(folder / name)
        finally:
            partial.unlink(missing_ok=True)


def claim(name: str) -> bool:
    """Make an empty file, and tell whether this process was the one that did."""
    if (folder := _folders()[0]) is None:
        return False
    try:
        (folder / name).touch(exist_ok=False)
    except OSError:
        return False
    return True

"""From paths, globs and folders to files, and to the columns that Hive folder names hold."""

import functools
import glob
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from fastols.errors import DataError

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NOTES = (".md", ".txt", ".json", ".crc")


def _in_folder(folder: str) -> list[str]:
    """List the data files below a folder. Writers mark their own files with a leading . or _."""

    def refuse(error: OSError) -> None:
        raise DataError(f"Cannot list {error.filename}: {error.strerror}.") from error

    found = []
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if name[0] not in "._" or "=" in name]
        found += [
            os.path.join(parent, name)
            for name in files
            if name[0] not in "._" and not name.lower().endswith(_NOTES)
        ]
    return sorted(found, key=lambda path: path.split(os.sep))


def find_files(patterns: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """List the files that some paths, globs and folders name, each once, in a fixed order."""
    files: dict[str, str] = {}
    resolved = functools.cache(os.path.realpath)
    for pattern in patterns:
        text = os.path.expanduser(pattern)
        if "://" in text:
            raise DataError(
                f"{text} is not a local path. Open it with pyarrow.dataset, and pass the dataset."
            )
        matches = [text] if os.path.exists(text) else sorted(glob.glob(text, recursive=True))
        if not matches:
            is_glob = any(mark in text for mark in "*?[")
            raise DataError(
                f"No file matches {text}." if is_glob else f"There is no file or folder {text}."
            )
        found = [
            file
            for match in matches
            for file in (_in_folder(match) if os.path.isdir(match) else [match])
        ]
        if not found:
            raise DataError(f"There are no data files in {text}.")
        for file in found:
            folder, name = os.path.split(file)
            is_link = os.path.islink(file)
            files.setdefault(
                os.path.realpath(file) if is_link else os.path.join(resolved(folder), name), file
            )
    if not files:
        raise DataError("The list of paths is empty.")
    return list(map(Path, files.values()))


def partition_columns(files: Sequence[Path]) -> list[dict[str, pa.Scalar]]:
    """Give each file's `name=value` folders. Values are integers only if that loses no spelling."""
    texts = [
        {
            unquote(name): None if value == _HIVE_NULL else unquote(value)
            for name, is_pair, value in (folder.partition("=") for folder in file.parts[:-1])
            if is_pair and name
        }
        for file in files
    ]
    textual = {
        name
        for row in texts
        for name, text in row.items()
        if text is not None and not _PLAIN_INTEGER.fullmatch(text)
    }
    return [
        {
            name: pa.scalar(text, pa.string()).cast(pa.string() if name in textual else pa.int64())
            for name, text in row.items()
        }
        for row in texts
    ]

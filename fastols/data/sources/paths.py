"""From paths, globs and folders to files, and to the text that Hive folder names hold."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any, NamedTuple
from urllib.parse import unquote

from fastols.data.sources.locations import Location, failing_as, locate
from fastols.errors import DataError

_DELTA_LOG = "_delta_log"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_NOTES = (".md", ".txt", ".json", ".crc", "_$folder$")
_WILDCARD = re.compile(r"[*?[]")
_EVERYTHING = ("**", "*")
# The folder that marks each kind of table, whose log says which of its files still count.
_TABLES = {
    _DELTA_LOG: "a Delta table. Pass that folder alone, with filter= for a part of it",
    ".hoodie": "a Hudi table. Open it with the hudi package, and pass its rows as an Arrow table",
    "metadata": "an Iceberg table. Open it with pyiceberg, and pass table.scan().to_arrow()",
}


class Found(NamedTuple):
    """A data file, and the `name=value` folders that it lies in."""

    location: Location
    partition: dict[str, str | None]
    named_by_root: frozenset[str] = frozenset()  # those that the user wrote in the path


def is_delta_table(data: object) -> bool:
    """Know a `DeltaTable` by name, so that deltalake is not imported."""
    return any(
        kind.__name__ == "DeltaTable" and kind.__module__.startswith("deltalake")
        for kind in type(data).__mro__
    )


def names_files(data: object) -> bool:
    """Tell whether data is a path, a URI, a list of them, or a Delta table."""
    items = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(item, str | os.PathLike) for item in items) or is_delta_table(data)


def _matches(name: str, is_folder: bool, pattern: str) -> bool:
    """Match a name. Notes, and what writers hide behind . or _, must be asked for as such."""
    is_hidden = name[0] in "._" and not (is_folder and "=" in name)
    is_note = not is_folder and name.lower().endswith(_NOTES)
    return (
        (not is_hidden or pattern[0] == name[0])
        and (not is_note or pattern.lower().endswith(_NOTES))
        and (pattern in ("*", "**", name) or fnmatchcase(name, pattern))
    )


class _Lister:
    """Lists each folder once."""

    def __init__(self) -> None:
        self._listed: dict[Location, dict[str, bool]] = {}
        self._checked: set[Location] = set()
        self.has_links = False

    def _entries(self, folder: Location, is_deep: bool = False) -> dict[str, bool]:
        """Give the names in a folder, and whether each is a folder."""
        if folder not in self._listed:
            with failing_as(f"Cannot list {folder}"):
                if folder.store:
                    self._list_remote(folder, is_deep)
                else:
                    self._list_local(folder)
        return self._listed[folder]

    def _list_local(self, folder: Location) -> None:
        entries = list(os.scandir(folder))
        if any(map(os.DirEntry.is_symlink, entries)):
            self.has_links = True
            entries = [it for it in entries if not (it.is_symlink() and _leads_back(it.path))]
        self._listed[folder] = {entry.name: entry.is_dir() for entry in entries}

    def _list_remote(self, folder: Location, is_deep: bool) -> None:
        """List a whole tree at once if it is wanted, since each request is slow."""
        from pyarrow import fs

        self._listed[folder] = {}
        for info in folder.remote.get_file_info(fs.FileSelector(folder.path, recursive=is_deep)):
            parent = folder
            *above, name = info.path.strip("/")[len(folder.path.strip("/")) :].strip("/").split("/")
            for part in filter(None, above):
                self._listed.setdefault(parent, {})[part] = True
                parent /= part
            if name:
                self._listed.setdefault(parent, {})[name] = not info.is_file

    def walk(self, folder: Location, pattern: Sequence[str]) -> Iterator[tuple[str, ...]]:
        """Give the parts of each path that matches. A folder that matches gives all of its data."""
        first, *rest = pattern
        entries = self._entries(folder, first == "**")
        if first == "**":
            yield from self.walk(folder, rest or ["*"])
            rest = list(pattern)
        for name, is_folder in [("..", True)] if first == ".." else entries.items():
            if not _matches(name, is_folder, first):
                continue
            if is_folder:
                yield from ((name, *path) for path in self.walk(folder / name, rest or _EVERYTHING))
            elif not rest:
                yield (name,)

    def _has(self, folder: Location, mark: str) -> bool:
        if folder in self._listed:
            is_there = self._listed[folder].get(mark, False)
        else:
            is_there = (folder / mark).kind() == "folder"
        if is_there and mark == "metadata":
            return any(".metadata.json" in name for name in self._entries(folder / mark))
        return is_there

    def refuse_tables(self, folder: Location) -> None:
        """Refuse a folder in or below a table with a log, as its files include deleted rows."""
        while folder not in self._checked and folder.path:
            self._checked.add(folder)
            marks: list[str] = []
            with contextlib.suppress(DataError):  # the folders above may be closed to the user
                marks += (mark for mark in _TABLES if self._has(folder, mark))
            if marks:
                raise DataError(
                    f"The files in {folder.name or '.'} may hold deleted rows, as it is "
                    f"{_TABLES[marks[0]]}."
                )
            folder = folder.parent


def _leads_back(link: str) -> bool:
    """Tell whether a link points to a folder that holds it."""
    home = os.path.join(os.path.realpath(os.path.dirname(link)), "")
    return home.startswith(os.path.join(os.path.realpath(link), ""))


def _pairs(folders: Sequence[str]) -> dict[str, str | None]:
    return {
        unquote(name): None if value in (_HIVE_NULL, "") else unquote(value)
        for name, is_pair, value in (folder.partition("=") for folder in folders)
        if is_pair and name
    }


def _parts(folder: Location) -> list[str]:
    return os.path.normpath(folder.name).split(os.sep)


def _trailing_pairs(parts: Sequence[str]) -> dict[str, str | None]:
    """Read the partition folders that a path ends in. Those above a plain folder are not ours."""
    last_plain = max((at for at, part in enumerate(parts) if "=" not in part), default=-1)
    return _pairs(parts[last_plain + 1 :])


def _search(given: Location, is_folder: bool, lister: _Lister) -> list[Found]:
    """List the data files in a folder, or those that match a glob."""
    root, pattern = given, list(_EVERYTHING) if is_folder else []
    while not is_folder and _WILDCARD.search(root.path) and (not pattern or not root.kind()):
        root, pattern = root.parent, [os.path.basename(root.path), *pattern]
    if not pattern:
        raise DataError(f"There is no file or folder {given}.")
    is_there = is_folder or root.kind() == "folder"
    paths = sorted(set(lister.walk(root, list(filter(None, pattern))))) if is_there else []
    folders = {path[:-1] for path in paths}
    for folder in sorted(folders | ({()} if is_folder else set())):
        lister.refuse_tables(functools.reduce(Location.__truediv__, folder, root))
    if not paths:
        raise DataError(
            f"There are no data files in {given}." if is_folder else f"No file matches {given}."
        )
    above = _trailing_pairs(_parts(root))
    partitions, named = {folder: above | _pairs(folder) for folder in folders}, frozenset(above)
    return [Found(root / "/".join(path), partitions[path[:-1]], named) for path in paths]


def locate_all(given: Any, filesystem: Any = None) -> list[Location]:
    """Read a path or a URI, or a list of them."""
    connected: dict[str, Any] = {}
    items = given if isinstance(given, list | tuple) else [given]
    if not items:
        raise DataError("The list of paths is empty.")
    if "" in items:
        raise DataError("The path is empty.")
    return [locate(item, filesystem, connected) for item in items]


def is_delta_folder(places: Sequence[Location]) -> bool:
    """Tell whether the only place is the folder of a Delta table."""
    is_folder = len(places) == 1 and places[0].kind() == "folder"
    return is_folder and (places[0] / _DELTA_LOG).kind() == "folder"


def find_files(places: Sequence[Location]) -> list[Found]:
    """List the files that some paths, globs and folders name, each once, in a fixed order."""
    lister, kinds = _Lister(), [place.kind() for place in places]
    is_plain = len(places) == 1 and ".." not in places[0].path  # only a link can repeat a file
    folders = {at: _parts(place)[:-1] for at, place in enumerate(places) if kinds[at] == "file"}
    # The root of files that are named one by one is the folder that holds them all.
    levels = zip(*folders.values(), strict=False)
    root = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    above = _trailing_pairs(root)
    real_folders: dict[str, str] = {}

    def identity(file: Location) -> object:
        if file.store or (is_plain and not lister.has_links):
            return file.store, file.path
        folder, name = os.path.split(file.path)
        if folder not in real_folders:
            real_folders[folder] = os.path.realpath(folder)
        is_link = os.path.islink(file.path)
        return os.path.realpath(file) if is_link else os.path.join(real_folders[folder], name)

    files: dict[object, Found] = {}
    for at, place in enumerate(places):
        if at in folders:
            found = [Found(place, above | _pairs(folders[at][len(root) :]), frozenset(above))]
        else:
            found = _search(place, kinds[at] == "folder", lister)
        for file in found:
            files.setdefault(identity(file.location), file)
    return list(files.values())

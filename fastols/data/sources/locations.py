"""Where a file is: on this machine, or on a `pyarrow.fs` file system such as S3."""

import contextlib
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote, unquote

import pyarrow as pa

from fastols.errors import ArgumentError, DataError, FastOLSError

# A question mark begins the settings only before `name=`, since globs have them too.
_URI = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]+)://(?P<login>(?:[^/:@]*:[^@]*@)?(?:[^/@]*@)*)"
    r"(?P<path>.*?)(?P<settings>\?[\w.-]+=.*)?",
    re.DOTALL,
)
_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs"}


@contextlib.contextmanager
def failing_as(message: str) -> Iterator[None]:
    """Turn what a library raises into a `DataError`. Damaged input can raise nearly anything."""
    try:
        yield
    except FastOLSError:
        raise
    except Exception as error:
        raise DataError(f"{message}: {error}") from error


@dataclass(frozen=True)
class Location:
    """A file or a folder, which need not exist."""

    path: str  # absolute if it is local
    name: str = field(compare=False)  # as the user wrote it, less any secrets
    store: str = ""  # the kind of file system, or nothing for this machine's
    remote: Any = field(default=None, compare=False, repr=False)
    stamp_when_read: tuple[int, int | None] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.name

    def __fspath__(self) -> str:
        return self.name if self.store else self.path

    def __truediv__(self, child: str) -> "Location":
        def below(folder: str) -> str:
            return f"{folder.removesuffix('/')}/{child}" if folder else child

        return Location(below(self.path), below(self.name), self.store, self.remote)

    @property
    def parent(self) -> "Location":
        """The folder above. The top is its own parent."""
        path, name = os.path.dirname(self.path), os.path.dirname(self.name)
        is_spelt = os.path.basename(self.name) == os.path.basename(self.path)
        return Location(path, name if is_spelt else path, self.store, self.remote)

    @property
    def suffix(self) -> str:
        """The extension, in lower case."""
        return os.path.splitext(self.path)[1].lower()

    @property
    def filesystem(self) -> Any:
        """The `pyarrow.fs` file system."""
        from pyarrow import fs

        return self.remote if self.store else fs.LocalFileSystem()

    def record(self, stamp: tuple[int, int | None] | None = None) -> "Location":
        """Give the place without the keys that reach it, for a fit, which may be pickled."""
        return Location(self.path, self.name, self.store, None, stamp)

    @property
    def identity(self) -> str | None:
        """Text that knows a file again for as long as it is unchanged, if that can be told."""
        stamp = self.stamp_when_read
        if not self.store and not stamp:
            with contextlib.suppress(OSError):
                stamp = self.stamp()
        path = f"{self.store}://{self.path}" if self.store else os.path.realpath(self.path)
        return f"{path} {stamp[0]} {stamp[1]}" if stamp else None

    def kind(self) -> Literal["file", "folder"] | None:
        """Tell what is here."""
        if not self.store:
            try:
                return "folder" if stat.S_ISDIR(os.stat(self.path).st_mode) else "file"
            except (OSError, ValueError):
                return None
        with failing_as(f"Cannot reach {self}"):
            found = self.remote.get_file_info(self.path).type.name
        return "folder" if found == "Directory" else "file" if found == "File" else None

    def stamp(self) -> tuple[int, int | None]:
        """Give the file's size, and when it last changed."""
        if not self.store:
            status = os.stat(self.path)
            return status.st_size, status.st_mtime_ns
        info = self.remote.get_file_info(self.path)
        if not info.is_file:
            raise FileNotFoundError("There is no such file.")
        return info.size, info.mtime_ns

    def is_same_file(self, other: "Location") -> bool:
        """Tell whether two locations lead to one file, even through links."""
        if self.store or other.store:
            return self == other
        with contextlib.suppress(OSError, ValueError):
            return os.path.samefile(self, other)
        return os.path.realpath(self) == os.path.realpath(other)

    def open(self) -> Any:
        """Open the file, to read at any position."""
        return self.remote.open_input_file(self.path) if self.store else pa.OSFile(self.path)


def _local(path: str, name: str) -> Location:
    if "\0" in path:
        raise ArgumentError(f"{name!r} cannot be a path.")
    # Unlike abspath, this leaves `..` to the system, which knows about links.
    whole = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    return Location(whole if ".." in path else os.path.normpath(whole), name)


def _on(filesystem: Any, path: str, name: str) -> Location:
    from pyarrow import fs

    if any(kind.__name__ == "AbstractFileSystem" for kind in type(filesystem).__mro__):
        if "file" in filesystem.protocol:
            return _local(path, name)
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return _on(filesystem.base_fs, filesystem.base_path + path.lstrip("/"), name)
    if isinstance(filesystem, fs.LocalFileSystem):
        return _local(path, name)
    if not isinstance(filesystem, fs.FileSystem):
        raise ArgumentError(
            f"filesystem must be from pyarrow.fs or fsspec, not a {type(filesystem).__name__}."
        )
    return Location(path.rstrip("/"), name, filesystem.type_name, filesystem)


def _connect(uri: re.Match[str], name: str, connected: dict[str, Any]) -> Any:
    from pyarrow import fs

    if not (scheme := _SCHEMES.get(uri["scheme"].lower())):
        raise DataError(
            f"Cannot reach {name}: only s3://, gs:// and file:// are known. Pass filesystem=, or "
            "work on a local copy."
        )
    login = quote(unquote(uri["login"][:-1]), safe=":")
    bucket = f"{scheme}://{login}{'@' * bool(login)}{uri['path'].partition('/')[0]}"
    address = bucket + (uri["settings"] or "")
    if address in connected:
        return connected[address]
    try:
        return connected.setdefault(address, fs.FileSystem.from_uri(address)[0])
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).replace(address, name)  # Arrow quotes the address, secrets and all
    raise DataError(f"Cannot reach {name}: {cause}")


def locate(given: Any, filesystem: Any = None, connected: dict[str, Any] | None = None) -> Location:
    """Read a path or a URI. Calls that share `connected` connect to each bucket only once."""
    if isinstance(given, Location):
        return given
    text = os.fsdecode(given)
    if not (uri := _URI.fullmatch(text)):
        name = text.rstrip("/") or text
        if filesystem is not None:
            return _on(filesystem, text, name)
        return _local(os.path.expanduser(text), name)
    name = f"{uri['scheme']}://{uri['path'].rstrip('/')}"
    if uri["scheme"].lower() == "file":
        from urllib.request import url2pathname

        path = url2pathname(text.partition("://")[2].removeprefix("localhost"))
        return _local(path, path.rstrip("/") or path)
    if filesystem is None:
        filesystem = _connect(uri, name, {} if connected is None else connected)
    return _on(filesystem, uri["path"], name)

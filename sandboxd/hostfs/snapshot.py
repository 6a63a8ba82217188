"""The file system as a policy sees it: read once, and remembered, so that a later change can be told."""

import contextlib
import errno
import itertools
import os
import stat
from typing import Literal, NamedTuple

from sandboxd.hostfs.paths import ancestors, child, parent, within
from sandboxd.hostfs.spelling import stored_name
from sandboxd_api import errors

Kind = Literal["folder", "link", "file", "socket", "pipe", "device"]
Stamp = tuple[int, ...]

MAX_LINKS = 40  # the kernel's own limit on one lookup
MAX_PATH_CHARACTERS = 4096  # likewise, in bytes. The cost of following a path grows with its square
SETTLED_NS = 50_000_000  # a younger file could change again within its timestamp's tick
_KINDS: dict[int, Kind] = {
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
    stat.S_IFREG: "file",
    stat.S_IFSOCK: "socket",
    stat.S_IFIFO: "pipe",
}


def stamp(path: str) -> Stamp | None:
    """A value that changes when a file's content or a folder's names do."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns


class Trace(NamedTuple):
    """Where a name leads."""

    real: str
    links: tuple[str, ...]
    """The symlinks on the way, in order, each by its own real location."""


class FsSnapshot:
    verify_by_content = True
    """Whether a file may have changed though its stamp has not."""

    def __init__(self) -> None:
        self.nodes: dict[str, os.stat_result | None] = {}
        """Each path that was asked about."""
        self.contents: dict[str, Stamp | None] = {}
        """Each file that was read and each folder that was listed."""
        self.closed: set[str] = set()
        """The folders that would not be searched."""
        self._traces = dict.fromkeys(("", "/"), Trace("/", ()))
        self._kinds: dict[str, Kind | None] = {}
        self._spellings: dict[str, str] = {}
        self._listed: dict[str, set[str]] = {}

    def listings(self) -> "FsSnapshot":
        """For what is looked at only to show it. A change there leaves nothing unprotected."""
        return self

    def entering(self, folder: str) -> None:
        """Called before anything in a folder is looked at, so that a subclass can watch it."""

    def lstat(self, path: str) -> os.stat_result | None:
        if path not in self.nodes:
            self.kind(path)
        return self.nodes[path]

    def is_owned(self, path: str) -> bool:
        """Whether it is this account's, so that a command could change its mode."""
        return bool((found := self.lstat(path)) and found.st_uid == os.geteuid())

    def kind(self, path: str) -> Kind | None:
        """What is at a path that has no symlink above it; None if nothing is."""
        if path in (kinds := self._kinds):
            return kinds[path]
        unknown, node = [], path
        while node not in kinds:  # with no recursion, since a path can be deeper than Python's stack
            self.nodes[node] = kinds[node] = None
            unknown.append((node, node := parent(node)))
        for node, folder in reversed(unknown):
            if (node == "/" or kinds[folder] == "folder") and (found := self._look(folder, node)):
                self.nodes[node], kinds[node] = found, _KINDS.get(stat.S_IFMT(found.st_mode), "device")
        return kinds[path]

    def _look(self, folder: str, path: str) -> os.stat_result | None:
        try:
            self.entering(folder)
            return os.lstat(path)
        except FileNotFoundError:
            pass
        except PermissionError:
            self.closed.add(folder)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG and os.path.basename(path) in os.listdir(folder):
                raise  # too deep for us to protect, though a command could reach it by a relative path
            # A dead network mount is no reason to stop: a command cannot read it either.
            if error.errno not in (errno.ENOTDIR, errno.ENAMETOOLONG, errno.ENOTCONN, errno.ESTALE):
                raise
        return None

    def target(self, link: str) -> str:
        try:
            return os.readlink(link)
        except OSError:  # replaced since it was seen; whoever watches this FsSnapshot will look again
            return link

    def trace(self, path: str) -> Trace:
        """Follows an absolute path as the kernel would, to the disk's own spelling. A missing part stays as written."""
        if found := self._traces.get(path):
            return found
        known, names = path, []
        while not found:  # most paths share all but a name or two
            known, _, name = known.rpartition("/")
            names.append(name)
            found = self._traces.get(known)
        for name in reversed(names):
            found = self._traces[known := f"{known}/{name}"] = self._follow(found, name)
        return found

    def _follow(self, start: Trace, name: str) -> Trace:
        (real, links), todo = start, [name]
        while todo:
            name = todo.pop()
            if name == "..":
                real = parent(real)
            elif name not in ("", "."):
                folder = real
                if self.kind(real := child(folder, name)):
                    real = self._stored(folder, name, real)
                    if len(links) < MAX_LINKS and self.kind(real) == "link":
                        links += (real,)
                        target = self.target(real)
                        todo += target.split("/")[::-1]
                        real = "/" if target.startswith("/") else folder
        return Trace(real, links)

    def _stored(self, folder: str, name: str, path: str) -> str:
        """Rules are compared as text, so each file must have one path, even where case is ignored."""
        if path not in self._spellings:
            self._spellings[path] = child(folder, stored_name(folder, name, self._listed.setdefault(folder, set())))
        return self._spellings[path]

    def real(self, path: str) -> str:
        return self.trace(path).real

    def entries(self, folder: str, limit: int | None = None) -> dict[str, Kind]:
        """A folder's names, or the first `limit` of them, each a "folder", a "link" or else a "file"."""
        self.entering(folder)
        self.contents[folder] = stamp(folder)
        try:
            with os.scandir(folder) as found:
                listed = itertools.islice(found, limit)
                return {e.name: "link" if e.is_symlink() else "folder" if e.is_dir() else "file" for e in listed}
        except PermissionError:
            self.closed.add(folder)
        except (FileNotFoundError, NotADirectoryError):
            pass
        return {}

    def depend_on(self, path: str) -> Stamp | None:
        """Notes that a file's content matters."""
        real = self.real(path)
        self.contents[real] = stamp(real)
        return self.contents[real]

    def read(self, path: str, limit: int) -> bytes:
        """A regular file's content; nothing, if it is missing or of another kind."""
        self.depend_on(path)
        if self.kind(self.real(path)) == "file":
            with contextlib.suppress(FileNotFoundError):
                return read_regular(path, limit)
        return b""


def read_regular(path: str, limit: int) -> bytes:
    """Reads a file without ever waiting on a pipe or running on through a device."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK | os.O_NOCTTY)) as file:
        found = os.fstat(file.fileno())
        if not stat.S_ISREG(found.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file", path)
        if found.st_size > limit:
            raise OSError(errno.EFBIG, f"it is larger than {limit:,} bytes", path)
        return file.read(found.st_size)


def error_for(cause: Exception, usual: type[errors.SandboxdError]) -> type[errors.SandboxdError]:
    """The class to raise for a file that could not be read. For one that is too large, it is a LimitError too."""
    capped = errors.PolicyLimitError, errors.RequestLimitError, errors.SetupLimitError
    is_large = isinstance(cause, OSError) and cause.errno == errno.EFBIG
    return next((kind for kind in capped if is_large and issubclass(kind, usual)), usual)


def check_length(path: str, role: str) -> None:
    if len(path) > MAX_PATH_CHARACTERS:
        raise errors.RequestLimitError(f"cannot use {role}: its path has more than {MAX_PATH_CHARACTERS:,} characters")


def listed_paths(value: str) -> list[str]:
    """The entries of a variable such as PATH, but for those that are too long to lead anywhere."""
    return [path for path in value.split(":") if len(path) <= MAX_PATH_CHARACTERS]


def default_workspace(disk: FsSnapshot, start: str, home: str) -> str:
    """The nearest folder at or above the start, and below home, that holds .git; else the start."""
    for folder in (start, *ancestors(start)):
        if within(home, folder):
            break
        if disk.kind(child(folder, ".git")):
            return folder
    return start

"""The two kinds of private layer, and which paths a command may have changed in each."""

import errno
import marshal
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from sandboxd.hostfs.tree import ExactTree, Tree, is_folder, is_readable, join, open_regular


class Overlay:
    """overlayfs keeps what was written in an upper folder, and marks what was removed."""

    def __init__(self, host: Tree, store: str) -> None:
        self.host, self.tree = host, ExactTree(f"{store}/upper")

    def replaces(self, folder: str) -> bool:
        """Whether none of the host's names in this folder show through."""
        return bool(folder) and self.tree.attribute(folder, "user.overlay.opaque") == b"y"

    def touched(self, path: str, found: os.stat_result) -> bool:
        return True

    def came_from_host(self, path: str) -> bool:
        """Perhaps under another name. A file that was saved by rename has no such mark."""
        return self.tree.attribute(path, "user.overlay.origin") is not None

    def is_unchanged(self, path: str, found: os.stat_result, started: int) -> bool:
        """Whether the host's file is the one that the stage began with."""
        return found.st_ctime_ns <= started

    def removed(self, folder: str, present: dict[str, os.stat_result], replaced: bool) -> Iterator[str]:
        """The names that are gone with no mark of their own."""
        return iter(self.host.entries(folder).keys() - present.keys() if replaced else ())


class Copy:
    """A whole copy, with a note of how each name was at first."""

    def __init__(self, host: Tree, store: str) -> None:
        """Opens what `make_copy` made."""
        self.host, self.tree = host, ExactTree(f"{store}/copy")
        self._first: dict[str, dict[str, tuple[int, ...]]]
        self._hosts: dict[str, tuple[int, int]]
        self._first, self._hosts = marshal.loads(Path(store, "first").read_bytes())

    def replaces(self, folder: str) -> bool:
        return False

    def touched(self, path: str, found: os.stat_result) -> bool:
        folder, _, name = path.rpartition("/")
        return self._first.get(folder, {}).get(name) != _version(found)

    def came_from_host(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        first = self._first.get(folder, {}).get(name)
        return bool(first and not stat.S_ISDIR(first[0]))

    def is_unchanged(self, path: str, found: os.stat_result, started: int) -> bool:
        return found.st_ctime_ns <= started and _host_version(found) == self._hosts.get(path)

    def removed(self, folder: str, present: dict[str, os.stat_result], replaced: bool) -> Iterator[str]:
        return iter(self._first.get(folder, {}).keys() - present.keys())


Layer = Overlay | Copy


def make_copy(host: Tree, store: str, is_hidden: Callable[[str], bool]) -> None:
    """A hidden file or folder stays empty. It may be the daemon's state, with this very copy in it.

    It is closed too, or `git commit -a` would take its emptiness for a change.
    """
    tree, first, hosts = Tree(f"{store}/copy"), {}, dict[str, tuple[int, int]]()
    os.makedirs(tree.top)
    todo = [""]
    for folder in todo:
        with host.folder(folder) as source, tree.folder(folder) as target:
            hidden = {name: is_hidden(f"{host.top}/{join(folder, name)}") for name in os.listdir(source)}
            copied = {name: it for name in hidden if (it := _copy(name, source, target, is_empty=hidden[name]))}
            made = {name: os.lstat(name, dir_fd=target) for name in copied}
        hosts |= {join(folder, name): _host_version(found) for name, found in copied.items()}
        first[folder] = {name: _version(found) for name, found in made.items()}
        todo += [join(folder, name) for name, found in made.items() if is_folder(found) and not hidden[name]]
    Path(store, "first").write_bytes(marshal.dumps((first, hosts)))  # beside the copy, where no command can reach


def _version(found: os.stat_result) -> tuple[int, ...]:
    """The ctime alone would miss a change within the clock tick of the copy."""
    return found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _host_version(found: os.stat_result) -> tuple[int, int]:
    """With no inode, since some file systems change those at any time."""
    return found.st_ctime_ns, found.st_size


def _copy(name: str, source: int, target: int, is_empty: bool) -> os.stat_result | None:
    """Returns what the host had. Leaves out sockets, pipes and devices, and what a command could not have read."""
    try:
        found = os.lstat(name, dir_fd=source)
        if stat.S_ISLNK(found.st_mode):
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
        elif is_folder(found) and is_readable(found) and os.access(name, os.R_OK | os.X_OK, dir_fd=source):
            os.mkdir(name, stat.S_IRUSR if is_empty else stat.S_IMODE(found.st_mode) | stat.S_IRWXU, dir_fd=target)
        elif stat.S_ISREG(found.st_mode):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open_regular(name, source) as old, open(os.open(name, flags, 0o600, dir_fd=target), "wb") as new:
                if not is_empty:
                    shutil.copyfileobj(old, new, 1 << 20)
                new.flush()
                os.fchmod(new.fileno(), 0 if is_empty else found.st_mode & 0o777)
                os.utime(new.fileno(), ns=(found.st_atime_ns, found.st_mtime_ns))  # or make would build everything
        else:
            return None
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EACCES, errno.ELOOP):
            raise
        return None
    return found

"""Writes a stage's changes to the host's tree.

They are first saved whole in the state folder. From then on the apply can be finished, by this daemon or the next, and
no command can change what is being applied.
"""

import contextlib
import errno
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterable
from typing import Any

from sandboxd.runtime.stage.changes import Change
from sandboxd.runtime.stage.tree import Tree, is_folder

_TEMPORARY = ".sandboxd-apply"
_MANIFEST = "manifest.json"

Item = list[Any]
"""A path, its new mode or None to remove it, and the ctime of what the host has there or None."""


def save(changes: Iterable[Change], folder: str, host: Tree) -> list[Item]:
    shutil.rmtree(folder, ignore_errors=True)
    os.makedirs(folder, 0o700)
    items = []
    for number, (path, _, new) in enumerate(changes):
        if new:
            with open(f"{folder}/{number}", "wb") as file:
                file.write(new.data)
        items.append([path, new and new.mode, _ctime(host, path)])
    return items


def commit(folder: str, host: Tree, items: list[Item], emptied: list[str]) -> None:
    """`emptied` are the folders that the stage no longer has, deepest first."""
    with open(f"{folder}/{_MANIFEST}.new", "w") as file:
        json.dump({"version": 1, "workspace": host.top, "items": items, "emptied": emptied}, file)
    os.rename(f"{folder}/{_MANIFEST}.new", f"{folder}/{_MANIFEST}")


def finish(folder: str, on_written: Callable[[str, int | None], object] = lambda *_: None) -> None:
    """Does what a committed apply has left to do, if there is one. It skips a path that has changed since."""
    if not os.path.exists(f"{folder}/{_MANIFEST}"):
        return
    with open(f"{folder}/{_MANIFEST}") as file:
        manifest = json.load(file)
    host = Tree(manifest["workspace"])
    numbered = list(enumerate(manifest["items"]))
    for _, (path, mode, ctime) in numbered:
        if mode is None and ctime is not None and _ctime(host, path) == ctime:
            _remove(host, path, os.unlink)
            on_written(path, None)
    for path in manifest["emptied"]:
        with contextlib.suppress(OSError):  # it still holds ignored files
            _remove(host, path, os.rmdir)
    for number, (path, mode, ctime) in numbered:
        if mode is not None and _ctime(host, path) == ctime:
            _write(host, path, mode, f"{folder}/{number}")
            on_written(path, _ctime(host, path))
    shutil.rmtree(folder)


def _ctime(host: Tree, path: str) -> int | None:
    found = host.lstat(path)
    return found.st_ctime_ns if found and not is_folder(found) else None


def _remove(host: Tree, path: str, how: Callable[..., None]) -> None:
    parent, _, name = path.rpartition("/")
    with host.folder(parent) as fd:
        how(name, dir_fd=fd)


def _write(host: Tree, path: str, mode: int, saved: str) -> None:
    parent, _, name = path.rpartition("/")
    with host.folder(parent, create=True) as fd, open(saved, "rb") as source:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_TEMPORARY, dir_fd=fd)
        try:
            if stat.S_ISLNK(mode):
                os.symlink(source.read(), _TEMPORARY, dir_fd=fd)
            else:
                with open(os.open(_TEMPORARY, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=fd), "wb") as target:
                    shutil.copyfileobj(source, target)
                    os.fchmod(target.fileno(), mode & 0o777)
            if os.geteuid() == 0:  # as in a CI container, whose checkout belongs to the runner's user
                os.chown(_TEMPORARY, (owner := os.fstat(fd)).st_uid, owner.st_gid, dir_fd=fd, follow_symlinks=False)
            os.rename(_TEMPORARY, name, src_dir_fd=fd, dst_dir_fd=fd)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(_TEMPORARY, dir_fd=fd)
            raise OSError(error.errno or errno.EIO, error.strerror, name) from None

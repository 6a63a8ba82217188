"""Looks on disk for repositories: below writable folders, and where a sparse index does not list them."""

import os
from collections import deque
from collections.abc import Callable, Iterable

from sandboxd.hostfs.paths import child
from sandboxd.hostfs.snapshot import FsSnapshot
from sandboxd.policy.git.index import OddIndexError
from sandboxd.policy.paths.globs import MAX_FOLDERS
from sandboxd_api.errors import PolicyError, PolicyLimitError

MAX_DEPTH = 2
# A start must not wait on a folder of data. What lies past these is not searched.
MAX_ENTRIES_EACH, MAX_ENTRIES = 1000, 4000
MAX_SPARSE_FOLDERS = 10_000  # each takes an inotify watch


def is_git_folder(disk: FsSnapshot, folder: str) -> bool:
    return all(disk.kind(child(folder, name)) for name in ("HEAD", "objects", "refs"))


def child_repositories(
    disk: FsSnapshot, roots: Iterable[str], writable: Callable[[str], bool]
) -> tuple[list[str], list[str]]:
    """The work trees and bare repositories up to two levels below those roots that are no work trees themselves.

    Also returns the folders that could not be searched, and that a command could open up with chmod.
    """
    found, closed, left = [], [], MAX_ENTRIES
    todo = deque((root, 0) for root in roots if disk.kind(root) == "folder" and not disk.kind(child(root, ".git")))
    while todo and left:
        folder, depth = todo.popleft()
        entries = disk.entries(folder, min(left, MAX_ENTRIES_EACH))
        left -= len(entries)
        for path in sorted(child(folder, name) for name, kind in entries.items() if kind == "folder"):
            if not writable(path):
                continue
            if not os.access(path, os.R_OK | os.X_OK):
                disk.depend_on(path)
                closed += [path] if disk.is_owned(path) else []
            elif disk.kind(child(path, ".git")) or is_git_folder(disk, path):
                found.append(path)
            elif depth + 1 < MAX_DEPTH:
                todo.append((path, depth + 1))
    return list(dict.fromkeys(found)), closed


def all_work_trees(disk: FsSnapshot, roots: Iterable[str], writable: Callable[[str], bool]) -> list[str]:
    """Those in the writable folders at any depth. It follows no symlink."""
    found, todo = [], [root for root in roots if disk.kind(root) == "folder"]
    seen = set(todo)
    for folder in todo:
        try:
            entries = disk.entries(folder)
        except OSError as error:
            raise PolicyError(f"cannot look for repositories in {folder:.200}: {error.strerror}") from None
        if entries.pop(".git", None):
            found.append(folder)
        below = (child(folder, name) for name, kind in entries.items() if kind == "folder")
        todo += (path for path in below if path not in seen and writable(path))
        if len(todo) > MAX_FOLDERS:
            raise PolicyLimitError(
                f"cannot look for the repositories that filesystem.protect covers: more than {MAX_FOLDERS:,} folders "
                "are writable. Pick a smaller workspace, or add a large folder to read"
            )
    return found


def below_sparse_entries(disk: FsSnapshot, git_folder: str, folders: Iterable[str]) -> list[str]:
    """The work trees in folders that a sparse index lists as one entry each. Any of them may be a gitlink.

    The entry's tree object would say which. But a command can rewrite or replace that object, and a partial clone
    may lack it. The folders themselves are usually not checked out, so they are quick to search.
    """
    found, todo = [], [path for path in map(disk.real, folders) if disk.kind(path) == "folder"]
    for folder in todo:
        entries = disk.entries(folder)
        if ".git" in entries:
            found.append(folder)
        links = (child(folder, name) for name, kind in entries.items() if kind == "link")
        found += (link for link in links if disk.kind(disk.real(child(link, ".git"))))
        todo += (child(folder, name) for name, kind in entries.items() if kind == "folder" and name != ".git")
        if len(todo) > MAX_SPARSE_FOLDERS:
            raise OddIndexError(git_folder, f"over {MAX_SPARSE_FOLDERS:,} folders lie outside its sparse checkout")
    return found

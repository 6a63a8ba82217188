"""One sandbox's stage. Its methods block, so they run in a thread."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

from sandboxd.policy import git
from sandboxd.policy.disk import Disk, ancestors, child
from sandboxd.policy.protect import protect
from sandboxd.policy.resolve import Resolved
from sandboxd.runtime.stage import apply, changes, patch
from sandboxd.runtime.stage.changes import Change
from sandboxd.runtime.stage.layer import Copy, Layer, Overlay
from sandboxd.runtime.stage.tree import Tree, is_folder, join
from sandboxd_client import ConflictError, Denial, LimitError, SetupError

MAX_PATCH_BYTES = 2 << 30
_FIX = "If it does not belong in the patch, remove it or add it to .gitignore"


class Stage:
    def __init__(self, resolved: Resolved, folder: str) -> None:
        self._resolved, self._folder = resolved, folder
        self._host = Tree(resolved.places.workspace)
        self._started = time.time_ns()
        self._applied: dict[str, int | None] = {}
        """The ctime of what we have put at each path, which is no change by the host."""
        self._lock = threading.Lock()
        self._layer: Layer = Overlay(self._host, child(folder, "0"))
        self.stores = {root: child(folder, str(number)) for number, root in enumerate(resolved.staged)}
        """For each staged folder; the workspace is the first."""
        self.copied = False

    def wants_copy(self) -> bool:
        """An unprivileged overlay cannot take over files of another owner or group."""
        found = os.stat(self._host.top)
        return self._resolved.stage == "copy" or (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid())

    def copy(self) -> None:
        self._layer = [Copy(Tree(root), store) for root, store in self.stores.items()][0]  # noqa: RUF015
        self.copied = True

    def diff(self, out: BinaryIO) -> list[Denial]:
        """Writes the patch. Returns a denial for each change that is left out as protected."""
        with self._lock, _explained("compare"):
            left_out: list[Denial] = []
            algorithm = git.hash_algorithm(Disk(), self._host.top)
            for change in self._changes(left_out):
                out.write(patch.format_change(change, algorithm))
                if out.tell() > MAX_PATCH_BYTES:
                    raise LimitError(f"cannot make a patch of more than 2 GiB, at {change.path}. {_FIX}")
            return left_out

    def apply(self, announce: Callable[[list[str]], None]) -> list[Denial]:
        """`announce` hears of the paths before any is written, and can stop that by raising."""
        folder = child(self._folder, "apply")
        with self._lock:
            left_out: list[Denial] = []
            with _explained("apply", "Put that right, and apply again to finish"):
                apply.finish(folder, self._applied.__setitem__)
            with _explained("compare"):
                items = apply.save(self._changes(left_out), folder, self._host)
                emptied = self._check({path: mode is not None for path, mode, _ in items})
            announce([path for path, _, _ in items])
            with _explained("apply", "Put that right, and apply again to finish"):
                apply.commit(folder, self._host, items, emptied)
                apply.finish(folder, self._applied.__setitem__)
            return left_out

    def _changes(self, left_out: list[Denial]) -> Iterator[Change]:
        disk, top = Disk(), self._host.top
        protection = protect(dataclasses.replace(self._resolved, stage=False), disk)
        closed = [rule for rule in protection.rules if not protection.rules.writable(rule.path)]
        on_the_way = {folder: rule for rule in closed for folder in ancestors(rule.path)}
        on_the_way |= {link: rule for name, rule in protection.names.items() for link in disk.trace(name).links}
        survey = changes.Survey(self._layer, git.excludes(disk, top), lambda: git.tracked(disk, top))
        # What was added, applied and then removed leaves no mark in the layer.
        gone = {path: False for path, ctime in self._applied.items() if ctime and not self._layer.tree.lstat(path)}
        allowed = {}
        for path, kept in (gone | survey.candidates()).items():
            full = child(top, path)
            rule = on_the_way.get(full) if protection.rules.writable(full) else protection.rules.decide(full)
            if not rule:
                allowed[path] = kept
            elif kept:
                left_out.append(
                    Denial("write", full, str(rule), None, True, "It stays in the stage, and out of the patch.")
                )
        return changes.compare(self._layer, changes.in_order(allowed))

    def _check(self, paths: dict[str, bool]) -> list[str]:
        """Refuses if the host has been there first. Returns the folders that have to go, deepest first."""
        conflicts, emptied = [], set()
        for path, kept in paths.items():
            found = self._host.lstat(path)
            parents = [folder[1:] for folder in ancestors("/" + path) if folder != "/"]
            if found and is_folder(found):
                inside, folders = self._content(path)
                emptied.update(folders)
                conflicts += [other for other in inside if other not in paths]
            elif found:
                if found.st_ctime_ns > self._started and found.st_ctime_ns != self._applied.get(path):
                    conflicts.append(path)
            elif self._applied.get(path) or (path not in self._applied and self._layer.came_from_host(path)):
                conflicts.append(path)  # the host has removed it
            if kept:
                blocked = (other for other in parents if (it := self._host.lstat(other)) and not is_folder(it))
                conflicts += [other for other in blocked if paths.get(other, True)]
            else:
                emptied.update(other for other in parents if not is_folder(self._layer.tree.lstat(other)))
        if conflicts:
            more = f" and {len(conflicts) - 5} more" if len(conflicts) > 5 else ""
            raise ConflictError(
                f"cannot apply the stage: the host has changed {', '.join(sorted(set(conflicts))[:5])}{more} "
                "meanwhile, or has it in the stage's way. Nothing was written. Take the diff, and merge it"
            )
        return sorted(emptied, reverse=True)

    def _content(self, top: str) -> tuple[list[str], list[str]]:
        """The files in a folder of the host's, and its folders with itself."""
        files, folders = list[str](), [top]
        for folder in folders:
            for name, found in self._host.entries(folder).items():
                (folders if is_folder(found) else files).append(join(folder, name))
        return files, folders


@contextlib.contextmanager
def _explained(verb: str, fix: str = _FIX) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot {verb} {error.filename or 'the stage'}: {error.strerror}. {fix}") from None

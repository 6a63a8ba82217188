"""What a worker process does for a stage: copies, compares and applies. It all blocks, and a command sizes it."""

import contextlib
import dataclasses
import functools
import marshal
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from sandboxd.hostfs.paths import ancestors, child, parent, within
from sandboxd.hostfs.snapshot import FsSnapshot
from sandboxd.hostfs.spelling import fold, ignores_case
from sandboxd.hostfs.tree import CapError, ExactTree, Tree, is_folder, is_tracked_kind, join
from sandboxd.policy.paths.rules import Access, Rule
from sandboxd.policy.protect import protect
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd.staging import apply, changes, commits, patch
from sandboxd.staging.changes import Change
from sandboxd.staging.journal import ApplyJournal
from sandboxd.staging.layer import Copy, Layer, Overlay, make_copy
from sandboxd.staging.repository import Repository
from sandboxd_api.errors import ConflictError, LimitError, SetupError, SetupLimitError
from sandboxd_api.types import Denial

MAX_PATCH_BYTES = 2 << 30
_FIX = "If it does not belong in the patch, remove it or add it to .gitignore"
_RETRY = "Put that right, and apply again to finish"


class Prepared(NamedTuple):
    """What an apply is about to write."""

    paths: list[str]
    left_out: list[Denial]
    git_folder: str
    branches: dict[str, str]
    """The new branches in that folder, each with its commit."""


class StageWork:
    """Sent to a worker for one step. What must outlast the step, and grows with the tree, is kept in `folder`."""

    def __init__(self, resolved: ResolvedPolicy, folder: str, started: int, copied: bool) -> None:
        self._resolved, self._folder, self._started, self._copied = resolved, folder, started, copied
        self._host, self._journal = ExactTree(resolved.places.workspace), ApplyJournal(folder)

    @functools.cached_property
    def _layer(self) -> Layer:
        return (Copy if self._copied else Overlay)(self._host, child(self._folder, "0"))

    @functools.cached_property
    def _applied(self) -> dict[str, int | None]:
        """The ctime of what we have put at each path, which is no change by the host."""
        return self._read_ctimes("applied-files")

    @functools.cached_property
    def _folders(self) -> dict[str, int | None]:
        """And the ctime that we left on each folder."""
        return self._read_ctimes("applied-folders")

    def copy(self, stores: dict[str, str]) -> None:
        rules = self._resolved.rules
        shown = [rule.path for rule in rules if rule.access is not Access.HIDE]

        def is_hidden(path: str) -> bool:
            return rules.decide(path).access is Access.HIDE and not any(within(other, path) for other in shown)

        try:
            for root, store in stores.items():
                make_copy(Tree(root), store, is_hidden)
        except CapError as error:
            raise SetupLimitError(f"cannot copy {error.filename}: {error.strerror}") from None

    def diff(self, out: BinaryIO) -> list[Denial]:
        """Writes the patch. Returns a denial for each change that is left out as protected."""
        with _explained("compare"):
            left_out: list[Denial] = []
            repository = Repository(FsSnapshot(), self._host.top)
            for change in self._changes(repository, left_out):
                out.write(patch.format_change(change, repository.algorithm))
                if out.tell() > MAX_PATCH_BYTES:
                    raise LimitError(f"cannot make a patch of more than 2 GiB, at {change.path}. {_FIX}")
            out.flush()
            return left_out

    def prepare(self) -> Prepared:
        """Saves the changes and the commits, and leaves the host's tree as it is."""
        with _explained("compare"):
            left_out: list[Denial] = []
            repository = Repository(FsSnapshot(), self._host.top)
            items = apply.save(self._changes(repository, left_out), self._journal.files, self._host)
            emptied = self._check({item.path: item.mode is not None for item in items}, repository)
            exact = apply.Exact(self._new_folders(items), {})
            apply.prepare(self._journal.files, self._host, items, emptied, self._resolved.umask, exact)
            own, common = repository.git_folders or ("", "")
            branches = self._prepare_commits(own, common, repository.algorithm, left_out)
        refs = [os.path.relpath(f"{common}/refs/heads/{name}", self._host.top) for name in branches]
        return Prepared([item.path for item in items] + refs, left_out, common, branches)

    def _new_folders(self, items: list[apply.Item]) -> dict[str, int]:
        """The modes of those that the host lacks, and that are more private than the umask would make them."""
        usual = 0o777 & ~self._resolved.umask
        folders = {above[1:] for item in items if item.mode for above in ancestors("/" + item.path)} - {""}
        staged = {path: self._layer.tree.lstat(path) for path in folders if not is_folder(self._host.lstat(path))}
        modes = {path: (found.st_mode | stat.S_IRWXU) & usual for path, found in staged.items() if found}
        return {path: mode | self._shared(path) for path, mode in modes.items() if mode != usual}

    def _shared(self, path: str) -> int:
        """The set-group-ID bit, if a folder that is made here would inherit it."""
        nearest = next(it for above in ancestors("/" + path) if is_folder(it := self._host.lstat(above[1:] or ".")))
        return nearest.st_mode & stat.S_ISGID if nearest else 0

    def _prepare_commits(self, own: str, common: str, algorithm: str, left_out: list[Denial]) -> dict[str, str]:
        """Returns the new branches. Commits that fail a check are left out, all of them, and the files still go."""
        folder, host, umask = self._journal.commits, Tree(common), self._resolved.umask
        with contextlib.suppress(FileNotFoundError):  # an apply that was cancelled may have prepared some
            shutil.rmtree(folder)
        roots = [(at, root) for at, root in enumerate(self._resolved.staged) if common and within(common, root)]
        writable = (self._resolved.rules.writable(child(common, name)) for name in ("objects", "refs/heads"))
        if not roots or not within(own, common) or self._resolved.git_read_only or not all(writable):
            return {}
        at, root = roots[0]
        stage = Tree(f"{self._folder}/{at}/{'copy' if self._copied else 'upper'}")
        places = (path[len(root) :].lstrip("/") for path in (common, child(own, "HEAD")))
        finder = commits.CommitFinder(host, stage, next(places), next(places), algorithm, umask)
        try:
            items = apply.save(finder.changes(), folder, host)
        except commits.UnusableError as error:
            advice = "They stay in the stage. Their changes to files are applied."
            left_out.append(Denial("write", common, f"the stage's commits cannot be kept: {error}", None, True, advice))
            return {}
        if finder.branches:  # each is written only where the host still has nothing
            apply.prepare(folder, host, [item._replace(found=None) for item in items], [], umask)
        return finder.branches

    def commit(self) -> None:
        """Writes what `prepare` saved."""
        with _explained("apply", _RETRY):
            self._journal.commit()
        if skipped := self.finish():
            raise SetupError(f"cannot apply {_some(skipped)}: the host wrote there just now. The rest is done")

    def finish(self) -> list[str]:
        """As `apply.finish`, and notes the ctimes that it leaves."""
        written: list[str] = []

        def note(path: str) -> None:
            written.append(path)
            self._applied[path] = self._ctime(path)

        with _explained("apply", _RETRY):
            try:
                return self._journal.finish(note)
            finally:
                folders = {above[1:] for path in written for above in ancestors("/" + path)}
                self._write_ctimes("applied-files", self._applied)
                self._write_ctimes("applied-folders", self._folders | {it: self._ctime(it or ".") for it in folders})

    def _ctime(self, path: str) -> int | None:
        found = Tree(self._host.top).lstat(path)
        return found.st_ctime_ns if found else None

    def _read_ctimes(self, name: str) -> dict[str, int | None]:
        path = Path(self._folder, name)
        return dict(marshal.loads(path.read_bytes())) if path.exists() else {}

    def _write_ctimes(self, name: str, ctimes: dict[str, int | None]) -> None:
        (new := Path(self._folder, f"{name}.new")).write_bytes(marshal.dumps(ctimes))
        new.rename(Path(self._folder, name))

    def _changes(self, repository: Repository, left_out: list[Denial]) -> Iterator[Change]:
        disk, top = FsSnapshot(), self._host.top
        survey = changes.ChangeFinder(self._layer, repository)
        # What was added, applied and then removed leaves no mark in the layer.
        gone = {path: False for path, ctime in self._applied.items() if ctime and not self._layer.tree.lstat(path)}
        # Nor does a file whose folder was moved away, applied and then moved back.
        removed = (path for path, ctime in self._applied.items() if not ctime)
        back = {path: True for path in removed if is_tracked_kind(self._layer.tree.lstat(path))}
        if not (candidates := gone | back | survey.candidates()):
            return iter(())
        protection = protect(dataclasses.replace(self._resolved, stage=False), disk)
        closed = [rule for rule in protection.rules if not protection.rules.writable(rule.path)]
        # A granted file is no repository, though a .git below it is protected in case it becomes a folder.
        roots = (root for root in self._resolved.roots if root[len(top) + 1 :] in candidates and within(root, top))
        files = {
            root for root in roots if (it := self._layer.tree.lstat(root[len(top) + 1 :])) and stat.S_ISREG(it.st_mode)
        }
        closed = [rule for rule in closed if parent(rule.path) not in files or disk.kind(parent(rule.path)) == "folder"]
        on_the_way = {folder: rule for rule in closed for folder in ancestors(rule.path)}
        on_the_way |= {link: rule for name, rule in protection.names.items() for link in disk.trace(name).links}
        folded = [{fold(path): rule for path, rule in it.items()} for it in ({r.path: r for r in closed}, on_the_way)]
        allowed = {}
        for path, kept in candidates.items():
            full = child(top, path)
            rule = on_the_way.get(full) if protection.rules.writable(full) else protection.rules.decide(full)
            if not (rule := rule or self._rule_of_other_spelling(path, *folded)):
                allowed[path] = kept
            elif kept:
                left_out.append(
                    Denial("write", full, str(rule), None, True, "It stays in the stage, and out of the patch.")
                )
        return changes.compare(self._layer, changes.in_order(allowed))

    def _rule_of_other_spelling(self, path: str, closed: dict[str, Rule], on_the_way: dict[str, Rule]) -> Rule | None:
        """The rule that a new name would break where case is ignored. Both tables have folded paths.

        It holds on every file system, since a patch may be applied on another.
        """
        for name in _lineage(path):
            full = child(self._host.top, name)
            rule = closed.get(fold(full)) or (on_the_way.get(fold(full)) if name == path else None)
            if rule and rule.path != full and not self._host.lstat(name):
                return rule
        return None

    def _check(self, paths: dict[str, bool], repository: Repository) -> list[str]:
        """Refuses if the host has been there first. Returns the folders that have to go, deepest first."""
        conflicts, emptied = [], set()
        for path, kept in paths.items():
            found = self._host.lstat(path)
            parents = {folder[1:]: self._host.lstat(folder[1:]) for folder in ancestors("/" + path) if folder != "/"}
            folders = {name: it for name, it in parents.items() if it and is_folder(it)}
            if found and is_folder(found):
                inside, below = self._content(path)
                emptied.update(below)
                conflicts += [other for other in inside if other not in paths]
            elif found:
                if not self._is_known(path, found):
                    conflicts.append(path)
                # A folder that was moved here has a later ctime and its old mtime, and its files show nothing.
                moved = (n for n, it in folders.items() if it.st_ctime_ns > max(self._started, it.st_mtime_ns))
                conflicts += [n for n in moved if folders[n].st_ctime_ns != self._folders.get(n)]
            elif self._was_removed(path, next(iter(folders), ""), repository):
                conflicts.append(path)
            if kept:
                conflicts += [n for n, it in parents.items() if it and n not in folders and paths.get(n, True)]
            else:
                emptied.update(other for other in parents if not is_folder(self._layer.tree.lstat(other)))
        if conflicts:
            raise ConflictError(
                f"cannot apply the stage: the host has changed {_some(conflicts)} meanwhile, or has it in the stage's "
                "way. Nothing was written. Read the stage's files, and merge them by hand"
            )
        if clashes := list(self._clashes(paths, emptied)):
            raise ConflictError(
                f"cannot apply the stage: the host's file system takes {_some(clashes)} for one name. Nothing was "
                "written. Rename or remove one of them"
            )
        return sorted(emptied, reverse=True)

    def _is_known(self, path: str, found: os.stat_result) -> bool:
        """Whether the host's file is the one that we last put there, or else the one that the stage began with."""
        if path in self._applied:
            return found.st_ctime_ns == self._applied[path]
        return self._layer.is_unchanged(path, found, self._started)

    def _clashes(self, paths: dict[str, bool], emptied: set[str]) -> Iterator[str]:
        """The new names that are other spellings of one that stays, or of each other."""
        first: dict[str, str] = {}
        for name in sorted({name for path, kept in paths.items() if kept for name in _lineage(path)}):
            if (other := first.setdefault(fold(name), name)) != name and ignores_case(self._host.top):
                yield f"{other} and {name}"
            elif (other := self._host.stored(name)) != name and (found := self._host.lstat(other)):
                if not is_folder(found):
                    stays = paths.get(other, True)
                else:  # a folder can take its new spelling with all that it holds, but cannot become a file
                    is_full = name in paths and any(file not in paths for file in self._content(other)[0])
                    stays = is_full or other not in emptied
                if stays:
                    yield f"{other} and {name}"

    def _was_removed(self, path: str, folder: str, repository: Repository) -> bool:
        """Whether the host had a file that it now lacks. `folder` is the nearest above it that the host has."""
        if path in self._applied:
            return bool(self._applied[path])
        if self._copied:
            return self._layer.came_from_host(path)
        # An overlay keeps no list of what was there, so this errs towards yes once the host has changed the folder.
        around, staged = self._host.lstat(folder or "."), self._layer.tree.lstat(path)
        if not around or around.st_ctime_ns <= self._started or around.st_ctime_ns == self._folders.get(folder):
            return False
        only_moved = staged and staged.st_mtime_ns < self._started
        return repository.tracks(path) or (self._layer.came_from_host(path) and not only_moved)

    def _content(self, top: str) -> tuple[list[str], list[str]]:
        """The files in a folder of the host's, and its folders with itself."""
        files, folders = list[str](), [top]
        for folder in folders:
            for name, found in self._host.entries(folder).items():
                (folders if is_folder(found) else files).append(join(folder, name))
        return files, folders


def _lineage(path: str) -> list[str]:
    """A relative path, and the folders above it."""
    return [path, *(folder[1:] for folder in ancestors("/" + path) if folder != "/")]


def _some(paths: list[str]) -> str:
    names = sorted(set(paths))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


@contextlib.contextmanager
def _explained(verb: str, fix: str = _FIX) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = SetupLimitError if isinstance(error, CapError) else SetupError
        raise kind(f"cannot {verb} {error.filename or 'the stage'}: {error.strerror}. {fix}") from None

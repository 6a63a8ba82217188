"""Keeps the changes to protected paths that commands wanted, until the user accepts or drops them.

A held change belongs to a workspace, and outlives its sandbox and the daemon. Nothing here writes to the host's tree.
"""

import contextlib
import hashlib
import logging
import os
import secrets
import shlex
import stat
import threading
import time
from collections.abc import Iterator
from dataclasses import replace

from sandboxd.guard import held_records
from sandboxd.guard.held_records import MAX_FILE_BYTES, Held, State, UnreadableError, read_host, same, summarize
from sandboxd.hostfs.paths import child, parent, within
from sandboxd.hostfs.removal import remove_tree
from sandboxd.hostfs.tree import Entry
from sandboxd.policy.git import config_filter
from sandboxd_api.errors import LimitError, SetupError
from sandboxd_api.locations import Locations
from sandboxd_api.types import Denial

# For one workspace, with the versions that were replaced. What was moved does not count: it must go somewhere.
MAX_CHANGES, MAX_BYTES = 2000, 256 << 20
MAX_SHELVES = 4096  # workspaces whose records stay in memory: more than can have a sandbox at once
_log = logging.getLogger(__name__)


class HeldStore:
    """One for each daemon. Its methods block, and any thread may call them. Paths are absolute and real."""

    def __init__(self, locations: Locations) -> None:
        self.locations = locations
        self._shelves: dict[str, _Shelf] = {}
        """The one that was used longest ago comes first."""
        self._lock = threading.Lock()

    def hold(
        self, workspace: str, path: str, old: Entry | None, new: Entry | None, reason: str, *, git_config: bool = False
    ) -> None:
        """The host has `old` and a command wanted `new`; None is no file. Raises LimitError past the limits."""
        if any(entry and len(entry.data) > MAX_FILE_BYTES for entry in (old, new)):
            raise LimitError(f"cannot hold a change to {path}: it is larger than {MAX_FILE_BYTES >> 20} MiB")
        with explained("hold a change to", path), self._shelf(workspace) as shelf:
            versions = [it for it in shelf.records.values() if it.path == path and it.state is not State.MOVED]
            earlier = next((it for it in versions if it.state is State.PENDING), None)
            if earlier and git_config and new and (both := merged_config(earlier, new)):
                new = both[0]
            before, after = summarize(old), summarize(new)
            if before == after or (earlier and (earlier.old_summary, earlier.new_summary) == (before, after)):
                return
            held = Held(
                shelf.new_folder(), workspace, path, reason, time.time(), State.PENDING, git_config, before, after
            )
            needless = [it for it in versions if same(it.new_summary, after) or (it is earlier and _adds_to(it, new))]
            staying = [it for it in shelf.records.values() if it.state is not State.MOVED and it not in needless]
            if len(staying) >= MAX_CHANGES or held.size + sum(it.size for it in staying) > MAX_BYTES:
                raise LimitError(
                    f"cannot hold a change to {path}: a workspace holds at most {MAX_CHANGES:,} changes and "
                    f"{MAX_BYTES >> 20} MiB. Accept or drop some; `sandboxd held list` shows them"
                )
            shelf.add(held, old, new)
            for it in needless:
                shelf.remove(it)
            if earlier and earlier not in needless:
                shelf.add(replace(earlier, state=State.REPLACED))

    def withdraw(self, workspace: str, path: str, old: Entry | None, new: Entry | None) -> None:
        """Takes back what `hold` was given. What other sandboxes had held for the path stays, to a config's keys."""
        with explained("withdraw the change to", path), self._shelf(workspace) as shelf:
            for held in [it for it in shelf.records.values() if it.path == path and it.state is State.PENDING]:
                if not same(held.new_summary, summarize(new)):
                    if not (rest := _without_keys(held, old, new)):
                        continue
                    shelf.add(replace(held, folder=shelf.new_folder(), new_summary=summarize(rest)), held.old, rest)
                shelf.remove(held)

    def changes(self, workspace: str) -> list[Held]:
        """The latest change to each path, sorted by path."""
        return [held for held in self._current(self._shelf(workspace)) if held.state is State.PENDING]

    def pending_paths(self, workspace: str) -> set[str]:
        """The paths of `changes`, without a look at the host's files."""
        with explained("read the held changes of", workspace), self._shelf(workspace) as shelf:
            return {held.path for held in shelf.records.values() if held.state is State.PENDING}

    def may_have(self, workspace: str) -> bool:
        """Whether `changes` is worth asking. This never blocks."""
        return not (shelf := self._shelf(workspace)).is_loaded or bool(shelf.records)

    def denial(self, workspace: str, path: str, rule: str) -> Denial:
        advice = f"The change is held. {how_to_accept(workspace, path)}"
        return Denial("write", path, rule, None, True, advice, held=True)

    def everything(self) -> list[Held]:
        """All workspaces' records in every state, for the user's review."""
        folder = self.locations.held
        names = [name for name in os.listdir(folder) if len(name) == 64] if os.path.isdir(folder) else []
        return [held for name in sorted(names) for held in self._current(self._named(name))]

    def add_moved(self, workspace: str, path: str, reason: str, elsewhere: str, when: float) -> Held:
        """Records that what was at `path` now lies `elsewhere`. The caller may then move it to `moved_to`."""
        with self._shelf(workspace) as shelf:
            shelf.add(held := Held(shelf.new_folder(), workspace, path, reason, when, State.MOVED, elsewhere=elsewhere))
        return held

    def keep_whole(self, workspace: str, path: str, reason: str, file: str) -> bool:
        """Keeps a private copy that is past the limits, unread: its source may have been removed. False if not."""
        with contextlib.suppress(OSError), self._shelf(workspace) as shelf:
            if len(shelf.records) < 2 * MAX_CHANGES:
                shelf.add(held := Held(shelf.new_folder(), workspace, path, reason, time.time(), State.MOVED))
                os.mkdir(parent(held.moved_to), 0o700)
                os.link(file, held.moved_to, follow_symlinks=False)
                return True
        return False

    def forget(self, held: Held) -> None:
        """Deletes a record, with the content that is in its folder."""
        with self._shelf(held.workspace) as shelf:
            shelf.remove(held)

    def _current(self, shelf: "_Shelf") -> list[Held]:
        with explained("read the held changes in", shelf.folder), shelf:
            for held in [it for it in shelf.records.values() if _is_settled(it)]:
                shelf.remove(held)
            return sorted(shelf.records.values(), key=lambda it: (it.path, it.time))

    def _shelf(self, workspace: str) -> "_Shelf":
        return self._named(hashlib.sha256(os.fsencode(workspace)).hexdigest())

    def _named(self, name: str) -> "_Shelf":
        with self._lock:
            shelf = self._shelves.pop(name) if name in self._shelves else _Shelf(child(self.locations.held, name))
            self._shelves[name] = shelf
            oldest = next(iter(self._shelves))
            if len(self._shelves) > MAX_SHELVES and not self._shelves[oldest].lock.locked():
                del self._shelves[oldest]
        return shelf


class _Shelf:
    """One workspace's records, mirrored in memory. Entering it takes its lock."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.records: dict[str, Held] = {}
        """By their folders."""
        self.lock = threading.Lock()
        self.is_loaded = False

    def __enter__(self) -> "_Shelf":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.lock)
            if not self.is_loaded:
                self._load()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def new_folder(self) -> str:
        return child(self.folder, secrets.token_hex(8))

    def add(self, held: Held, old: Entry | None = None, new: Entry | None = None) -> None:
        try:
            held_records.save(held, old, new)
        except OSError:
            if held.folder not in self.records:
                remove_tree(held.folder)
            raise
        self.records[held.folder] = held

    def remove(self, held: Held) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(child(held.folder, held_records.RECORD))
        self.records.pop(held.folder, None)
        remove_tree(held.folder)

    def _load(self) -> None:
        found = []
        for name in os.listdir(self.folder) if os.path.isdir(self.folder) else ():
            try:
                found.append(held_records.load(child(self.folder, name)))
            except FileNotFoundError:  # a crash came while it was being written or removed
                remove_tree(child(self.folder, name))
            except UnreadableError as error:
                _log.error("%s; it is kept, and not listed", error)
        pending = set()
        for held in sorted(found, key=lambda it: -it.time):
            self.records[held.folder] = held
            if held.state is State.PENDING:
                if held.path in pending:  # a crash in `hold` can leave two for one path
                    self.add(replace(held, state=State.REPLACED))
                pending.add(held.path)
        self.is_loaded = True


def how_to_accept(workspace: str, path: str) -> str:
    """Several workspaces can hold a change to a path outside them, so the command then names this one."""
    words = shlex.join([path] if within(path, workspace) else [path, "--workspace", workspace])
    return f"Outside the sandbox, `sandboxd held diff` shows it and `sandboxd held accept {words}` applies it."


def merged_config(held: Held, current: Entry | None) -> tuple[Entry, list[str]] | None:
    """`current` with a change's keys put in, and the keys that it has changed in another way and keeps.

    None if the change must be handled as a whole file: it is to no git config, or removes one, or git cannot read it.
    """
    if not held.git_config or not (new := held.new):
        return None
    old, nothing = held.old, Entry(new.mode, b"")
    base, current = old or nothing, current or nothing
    with contextlib.suppress(ValueError):
        if all(stat.S_ISREG(it.mode) for it in (base, new, current)):
            text, left_out = config_filter.merge(base.data, new.data, current.data, lambda *_: True)
            return Entry(current.mode, text), left_out
    return None


def _without_keys(held: Held, old: Entry | None, new: Entry | None) -> Entry | None:
    """A held git config with the change from `old` to `new` undone in it. None if that cannot be told."""
    if held.git_config and new and (whole := held.new):
        with contextlib.suppress(ValueError):
            text, _ = config_filter.merge(new.data, old.data if old else b"", whole.data, lambda *_: True)
            return Entry(whole.mode, text)
    return None


def _adds_to(earlier: Held, new: Entry | None) -> bool:
    """Whether `new` has all the content of the change that it replaces."""
    if merged := merged_config(earlier, new):
        return merged == (new, [])
    return not (wanted := earlier.new) or bool(new and new.data.startswith(wanted.data))


def _is_settled(held: Held) -> bool:
    """Whether the host's file has the change already, or the user has taken a moved thing back."""
    try:
        if held.state is State.MOVED:
            return all(map(_is_gone, (held.elsewhere or held.moved_to, held.moved_to)))  # in the order of a move
        if held.state is State.PENDING:
            current = read_host(held.path)
            if merged := merged_config(held, current):
                return merged == (current, [])
            if same(held.old_summary, held.new_summary):  # only its permissions change
                return summarize(current) == held.new_summary
            return same(summarize(current), held.new_summary)
    except (OSError, ValueError):  # it stays listed, and accepting it gives the reason
        pass
    return False


def _is_gone(path: str) -> bool:
    try:
        os.lstat(path)
    except FileNotFoundError:
        return True
    return False


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if isinstance(error.filename, str) and error.filename != path else ""
        raise SetupError(f"cannot {action} {path}: {error.strerror}{where}") from None

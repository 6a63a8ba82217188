"""An FsSnapshot that notices when anything that was looked at changes."""

import asyncio
import contextlib
import errno
import os
import select
import threading
from collections.abc import Callable

from sandboxd.hostfs import syscalls
from sandboxd.hostfs.paths import child, parent
from sandboxd.hostfs.snapshot import FsSnapshot, Stamp, stamp
from sandboxd.hostfs.spelling import fold
from sandboxd_api.errors import SetupError

# As in inotify(7). Writes include closing, the only sign of one through a map; renames include creating and deleting.
_WRITES, _RENAMES, _MOVED_AWAY, _OVERFLOW = 0xA, 0x3C0, 0x40, 0x4000
_KEEP_OTHERS = 0x20000000  # IN_MASK_ADD, for a file that is swapped for a watched folder just then
_SEEN = ("nodes", "contents", "closed", "_traces", "_kinds", "_spellings", "_watches", "_polled", "_folded", "replaced")
_FIX = "Raise the sysctl fs.inotify.max_user_{}"


class Watcher:
    """For a system with no inotify: no event ever comes, so each disk polls all that it has looked at."""

    polls = True

    def add(self, disk: "WatchedSnapshot", path: str, events: int) -> int | None:
        return None

    def share(self, disk: "WatchedSnapshot", watches: dict[str, int]) -> None:
        """Tells `disk` too of the events of watches that another has added."""

    def remove(self, disk: "WatchedSnapshot", watches: dict[str, int]) -> None:
        pass

    def drain(self) -> None:
        pass

    def close(self) -> None:
        pass


class Inotify(Watcher):
    """One instance for all sandboxes: a user may have only 128."""

    polls = False

    def __init__(self) -> None:
        from inotify_simple import INotify

        try:
            self._inotify = INotify(nonblocking=True)
        except OSError as error:
            raise SetupError(f"cannot watch protected files: {error.strerror}. {_FIX.format('instances')}") from None
        self._watchers: dict[int, set[tuple[WatchedSnapshot, str]]] = {}
        self._ready = select.poll()
        self._ready.register(self._inotify.fileno(), select.POLLIN)
        self._lock = threading.Lock()  # disks are read in threads
        asyncio.get_running_loop().add_reader(self._inotify.fileno(), self._on_ready)

    def add(self, disk: "WatchedSnapshot", path: str, events: int) -> int:
        with self._lock:
            try:
                watch: int = self._inotify.add_watch(os.fsencode(path), events | _KEEP_OTHERS)
            except OSError as error:
                if error.errno == errno.ENOSPC:  # no OSError, which would be blamed on the file
                    raise SetupError(f"cannot watch {path}: too many watches. {_FIX.format('watches')}") from None
                raise
            self._watchers.setdefault(watch, set()).add((disk, path))
        return watch

    def share(self, disk: "WatchedSnapshot", watches: dict[str, int]) -> None:
        with self._lock:
            for path, watch in watches.items():
                self._watchers[watch].add((disk, path))

    def remove(self, disk: "WatchedSnapshot", watches: dict[str, int]) -> None:
        with self._lock:
            for folder, watch in watches.items():
                if (watchers := self._watchers.get(watch)) is not None:
                    watchers.discard((disk, folder))
                    if not watchers:
                        del self._watchers[watch]
                        try:
                            self._inotify.rm_watch(watch)
                        except OSError:  # its folder is gone
                            continue

    def drain(self) -> None:
        """The kernel queues an event before the call that caused it returns, so this misses no finished change."""
        for event in self._inotify.read(timeout=0) if self._ready.poll(0) else ():  # far quicker when there is none
            overflowed = event.mask & _OVERFLOW
            with self._lock:
                watchers = (
                    set().union(*self._watchers.values()) if overflowed else set(self._watchers.get(event.wd, ()))
                )
            for disk, folder in watchers:
                if overflowed:
                    disk.notice(*disk.nodes.copy())
                elif event.name:
                    disk.on_rename(folder, child(folder, event.name), bool(event.mask & _MOVED_AWAY))
                elif event.mask & _WRITES:  # a file that is watched itself
                    disk.notice()

    def _on_ready(self) -> None:
        """If events may have been lost, each snapshot's owner must look again, and so meets a lasting failure too."""
        try:
            self.drain()
        except Exception:
            with self._lock:
                disks = {disk for watchers in self._watchers.values() for disk, _ in watchers}
            for disk in disks:
                disk.notice(*disk.nodes.copy())
            raise

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._inotify.fileno())
        self._inotify.close()


def _ignore() -> None:
    pass


class WatchedSnapshot(FsSnapshot):
    def __init__(
        self,
        watcher: Watcher,
        on_change: Callable[[], None] = _ignore,
        on_view_change: Callable[[], None] | None = None,
    ) -> None:
        """With `on_view_change`, the `listings` are a snapshot of their own, which calls that."""
        super().__init__()
        self._listings = WatchedSnapshot(watcher, on_view_change) if on_view_change else None
        self._on_move_away: Callable[[], None] = on_change
        if self._listings:
            self._listings._on_move_away = self.notice
        self._watcher, self._on_change = watcher, on_change
        self._watches: dict[str, int] = {}
        self._polled: dict[str, Stamp | None] = {}
        self._folded: set[str] = set()
        self._unwatched: list[tuple[str, Stamp | None]] | None = None
        self.changed = False
        self.replaced: set[str] = set()
        """The paths that were created, removed or replaced."""
        self.left_out: frozenset[str] = frozenset()
        """The paths at which a plain file may come and go unnoticed."""

    def listings(self) -> "WatchedSnapshot":
        return self._listings or self

    def copy(
        self, on_change: Callable[[], None] = _ignore, on_view_change: Callable[[], None] = _ignore
    ) -> "WatchedSnapshot":
        """Another that has seen the same, and watches it too. Call this on the event loop, so that no event is lost."""
        twin = WatchedSnapshot(self._watcher, on_change, on_view_change)
        for ours, theirs in (self, twin), (self.listings(), twin.listings()):
            vars(theirs).update({name: getattr(ours, name).copy() for name in _SEEN})
            theirs.changed, theirs.left_out = ours.changed, ours.left_out
            self._watcher.share(theirs, theirs._watches)
        return twin

    def is_stale(self, thorough: bool = True) -> bool:
        """`thorough` also counts the `listings`, and polls folders where inotify misses changes, such as NFS."""
        self._watcher.drain()
        disks = (self, self._listings) if thorough and self._listings else (self,)
        for disk in disks:
            disk._poll_contents()
            if thorough or self._watcher.polls:
                disk._poll_names()
        return any(disk.changed for disk in disks)

    def entering(self, folder: str) -> None:
        if folder in self._watches or folder in self._polled:
            return
        try:
            self._watch(folder, _RENAMES)  # not writes, or each use of /dev/null would wake the daemon
        except PermissionError:
            self.closed.add(folder)
        except (FileNotFoundError, NotADirectoryError):
            pass
        if folder not in self._watches or not syscalls.is_local(folder):
            self._polled[folder] = stamp(folder)

    def _look(self, folder: str, path: str) -> os.stat_result | None:
        self._folded.add(fold(path))
        return super()._look(folder, path)

    def depend_on(self, path: str) -> Stamp | None:
        """Watches the file itself: a write through a map of a hard link shows neither in its folder nor its stamp."""
        if self.kind(real := self.real(path)) == "file" and real not in self._watches:
            with contextlib.suppress(PermissionError, FileNotFoundError):
                self._watch(real, _WRITES)
        return super().depend_on(path)

    def _watch(self, path: str, events: int) -> None:
        if (watch := self._watcher.add(self, path, events)) is not None:
            self._watches[path] = watch

    def on_rename(self, folder: str, path: str, has_moved_away: bool) -> None:
        if path in self.left_out and path not in self.contents and self._stays_plain(path):
            return
        if path in self.nodes:
            self.notice(path)
            if has_moved_away:  # a mount would go on showing it, though its new place may be hidden
                self._on_move_away()
        elif path in self.contents or folder in self.contents or fold(path) in self._folded:  # case may be ignored
            self.notice()

    def _stays_plain(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            return self.kind(path) in ("file", None) and FsSnapshot().kind(path) in ("file", None)
        return False

    def notice(self, *replaced: str) -> None:
        self.changed = True
        self.replaced.update(replaced)
        self._on_change()

    def _poll_contents(self) -> None:
        """inotify says nothing of a write through a hard link in another folder."""
        if self._unwatched is None:
            self._unwatched = [
                (path, before)
                for path, before in self.contents.items()
                if path in self._polled or (before and path not in self._watches)
            ]
        if any(stamp(path) != before for path, before in self._unwatched):
            self.changed = True

    def _poll_names(self) -> None:
        """Nor does it tell of changes that another machine makes to a shared folder."""
        moved = {folder: now for folder, before in self._polled.items() if (now := stamp(folder)) != before}
        if moved:
            self._polled |= moved
            fresh = FsSnapshot()
            for path, before in self.nodes.items():
                if parent(path) in moved and identity(before) != identity(fresh.lstat(path)):
                    self.changed = True
                    self.replaced.add(path)

    def release(self) -> None:
        """From now on it counts as changed, since it hears of nothing."""
        self._watcher.remove(self, self._watches)
        self.changed = True
        self._watches, self._on_move_away = {}, self._on_change  # which also ends a cycle of references
        if self._listings:
            self._listings.release()


def identity(found: os.stat_result | None) -> tuple[int, int] | None:
    return found and (found.st_dev, found.st_ino)

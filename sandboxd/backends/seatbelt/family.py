"""Keeps track of a guest's descendants. macOS has no pid namespace and no subreaper, so an orphan leaves the tree.

A process belongs to a command if its parent did when it was first seen, or its session does, or it still carries the
command's mark in its environment, which macOS does not show for its own programs. One that sheds all three between two
looks is lost from sight, but stays confined.
"""

import contextlib
import os
import threading
import time

import psutil

from sandboxd.guest.protocol import MARK


class Family:
    def __init__(self, guest: int, mark: str) -> None:
        self._guest, self._mark = guest, mark
        self._members: dict[psutil.Process, int] = {}
        """Each with the pid of the runner that it is, or came from."""
        self._sessions: dict[int, int] = {}
        self._strangers = {guest, *psutil.pids()}
        """By pid alone, which keeps a look cheap. Pids do not come round between two looks."""
        self._lock = threading.Lock()

    def look(self) -> dict[psutil.Process, int]:
        with self._lock:
            pids = set(psutil.pids())
            self._strangers &= pids
            now = {process for pid in pids - self._strangers if (process := _live(pid))}
            members = {process: runner for process, runner in self._members.items() if process in now}
            runners = {process.pid: runner for process, runner in members.items()}
            for process in sorted(now - members.keys(), key=lambda process: (process.create_time(), process.pid)):
                with contextlib.suppress(psutil.Error, OSError):  # it has ended, or is in the middle of an exec
                    if runner := self._runner_of(process, runners):
                        members[process] = runners[process.pid] = self._sessions[process.pid] = runner
                    else:
                        self._strangers.add(process.pid)
            # Any member may start a session, which takes its pid. Once both have ended, a stranger may get the number.
            alive = {number for process in members for number in (process.pid, _session(process))}
            self._members, self._sessions = members, {s: r for s, r in self._sessions.items() if s in alive}
            return dict(members)

    def kill(self, runner: int | None, seconds: float) -> bool:
        """Kills what came from one runner, or else all, runners too. Returns whether that was done in time."""
        deadline, stopped = time.monotonic() + seconds, set[psutil.Process]()
        while victims := {p for p, its in self.look().items() if runner is None or its == runner != p.pid}:
            late = time.monotonic() > deadline
            running = set() if late else victims - stopped  # all are stopped first, or a fork bomb would refill
            stopped |= running
            for process in running or victims:
                with contextlib.suppress(psutil.Error):
                    process.suspend() if running else process.kill()
            if late:
                return False
            if not running:
                time.sleep(0.001)
        return True

    def _runner_of(self, process: psutil.Process, runners: dict[int, int]) -> int | None:
        if (parent := process.ppid()) == self._guest:
            return process.pid
        if found := runners.get(parent) or self._sessions.get(_session(process)):
            return found
        try:
            mark, _, runner = process.environ().get(MARK.decode(), "").partition(".")
        except psutil.AccessDenied:  # another user's
            return None
        return int(runner[:9]) if mark == self._mark and runner.isdecimal() else None


def _live(pid: int) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if process.create_time() and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _session(process: psutil.Process) -> int:
    with contextlib.suppress(OSError):
        return os.getsid(process.pid)
    return 0

"""Keeps track of a guest's descendants. macOS has no pid namespace and no subreaper, so an orphan leaves the tree.

A process belongs to a command if its parent did when it was first seen, or its session does, or it still carries the
command's mark in its environment. One that sheds all three between two looks is lost from sight, but stays confined.
"""

import contextlib
import os
import threading
import time

import psutil

from sandboxd.guest.protocol import MARK


class Family:
    def __init__(self, guest: int, mark: str) -> None:
        self._guest, self._mark = psutil.Process(guest), mark
        self._members: dict[psutil.Process, int] = {}
        """Each with the pid of the runner that it is, or came from."""
        self._sessions: dict[int, int] = {}
        self._strangers = set(psutil.process_iter())
        self._lock = threading.Lock()

    def look(self) -> dict[psutil.Process, int]:
        with self._lock:
            now = {process for pid in psutil.pids() if (process := _live(pid))}
            members = {process: runner for process, runner in self._members.items() if process in now}
            runners = {process.pid: runner for process, runner in members.items()}
            self._strangers &= now
            new = now - self._strangers - members.keys() - {self._guest}
            for process in sorted(new, key=lambda process: (process.create_time(), process.pid)):
                with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                    if runner := self._runner_of(process, runners):
                        members[process] = runners[process.pid] = runner
                        if runner != process.pid and (session := os.getsid(process.pid)) != self._guest.pid:
                            self._sessions[session] = runner
                    else:
                        self._strangers.add(process)
            # The number of a session that has ended may go to a stranger's.
            alive = {_session(process) for process in members}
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
        return True

    def _runner_of(self, process: psutil.Process, runners: dict[int, int]) -> int | None:
        try:
            if (parent := process.ppid()) == self._guest.pid:
                return process.pid
            if found := runners.get(parent) or self._sessions.get(os.getsid(process.pid)):
                return found
            mark, _, runner = process.environ().get(MARK.decode(), "").partition(".")
        except (psutil.AccessDenied, PermissionError):  # another user's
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

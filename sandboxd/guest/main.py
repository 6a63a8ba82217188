"""The guest is a sandbox's pid 1, which no command can kill. It confines itself, forks runners and kills trees."""

from __future__ import annotations

import contextlib
import errno
import gc
import os
import resource
import select
import signal
import socket
import time

from sandboxd.guest import landlock, linux, protocol, signals
from sandboxd.guest.runner import Runner


class Guest:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._wakeup = signals.wakeup()
        self._runners: set[int] = set()

    def serve(self) -> None:
        protocol.reply(self._connection)
        while True:
            if self._wakeup in select.select([self._wakeup, self._connection.fileno()], [], [])[0]:
                os.read(self._wakeup, 4096)
                self._reap()
                continue
            (operation, *arguments), fds = protocol.receive(self._connection)
            try:
                getattr(self, f"_{operation}")(*fds, *arguments)
            except OSError as error:
                protocol.reply(self._connection, error.errno or errno.EIO)
            for fd in fds:
                os.close(fd)

    def _confine(self, abi: int, writable: list[str], sockets: list[str], umask: int, limits: dict[int, int]) -> None:
        if abi:
            landlock.restrict(abi, writable, sockets)
        os.umask(umask)
        for kind, value in limits.items():
            hard = resource.getrlimit(kind)[1]
            value = value if hard == resource.RLIM_INFINITY else min(value, hard)
            resource.setrlimit(kind, (value, hard if kind == resource.RLIMIT_NOFILE else value))
        protocol.reply(self._connection)

    def _runner(self, fd: int) -> None:
        if pid := os.fork():
            self._runners.add(pid)
            protocol.reply(self._connection, 0, pid)
            return
        try:
            self._connection.close()
            Runner(socket.socket(fileno=fd)).serve()
        finally:
            os._exit(0)

    def _socket(self, family: int) -> None:
        """A TCP socket in the sandbox's network, for the daemon to listen or connect with."""
        protocol.reply(self._connection, fds=[socket.socket(family).detach()])

    def _kill(self, runner: int) -> None:
        """Replies once all is dead that is below this runner, or below none."""
        self._kill_below(runner)
        protocol.reply(self._connection)

    def _reap(self) -> None:
        lost_runner = False
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if pid in self._runners and os.WIFSTOPPED(status):
                    os.kill(pid, signal.SIGCONT)
                elif pid in self._runners:
                    self._runners.remove(pid)
                    lost_runner |= status != 0
        if lost_runner:  # a command killed it; nothing may run on with no one to answer for it
            self._kill_below(0)

    def _kill_below(self, runner: int) -> None:
        stopped: set[int] = set()
        while victims := self._below(runner):
            # All are stopped before any is killed, or a fork bomb would refill each place that a kill frees.
            running = victims - stopped
            stopped |= running
            for pid in running or victims:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGSTOP if running else signal.SIGKILL)
            if not running:
                time.sleep(0.001)

    def _below(self, runner: int) -> set[int]:
        children: dict[int, list[int]] = {}
        for pid, parent in linux.processes().items():
            children.setdefault(parent, []).append(pid)
        found = [pid for pid in children.pop(1, []) if pid not in self._runners]
        if runner in self._runners:
            found += children.pop(runner, [])
        for pid in found:
            found += children.pop(pid, [])
        return set(found)


def main(fd: int) -> None:
    linux.become_undumpable()
    linux.rename(b"sandboxd-guest")
    linux.reset_reserved_signals()
    signals.shrug_off()
    os.set_inheritable(fd, False)
    gc.freeze()  # keeps the pages that runners share with us shared
    with contextlib.suppress(EOFError, ConnectionError):  # when pid 1 ends, the kernel kills the rest
        Guest(socket.socket(fileno=fd)).serve()

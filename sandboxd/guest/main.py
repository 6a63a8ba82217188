"""The guest confines itself, forks runners and kills trees.

On Linux it adopts all orphans, as the sandbox's pid 1 or below a `keeper`, and no command can kill it. Under Seatbelt
it is an ordinary process, which makes no Linux call and leaves the killing to the daemon.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import gc
import os
import resource
import select
import signal
import socket
import struct
from typing import Any

from sandboxd.guest import connects, files, landlock, linux, notifications, protocol, signals
from sandboxd.guest.deputy import Deputy
from sandboxd.guest.observer import Observer
from sandboxd.guest.runner import Runner
from sandboxd.hostfs.syscalls import call, memfd_create


class Guest:
    def __init__(self, connection: socket.socket, adopts: bool) -> None:
        self._connection, self._adopts = connection, adopts
        self._wakeup = signals.wakeup()
        self._runners: set[int] = set()
        self._deputy: Deputy | None = None
        self._observer: Observer | None = None
        self._umask: int | None = None

    def serve(self) -> None:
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

    def _reserve_terminals(self, names: list[str]) -> None:
        """Makes mount points in /dev/pts, where a name exists only while its terminal is open. Numbers go upwards."""
        missing, unwanted = set(names), []
        while missing:
            master, slave = os.openpty()
            unwanted += [] if (name := os.ttyname(slave)) in missing else [master]
            missing.discard(name)
            os.close(slave)
        for master in unwanted:
            os.close(master)
        protocol.reply(self._connection)

    def _restrict(self, abi: int, writable: list[str], sockets: list[str], has_deputy: bool = False) -> None:
        self._deputy = Deputy() if has_deputy else None
        landlock.restrict(abi, writable, sockets)
        protocol.reply(self._connection)

    def _intercept(
        self, seccomp_call: int, program: bytes, observed: dict[int, str], connections: tuple[Any, ...] | None
    ) -> None:
        """Starts the observer, the check on `connect`, or both. Replies with the daemon's line to the observer."""
        check = connects.ConnectCheck(*connections) if connections else None
        if not observed:
            assert check
            notifications.start(seccomp_call, program, check.serve)
            protocol.reply(self._connection)
            return
        ours, daemons = socket.socketpair()
        assert self._deputy
        observer = self._observer = Observer(ours.detach(), observed, self._runners, self._deputy)
        takers: dict[str, notifications.Taker] = {"connect": check.take} if check else {}
        notifications.start(seccomp_call, program, lambda listener: observer.serve(listener, takers))
        protocol.reply(self._connection, fds=[daemons.detach()])

    def _report(self, pipe: int, stages: tuple[bytes, ...]) -> None:
        assert self._observer
        self._observer.report_to(os.dup(pipe), stages)
        protocol.reply(self._connection)

    def _deputise(self, folders: list[str]) -> None:
        assert self._deputy
        self._deputy.folders = tuple(os.fsencode(folder) + b"/" for folder in folders)
        protocol.reply(self._connection)

    def _tell_changes(self) -> None:
        """Replies with a file that lists what is open for writing, since that changes with no further call."""
        assert self._observer
        self._observer.tell_changes_again()
        os.pwrite(listing := memfd_create("open"), b"\0".join(linux.files_open_to_write()), 0)
        protocol.reply(self._connection, fds=[listing])

    def _await_observer(self) -> None:
        assert self._observer
        self._observer.await_call()
        protocol.reply(self._connection)

    def _open_to_write(self, path: bytes, flags: int) -> None:
        """Here and not in a runner, since the observer cannot read a runner's memory."""
        protocol.reply(self._connection, fds=[os.open(path, flags | files.NEVER_WAIT, 0o666)])

    def _replace(self, path: bytes, data: bytes, expected: tuple[int, int, int] | None) -> None:
        files.replace(path, data, expected)
        protocol.reply(self._connection)

    def _replace_from(self, fd: int, path: bytes, size: int, expected: tuple[int, int, int] | None) -> None:
        with open(fd, "rb", closefd=False) as source:
            if len(data := source.read(size)) < size:
                raise OSError(errno.EIO, "the content was cut short")
        self._replace(path, data, expected)

    def _find(self, expected: list[tuple[str, tuple[int, int] | None]]) -> None:
        """Replies with the place of the first that is missing, or not the given device and inode; else with -1."""

        def differs(path: str, identity: tuple[int, int] | None) -> bool:
            with contextlib.suppress(OSError):
                found = os.lstat(path)
                return identity not in (None, (found.st_dev, found.st_ino))
            return True

        protocol.reply(self._connection, 0, next((at for at, file in enumerate(expected) if differs(*file)), -1))

    def _settings(self, umask: int, limits: dict[int, int]) -> None:
        os.umask(umask)
        self._umask = umask
        for kind, value in limits.items():
            hard = resource.getrlimit(kind)[1]
            value = value if hard == resource.RLIM_INFINITY else min(value, hard)
            resource.setrlimit(kind, (value, hard if kind == resource.RLIMIT_NOFILE else value))
        protocol.reply(self._connection)

    def _pin(self, processors: list[int], seccomp_call: int, program: bytes) -> None:
        """Before the first runner. The filter keeps commands from taking other processors."""
        mask = sum(1 << number for number in processors).to_bytes(max(processors) // 64 * 8 + 8, "little")
        for thread in os.listdir("/proc/self/task"):  # `os.sched_setaffinity` would keep the GIL from the observer
            call("sched_setaffinity", int(thread), len(mask), mask)
        notifications.install(seccomp_call, program, flags=0)
        protocol.reply(self._connection)

    def _runner(self, fd: int) -> None:
        if pid := os.fork():
            self._runners.add(pid)
            protocol.reply(self._connection, 0, pid)
            return
        try:
            self._connection.close()
            if self._umask is not None:  # the observer may have had a command's in its place just now
                os.umask(self._umask)
            if self._adopts:  # the observer's descriptors, and any that it has borrowed just now
                linux.close_all_but(fd)
            Runner(socket.socket(fileno=fd), self._adopts).serve()
        finally:
            os._exit(0)

    def _terminal(self) -> None:
        """Not by `os.openpty`, which would hold the GIL while it waits for the observer."""
        call("openpty", master := ctypes.create_string_buffer(4), slave := ctypes.create_string_buffer(4), *[None] * 3)
        protocol.reply(self._connection, fds=struct.unpack("2i", master.raw + slave.raw))

    def _socket(self, family: int, kind: int) -> None:
        """A socket in the sandbox's network, for the daemon to listen or connect with."""
        protocol.reply(self._connection, fds=[socket.socket(family, kind).detach()])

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
                    linux.send_signal(pid, signal.SIGCONT)
                elif pid in self._runners:
                    self._runners.remove(pid)
                    lost_runner |= status != 0
        if lost_runner:  # a command killed it; nothing may run on with no one to answer for it
            self._kill_below(0)

    def _kill_below(self, runner: int) -> None:
        if self._adopts:
            linux.kill_all(lambda: linux.descendants(os.getpid(), self._runners - {runner}) - self._runners)


def serve(kind: type[Guest], fd: int, adopts: bool, pid: int | None = None) -> None:
    """`pid` is ours on the host, if that differs."""
    if adopts:
        linux.become_undumpable()
        linux.rename(linux.GUEST_NAME)
        linux.reset_reserved_signals()
    signals.shrug_off()
    connection = socket.socket(fileno=os.dup(fd))  # a busy daemon passes a number that is too high for select
    os.close(fd)
    gc.freeze()  # keeps the pages that runners share with us shared
    with contextlib.suppress(EOFError, ConnectionError):  # when it ends, the kernel or the keeper kills the rest
        guest = kind(connection, adopts)
        protocol.reply(connection, 0, pid or os.getpid())
        guest.serve()


def main(fd: int) -> None:
    serve(Guest, fd, adopts=os.getpid() == 1)

"""The mounter changes a sandbox from outside, with no privilege on the host.

It is a small, single-threaded process beside the daemon, since only such a process can join a user namespace. For each
job it forks; the child joins the sandbox's, mounts and exits. A sandbox's first child starts its guest before that.
Only the child is told its job, so the mounter, and each new guest, knows nothing of any policy or caller.
"""

import contextlib
import errno
import gc
import os
import signal
import socket
from collections.abc import Sequence
from typing import Any

from sandboxd.backends.bubblewrap import entry, kernel, mounts
from sandboxd.guest import protocol
from sandboxd.hostfs import syscalls

_TRIES = 8  # for a file that the host replaces between our opening it and mounting on it
# The path has changed since it was planned, and the daemon's watch will plan again; or it is beyond the sandbox too.
_MOVED_OR_CLOSED = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


def main(fd: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.umask(0)
    control = socket.socket(fileno=fd)
    syscalls.call("getpid")  # loads the C library once, for all forks
    gc.freeze()  # keeps the pages that guests share with us shared
    with contextlib.suppress(EOFError, ConnectionError):
        protocol.reply(control)
        while True:
            _, (job,) = protocol.receive(control)
            if os.fork() == 0:
                try:
                    control.close()
                    _serve(socket.socket(fileno=job))
                finally:
                    os._exit(0)
            os.close(job)


def _serve(connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    job = "guest"
    while job == "guest":
        (job, *arguments), fds = protocol.receive(connection)
        connection.sendall(b"!")  # until this, nothing has changed, and the daemon may give the job to another process
        if job == "guest":
            _start_guest(connection, *fds, *arguments)
        else:
            _mount(connection, fds[0], *arguments)
        for fd in fds:
            os.close(fd)


def _answer(connection: socket.socket, failure: str | None, value: Any, made: Sequence[socket.socket] = ()) -> None:
    """With a failure, `value` is the kind of step that failed."""
    answer = protocol.encode((failure, value))
    if rest := answer[protocol.send(connection, answer, [each.fileno() for each in made]) :]:
        connection.sendall(rest)
    for each in made:
        each.close()


def _start_guest(connection: socket.socket, *arguments: Any) -> None:
    try:
        sockets = entry.start_guest(*arguments)
    except OSError as error:
        _answer(connection, f"starting its guest: {error.strerror}", "")
    else:
        _answer(connection, None, None, sockets)


def _mount(connection: socket.socket, namespace: int, steps: list[tuple[str, tuple[Any, ...]]]) -> None:
    doing, name = "joining the sandbox's namespaces", ""
    try:
        kernel.enter_owner(namespace)
        site = mounts.MountContext(namespace)
        for name, fields in steps:
            step = mounts.STEPS[name](*fields)
            doing = f"mounting {getattr(step, 'path', 'its own folders')} ({name})"
            _apply(step, site)
    except OSError as error:
        _answer(connection, f"{doing}: {error.strerror}", name)
    else:
        _answer(connection, None, site.notes)


def _apply(step: mounts.Step, site: mounts.MountContext) -> None:
    for tries_left in reversed(range(_TRIES)):
        try:
            step.apply(site)
            return
        except OSError as error:
            if (
                error.errno not in _MOVED_OR_CLOSED
                or not tries_left
                or isinstance(step, mounts.Device | mounts.Root | mounts.TempSpace | mounts.Temp | mounts.Stage)
            ):
                raise
            if not _is_within_reach(step.path, site):
                return
        finally:
            site.end_step()


def _is_within_reach(path: str, site: mounts.MountContext) -> bool:
    """Whether skipping a failed step could leave a command more than the plan gives it."""
    try:
        site.locate(path)
        with site.on_host():
            site.locate(path)
    except OSError as error:
        return error.errno not in _MOVED_OR_CLOSED
    return True

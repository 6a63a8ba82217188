"""Receives and answers the system calls that a seccomp filter stops, as seccomp_unotify(2) describes."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Callable

from sandboxd.guest import signals
from sandboxd.hostfs.syscalls import call

_SET_FILTER = 1
# Once we have a call, only a fatal signal ends it. Otherwise it would be restarted after we had made it.
_NEW_LISTENER, _WAIT_KILLABLE = 1 << 3, 1 << 5
_RECEIVE, _SEND, _IS_VALID, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_CONTINUE, _AND_ANSWER, _SAME_CPU = 1, 2, 1
_CALL, _ANSWER, _NEW_FD = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI"), struct.Struct("=QIIII")
_EMPTY = bytes(_CALL.size)


def install(seccomp_call: int, program: bytes, flags: int = _NEW_LISTENER | _WAIT_KILLABLE) -> int:
    """Filters this thread and all that it starts from now on. Returns the descriptor on which their calls arrive."""
    code = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    return call("syscall", seccomp_call, _SET_FILTER, flags, header)


def start(
    seccomp_call: int, program: bytes, serve: Callable[[Listener], None], then: Callable[[], object] = int
) -> None:
    """Installs a filter, and serves it on a thread that is started first, and so is not filtered itself.

    `then` runs in between, so what it gives up, that thread keeps.
    """

    def run() -> None:
        try:
            signals.block_all()
            installed.acquire()
            serve(listener)
        finally:
            os._exit(1)  # the kernel or the keeper then ends the whole sandbox

    installed = _thread.allocate_lock()
    installed.acquire()
    _thread.start_new_thread(run, ())
    then()
    listener = Listener(install(seccomp_call, program))
    installed.release()


class Listener:
    """A call is known by its key. Answering one whose caller has died does nothing."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        with contextlib.suppress(OSError):  # since Linux 6.6; a call then takes a third of the time
            fcntl.ioctl(fd, _SET_FLAGS, _SAME_CPU)

    def receive(self) -> tuple[int, ...] | None:
        """Waits for a call: its key, its thread, its number and its six arguments. None if it was withdrawn."""
        try:
            return _CALL.unpack(fcntl.ioctl(self.fd, _RECEIVE, _EMPTY))
        except (FileNotFoundError, InterruptedError):
            return None

    def is_waiting(self, key: int) -> bool:
        try:
            fcntl.ioctl(self.fd, _IS_VALID, struct.pack("=Q", key))
        except FileNotFoundError:
            return False
        return True

    def answer(self, key: int, failure: int = 0, flags: int = 0) -> None:
        """The call returns 0, or fails with an errno."""
        try:  # noqa: SIM105  (`suppress` is slow for a step of every call)
            fcntl.ioctl(self.fd, _SEND, _ANSWER.pack(key, 0, -failure, flags))
        except FileNotFoundError:
            pass

    def let_through(self, key: int) -> None:
        """The kernel makes the call. Only for one that is safe whatever its pointers lead to by then."""
        self.answer(key, 0, _CONTINUE)

    def answer_with_file(self, key: int, fd: int, flags: int) -> int:
        """The call returns a copy of our descriptor, and so does this; or else -1. `flags` may have O_CLOEXEC."""
        try:
            request = bytearray(_NEW_FD.pack(key, _AND_ANSWER, fd, 0, flags & os.O_CLOEXEC))
            return int(fcntl.ioctl(self.fd, _ADD_FD, request))
        except OSError as error:
            self.answer(key, errno.EMFILE if error.errno == errno.EBADF else error.errno or errno.EIO)
            return -1


Taker = Callable[[Listener, tuple[int, ...]], None]
"""Answers a stopped call, now or later."""

"""What the guest asks of Linux about processes."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import itertools
import os
import signal
import struct
import time
from collections.abc import Callable, Container

from sandboxd.hostfs.syscalls import call

GUEST_NAME = b"sandboxd-guest"
_PR_SET_DUMPABLE, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 4, 15, 36
_PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS, _CAPABILITY_VERSION = 24, 38, 0x20080522


def become_undumpable() -> None:
    """Commands have our uid. This keeps them from tracing us, or reading our memory and descriptors."""
    call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def drop_privileges() -> None:
    """For this thread and all that it starts. With no new privileges, not even root's exec regains a capability."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    with contextlib.suppress(OSError):  # past the last, or without the capability for it
        for capability in range(64):
            call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
    call("capset", struct.pack("II", _CAPABILITY_VERSION, 0), bytes(24))


def close_all_but(kept: int) -> None:
    """Leaves the three standard streams too."""
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, kept}:
        os.closerange(fd, fd + 1)  # unlike `close`, it passes over the listing's own


def become_subreaper() -> None:
    """Makes every orphan below us our child, so that setsid and double forks do not leave the tree."""
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def rename(name: bytes) -> None:
    """Changes what ps shows, so that a command's `pkill -f python` passes us by."""
    call("prctl", _PR_SET_NAME, name, 0, 0, 0)
    start, end = map(int, _stat("self")[45:47])
    ctypes.memmove(start, name.ljust(end - start, b"\0"), end - start)


def reset_reserved_signals() -> None:
    """glibc's posix_spawn leaves its own two signals ignored, and its sigaction refuses to touch them."""
    number = {"x86_64": 13, "aarch64": 134, "riscv64": 134}.get(os.uname().machine)
    for reserved in (32, 33) if number else ():
        call("syscall", number, reserved, bytes(32), None, 8)


def processes() -> dict[int, int]:
    """Each live process with its parent. A zombie counts only while it still has other threads."""
    parents = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            fields = _stat(name)
        except OSError:
            continue
        if fields[0] not in b"ZX" or int(fields[17]) > 1:
            parents[int(name)] = int(fields[1])
    return parents


def descendants(top: int, spared: Container[int] = ()) -> set[int]:
    """But for the `spared`, and all below them."""
    children: dict[int, list[int]] = {}
    for pid, parent in processes().items():
        children.setdefault(parent, []).append(pid)
    found = [top]
    for pid in found:
        found += [child for child in children.pop(pid, []) if child not in spared]
    return set(found[1:])


def send_signal(pid: int, number: int) -> None:
    """`os.kill` would hold the GIL, which the observer needs to answer the call."""
    call("kill", pid, int(number))


def kill_all(find: Callable[[], set[int]]) -> None:
    stopped: set[int] = set()
    while victims := find():
        # All are stopped before any is killed, or a fork bomb would refill each place that a kill frees.
        running = victims - stopped
        stopped |= running
        for pid in running or victims:
            with contextlib.suppress(ProcessLookupError):
                send_signal(pid, signal.SIGSTOP if running else signal.SIGKILL)
        if not running:
            time.sleep(0.001)


def parent_of(pid: int) -> int:
    return int(_stat(str(pid))[1])


def name_of(pid: int) -> bytes:
    """Empty if it has ended."""
    try:
        fd = os.open(b"/proc/%d/comm" % pid, os.O_RDONLY)
        try:
            return os.read(fd, 16).rstrip()
        finally:
            os.close(fd)
    except OSError:
        return b""


def is_below(pid: int, top: int, tries: int = 4) -> bool:
    """Also for a thread's id. Raises ProcessLookupError if there is none such."""
    try:
        parent = parent_of(pid)
    except FileNotFoundError:
        raise ProcessLookupError(errno.ESRCH, "") from None
    while parent > 1 and parent != top:
        try:
            parent = parent_of(parent)
        except OSError:  # if it has just ended, its children have another parent
            return tries > 1 and is_below(pid, top, tries - 1)
    return parent == top


def member_of_group(group: int) -> int | None:
    for pid in itertools.chain([group], map(int, filter(str.isdigit, os.listdir("/proc")))):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group:
                return pid
    return None


def _stat(process: str) -> list[bytes]:
    """The fields of proc_pid_stat(5) from the third on. The second is a name that may hold anything."""
    with open(f"/proc/{process}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].split()


def files_open_to_write() -> set[bytes]:
    """By a descriptor or a shared memory map, in any process that we may look into."""
    found = set()
    for pid in processes():
        with contextlib.suppress(OSError):
            for name in os.listdir(folder := b"/proc/%d/fd/" % pid):
                with contextlib.suppress(OSError):
                    if os.lstat(folder + name).st_mode & 0o200:
                        found.add(os.readlink(folder + name))
            with open(b"/proc/%d/maps" % pid, "rb") as maps:
                found |= {line[line.find(b"/") : -1] for line in maps if b" rw-s " in line}
    return {path for path in found if path.startswith(b"/") and not path.endswith(b" (deleted)")}

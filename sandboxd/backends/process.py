"""Starts, finds and awaits the daemon's own child processes."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

import psutil

import sandboxd
from sandboxd.hostfs import syscalls

_ENDED = FileNotFoundError, ProcessLookupError
# The package's parent never joins the path: it may be a checkout that commands can write, or that Seatbelt hides.
# `subprocess` imports `threading`, whose hook would copy 140 pages in each fork, for Thread objects that no guest has.
_BOOTSTRAP = """\
import os, sys
register, os.register_at_fork = os.register_at_fork, lambda **_: None
import threading
os.register_at_fork = register
sys.modules["sandboxd"] = package = type(sys)("sandboxd")
package.__path__ = [sys.argv[1]]
__import__(sys.argv[2], fromlist=["main"]).main(int(sys.argv[3]))"""


def python_command(module: str, fd: int) -> list[str]:
    """Runs a module's main(fd) with the standard library and nothing else."""
    root = os.path.dirname(sandboxd.__file__)
    return [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP, root, module, str(fd)]


def descendants(top: int) -> list[psutil.Process]:
    """psutil reads all of the host's processes for this. Most Linux kernels can list just each thread's children."""
    if not os.path.exists("/proc/thread-self/children"):
        return psutil.Process(top).children(recursive=True)
    found, parents = dict[int, psutil.Process](), [top]
    for parent in parents:
        for pid in set(_children(parent)) - found.keys():
            with contextlib.suppress(psutil.NoSuchProcess):
                # If it has just ended, its number may be a stranger's.
                if (above := (child := psutil.Process(pid)).ppid()) == top or above in found:
                    found[pid] = child
                    parents.append(pid)
    return list(found.values())


def in_namespace_of(member: int) -> list[psutil.Process]:
    """The others that /proc shows in its IPC namespace, which no confined process can leave."""
    ours, found = os.stat(f"/proc/{member}/ns/ipc"), []
    for pid in set(psutil.pids()) - {member}:
        with contextlib.suppress(*_ENDED, PermissionError, psutil.NoSuchProcess):
            found += [psutil.Process(pid)] if os.path.samestat(os.stat(f"/proc/{pid}/ns/ipc"), ours) else []
    return found


def is_alive(pid: int) -> bool:
    with contextlib.suppress(ProcessLookupError):
        with contextlib.suppress(PermissionError):
            os.kill(pid, 0)
        return True
    return False


def _children(pid: int) -> Iterator[int]:
    with contextlib.suppress(*_ENDED):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(*_ENDED), open(f"/proc/{pid}/task/{thread}/children", "rb") as listed:
                yield from map(int, listed.read().split())


async def readable(fd: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


async def ended(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        try:
            fd = syscalls.pidfd_open(process.pid)
        except OSError:  # macOS has none, and a sandbox must close even with no descriptor to spare
            await asyncio.to_thread(process.wait)
            return
        try:
            await readable(fd)
        finally:
            os.close(fd)
        process.wait()

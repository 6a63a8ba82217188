"""Takes a fork of the mounter into Bubblewrap's namespaces, where it forks a sandbox's guest.

Starting Python there would cost ten times as much, and share no memory with the other guests.
"""

import errno
import os
import socket

from sandboxd.backends.bubblewrap import kernel, netns
from sandboxd.guest import linux, notifications, protocol
from sandboxd.guest import main as guest
from sandboxd.hostfs.syscalls import locate


def start_guest(
    mounts: int, holder: int, channel: int, own_network: bool, seccomp_call: int, refusals: bytes
) -> list[socket.socket]:
    """The confinement steps, in order. Returns `netns.prepare`'s sockets; the guest says on `channel` how it fared.

    `mounts` is Bubblewrap's mount namespace, and `holder` a descriptor for its pid 1.
    """
    _check_program()
    account = os.getuid(), os.getgid()
    # 1. Bubblewrap's namespaces. The guest is pid 1 of one more inside them, so it ends when the holder does.
    kernel.enter_owner(mounts)
    kernel.enter(holder, kernel.NEW_PIDS | kernel.NEW_IPC | kernel.NEW_HOSTNAME | own_network * kernel.NEW_NETWORK)
    sockets = netns.prepare() if own_network else []
    if child := os.fork():
        os.waitpid(child, 0)
        return sockets
    try:
        kernel.unshare(kernel.NEW_PIDS)
        if os.fork():
            os._exit(0)
        pid = int(os.readlink("/proc/self"))
        kernel.enter(mounts, kernel.NEW_MOUNTS)
        kernel.restrict(proc := kernel.create("proc"), kernel.NOEXEC)
        kernel.attach(proc, locate("/proc"))
        if (os.getuid(), os.getgid()) != account:  # Bubblewrap mounts /dev/pts as root, and then nests a namespace
            kernel.enter(holder, kernel.NEW_USERS)
        # 2. No terminal, no capabilities, no new privileges, and no risky calls.
        os.setsid()
        linux.drop_privileges()
        notifications.install(seccomp_call, refusals, flags=0)
        # 3. Nothing of the host's stays open, not even the daemon's log.
        null = os.open(os.devnull, os.O_RDWR)
        for fd in range(3):
            os.dup2(null, fd)
        linux.close_all_but(channel)
    except OSError as error:
        protocol.reply(socket.socket(fileno=channel), error.errno or errno.EIO)
    else:
        guest.serve(guest.Guest, channel, adopts=True, pid=pid)
    finally:
        os._exit(0)


def _check_program() -> None:
    """A command can run /proc/self/exe, and so reach this file by the mount that it was started from."""
    if not os.statvfs("/proc/self/exe").f_flag & os.ST_RDONLY and os.stat("/proc/self/exe").st_uid == os.geteuid():
        raise OSError(errno.EPERM, "the daemon's Python is a wrapper for a program that commands could change")

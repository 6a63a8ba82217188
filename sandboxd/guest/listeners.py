"""Tells whether a process of this sandbox is the one that listens on a unix socket, by sock_diag(7)."""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

_SOCK_DIAG, _BY_FAMILY, _DUMP = 4, 20, 0x301
_LISTENING = 1 << 10
_NAME, _FILE = 0, 1


def has_name(name: bytes) -> bool:
    return _is_ours(_NAME, name)


def has_file(fd: int) -> bool:
    if os.fstatvfs(fd).f_flag & os.ST_RDONLY:  # no command can have made it
        return False
    # The kernel names the file system by its own device, which on Btrfs and overlays is not what stat gives.
    with open(f"/proc/self/fdinfo/{fd}", "rb") as info, open("/proc/self/mountinfo", "rb") as mounts:
        facts = dict(line.split()[:2] for line in info)
        devices = {fields[0]: fields[2] for fields in map(bytes.split, mounts)}
    major, minor = map(int, devices.get(facts[b"mnt_id:"], b"0:0").split(b":"))
    return _is_ours(_FILE, struct.pack("=II", int(facts[b"ino:"]) & 0xFFFFFFFF, major << 20 | minor))


def _is_ours(kind: int, wanted: bytes) -> bool:
    """On an open network the list has the host's sockets too, so one counts only if a process here holds it."""
    links = {f"socket:[{inode}]" for inode, value in _listening(kind) if value == wanted}
    for process in filter(str.isdigit, os.listdir("/proc")) if links else ():
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{process}/fd"):
                with contextlib.suppress(OSError):
                    if os.readlink(f"/proc/{process}/fd/{fd}") in links:
                        return True
    return False


def _listening(kind: int) -> Iterator[tuple[int, bytes]]:
    """Each listening socket's inode, with one of its attributes. None, on a kernel without unix_diag."""
    request = struct.pack("=B3xIII8x", socket.AF_UNIX, _LISTENING, 0, 1 << kind)
    with contextlib.suppress(OSError), socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as netlink:
        netlink.send(struct.pack("=IHH8x", 16 + len(request), _BY_FAMILY, _DUMP) + request)
        while data := netlink.recv(1 << 16):
            while data:
                size, message = struct.unpack_from("=IH", data)
                if message != _BY_FAMILY:  # the end, or an error
                    return
                inode, length, attribute = struct.unpack_from("=I8xHH", data, 20)
                if attribute == kind:
                    yield inode, data[36 : 32 + length]
                data = data[size + -size % 4 :]

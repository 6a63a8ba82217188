"""Linux's descriptor-based mount calls, from 5.12 on. Unlike mount(2), none of them follows a symlink."""

import errno
import fcntl
import os
import struct

from sandboxd.hostfs.syscalls import RESOLVE_NO_XDEV, call, locate

_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _MOUNT_SETATTR = 428, 429, 430, 431, 432, 442
_AT_EMPTY_PATH, _AT_RECURSIVE = 0x1000, 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_BY_DESCRIPTORS = 0x4 | 0x40
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_MS_PRIVATE = 1 << 18
_DETACH_NOFOLLOW = 2 | 8
_NS_GET_USERNS = 0xB701

RDONLY, NOSUID, NODEV, NOEXEC = 1, 2, 4, 8
NEW_MOUNTS, NEW_USERS, NEW_NETWORK = 0x20000, 0x10000000, 0x40000000
NEW_HOSTNAME, NEW_IPC, NEW_PIDS = 0x4000000, 0x8000000, 0x20000000


def is_mount(folder: int, name: str) -> bool:
    try:
        os.close(locate(name, folder, RESOLVE_NO_XDEV))
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        return True
    return False


def clone(fd: int, recursive: bool = True) -> int:
    """A bind mount that is not attached anywhere yet."""
    flags = _OPEN_TREE_CLONE | _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    return call("syscall", _OPEN_TREE, fd, b"", flags)


def create(kind: str, **options: str | None) -> int:
    """A new file system that is not attached anywhere yet. An option of None is a flag."""
    context = call("syscall", _FSOPEN, kind.encode(), 0)
    try:
        for key, value in {"source": kind, **options}.items():
            action, text = (_SET_FLAG, None) if value is None else (_SET_STRING, value.encode())
            call("syscall", _FSCONFIG, context, action, key.encode(), text, 0)
        call("syscall", _FSCONFIG, context, _CREATE, None, None, 0)
        return call("syscall", _FSMOUNT, context, 0, NOSUID | NODEV)
    finally:
        os.close(context)


def restrict(mount: int, add: int = 0, remove: int = 0, recursive: bool = True) -> None:
    """Changes a mount's flags, and cuts it off from mounts that the host makes later, which would arrive writable."""
    attributes = struct.pack("=QQQQ", add, remove, _MS_PRIVATE, 0)
    flags = _AT_EMPTY_PATH | (_AT_RECURSIVE if recursive else 0)
    call("syscall", _MOUNT_SETATTR, mount, b"", flags, attributes, len(attributes))


def attach(mount: int, target: int) -> None:
    call("syscall", _MOVE_MOUNT, mount, b"", target, b"", _MOVE_BY_DESCRIPTORS)


def detach(folder: int, name: str) -> None:
    os.fchdir(folder)
    call("umount2", os.fsencode(name), _DETACH_NOFOLLOW)


def enter(namespace: int, kind: int) -> None:
    call("setns", namespace, kind)


def enter_owner(namespace: int) -> None:
    """Joins the user namespace that owns this one, which gives every capability over it."""
    if not os.path.samestat(os.fstat(owner := fcntl.ioctl(namespace, _NS_GET_USERNS)), os.stat("/proc/self/ns/user")):
        enter(owner, NEW_USERS)


def unshare(kind: int) -> None:
    call("unshare", kind)

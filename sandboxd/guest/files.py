"""File operations that must happen inside, so that the kernel checks them as it would a command's."""

from __future__ import annotations

import contextlib
import errno
import os
import stat

NEVER_WAIT = os.O_NONBLOCK | os.O_NOCTTY


def version(found: os.stat_result) -> tuple[int, int, int]:
    return found.st_ino, found.st_size, found.st_mtime_ns


def replace(path: bytes, data: bytes, expected: tuple[int, int, int] | None) -> None:
    """Writes a whole file or none of it, keeping its mode. Raises ESTALE if it is no longer the `expected` version."""
    path = os.path.realpath(path)  # a symlink stays a symlink
    before = _writable(path)
    if not before:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    temporary = os.path.join(os.path.dirname(path), b".sandboxd-" + os.urandom(6).hex().encode())
    try:
        with open(temporary, "xb") as file:
            if before:
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
            file.write(data)
            if before and before.st_mode & (stat.S_ISUID | stat.S_ISGID):  # which a write clears
                file.flush()
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
        _require(path, expected)
        os.rename(temporary, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        if not before or error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM, errno.EBUSY):
            raise
        _require(path, expected)
        _overwrite(path, data)


def _writable(path: bytes) -> os.stat_result | None:
    """None for a new file. A rename would get past the file's own mode, so that is checked here."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(found.st_mode):
        raise OSError(errno.EISDIR if stat.S_ISDIR(found.st_mode) else errno.EINVAL, "not a regular file")
    if not os.access(path, os.W_OK):
        os.close(os.open(path, os.O_WRONLY | NEVER_WAIT))  # for its errno
    return found


def _require(path: bytes, expected: tuple[int, int, int] | None) -> None:
    if expected and version(os.stat(path)) != expected:
        raise OSError(errno.ESTALE, "changed meanwhile")


def _overwrite(path: bytes, data: bytes) -> None:
    """For a file that is writable though its folder is not. Space is claimed first, so a full disk changes nothing."""
    with open(os.open(path, os.O_WRONLY | NEVER_WAIT), "wb") as file:
        if data and hasattr(os, "posix_fallocate"):  # macOS has none
            os.posix_fallocate(file.fileno(), 0, len(data))
        file.write(data)
        file.truncate()

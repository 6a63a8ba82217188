"""Opens files inside a sandbox, so that the kernel checks them exactly as it would for a command."""

import asyncio
import contextlib
import errno
import io
import os
import stat
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator

from sandboxd.backends.channel import ChannelClosedError
from sandboxd.runtime.sandbox import Sandbox
from sandboxd_client import SandboxLostError

CHUNK_BYTES = 1 << 20


@contextlib.asynccontextmanager
async def opened(sandbox: Sandbox, path: bytes, flags: int) -> AsyncIterator[io.FileIO]:
    """A regular file. A pipe or a device is refused, since it could keep a reader waiting for ever."""
    path = os.path.join(os.fsencode(sandbox.resolved.places.start), path) if path else b""
    async with sandbox.in_use(reports=False) as observed:
        try:
            runner = await sandbox.runners.take()
            try:
                (fd,) = (await runner.channel.request(("open", path, flags))).checked(fds=1).fds
            finally:
                sandbox.runners.give_back(runner)
        except ChannelClosedError:
            sandbox.raise_if_closed()
            raise SandboxLostError("a command killed the process that was opening the file") from None
        try:
            if not stat.S_ISREG(mode := os.fstat(fd).st_mode):
                is_folder = stat.S_ISDIR(mode)
                raise OSError(
                    *((errno.EISDIR, "Is a directory") if is_folder else (errno.EINVAL, "Not a regular file"))
                )
            yield io.FileIO(fd, "w" if flags & os.O_WRONLY else "r", closefd=False)
        finally:
            os.close(fd)
    for denial in observed:
        if denial.kind == "write" and denial.target == os.path.realpath(os.fsdecode(path)):
            raise PermissionError(errno.EACCES, f"{denial.rule}. {denial.advice}")


async def read(sandbox: Sandbox, path: bytes) -> AsyncGenerator[bytes, None]:
    async with opened(sandbox, path, os.O_RDONLY) as file:
        while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
            sandbox.raise_if_closed()
            yield data


async def write(sandbox: Sandbox, path: bytes, chunks: AsyncIterable[bytes]) -> None:
    async with opened(sandbox, path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
        async for data in chunks:
            sandbox.raise_if_closed()
            rest = memoryview(data)
            while rest:
                rest = rest[await asyncio.to_thread(file.write, rest) :]

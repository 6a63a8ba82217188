"""The daemon's end of a connection to a guest or a runner. All that arrives on it is untrusted."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from errno import EMFILE
from typing import Any, NamedTuple

from sandboxd.guest import protocol


class Reply(NamedTuple):
    errno: int
    first: int
    second: int
    fds: list[int]
    """The receiver closes them."""
    spent: protocol.Spent = (0, 0)

    def checked(self, fds: int = 0) -> "Reply":
        """Raises the OSError that the reply stands for, if it stands for one."""
        if self.errno or len(self.fds) != fds:
            close_all(self.fds)
            raise OSError(self.errno, os.strerror(self.errno) if self.errno else "the sandbox's reply is incomplete")
        return self


class ChannelClosedError(Exception):
    """The other end has gone, or broke the protocol."""


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)


class Channel:
    """Carries one request at a time."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._loop = asyncio.get_running_loop()
        self._waiting: asyncio.Future[Reply | None] | None = None
        self._sending: asyncio.Task[None] | None = None
        self.closed = False
        self.on_close: Callable[[], object] | None = None
        self._loop.add_reader(connection.fileno(), self._receive)

    def expect(self) -> asyncio.Future[Reply | None]:
        """The next reply, or None if the channel closes first."""
        self._waiting = self._loop.create_future()
        if self.closed:
            self._waiting.set_result(None)
        return self._waiting

    def send(self, request: tuple[Any, ...], fds: Sequence[int] = ()) -> None:
        """Never blocks. If this raises, the other end has seen none of the request."""
        if self.closed or (self._sending and not self._sending.done()):
            raise ChannelClosedError
        data = protocol.encode(request)
        try:
            sent = protocol.send(self._connection, data, fds)
        except (ConnectionError, BlockingIOError):
            self.close()
            raise ChannelClosedError from None
        if sent < len(data):
            self._sending = self._loop.create_task(self._send_rest(data[sent:]))

    async def request(self, request: tuple[Any, ...], fds: Sequence[int] = ()) -> Reply:
        self.send(request, fds)
        try:
            reply = await (waiting := self.expect())
        except asyncio.CancelledError:
            if not waiting.cancelled() and (late := waiting.result()):  # it came just before the cancel
                close_all(late.fds)
            raise
        if reply is None:
            raise ChannelClosedError
        return reply

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._connection.fileno())
        if self._sending and not self._sending.done():
            self._sending.cancel()
            self._sending.add_done_callback(lambda _: self._connection.close())
        else:
            self._connection.close()
        if self._waiting and not self._waiting.done():
            self._waiting.set_result(None)
        if self.on_close:
            self.on_close()

    async def _send_rest(self, data: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # the reader finds that out too
            await self._loop.sock_sendall(self._connection, data)

    def _receive(self) -> None:
        try:
            data, fds, flags, _ = socket.recv_fds(self._connection, protocol.REPLY.size, protocol.MAX_REPLY_FDS)
        except BlockingIOError:
            return
        except OSError:
            data, fds, flags = b"", [], 0
        waiting, self._waiting = self._waiting, None
        if len(data) == protocol.REPLY.size and waiting and not waiting.done():
            errno, first, second, micros, peak = protocol.REPLY.unpack(data)
            # The kernel drops the descriptors that we have no room for.
            errno = EMFILE if flags & socket.MSG_CTRUNC else errno
            waiting.set_result(Reply(errno, first, second, fds, (max(micros, 0), max(peak, 0))))
        else:
            close_all(fds)
            self._waiting = waiting
            self.close()

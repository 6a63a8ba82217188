"""The daemon's side of the mounter."""

import asyncio
import contextlib
import errno
import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from sandboxd.backends import process
from sandboxd.backends.base import START_SECONDS, StageError
from sandboxd.backends.bubblewrap import bwrap
from sandboxd.backends.bubblewrap.mounts import Step
from sandboxd.backends.channel import close_all
from sandboxd.backends.linux import seccomp
from sandboxd.guest import protocol
from sandboxd_api.errors import SetupError

JOB_SECONDS = 30  # 10,000 mounts take about a second
_TRIES = 3  # to hand a job over: the forked process may have been killed, and then the mounter too


class MounterJob:
    """A fork of the mounter. It may start a guest, and ends when it has mounted once."""

    def __init__(self, mounter: "Mounter") -> None:
        self._mounter = mounter
        self._connection: socket.socket | None = None

    async def fork_ahead(self) -> None:
        self._connection = await self._mounter.fork()

    async def mount(self, holder: bwrap.Holder, steps: Sequence[Step]) -> list[str]:
        """Applies the steps, and returns notes on caches that had to start empty."""
        listed = [(type(step).__name__, tuple(step)) for step in steps]
        with contextlib.closing(self):
            notes: list[str] = (await self._do(("mount", listed), [holder.mount_namespace]))[0]
        return notes

    async def start_guest(self, holder: bwrap.Holder, shape: bwrap.Shape, channel: int) -> list[socket.socket]:
        """As `entry.start_guest`."""
        refusals = seccomp.program(seccomp.table(shape.confined))
        request = "guest", shape.own_network, seccomp.number_of("seccomp"), refusals
        return (await self._do(request, [holder.mount_namespace, holder.pidfd, channel]))[1]

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    async def _do(self, request: tuple[Any, ...], fds: list[int]) -> tuple[Any, list[socket.socket]]:
        loop, answer, copies = asyncio.get_running_loop(), b"", list[int]()
        with contextlib.ExitStack() as undo:
            try:
                for fd in fds:  # the sandbox may close its own meanwhile
                    copies.append(os.dup(fd))
                async with asyncio.timeout(JOB_SECONDS):
                    connection = await self._hand_over(protocol.encode(request), copies)
                    await process.readable(connection.fileno())
                    header, received, flags, _ = socket.recv_fds(connection, protocol.LENGTH.size, 8)
                    sockets = [undo.enter_context(socket.socket(fileno=fd)) for fd in received]
                    while len(answer) < int.from_bytes(header) and (part := await loop.sock_recv(connection, 1 << 16)):
                        answer += part
                failure, value = marshal.loads(answer)
                if flags & socket.MSG_CTRUNC:  # the kernel drops the descriptors that we have no room for
                    failure = os.strerror(errno.EMFILE)
            except (ConnectionError, TimeoutError, EOFError):
                failure, value = "the mounter did not answer", ""
            finally:
                close_all(copies)
            if failure:
                raise (StageError if value == "Stage" else SetupError)(f"cannot set up the sandbox: {failure}")
            undo.pop_all()
        for made in sockets:
            made.setblocking(False)
        return value, sockets

    async def _hand_over(self, request: bytes, fds: list[int]) -> socket.socket:
        """Returns once a process has taken the job. One that died before then has done nothing, and is replaced."""
        loop = asyncio.get_running_loop()
        for _ in range(_TRIES):
            with contextlib.suppress(ConnectionError):
                connection = self._connection = self._connection or await self._mounter.fork()
                await loop.sock_sendall(connection, request[protocol.send(connection, request, fds) :])
                await process.readable(connection.fileno())
                if connection.recv(1):
                    return connection
            self.close()
        raise EOFError


class Mounter:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._turn = asyncio.Lock()

    def job(self) -> MounterJob:
        return MounterJob(self)

    async def fork(self) -> socket.socket:
        """A connection to a new child of the mounter, which is started if need be."""
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(ours).setblocking(False)
            request = [protocol.encode(())], [theirs.fileno()]
            async with self._turn:
                try:
                    socket.send_fds(self._control or await self._start(), *request)
                except ConnectionError:  # it has been killed
                    socket.send_fds(await self._start(), *request)
            undo.pop_all()
        return ours

    def close(self) -> None:
        if self._control:
            self._control.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self._control = self._process = None

    async def _start(self) -> socket.socket:
        """Its program comes from a read-only mount, since /proc/self/exe in each sandbox will lead there."""
        self.close()
        python = os.path.realpath(sys.executable)
        lender = await bwrap.Holder.start(bwrap.Shape(True, False), read_only=python)
        try:
            control, theirs = socket.socketpair()
            self._control = control
            with theirs:
                self._process = subprocess.Popen(
                    process.python_command("sandboxd.backends.bubblewrap.mounter", theirs.fileno()),
                    executable=f"/proc/{lender.pid}/root{python}",
                    pass_fds=[theirs.fileno()],
                    env={},
                    start_new_session=True,
                )
            hello = b""
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.readable(control.fileno()), START_SECONDS)
                hello = control.recv(protocol.REPLY.size)
            if not hello:
                raise SetupError("cannot set up the sandbox: the mounter did not start. See the daemon's log")
        except BaseException:
            self.close()
            raise
        finally:
            await lender.kill()
        return control

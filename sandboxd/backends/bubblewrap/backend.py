"""Launches guests under Bubblewrap."""

import asyncio
import contextlib
import os
import resource
import socket
from typing import Any

from sandboxd.backends.bubblewrap import bwrap, seccomp
from sandboxd.backends.bubblewrap.jobs import Job, Mounter
from sandboxd.backends.bubblewrap.plan import Plan
from sandboxd.backends.channel import ChannelClosedError, Reply, close_all
from sandboxd.backends.enforceable import refusals
from sandboxd.guest import landlock
from sandboxd.policy.resolve import Resolved
from sandboxd_client._errors import PolicyError, SetupError

ANSWER_SECONDS = 10


class Cell:
    """One launched guest."""

    def __init__(self, guest: bwrap.Guest, mounter: Mounter, sockets: list[socket.socket]) -> None:
        self.sockets = sockets
        """What `netns.prepare` made, if the sandbox has a network of its own."""
        self._guest, self._mounter = guest, mounter
        self._job: Job | None = mounter.job(guest.mount_namespace)  # forked ahead of time, like the guest
        self._turn = asyncio.Lock()
        self._plan: Plan | None = None
        self.channel, self.pid = guest.channel, guest.pid
        self.notes: list[str] = []

    async def ask(self, *request: Any, fd: int | None = None, seconds: float = ANSWER_SECONDS) -> Reply:
        """A guest that does not answer in time is cut off, which ends its sandbox."""

        async def exchange(fds: list[int]) -> Reply | None:
            try:
                async with asyncio.timeout(seconds), self._turn:
                    return await self.channel.request(request, fds)
            except (TimeoutError, ChannelClosedError):
                self.channel.close()
                return None
            finally:
                close_all(fds)

        def discard(task: asyncio.Task[Reply | None]) -> None:
            if not task.cancelled() and (unwanted := task.result()):
                close_all(unwanted.fds)

        # It outlasts a cancelled caller, or its reply would arrive unasked and end the sandbox.
        asking = asyncio.create_task(exchange([] if fd is None else [os.dup(fd)]))
        try:
            reply = await asyncio.shield(asking)
        except asyncio.CancelledError:
            asking.add_done_callback(discard)
            raise
        if reply is None:
            raise ChannelClosedError
        return reply

    async def new_socket(self, family: int) -> socket.socket:
        """A TCP socket in the sandbox's network."""
        try:
            (fd,) = (await self.ask("socket", int(family))).checked(fds=1).fds
        except ChannelClosedError:
            raise ConnectionAbortedError("the sandbox has closed") from None
        return socket.socket(fileno=fd)

    async def mount(self, plan: Plan, replaced: set[str]) -> None:
        """Brings the mounts up to date. `replaced` holds the paths that have changed on the host."""
        if plan != self._plan or not plan.paths.isdisjoint(replaced):
            job, self._job = self._job or self._mounter.job(self._guest.mount_namespace), None
            self.notes += await job.mount(plan.steps(self._plan))
        self._plan = plan

    async def kill(self) -> None:
        if self._job:
            self._job.close()
        for made in self.sockets:
            made.close()
        await self._guest.kill()


class Bubblewrap:
    def __init__(self) -> None:
        self.abi = min(landlock.abi(), int(os.environ.get("SANDBOXD_LANDLOCK_ABI") or 99))
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._mounter = Mounter()
        self._spares: dict[bwrap.Shape, asyncio.Task[Cell]] = {}

    async def launch(self, resolved: Resolved, plan: Plan, max_processes: int | None) -> Cell:
        """The confinement steps, in order. No command runs before the last has succeeded."""
        self._check(resolved)
        # 1. Bubblewrap: namespaces, a read-only root, no capabilities, no new privileges, seccomp.
        cell = await self._take(self._shape(resolved.confined, resolved.own_network))
        try:
            # 2. The mounter: what is writable, private, hidden and pinned.
            await cell.mount(plan, set())
            # 3. The guest: Landlock and resource limits, which its children inherit.
            limits = {resource.RLIMIT_NOFILE: self._open_files}
            limits |= {resource.RLIMIT_NPROC: max_processes} if max_processes else {}
            abi = self.abi if resolved.confined else 0
            (await cell.ask("confine", abi, plan.writable(), resolved.sockets, resolved.umask, limits)).checked()
        except BaseException as error:
            await cell.kill()
            if isinstance(error, OSError | ChannelClosedError):
                raise SetupError(f"cannot confine the sandbox: {str(error) or 'its guest ended'}") from None
            raise
        return cell

    def prepare(self, confined: bool = True, own_network: bool = True) -> None:
        """Starts a spare guest. It has seen no policy, workspace or caller, so it cannot be out of date."""
        with contextlib.suppress(SetupError):
            if (shape := self._shape(confined, own_network)) not in self._spares:
                self._spares[shape] = asyncio.create_task(self._start(shape))

    async def close(self) -> None:
        while self._spares:
            with contextlib.suppress(SetupError, OSError):
                await (await self._spares.popitem()[1]).kill()
        self._mounter.close()

    def _check(self, resolved: Resolved) -> None:
        if resolved.confined and self.abi < landlock.ABI_REFER:
            raise SetupError(
                f"cannot enforce {resolved.policy.mode}: it needs Landlock ABI {landlock.ABI_REFER} to guard the "
                f"host's named pipes, and this kernel has {self.abi or 'none'}. Use Linux 5.19 or later, with landlock "
                "in the lsm= boot option"
            )
        if resolved.confined and resolved.sockets and self.abi < landlock.ABI_UNIX_SOCKETS:
            raise SetupError(
                f"cannot allow the socket {resolved.sockets[0]} and no other: that needs Landlock ABI "
                f"{landlock.ABI_UNIX_SOCKETS} (Linux 7.1), and this kernel has {self.abi}"
            )
        for refusal in refusals(resolved):
            raise PolicyError(f"{refusal.reason}. {refusal.fix}")

    def _shape(self, confined: bool, own_network: bool) -> bwrap.Shape:
        table = seccomp.table(confined, unix_sockets=self.abi >= landlock.ABI_UNIX_SOCKETS)
        return bwrap.Shape(confined, own_network, seccomp.program(table))

    async def _take(self, shape: bwrap.Shape) -> Cell:
        if spare := self._spares.pop(shape, None):
            with contextlib.suppress(SetupError, OSError):  # its cause may have been put right since
                if not (cell := await spare).channel.closed:
                    return cell
                await cell.kill()
        return await self._start(shape)

    async def _start(self, shape: bwrap.Shape) -> Cell:
        guest = bwrap.Guest(shape)
        try:
            self._mounter.start()
            await guest.started()
            sockets = []
            if shape.own_network:
                with open(f"/proc/{guest.pid}/ns/net") as namespace:
                    sockets = await self._mounter.job(namespace.fileno()).prepare_network()
            return Cell(guest, self._mounter, sockets)
        except BaseException:
            await guest.kill()
            raise

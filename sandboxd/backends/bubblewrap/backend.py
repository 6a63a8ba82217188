"""Launches guests under Bubblewrap."""

import asyncio
import contextlib
import os
import socket
from typing import ClassVar, Self

import psutil

from sandboxd.backends import base, process
from sandboxd.backends.bubblewrap import bwrap, netns
from sandboxd.backends.bubblewrap.jobs import Mounter, MounterJob
from sandboxd.backends.bubblewrap.mounts import Copy
from sandboxd.backends.bubblewrap.plan import BubblewrapPlan
from sandboxd.backends.channel import Channel
from sandboxd.backends.features import Feature
from sandboxd.backends.linux.restrictions import GuestRestrictions, observer_obstacle
from sandboxd.hostfs.paths import within
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd_api.errors import SetupError

_RESETS_AT_ONCE = 256  # about as many as the socket's buffer holds


class BubblewrapGuest(base.GuestHandle[BubblewrapPlan]):
    def __init__(self, holder: bwrap.Holder, mounter: Mounter, job: MounterJob, channel: Channel, pid: int) -> None:
        super().__init__(channel, pid)
        self._holder, self._mounter = holder, mounter
        self._job: MounterJob | None = job
        """The fork that started the guest, until it has made the first mounts."""
        self._plan: BubblewrapPlan | None = None
        self.landlocked: list[str] | None = None
        """Where Landlock allows writes, once the observer runs. Its deputy writes where a later grant allows."""
        self._granted: list[str] = []

    @classmethod
    async def start(cls, shape: bwrap.Shape, mounter: Mounter) -> Self:
        """A guest with its namespaces and seccomp filter, and no policy yet."""
        async with contextlib.AsyncExitStack() as undo:
            undo.callback((job := mounter.job()).close)
            await job.fork_ahead()
            undo.push_async_callback((holder := await bwrap.Holder.start(shape)).kill)
            ours, theirs = socket.socketpair()
            undo.callback((channel := Channel(ours)).close)
            greeting = channel.expect()
            with theirs:
                sockets = list(map(undo.enter_context, await job.start_guest(holder, shape, theirs.fileno())))
            await asyncio.wait([greeting], timeout=base.START_SECONDS)
            if not greeting.done() or not (hello := greeting.result()):
                raise SetupError("cannot set up the sandbox: its guest did not start")
            if hello.errno:
                raise SetupError(f"cannot set up the sandbox: starting its guest: {os.strerror(hello.errno)}")
            guest = cls(holder, mounter, job, channel, hello.first)
            guest.resolver, guest.watchers = (sockets[0], sockets[1]) if sockets else None, sockets[2:]
            undo.pop_all()
        return guest

    async def update(self, plan: BubblewrapPlan, replaced: set[str]) -> None:
        if plan != self._plan or not plan.paths.isdisjoint(replaced):
            job, self._job = self._job or self._mounter.job(), None
            self.notes += await job.mount(self._holder, plan.steps(self._plan))
        self._plan = plan
        if self.landlocked is not None:
            writable = plan.writable() + plan.above_named()
            granted = [path for path in writable if not any(within(path, other) for other in self.landlocked)]
            if granted != self._granted:
                (await self.ask("deputise", granted)).checked()
                self._granted = granted

    def processes(self) -> list[psutil.Process]:
        return super().processes() if self.is_visible else process.in_namespace_of(self._holder.pid)

    def cache_layer(self, cache: str) -> str | None:
        return f"{self._plan.cache_store(cache)}/upper" if self._plan else None

    async def cover(self, covers: list[base.Cover]) -> None:
        await self._mounter.job().mount(self._holder, [Copy(*cover) for cover in covers])

    def refused_connections(self) -> set[tuple[str, int]]:
        resets = set()
        for watcher in self.watchers:
            with contextlib.suppress(OSError):
                for _ in range(_RESETS_AT_ONCE):
                    resets.add(netns.read_reset(watcher))
        return resets

    async def kill(self) -> None:
        if self._job:
            self._job.close()
        self.close_sockets()
        self.channel.close()
        await self._holder.kill()


class Bubblewrap(base.Backend[BubblewrapPlan]):
    name = "bubblewrap"
    plan = BubblewrapPlan
    exceptions: ClassVar[dict[Feature, str]] = {}

    def __init__(self, state: str) -> None:
        super().__init__(state)
        self._restrictions = GuestRestrictions("bubblewrap")
        self._mounter = Mounter()
        self._spares: dict[bwrap.Shape, asyncio.Task[BubblewrapGuest]] = {}

    def observes(self, resolved: ResolvedPolicy) -> bool:
        return resolved.confined and resolved.observe and not observer_obstacle()

    @classmethod
    def programs(cls) -> tuple[str, ...]:
        with contextlib.suppress(SetupError):  # each request reports that
            return (bwrap.find(),)
        return ()

    async def launch(self, plan: BubblewrapPlan, max_processes: int | None, on_guest: base.OnGuest) -> BubblewrapGuest:
        """The confinement steps, in order."""
        self._restrictions.check(resolved := plan.resolved)
        # 1. Bubblewrap's namespaces and read-only root; then `entry`: no capabilities, no new privileges, seccomp.
        guest = await self._take(bwrap.Shape(resolved.confined, resolved.own_network))
        async with guest.launching():
            on_guest(guest.pid)
            # 2. The mounter: what is writable, private, hidden and pinned.
            if terminals := [name for name in resolved.devices if name.startswith("/dev/pts/")]:
                (await guest.ask("reserve_terminals", terminals)).checked()
            await guest.update(plan, set())
            # 3. The guest: Landlock, the observer, the check on unix sockets, and resource limits.
            observes = self.observes(resolved)
            writable = plan.writable() + (plan.above_named() if observes else [])
            await self._restrictions.apply(guest, resolved, writable, observes)
            guest.landlocked = writable if observes else None
            await guest.set_umask_and_rlimits(resolved, max_processes and max_processes + 1)  # the holder counts too
        return guest

    def facts(self) -> dict[str, str]:
        obstacle = observer_obstacle()
        observer = f"off, as with filesystem.observe = false: {obstacle}" if obstacle else "sees every write (seccomp)"
        return {
            "sandbox": f"started with {bwrap.find()}",
            "landlock": self._restrictions.describe(),
            "observer": observer,
        }

    async def probe(self) -> None:
        """The guest that it starts is kept as a spare."""
        self.prepare()
        await asyncio.wait([starting := self._spares[shape := bwrap.Shape(True, True)]])
        if error := starting.exception():
            self._spares.pop(shape, None)
            raise error

    def prepare(self, confined: bool = True, own_network: bool = True) -> None:
        """Starts a spare guest. It has seen no policy, workspace or caller, so it cannot be out of date."""
        if (shape := bwrap.Shape(confined, own_network)) not in self._spares:
            self._spares[shape] = asyncio.create_task(BubblewrapGuest.start(shape, self._mounter))

    async def close(self) -> None:
        while self._spares:
            with contextlib.suppress(Exception):
                await (await self._spares.popitem()[1]).kill()
        self._mounter.close()

    async def _take(self, shape: bwrap.Shape) -> BubblewrapGuest:
        if spare := self._spares.pop(shape, None):
            with contextlib.suppress(Exception):  # its cause may have been put right since; if not, it comes again
                if not (guest := await spare).channel.closed:
                    return guest
                await guest.kill()
        return await BubblewrapGuest.start(shape, self._mounter)

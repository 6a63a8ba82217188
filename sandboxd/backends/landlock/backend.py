"""Launches guests that confine themselves. `guest/keeper.py` has the steps."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import ClassVar

from sandboxd.backends import base, mountless, process
from sandboxd.backends.base import START_SECONDS, UnavailableError, UnenforceableRule
from sandboxd.backends.channel import Channel
from sandboxd.backends.features import Feature
from sandboxd.backends.landlock.plan import LandlockPlan, all_but_terminals
from sandboxd.backends.linux import seccomp
from sandboxd.backends.linux.restrictions import GuestRestrictions, observer_obstacle
from sandboxd.guest import landlock
from sandboxd.hostfs import syscalls
from sandboxd.hostfs.paths import within
from sandboxd.policy.protect import Protection
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd_api.errors import PolicyError, SandboxLostError, SetupError

_REPORTS_AT_ONCE = 256
_BUBBLEWRAP = 'Use backend = "bubblewrap", where user namespaces are allowed'


class LandlockGuest(mountless.MountlessGuest[LandlockPlan]):
    own_processes = 3  # the observer's thread too

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(Channel(ours), 0)
        self._pidfd: int | None = None
        try:
            with theirs:
                self._keeper = subprocess.Popen(
                    process.python_command("sandboxd.guest.keeper", theirs.fileno()),
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={},
                    start_new_session=True,
                )
        except OSError as error:
            self.channel.close()
            raise SetupError(f"cannot start a guest with {sys.executable}: {error.strerror}") from None
        self._hello = self.channel.expect()

    async def started(self) -> None:
        if not (hello := await asyncio.wait_for(self._hello, START_SECONDS)):
            raise SetupError(f"cannot start a guest with {sys.executable}: it ended at once")
        self.pid, self._pidfd = hello.first, syscalls.pidfd_open(hello.first)

    async def update(self, plan: LandlockPlan, replaced: set[str]) -> None:
        """Landlock's rights cannot change, and the broker guards what is newly protected."""
        for rule in plan.rules:
            is_new = (
                rule.access in mountless.UNSEEN and self._plan.rules.decide(rule.path).access not in mountless.UNSEEN
            )
            if is_new and plan.protection.disk.kind(rule.path):
                raise SandboxLostError(f"{rule.path} must now be hidden, which Landlock cannot add")
        for rule in plan.hidden_in_writable():
            raise SandboxLostError(f"{rule.path} has appeared in a writable folder, where Landlock cannot hide it")

    async def kill(self) -> None:
        """The keeper ends last."""
        self.close_sockets()
        with contextlib.suppress(ProcessLookupError):
            if self._pidfd is not None:
                syscalls.pidfd_send_signal(self._pidfd, signal.SIGKILL)
        self.channel.close()
        if self._pidfd is not None:
            os.close(self._pidfd)
            self._pidfd = None
        await process.ended(self._keeper)

    def java_options(self, resolved: ResolvedPolicy) -> str:
        """It ignores $TMPDIR."""
        return f'-XX:-UsePerfData "-Djava.io.tmpdir={self.temp}"'

    def refused_connections(self) -> set[tuple[str, int]]:
        refused = set()
        for watcher in self.watchers:
            with contextlib.suppress(OSError, ValueError):
                for _ in range(_REPORTS_AT_ONCE):
                    host, port = watcher.recv(64, socket.MSG_DONTWAIT).decode().split()
                    refused.add((host, int(port)))
        return refused


class Landlock(base.Backend[LandlockPlan]):
    name = "landlock"
    plan = LandlockPlan
    limits = "watchdog"
    exceptions: ClassVar[dict[Feature, str]] = {
        Feature.HOST_FILES: "yes, but not one that the host saves later beside a hidden path, as in `~`",
        Feature.HIDDEN_IN_WRITABLE: "refused, but for a stage; one that appears closes the sandbox",
        Feature.HIDDEN_NAMES: "names and metadata stay visible",
        Feature.SETTINGS: "they are hidden, and a note says so",
        Feature.OBSERVER: "yes, but commands do not see a held change",
        Feature.PRIVATE_TEMP: "they are closed; `$TMPDIR` and shared memory are private",
        Feature.CACHES: "variables lead to private caches, which start empty",
        Feature.STAGE: "a copy, at another path",
        Feature.LIVE_PATHS: "refused, as is a port; hosts and variables can be",
        Feature.FULL_ACCESS: "refused",
        Feature.TRANSPARENT_NETWORK: "only through `$HTTPS_PROXY`",
        Feature.OWN_LOOPBACK: "commands reach only their own servers, by TCP; the host reaches those too",
        Feature.GPG_AGENT: "refused",
        Feature.DEVICES: "refused",
        Feature.OWN_PROCESSES: "their command lines are visible; they cannot be signalled or inspected",
        Feature.SYSTEM_V: "refused",
        Feature.LIMITS: "by a watchdog",
        Feature.TEMP_LIMIT: "refused",
        Feature.CPU_LIMIT: "in whole cores; less than one is refused",
        Feature.DISK_LIMIT: "`$TMPDIR` counts too",
    }

    def __init__(self, state: str) -> None:
        super().__init__(state)
        self._restrictions = GuestRestrictions("landlock")
        self._spare: LandlockGuest | None = None

    def observes(self, resolved: ResolvedPolicy) -> bool:
        return resolved.confined

    def check_named(self, plan: base.Plan) -> None:
        assert isinstance(plan, LandlockPlan)
        for path in plan.resolved.named:
            if not plan.protection.disk.kind(path):
                reason = "it does not exist, and Landlock grants only what does. Create it first"
                raise PolicyError(f"cannot make {path} writable ({plan.resolved.rules.decide(path).origin}): {reason}")

    @classmethod
    def refusals(cls, resolved: ResolvedPolicy, protection: Protection) -> Iterator[UnenforceableRule]:
        yield from super().refusals(resolved, protection)
        yield from mountless.refusals(resolved, "on the landlock back end")
        origin_of = resolved.policy.origin_of
        if resolved.bars_landlock:
            reason = f"cannot use the landlock back end: {resolved.bars_landlock} names another"
            yield UnenforceableRule(reason, "`sandboxd doctor` says how to get Bubblewrap", "", "backend")
        if not resolved.confined:
            reason = "cannot enforce full-access on the landlock back end: it could not hide the daemon's own files"
            yield UnenforceableRule(reason, _BUBBLEWRAP, origin_of(lambda content: content.mode), "mode")
            return
        if not resolved.observe:
            reason = "cannot turn the observer off on the landlock back end: it takes the place of mounts"
            origin = origin_of(lambda content: content.filesystem.observe is False)
            yield UnenforceableRule(reason, "Remove filesystem.observe", origin, "filesystem.observe")
        stores = base.Stores("/dev/own", "/dev/own", {root: f"/dev/{at}" for at, root in enumerate(resolved.staged)})
        for rule in LandlockPlan(resolved, protection, stores).hidden_in_writable():
            fix = "Use stage = true" if within(rule.path, resolved.places.workspace) else "Grant a folder beside it"
            reason = f"cannot hide {rule.path} on the landlock back end, since it lies in a writable folder: {rule}"
            yield UnenforceableRule(reason, fix, rule.origin, "filesystem.hide", rule.text)

    async def probe(self) -> None:
        if self._restrictions.abi < landlock.ABI_REFER:
            raise UnavailableError(
                "cannot use the landlock back end: it needs Linux 5.19 with landlock in the lsm= boot option, and a "
                "seccomp profile that allows Landlock, as Docker's does"
            )
        if obstacle := observer_obstacle():
            raise UnavailableError(f"cannot use the landlock back end: it needs the observer, and {obstacle}")

    async def launch(self, plan: LandlockPlan, max_processes: int | None, on_guest: base.OnGuest) -> LandlockGuest:
        await self.probe()
        resolved, supervised = plan.resolved, self._restrictions.supervised
        stopped = seccomp.OBSERVED + seccomp.MOUNTLESS + (seccomp.NO_DATAGRAM_PAIRS if supervised else ())
        programs = seccomp.program(seccomp.table(True) + seccomp.NO_NAMESPACES), seccomp.program(stopped)
        spare, self._spare = self._spare, None
        if spare and spare.channel.closed:
            await spare.kill()
        guest = spare if spare and not spare.channel.closed else LandlockGuest()
        async with guest.launching():
            guest.adopt(plan)
            rights = await asyncio.to_thread(self._rights, plan)
            ports = None
            if resolved.own_network:
                guest.proxy = socket.create_server(("127.0.0.1", 0))
                ports = [guest.proxy.getsockname()[1], *resolved.network.host_ports]
            await guest.started()
            reply = await guest.ask(
                "confine",
                seccomp.number_of("seccomp"),
                programs,
                seccomp.stopped_calls(stopped),
                rights,
                plan.walls(),
                (resolved.sockets, ports, supervised),
            )
            guest.observer, *guest.watchers = (socket.socket(fileno=fd) for fd in reply.checked(fds=2).fds)
            await guest.set_umask_and_rlimits(resolved)
        return guest

    def _rights(self, plan: LandlockPlan) -> tuple[object, ...]:
        plan.make_folders()
        os.makedirs(plan.shared_memory, exist_ok=True)
        files = plan.readable(), plan.listable(), plan.writable(), plan.resolved.sockets
        return self._restrictions.abi, *files, plan.temp, all_but_terminals()

    def facts(self) -> dict[str, str]:
        return {
            "sandbox": "started with Landlock and seccomp alone",
            "landlock": self._restrictions.describe(),
            "observer": "makes every write and connection (seccomp)",
        }

    def prepare(self, confined: bool = True, own_network: bool = True) -> None:
        """Starts a spare guest, which has seen no policy, workspace or caller."""
        with contextlib.suppress(SetupError):  # the next launch reports that
            self._spare = self._spare or LandlockGuest()

    async def close(self) -> None:
        if self._spare:
            await self._spare.kill()

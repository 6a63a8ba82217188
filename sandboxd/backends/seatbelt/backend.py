"""Launches guests under sandbox-exec."""

import asyncio
import contextlib
import errno
import os
import socket
import subprocess
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import psutil

from sandboxd.backends import base, mountless, process
from sandboxd.backends.base import ANSWER_SECONDS, START_SECONDS, UnenforceableRule
from sandboxd.backends.channel import Channel, Reply
from sandboxd.backends.features import Feature
from sandboxd.backends.seatbelt import violations
from sandboxd.backends.seatbelt.family import Family
from sandboxd.backends.seatbelt.plan import SeatbeltPlan
from sandboxd.guest.protocol import MARK
from sandboxd.policy.paths.rules import GIVES
from sandboxd.policy.protect import Protection
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd_api.errors import PolicyLimitError, SandboxLostError, SetupError

MAX_PATH_BYTES = 1024  # a longer string fails to compile
MAX_RULES = 2000  # each path is an argument of sandbox-exec, and macOS takes 1 MiB of them
LOOK_SECONDS = 0.2
KILL_SECONDS = 5.0


class SeatbeltGuest(mountless.MountlessGuest[SeatbeltPlan]):
    def __init__(self, channel: Channel, guest: subprocess.Popen[bytes], plan: SeatbeltPlan) -> None:
        super().__init__(channel, guest.pid)
        self._guest = guest
        self.adopt(plan)
        self._family = Family(guest.pid, plan.tag)
        self._following = asyncio.create_task(self._follow())

    async def update(self, plan: SeatbeltPlan, replaced: set[str]) -> None:
        """A profile cannot change. It holds by path, so only a name that is newly restricted matters."""
        old, disk = self._plan, plan.protection.disk
        tighter = [rule.path for rule in plan.rules if GIVES[rule.access] < GIVES[old.rules.decide(rule.path).access]]
        for path in filter(disk.kind, (*tighter, *plan.links - old.links)):
            raise SandboxLostError(f"{path} now needs protection, which a running Seatbelt profile cannot add")

    async def kill(self) -> None:
        self._following.cancel()
        self.close_sockets()
        with contextlib.suppress(psutil.Error):
            psutil.Process(self.pid).suspend()  # so that its children are still known as its own
        await asyncio.to_thread(self._family.kill, None, KILL_SECONDS)
        self._guest.kill()
        self.channel.close()
        await process.ended(self._guest)

    async def kill_below(self, runner: int, seconds: float) -> bool:
        if not runner:  # what a command has left goes on, here without a runner
            await self._look()
            return True
        return await asyncio.to_thread(self._family.kill, runner, seconds)

    async def ask(self, *request: Any, fd: int | None = None, seconds: float = ANSWER_SECONDS) -> Reply:
        reply = await super().ask(*request, fd=fd, seconds=seconds)
        if request[0] == "runner":  # a short command may leave nothing but its runner's session to be known by
            await self._look()
        return reply

    def java_options(self, resolved: ResolvedPolicy) -> str:
        """Its IPv4-mapped addresses would match no network rule."""
        return "-Djava.net.preferIPv4Stack=true" if resolved.network.mode == "allowlist" else ""

    def environment(self, resolved: ResolvedPolicy) -> dict[str, str]:
        return super().environment(resolved) | self._plan.temp_variables

    def tracking_env(self) -> dict[bytes, bytes]:
        return {MARK: self._plan.tag.encode()}

    def processes(self) -> list[psutil.Process]:
        return list(self._family.look())

    async def _look(self) -> None:
        members = await asyncio.to_thread(self._family.look)
        self.has_strays = any(member.pid != runner for member, runner in members.items())

    async def _follow(self) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            await self._look()


class Seatbelt(base.Backend[SeatbeltPlan]):
    name = "seatbelt"
    plan = SeatbeltPlan
    limits = "watchdog"
    limits_cpu = False
    needs_canaries = True
    exceptions: ClassVar[dict[Feature, str]] = {
        Feature.LIVE_PATHS: "refused, as is a port; hosts and variables can be",
        Feature.SETTINGS: "they are hidden, and a note says so",
        Feature.OBSERVER: "they are read-only",
        Feature.AUTHORSHIP: "yes, but for the `.git` of a new gitlink",
        Feature.WRITE_DENIALS: "from the system log, perhaps late",
        Feature.HOST_CHANGES: "yes, but a new repository or hooks path closes it",
        Feature.PRIVATE_TEMP: "they are closed; `$TMPDIR` is private",
        Feature.CACHES: "variables lead to private caches, which start empty",
        Feature.STAGE: "a copy, at another path",
        Feature.TRANSPARENT_NETWORK: "only through `$HTTPS_PROXY`",
        Feature.ADDRESS_DENIALS: "from the system log, perhaps late",
        Feature.OWN_LOOPBACK: "it is the host's; only ports in `publish` can be served",
        Feature.GPG_AGENT: "refused",
        Feature.DEVICES: "refused",
        Feature.OWN_SOCKETS: "only in `$TMPDIR`",
        Feature.OWN_PROCESSES: "they cannot be signalled; one that hides its origin may outlive it, confined",
        Feature.SYSTEM_V: "there is no System V IPC",
        Feature.SYSTEM_CALLS: "the profile denies by default",
        Feature.LIMITS: "by a watchdog",
        Feature.TEMP_LIMIT: "refused",
        Feature.CPU_LIMIT: "refused; the default of `untrusted` is left out, and a note says so",
        Feature.DISK_LIMIT: "`$TMPDIR` counts too, and a removed file that is still open does not",
    }

    def __init__(self, state: str) -> None:
        super().__init__(state)
        self._program = os.environ.get("SANDBOXD_SANDBOX_EXEC") or "/usr/bin/sandbox-exec"
        if not (os.path.isabs(self._program) and os.access(self._program, os.X_OK)):
            raise SetupError(f'cannot use backend = "seatbelt": there is no {self._program}. It needs macOS')
        self._handles = weakref.WeakValueDictionary[str, SeatbeltGuest]()
        log = os.path.join(os.path.dirname(self._program), "log")
        self._log = asyncio.create_task(violations.follow(log, self._on_entry))

    @classmethod
    def refusals(cls, resolved: ResolvedPolicy, protection: Protection) -> Iterator[UnenforceableRule]:
        yield from super().refusals(resolved, protection)
        yield from mountless.refusals(resolved, "on macOS")
        if resolved.cpu_is_asked:
            origin = resolved.policy.origin_of(lambda content: content.limits.cpu)
            reason = "cannot enforce limits.cpu: macOS has no cgroups and no processor affinity"
            yield UnenforceableRule(reason, "Remove that limit", origin, "limits.cpu")
        for number, rule in enumerate(protection.rules):
            if number == MAX_RULES or len(os.fsencode(rule.path)) > MAX_PATH_BYTES:
                reason = f"cannot enforce {rule}: Seatbelt takes {MAX_RULES:,} paths, of {MAX_PATH_BYTES:,} bytes each"
                key = f"filesystem.{rule.access.value}"
                yield UnenforceableRule(reason, "Name a folder above", rule.origin, key, rule.text, PolicyLimitError)

    async def launch(self, plan: SeatbeltPlan, max_processes: int | None, on_guest: base.OnGuest) -> SeatbeltGuest:
        for _, port in plan.resolved.network.publish if plan.resolved.own_network else ():
            _require_free(port)
        plan.make_folders()
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as undo, theirs, tempfile.TemporaryFile() as errors:
            undo.enter_context(ours)
            proxy = undo.enter_context(socket.create_server(("127.0.0.1", 0))) if plan.resolved.own_network else None
            profile, parameters = plan.profile(proxy.getsockname()[1] if proxy else 0)
            options = [word for name, path in parameters.items() for word in ("-D", f"{name}={path}")]
            command = process.python_command("sandboxd.guest.main", theirs.fileno())
            try:
                started = subprocess.Popen(
                    [self._program, *options, "-p", profile, *command],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=errors,
                    env={},
                    start_new_session=True,
                )
            except OSError as error:
                fix = ". Name fewer paths in the policy" if error.errno == errno.E2BIG else ""
                raise SetupError(f"cannot start {self._program}: {error.strerror}{fix}") from None
            theirs.close()
            guest = self._handles[plan.tag] = SeatbeltGuest(Channel(ours), started, plan)
            guest.proxy = proxy
            undo.pop_all()
            async with guest.launching():
                if not await asyncio.wait_for(guest.channel.expect(), START_SECONDS):
                    said = os.pread(errors.fileno(), 1 << 16, 0).decode(errors="replace").strip()[-300:]
                    raise SetupError(f"cannot start {self._program}: {said or 'it started no sandbox'}")
                await guest.set_umask_and_rlimits(plan.resolved)
        return guest

    def facts(self) -> dict[str, str]:
        log = "cannot be read, so denials are only inferred" if self._log.done() else "is followed for denials"
        return {"sandbox": f"started with {self._program}", "system log": log}

    async def close(self) -> None:
        self._log.cancel()
        await asyncio.wait([self._log])

    def _on_entry(self, tag: str, kind: str, target: str) -> None:
        if (guest := self._handles.get(tag)) and not guest.channel.closed and (on_host := guest.to_host_path(target)):
            guest.on_violation(kind, on_host)


def _require_free(port: int) -> None:
    """A sandbox may connect to the ports that it serves, so the host's own server must not be on one."""
    for family, addresses in ((socket.AF_INET, ("127.0.0.1", "0.0.0.0")), (socket.AF_INET6, ("::1", "::"))):
        for address in addresses:  # on macOS, a server on one of these does not keep the other from being bound
            try:
                with socket.socket(family) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind((address, port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise SetupError(
                        f"cannot publish the port {port}: it is in use, and under Seatbelt loopback is the host's. "
                        "Serve on another port"
                    ) from None

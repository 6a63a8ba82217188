"""What the runtime needs of a back end."""

import abc
import asyncio
import contextlib
import errno
import functools
import os
import resource
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import psutil

from sandboxd.backends import process
from sandboxd.backends.channel import Channel, ChannelClosedError, Reply, close_all
from sandboxd.backends.features import Feature
from sandboxd.hostfs.paths import parent, translate, within
from sandboxd.policy.paths import devices
from sandboxd.policy.paths.rules import PRIVATE, Access
from sandboxd.policy.protect import Protection
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd_api.errors import PolicyError, SetupError

ANSWER_SECONDS = 10
COPIES_FOLDER = "copies"  # in a sandbox's own, for the private copies of protected files
START_SECONDS = 20
OPEN_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
"""What commands get. The daemon raises its own limit later."""


class UnenforceableRule(NamedTuple):
    """A rule that a back end cannot enforce on any machine. A launch and `policy check` both ask for these."""

    reason: str
    fix: str
    origin: str
    key: str
    entry: str | None = None
    error: type[PolicyError] = PolicyError


class UnavailableError(SetupError):
    """This machine cannot run the back end at all. `auto` then tries the next."""


class StageError(SetupError):
    """The stage could not be mounted, as where overlays are unavailable."""


@dataclass
class Stores:
    """Folders in the daemon's state for a sandbox's private files."""

    own: str
    caches: str
    stages: dict[str, str] = field(default_factory=dict)
    """By the folder that is staged."""
    copied: bool = False

    def in_copy(self, path: str) -> str:
        """Where a staged path's copy lies. Any other path is returned as it is."""
        copies = (f"{store}/copy{path[len(root) :]}" for root, store in self.stages.items() if within(path, root))
        return next(copies, path)

    def original(self, path: str) -> str:
        """The reverse of `in_copy`."""
        return translate(path, {self.in_copy(root): root for root in self.stages}) or path


class Cover(NamedTuple):
    """A private copy to show in place of one of the host's files."""

    path: str
    source: str | None
    """None takes it away again."""
    identity: tuple[int, int]
    """The copy's device and inode."""


class Plan(abc.ABC):
    """A policy in a back end's terms. Making one reads the disk that the rules were made from, and changes nothing."""

    uncreatable_names: frozenset[str] = frozenset()
    """The protected names that no command can create, so that one which appears is the host's."""
    left_out: frozenset[str] = frozenset()
    """The hidden names that need no mount, so that a plain file which comes or goes there changes nothing."""
    trust_folder = ""
    """Where commands find the files of `ResolvedPolicy.trust`, if there are any."""

    def __init__(self, resolved: ResolvedPolicy, protection: Protection, stores: Stores) -> None:
        self.resolved, self.protection, self.stores = resolved, protection, stores

    def for_another(self, protection: Protection, stores: Stores) -> Self:
        """The plan of a second sandbox with this policy, whose `protection` is a copy of ours."""
        return type(self)(self.resolved, protection, stores)

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """All that is handed to the back end, but for the values of variables."""


OnGuest = Callable[[int], None]
"""May be told a guest's pid early in its launch."""
_Plan = TypeVar("_Plan", bound=Plan)


class GuestHandle(abc.ABC, Generic[_Plan]):
    """One launched guest."""

    own_processes = 2
    """The guest and one runner, which `limits.processes` must leave room for."""
    shell = b"/bin/bash" if os.path.exists("/bin/bash") else b"/bin/sh"
    temp = "/tmp"
    has_mounts = True
    """Without them, the host's temporary folders are closed and not replaced, and no private copy is shown."""
    has_strays = False
    """Whether processes live that no runner answers for."""

    def __init__(self, channel: Channel, pid: int) -> None:
        self.channel, self.pid = channel, pid
        self._turn = asyncio.Lock()
        self.resolver: tuple[socket.socket, socket.socket] | None = None
        """UDP and TCP sockets on port 53, if the sandbox has a network of its own."""
        self.watchers: list[socket.socket] = []
        """They become readable when a connection is refused there; see `refused_connections`."""
        self.proxy: socket.socket | None = None
        """A listener on the host's loopback, if that is the sandbox's only way out."""
        self.observer: socket.socket | None = None
        """The line on which the guest's observer asks, if it has one."""
        self.on_violation: Callable[[str, str], None] = lambda kind, target: None
        """Hears of what the kernel says it refused."""
        self.notes: list[str] = []
        self.host_folders: dict[str, str | None] = {}
        """The folders that commands know by another path than the host does; see `to_host_path`."""

    @abc.abstractmethod
    async def update(self, plan: _Plan, replaced: set[str]) -> None:
        """Follows a change on the disk, or raises. `replaced` holds the paths that have changed on the host."""

    @abc.abstractmethod
    async def kill(self) -> None:
        """Returns when every process is gone."""

    async def cover(self, covers: list[Cover]) -> None:
        """Only for a guest with the observer, and with mounts."""
        raise NotImplementedError

    def environment(self, resolved: ResolvedPolicy) -> dict[str, str]:
        return resolved.environment

    def cache_layer(self, cache: str) -> str | None:
        """The host's folder that takes the writes to a private cache."""
        return None

    def tracking_env(self) -> dict[bytes, bytes]:
        """Variables that every command gets, whatever its own are."""
        return {}

    def to_guest_path(self, path: bytes) -> bytes:
        """Where commands find one of the host's paths."""
        return path

    def to_host_path(self, path: str) -> str | None:
        """The reverse. None for a private folder that the policy's rules know nothing of."""
        return translate(path, self.host_folders)

    @functools.cached_property
    def is_visible(self) -> bool:
        """Whether /proc shows the guest and its runners. With hidepid it hides all that no one may trace."""
        return os.path.exists(f"/proc/{self.pid}/stat") or not process.is_alive(self.pid)

    def processes(self) -> list[psutil.Process]:
        """All but the guest."""
        if not self.is_visible:
            raise PermissionError(errno.EACCES, "its processes cannot be found, since /proc is mounted with hidepid")
        return process.descendants(self.pid)

    def refused_connections(self) -> set[tuple[str, int]]:
        """The addresses and ports that the sandbox's own network has refused since the last call."""
        return set()

    def memory_kills(self) -> int:
        """Under limits that the back end has set itself."""
        return 0

    async def kill_below(self, runner: int, seconds: float) -> bool:
        """Kills what is below this runner, or below none. Returns whether all of it is dead."""
        return not (await self.ask("kill", runner, seconds=seconds)).errno

    @contextlib.asynccontextmanager
    async def launching(self) -> AsyncIterator[None]:
        """Kills the guest unless all steps of its confinement succeed."""
        try:
            yield
        except BaseException as error:
            await self.kill()
            if isinstance(error, OSError | ChannelClosedError):
                raise SetupError(f"cannot confine the sandbox: {str(error) or 'its guest ended'}") from None
            raise

    async def set_umask_and_rlimits(self, resolved: ResolvedPolicy, max_processes: int | None = None) -> None:
        limits = {resource.RLIMIT_NOFILE: OPEN_FILES}
        limits |= {resource.RLIMIT_NPROC: max_processes + self.own_processes} if max_processes else {}
        (await self.ask("settings", resolved.umask, limits)).checked()

    async def new_socket(self, family: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
        """A socket in the sandbox's network."""
        try:
            (fd,) = (await self.ask("socket", int(family), int(kind))).checked(fds=1).fds
        except ChannelClosedError:
            raise ConnectionAbortedError("the sandbox has closed") from None
        return socket.socket(fileno=fd)

    def close_observer(self) -> None:
        if self.observer:
            self.observer.close()

    def close_sockets(self) -> None:
        for made in filter(None, (*(self.resolver or ()), *self.watchers, self.proxy)):
            made.close()

    async def ask(self, *request: Any, fd: int | None = None, seconds: float = ANSWER_SECONDS) -> Reply:
        """A guest that does not answer in time is cut off, which ends its sandbox.

        The time starts when the request is sent: waiting behind other requests is no fault of the guest's.
        """

        async def exchange(fds: list[int]) -> Reply | None:
            try:
                async with self._turn, asyncio.timeout(seconds):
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


class Backend(abc.ABC, Generic[_Plan]):
    name: ClassVar[str]
    plan: type[_Plan]
    exceptions: ClassVar[dict[Feature, str]]
    """What holds in place of each feature that it lacks."""
    limits: ClassVar[Literal["engine", "watchdog"] | None] = None
    """Who enforces them, where the daemon's own cgroups cannot."""
    limits_cpu = True
    """False where there is neither a cgroup nor processor affinity."""
    needs_canaries = False
    """Whether `doctor`'s checks must pass before the first command."""

    def __init__(self, state: str) -> None:
        self.state = state

    def observes(self, resolved: ResolvedPolicy) -> bool:
        """Whether this policy's guest will have the observer."""
        return False

    def check_named(self, plan: Plan) -> None:
        """Without the observer a missing path cannot be made. In a private folder it would seem to be, and be lost."""
        resolved = plan.resolved
        for path in () if self.observes(resolved) else resolved.named:
            if not plan.protection.disk.kind(path) and resolved.rules.decide(parent(path)).access in PRIVATE:
                reason = "it does not exist, and only the observer can make it there. Create it first"
                raise PolicyError(f"cannot make {path} writable ({resolved.rules.decide(path).origin}): {reason}")

    @classmethod
    def programs(cls) -> tuple[str, ...]:
        """The host's programs that it runs, which no sandbox may change."""
        return ()

    @classmethod
    def refusals(cls, resolved: ResolvedPolicy, protection: Protection) -> Iterator[UnenforceableRule]:
        if resolved.network.deny and not resolved.own_network:
            yield UnenforceableRule(
                "cannot enforce network.deny on an open network, which is the host's own",
                'Use network.mode = "allowlist" with allow = ["*"]',
                next(iter(resolved.network.deny.values())),
                "network.deny",
            )
        network = resolved.network
        if (network.credentials or network.inspected) and not (resolved.own_network and resolved.confined):
            key = "credentials" if network.credentials else "network.http"
            why = "in full-access, which can reach any secret" if resolved.own_network else "on an open network"
            yield UnenforceableRule(
                f"cannot enforce {key} {why}",
                'Use another mode than full-access, and network.mode = "allowlist". allow = ["*"] allows every name',
                resolved.policy.origin_of(lambda content: content.credentials or content.network.http),
                key,
            )
        if resolved.limits.tmp and not resolved.confined:
            yield UnenforceableRule(
                "cannot enforce limits.tmp: full-access uses the host's own /tmp",
                "Remove that limit",
                resolved.policy.origin_of(lambda content: content.limits.tmp),
                "limits.tmp",
            )
        if resolved.links and Feature.GPG_AGENT in cls.exceptions:
            yield UnenforceableRule(
                "cannot enforce network.gpg_agent: this back end cannot lead gpg to the agent's restricted socket",
                'Use backend = "bubblewrap", or sign with ssh and network.ssh_agent',
                resolved.policy.origin_of(lambda content: content.network.gpg_agent),
                "network.gpg_agent",
            )
        asked = devices.settings(resolved.policy, resolved.devices) if resolved.confined else []
        if asked and Feature.DEVICES in cls.exceptions:
            why, fix = "this back end cannot pass a device in", 'Use backend = "bubblewrap"'
            for origin, key, entry in asked:
                yield UnenforceableRule(f"cannot grant {entry or key}: {why}", fix, origin, key, entry)
        root = resolved.rules.decide("/")
        if root.basis != "mode" and root.access is not (Access.READ if resolved.confined else Access.WRITE):
            yield UnenforceableRule(
                f"cannot enforce {root}: only the mode decides on / itself",
                "Name the folders below it",
                root.origin,
                f"filesystem.{root.access.value}",
                root.text,
            )

    @abc.abstractmethod
    async def launch(self, plan: _Plan, max_processes: int | None, on_guest: OnGuest) -> GuestHandle[_Plan]:
        """`max_processes` is for an rlimit. No command can run before this has returned."""

    @abc.abstractmethod
    def facts(self) -> dict[str, str]:
        """For `doctor`: what starts the sandbox, and which walls are in force."""

    async def probe(self) -> None:
        """Raises UnavailableError if no guest can start on this machine."""

    def prepare(self, confined: bool = True, own_network: bool = True) -> None:
        """May start something ahead of the next launch."""

    async def close(self) -> None:
        pass

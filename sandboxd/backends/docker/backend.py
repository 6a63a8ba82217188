"""Launches guests in containers."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import stat
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from sandboxd.backends import base, process
from sandboxd.backends.base import START_SECONDS, UnenforceableRule
from sandboxd.backends.channel import Channel
from sandboxd.backends.docker.engine import Engine
from sandboxd.backends.docker.plan import DOOR, PRIVATE_MOUNTS, DockerPlan
from sandboxd.backends.features import Feature
from sandboxd.backends.linux import cgroup
from sandboxd.backends.linux.restrictions import GuestRestrictions
from sandboxd.hostfs import syscalls
from sandboxd.hostfs.paths import within
from sandboxd.policy.paths.rules import Access
from sandboxd.policy.protect import Protection, replaceable_components
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd_api.errors import PolicyError, SandboxLostError, SetupError


class DockerGuest(base.GuestHandle[DockerPlan]):
    def __init__(self, connection: socket.socket, plan: DockerPlan, variables: dict[str, str]) -> None:
        pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        if not pid:
            connection.close()
            raise SetupError("cannot use Docker from inside a container: run sandboxd on the engine's own host")
        super().__init__(Channel(connection), pid)
        self.hello = self.channel.expect()
        self._plan, self._variables = plan, variables
        self._pidfd: int | None = syscalls.pidfd_open(pid)
        self._cgroups = cgroup.of_process(pid)

    async def update(self, plan: DockerPlan, replaced: set[str]) -> None:
        """An ordinary user cannot join a container's namespaces to mount anything again."""
        guarding = [path for path, mount in plan.mounts.items() if mount.guards]
        lost = [path for path in guarding if path not in self._plan.mounts or any(within(path, p) for p in replaced)]
        for path in lost + _movable_links(plan.resolved, plan.protection):
            raise SandboxLostError(f"the host has made or replaced {path}, which a running container cannot protect")

    async def kill(self) -> None:
        """The kernel ends a pid namespace with its pid 1, and the engine then removes the container."""
        self.close_sockets()
        self.channel.close()
        if (pidfd := self._pidfd) is not None:
            self._pidfd = None
            with contextlib.suppress(ProcessLookupError):
                syscalls.pidfd_send_signal(pidfd, signal.SIGKILL)
            await process.readable(pidfd)
            os.close(pidfd)

    def environment(self, resolved: ResolvedPolicy) -> dict[str, str]:
        return self._plan.environment(self._variables, resolved)

    def cache_layer(self, cache: str) -> str | None:
        return mount.source if (mount := self._plan.mounts.get(cache)) and mount.kind == "cache" else None

    def memory_kills(self) -> int:
        version, name = (1, "memory") if "memory" in self._cgroups else (2, "")
        return cgroup.memory_kills(self._cgroups[name], version) if self._plan.resolved.limits.memory else 0


class Docker(base.Backend[DockerPlan]):
    name = "docker"
    plan = DockerPlan
    limits = "engine"
    exceptions: ClassVar[dict[Feature, str]] = {
        Feature.HOST_FILES: "only the workspace and what the policy names; the rest is the image's",
        Feature.LIVE_PATHS: "refused; hosts, ports and variables can be",
        Feature.SETTINGS: "they are hidden, and a note says so",
        Feature.OBSERVER: "they are read-only",
        Feature.AUTHORSHIP: "it is moved away, and held",
        Feature.WRITE_DENIALS: "it is inferred from the output",
        Feature.PROTECTED_LINKS: "refused",
        Feature.HOST_CHANGES: "the sandbox closes",
        Feature.CACHES: "private caches start empty",
        Feature.STAGE: "a copy",
        Feature.FULL_ACCESS: "refused",
        Feature.ADDRESS_DENIALS: "it fails at once, unreported; allowed addresses need the proxy",
        Feature.GPG_AGENT: "refused",
        Feature.DEVICES: "refused",
        Feature.TEMP_LIMIT: "each folder gets an equal share",
    }

    def __init__(self, state: str) -> None:
        super().__init__(state)
        self._restrictions = GuestRestrictions("docker")
        self._engine: Engine | None = None
        self._connecting = asyncio.Lock()

    @classmethod
    def refusals(cls, resolved: ResolvedPolicy, protection: Protection) -> Iterator[UnenforceableRule]:
        yield from super().refusals(resolved, protection)
        origin, fix = resolved.policy.origin_of(lambda content: content.backend), 'Use backend = "bubblewrap"'
        if not resolved.confined or resolved.rules.decide("/").access is not Access.HIDE:
            yield UnenforceableRule("cannot give a container all of the host's files", fix, origin, "backend")
        for link in _movable_links(resolved, protection):
            reason = f"cannot protect {link} in a container: it is a symlink, and the engine cannot mount on one"
            yield UnenforceableRule(reason, f"{fix}, or stage = true", origin, "backend")

    async def launch(self, plan: DockerPlan, max_processes: int | None, on_guest: base.OnGuest) -> DockerGuest:
        """The confinement steps, in order."""
        self._restrictions.check(resolved := plan.resolved)
        async with self._connecting:
            engine = self._engine = self._engine or await asyncio.to_thread(Engine, self.state)
        engine.check(resolved.limits)
        if plan.protection.rules.decide(engine.socket).access in (Access.READ, Access.WRITE):
            raise PolicyError(f"cannot show {engine.socket} in a container: it is the engine's own socket. Hide it")
        expected = await asyncio.to_thread(_make_sources, plan)
        # 1. The engine: namespaces, mounts, no capabilities, no new privileges, seccomp and limits.
        guest = await _start(engine, plan)
        async with guest.launching():
            if not await asyncio.wait_for(guest.hello, START_SECONDS):
                raise SetupError("cannot start a container: its guest ended")
            # 2. The engine follows symlinks, as root. Another sandbox could have put one in a source's place.
            if (wrong := (await guest.ask("find", expected)).checked().first) >= 0:
                raise SetupError(f"cannot mount {expected[wrong][0]}: it has changed, or the image has a symlink there")
            if (await guest.ask("find", [(guest.shell.decode(), None)])).checked().first >= 0:
                guest.shell = b"/bin/sh"
            # 3. The guest: Landlock, the check on unix sockets, and the resolver's sockets.
            await self._restrictions.apply(guest, resolved, plan.writable())
            await guest.set_umask_and_rlimits(resolved)
            if resolved.own_network:
                kinds = socket.SOCK_DGRAM, socket.SOCK_STREAM
                datagrams, stream = [await guest.new_socket(socket.AF_INET, kind) for kind in kinds]
                guest.resolver = datagrams, stream
                for server in guest.resolver:
                    server.setblocking(False)
                    server.bind(("127.0.0.1", 53))
                stream.listen()
        return guest

    def facts(self) -> dict[str, str]:
        version = self._engine.version if self._engine else ""
        return {"sandbox": f"started with Docker {version}", "landlock": self._restrictions.describe()}

    async def close(self) -> None:
        if self._engine:
            self._engine.close()


def _movable_links(resolved: ResolvedPolicy, protection: Protection) -> list[str]:
    """In a stage these do no harm, since no change to a protected name leaves it."""
    nodes = {
        node for name in protection.names for node in replaceable_components(name, protection.rules, protection.disk)
    }
    links = (node for node in nodes if protection.disk.kind(node) == "link")
    return sorted(link for link in links if not resolved.is_staged(link))


def _make_sources(plan: DockerPlan) -> list[tuple[str, tuple[int, int]]]:
    """Makes our own files that are to be mounted. Returns each mount that can be checked, with what it must show."""
    disk, expected = plan.protection.disk, []
    for path, mount in plan.mounts.items():
        is_folder = within(path, PRIVATE_MOUNTS) or mount.kind in ("cache", "temp") or disk.kind(path) == "folder"
        if mount.kind == "cache":
            os.makedirs(mount.source, 0o700, exist_ok=True)
        elif mount.kind == "blank":
            _make(mount.source, is_folder)
        elif path in plan.texts:
            Path(mount.source).write_bytes(os.fsencode(plan.texts[path]))
        if (outer := plan.outer(path)) and plan.mounts[outer].kind == "blank":
            _make(plan.mounts[outer].source + path[len(outer) :], is_folder)
        if mount.kind in ("host", "blank") and not within(path, PRIVATE_MOUNTS):
            ours = within(mount.source, plan.stores.own)
            found = os.lstat(mount.source) if ours else disk.lstat(mount.source)
            assert found
            expected.append((path, (found.st_dev, found.st_ino)))
    for path, mount in plan.mounts.items():
        if mount.kind == "blank" and (
            path == PRIVATE_MOUNTS or not any(plan.outer(other) == path for other in plan.mounts)
        ):
            os.chmod(mount.source, 0)
    return expected


def _make(path: str, is_folder: bool) -> None:
    os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
    if not is_folder:
        os.mknod(path, stat.S_IFREG)


async def _start(engine: Engine, plan: DockerPlan) -> DockerGuest:
    variables = await asyncio.to_thread(engine.variables, plan.resolved.policy.image or "")
    with socket.socket(socket.AF_UNIX) as door:
        folder, name = os.path.split(plan.mounts[DOOR].source)
        fd = os.open(folder, os.O_PATH)
        try:
            door.bind(f"/proc/self/fd/{fd}/{name}")  # its full path may be too long for a socket
        finally:
            os.close(fd)
        door.listen(1)
        door.setblocking(False)
        settings = plan.describe() | {"Env": plan.guest_variables(variables)}
        container, errors = await asyncio.to_thread(engine.start, settings)
        knock = asyncio.create_task(asyncio.get_running_loop().sock_accept(door))
        ending = asyncio.ensure_future(asyncio.to_thread(b"".join, itertools.islice(errors, 64)))
        try:
            await asyncio.wait([knock, ending], timeout=START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if knock.done():
                return DockerGuest(knock.result()[0], plan, variables)
            said = (ending.result() if ending.done() else b"").decode(errors="replace").strip()
            reason = said.rpartition("\n")[2][:300] or "it did not answer"
            raise SetupError(f"cannot start the guest: {reason}. The image needs Python 3.9 or later, as python3")
        except BaseException:
            await asyncio.to_thread(engine.remove, container)
            raise
        finally:
            knock.cancel()
            with contextlib.suppress(OSError):
                errors.close()
            await asyncio.gather(knock, ending, return_exceptions=True)

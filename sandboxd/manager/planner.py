"""Resolves requests. While one repeats, as in a batch, it keeps the resolved policy and the guard's first scan.

Both are watched as an open sandbox's scan is, and are used again only while nothing that they were made from changes.
"""

import asyncio
import functools
import os
import select
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from sandboxd.guard.guard import Guard, Scan
from sandboxd.hostfs.snapshot import FsSnapshot
from sandboxd.hostfs.watch import WatchedSnapshot, Watcher
from sandboxd.policy import digest
from sandboxd.policy.ceiling import resolve_under
from sandboxd.policy.environment import is_glob
from sandboxd.policy.load import Layer, Policy
from sandboxd.policy.resolve import Caller, DaemonInstall, ResolvedPolicy

# A spare lasts for at least the difference, which is longer than a model thinks between two calls. It must not last
# much longer, since it keeps the workspace's disk mounted.
REUSE_SECONDS, KEEP_SECONDS = 60, 180


class Request(NamedTuple):
    """With the disk, all that a sandbox is made from."""

    layers: tuple[Layer, ...]
    caller: Caller
    ceilings: tuple[Policy, ...]

    @classmethod
    def of(cls, policy: Policy, caller: Caller, ceilings: tuple[Policy, ...]) -> "Request":
        return cls(tuple(layer for layer in policy.layers if not layer.builtin), caller, ceilings)


@dataclass(eq=False)
class Planned:
    layers: Sequence[Layer]
    request: Request
    resolved: ResolvedPolicy
    began: float
    disk: WatchedSnapshot | None
    """What it was resolved from, if it is to be kept."""
    scan: Scan | None = None

    @functools.cached_property
    def built_in(self) -> object:
        """All of the policy but what each command or lookup reads afresh: variables, allowed names, and two limits.

        It names what may differ, so a key or a field that is added later must be the same.
        """
        resolved = self.resolved
        settings, network = digest.settings(resolved.policy), resolved.network
        for table, keys in {"env": ("set", "pass"), "network": ("allow",), "limits": ("timeout", "output")}.items():
            settings[table] = {key: value for key, value in settings.get(table, {}).items() if key not in keys}
        addresses = {pattern: origin for pattern, origin in network.allow.items() if not isinstance(pattern.hosts, str)}
        return {field.name: getattr(resolved, field.name) for field in fields(resolved)} | {
            "policy": settings,
            "rules": list(resolved.rules),
            "network": (replace(network, allow=addresses), network.inspected),
            "limits": vars(resolved.limits) | dict.fromkeys(("timeout", "output")),
            **dict.fromkeys(("environment", "dropped", "grant_checks")),
        }

    def release(self) -> None:
        for disk in filter(None, (self.disk, self.scan and self.scan.disk)):
            disk.release()


class Planner:
    def __init__(self, host: DaemonInstall, watcher: Watcher) -> None:
        self._host, self._watcher = host, watcher
        self._last: Planned | None = None
        self._kept: Planned | None = None
        self._mounts = None if watcher.polls else os.open("/proc/self/mountinfo", os.O_RDONLY)
        self._mounted = 0.0
        """When the host was last seen to have mounted or unmounted anything."""

    async def plan(self, layers: Sequence[Layer], request: Request, for_spare: bool = False) -> Planned:
        kept, last, began = self._kept, self._last, self._look_at_mounts()
        if kept and kept.request == request and began - kept.began < REUSE_SECONDS and self.is_current(kept):
            self._last = kept
            return kept
        repeats = for_spare or (last and last.request == request and is_repeatable(last.resolved, request.ceilings))
        disk = WatchedSnapshot(self._watcher) if repeats and not self._watcher.polls else None
        arguments = request.ceilings, layers, request.caller, self._host, disk or FsSnapshot()
        try:
            resolved = await asyncio.to_thread(resolve_under, *arguments)
        except BaseException:
            if disk:
                disk.release()
            raise
        request = Request.of(resolved.policy, *request[1:])  # resolving has read the policy's files again
        self._last = planned = Planned(layers, request, resolved, began, disk)
        if disk:
            self._keep(planned)
            disk.changed |= not is_repeatable(resolved, request.ceilings)
        return planned

    def remember_scan(self, planned: Planned, guard: Guard) -> None:
        """`guard` is that of a sandbox which has just been opened with this plan."""
        if planned is self._kept and (not planned.scan or planned.scan.disk.changed):
            earlier, planned.scan = planned.scan, guard.lend()
            if earlier:
                earlier.disk.release()

    def is_current(self, planned: Planned) -> bool:
        """Whether its request is known to resolve to the same now."""
        is_recent = max(self._look_at_mounts() - KEEP_SECONDS, self._mounted) <= planned.began
        return is_recent and planned.disk is not None and not planned.disk.is_stale()

    def expire(self) -> None:
        if self._kept and not self.is_current(self._kept):
            self._keep(None)

    def close(self) -> None:
        self._keep(None)
        if self._mounts is not None:
            os.close(self._mounts)

    def _keep(self, planned: Planned | None) -> None:
        if self._kept:
            self._kept.release()
        self._kept = planned

    def _look_at_mounts(self) -> float:
        """Returns the time. The kernel tells of each change to the mounts only once."""
        now, changes = time.monotonic(), select.poll()
        if self._mounts is not None:
            changes.register(self._mounts, select.POLLPRI)
            self._mounted = now if changes.poll(0) else self._mounted
        return now


def is_repeatable(resolved: ResolvedPolicy, ceilings: Sequence[Policy]) -> bool:
    """A glob or `protect` rests on a whole tree, and a secret is read when its sandbox is asked for."""
    contents = [layer.content for policy in (resolved.policy, *ceilings) for layer in policy.layers]
    has_glob = any(is_glob(text) for content in contents for text in content.filesystem.hide + content.filesystem.read)
    return not (has_glob or resolved.added_names.origins or resolved.network.inspected)

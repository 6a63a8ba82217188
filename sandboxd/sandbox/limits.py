"""Memory, process and processor limits: by a cgroup if there is one, else by an rlimit, a watchdog and pinning."""

import asyncio
import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

from sandboxd.backends.base import Backend, GuestHandle
from sandboxd.backends.linux import cgroup, seccomp
from sandboxd.policy.schema import Limits
from sandboxd.sandbox.processors import Processors
from sandboxd.sandbox.supervisor import Supervisor, on_own_thread
from sandboxd.sandbox.usage import memory_share
from sandboxd_api.errors import SandboxLostError, SetupError

WATCH_SECONDS = 0.05
ASLEEP_SECONDS = 5.0  # between two looks at processes that have not run
_PINNING = "; limits.cpu by pinning to whole cores"


def describe(backend: Backend[Any]) -> str:
    if backend.limits == "engine":
        return "the engine's cgroups"
    if not backend.limits and (where := cgroup.parents()):
        return f"cgroup v{where.version}{'' if where.cpu else _PINNING}"
    watchdog = f"{'' if backend.limits else 'rlimits and '}a watchdog every {WATCH_SECONDS * 1000:.0f} ms"
    return watchdog + (_PINNING if backend.limits_cpu else "; no limits.cpu")


class Limiter:
    _handle: GuestHandle[Any]

    def __init__(self, name: str, limits: Limits, backend: Backend[Any], processors: Processors) -> None:
        self._memory, self._processes = (
            (None, None) if backend.limits == "engine" else (limits.memory, limits.processes)
        )
        self._cores = limits.cpu if limits.cpu and cgroup.is_binding(limits.cpu) else None
        self._backend, self._processors = backend, processors
        where = cgroup.parents() if not backend.limits and (self._memory or self._processes or self._cores) else None
        self._cgroup = cgroup.Cgroup(where, name, self._cores) if where else None
        self.pinned_to: list[int] = []
        self._notes: list[str] = []
        self._kills = 0
        self._admissions: dict[int, asyncio.Task[None]] = {}
        self._stirred = asyncio.Event()
        self.cgroups = self._cgroup.folders if self._cgroup else []
        self.rlimit = None if self._cgroup or backend.limits else self._processes
        """For RLIMIT_NPROC, which counts within the sandbox's user namespace, and does not bind root."""

    def admit(self, pid: int) -> None:
        """Starts to move a guest into the cgroup. That is slow, and can go on while the guest is confined."""
        if self._cgroup and pid not in self._admissions:
            self._admissions[pid] = asyncio.create_task(on_own_thread(self._cgroup.admit, pid))

    async def close(self) -> None:
        """Before the cgroup is removed."""
        await asyncio.gather(*self._admissions.values(), return_exceptions=True)

    async def start(self, guest: GuestHandle[Any], supervisor: Supervisor, is_live: Callable[[], bool]) -> None:
        self._handle, self._processes = guest, self._processes and self._processes + guest.own_processes
        if self._cgroup:
            try:
                self.admit(guest.pid)
                await asyncio.shield(self._admissions[guest.pid])
                await on_own_thread(self._cgroup.enforce, self._memory, self._processes)
            except OSError as error:
                raise SetupError(
                    f"cannot set limits in {error.filename or 'a cgroup'}: {error.strerror}. "
                    "Start the daemon with SANDBOXD_CGROUPS=off to use a watchdog instead"
                ) from None
        elif self._memory or (self._processes and (os.geteuid() == 0 or not self.rlimit)):
            supervisor.enforce("watchdog", self._watch(is_live))
        if self._cores and not (self._cgroup and self._cgroup.limits_cpu):
            await self._limit_cpu(self._cores, supervisor)

    def begin(self) -> None:
        """Before each operation."""
        self._stirred.set()

    def take_notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return notes

    def memory_kills(self) -> int:
        return (
            self._cgroup.memory_kills() if self._cgroup and self._memory else self._kills + self._handle.memory_kills()
        )

    async def _limit_cpu(self, cores: float, supervisor: Supervisor) -> None:
        """With no cgroup of ours. An engine that lacks the controller only warns, so its quota is checked."""
        if not self._backend.limits_cpu:  # it has refused all but a mode's default
            self._notes.append(f"this back end cannot limit processors, so the mode's limits.cpu of {cores:g} is off")
        elif not (self._backend.limits == "engine" and cgroup.has_quota(self._handle.pid, cores)):
            if cores < 1:
                raise SetupError(
                    f"cannot enforce limits.cpu = {cores:g}: less than one core needs a cgroup with the cpu "
                    "controller, and this sandbox has none. Give 1 or more"
                )
            loan = contextlib.ExitStack()
            supervisor.at_close(loan.close)
            self.pinned_to = loan.enter_context(self._processors.lend(int(cores)))
            async with self._handle.launching():
                filtering = seccomp.number_of("seccomp"), seccomp.program(seccomp.PINNED)
                (await self._handle.ask("pin", self.pinned_to, *filtering)).checked()

    async def _watch(self, is_live: Callable[[], bool]) -> None:
        """A process must run to grow or to fork. So while none has run, their clocks are all that is read."""
        pids, clocks, due = list[int](), None, 0.0
        while True:
            await self._stirred.wait()
            await asyncio.sleep(WATCH_SECONDS - time.monotonic() % WATCH_SECONDS)  # all watchdogs share one wake-up
            if not is_live():
                self._stirred.clear()
            elif (
                (now := _clocks(pids) if self._handle.is_visible else None) is None
                or now != clocks
                or time.monotonic() > due
            ):
                found = await on_own_thread(self._inspect)
                # A new process may have forked since this look, and before its clock is first read.
                pids, clocks, due = found, now if found == pids else None, time.monotonic() + ASLEEP_SECONDS

    def _inspect(self) -> list[int]:
        """Kills the largest process if memory is over its limit. Raises if there are too many. Returns their pids."""
        sizes, threads = {}, self._handle.own_processes - 1
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self._handle.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    try:
                        sizes[process] = process.memory_info().rss
                        threads += process.num_threads()
                    except psutil.AccessDenied:  # macOS shows nothing of a set-uid program, as Full Access can run
                        if process.uids().effective == os.geteuid():
                            raise
                        threads += 1
                if self._processes and threads > self._processes:
                    raise SandboxLostError("it passed limits.processes, which here only a cgroup could hold back")
        # Resident sizes count shared pages again and again. The exact figure is slow, so it only confirms.
        if self._memory and sum(sizes.values()) > self._memory:
            if sum(memory_share(each, size, self._handle.pid) for each, size in sizes.items()) > self._memory:
                self._kills += 1
                with contextlib.suppress(psutil.NoSuchProcess):
                    max(sizes, key=sizes.__getitem__).kill()
        return [self._handle.pid, *sorted(process.pid for process in sizes)]


def _clocks(pids: list[int]) -> list[int] | None:
    """Each one's processor time, by the id that clock_getcpuclockid(3) would give. None if that cannot be told."""
    try:
        return [time.clock_gettime_ns(~pid << 3 | 2) for pid in pids] if sys.platform == "linux" else None
    except OSError:
        return None

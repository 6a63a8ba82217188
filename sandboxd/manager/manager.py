"""A daemon's sandboxes: making, finding and expiring them."""

import asyncio
import contextlib
import functools
import os
import resource
import sys
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sandboxd.audit.recorder import Claims
from sandboxd.backends import choice
from sandboxd.backends.linux import cgroup
from sandboxd.commands.command import Execution
from sandboxd.denials import ranking
from sandboxd.guard.held import HeldStore
from sandboxd.guard.provenance import Provenance
from sandboxd.guard.recovery import Recovery
from sandboxd.hostfs import removal
from sandboxd.hostfs.watch import Inotify, Watcher
from sandboxd.manager import installation
from sandboxd.manager.audit import AuditKeeper
from sandboxd.manager.caches import CacheStores
from sandboxd.manager.callers import Callers
from sandboxd.manager.ceilings import Ceilings
from sandboxd.manager.factory import Factory
from sandboxd.manager.held import HeldReview
from sandboxd.manager.undo import Undo
from sandboxd.manager.uploads import Uploads
from sandboxd.policy import units
from sandboxd.policy.ceiling import files_of, load_ceiling
from sandboxd.policy.load import Layer
from sandboxd.policy.resolve import Caller
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.services import DaemonServices
from sandboxd.sandbox.supervisor import lost_error
from sandboxd_api.errors import DaemonUnavailableError, LimitError, SandboxNotFoundError, SetupError
from sandboxd_api.locations import Locations
from sandboxd_api.types import Result
from sandboxd_api.version import VERSION

MAX_SANDBOXES = 2048
DESCRIPTORS_EACH, OWN_DESCRIPTORS = 14, 64  # for each idle sandbox; for the daemon, and some commands in flight
MAX_CALLS = 256  # at once, in one sandbox
IDLE_SECONDS = 3600.0
BUSY_IDLE_FACTOR = 24  # a sandbox with live processes, such as a dev server, waits this much longer
MAX_REMEMBERED_LOSSES = 1024  # so that a later call hears why its sandbox is gone

_MACOS_OPEN_MAX = 10240
_T = TypeVar("_T")


class SandboxManager:
    def __init__(
        self,
        locations: Locations,
        private: tuple[str, ...],
        ceilings: list[str],
        remote: bool = False,
        callers: str | None = None,
    ) -> None:
        """`private` are the daemon's files outside its state that no sandbox may see."""
        try:
            self._idle_seconds = units.seconds(os.environ.get("SANDBOXD_IDLE_SECONDS") or IDLE_SECONDS)
        except ValueError as error:
            raise SetupError(f"cannot use SANDBOXD_IDLE_SECONDS: {error}") from None
        cgroup.parents()  # before there are children, which would have to move too
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (_MACOS_OPEN_MAX if hard == resource.RLIM_INFINITY else hard, hard))
        room = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - OWN_DESCRIPTORS
        self._max_sandboxes = min(MAX_SANDBOXES, max(room // DESCRIPTORS_EACH, 1))
        programs = choice.backend_class(choice.NATIVE).programs()
        self.callers = Callers(callers)
        # No sandbox may change what binds another caller, or add a ceiling.
        layers = (layer for path in files_of(self.callers.ceilings) for layer in load_ceiling(path).layers)
        settings = [*filter(None, [callers]), *filter(os.path.isdir, ceilings + self.callers.ceilings)]
        settings += [layer.origin for layer in layers if layer.is_file]
        self._audit = keeper = AuditKeeper(locations, ceilings)
        hidden, read_only = (locations.state, *private, *keeper.hidden), (*programs, *settings, *keeper.read_only)
        self.host = installation.host(hidden, read_only)
        bounds, audit = Ceilings(ceilings, self.host, remote), keeper.log
        self._bounds = {own: Ceilings([*ceilings, own], self.host, remote) for own in self.callers.ceilings}
        digests = {path: digest for each in (bounds, *self._bounds.values()) for path, digest in each.digests.items()}
        audit.record_or_refuse("daemon", release=VERSION, pid=os.getpid(), ceilings=digests)
        watcher = Inotify() if sys.platform == "linux" else Watcher()
        self.ceilings, caches = bounds, CacheStores(locations.caches)
        self.services = DaemonServices(
            watcher, caches, locations, audit, bounds, HeldStore(locations), Provenance(locations)
        )
        self.last_used = time.monotonic()
        self._sandboxes: dict[str, Sandbox] = {}
        self._lost: dict[str, tuple[str | None, str]] = {}
        """The owner of each sandbox that was aborted, and the reason."""
        self._leased: set[str] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._opening: list[str | None] = []
        """The caller of each sandbox that is being made."""
        self._closed = False
        self.factory = Factory(self.services, self.ceilings_of, self.host, self._forget)
        self._recovery = Recovery(locations, self.services.held)
        self._recovery.recover_all()
        self.held = HeldReview(self.services, lambda: self.sandboxes)
        self.undo = Undo(self.services, lambda: self.sandboxes)
        self.spawn(self.undo.prune())
        self.uploads = Uploads(locations.uploads)
        self._prune_caches = functools.partial(removal.in_background, caches.prune)
        self._pruning = self.spawn(self._prune_caches())
        self._expiry = asyncio.create_task(self._expire())
        keeper.start()

    @property
    def sandboxes(self) -> list[Sandbox]:
        return [sandbox for sandbox in self._sandboxes.values() if not sandbox.close_task]

    @property
    def idle(self) -> bool:
        return not self.sandboxes and not self._opening

    def ceilings_of(self, caller: str | None) -> Ceilings:
        return self._bounds[own] if (own := self.callers.terms(caller).ceiling) else self.ceilings

    def idle_for_long(self) -> bool:
        return self.idle and time.monotonic() - self.last_used > self._idle_seconds

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Runs work to its end even if its caller goes away, since only then has it cleared up."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._disown)
        return task

    async def create(self, layers: Callable[[], Sequence[Layer]], caller: Caller, claims: Claims) -> Sandbox:
        """`layers` reads files, so it is called in a thread."""
        task = self.spawn(self._create(layers, caller, claims))
        if caller.uploaded and (upload := caller.workspace):
            remove = functools.partial(self.uploads.remove, upload)
            task.add_done_callback(lambda _: remove() if task.exception() else task.result().at_close(remove))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(lambda _: task.exception() or task.result().close())
            raise

    @contextlib.contextmanager
    def leasing(self, sandbox: Sandbox) -> Iterator[None]:
        """The sandbox does not expire during the block, and is closed after it."""
        self._leased.add(sandbox.id)
        try:
            yield
        finally:
            self._leased.remove(sandbox.id)
            sandbox.close()

    def find(self, sandbox_id: str, caller: str | None, uncounted: bool = False) -> Sandbox:
        """To a remote caller, another's sandbox does not exist. An `uncounted` call is taken even past MAX_CALLS."""
        if (lost := self._lost.get(sandbox_id)) and caller in (None, lost[0]):
            raise lost_error(sandbox_id, lost[1])
        if not (sandbox := self._sandboxes.get(sandbox_id)) or caller not in (None, sandbox.owner):
            raise SandboxNotFoundError(f"there is no sandbox {sandbox_id[:64]!r}: it was closed, or it expired")
        sandbox.raise_if_closed()
        if sandbox.calls >= MAX_CALLS and not uncounted:
            raise LimitError(f"cannot take another call: the sandbox {sandbox_id} has {MAX_CALLS} in flight")
        sandbox.last_used = time.monotonic()
        return sandbox

    def start(
        self,
        sandbox: Sandbox,
        execution: Execution,
        stdin: AsyncIterable[bytes] | None,
        then_close: bool,
        before_close: Callable[[], Awaitable[None]] | None = None,
    ) -> asyncio.Task[Result]:
        async def run_once() -> Result:
            try:
                result = await execution.run(stdin)
                if before_close:
                    await before_close()
            finally:
                if closing := self.factory.finish(sandbox):
                    await closing
            last = sandbox.denials.take()
            return replace(result, denials=ranking.distinct(result.denials + last))

        return self.spawn(run_once() if then_close else execution.run(stdin))

    async def close(self) -> None:
        self._closed = True
        self._expiry.cancel()
        while pending := [*self._tasks, *(sandbox.close() for sandbox in self._sandboxes.values())]:
            await asyncio.wait(pending)
            await asyncio.sleep(0)
        await self.factory.close()
        self.services.watcher.close()
        await asyncio.to_thread(self._audit.stop)
        self.services.audit.close()

    def _disown(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # a caller that is still there has seen it

    async def _create(self, layers: Callable[[], Sequence[Layer]], caller: Caller, claims: Claims) -> Sandbox:
        if self._closed:
            raise DaemonUnavailableError("cannot make a sandbox: the daemon is stopping")
        if len(self._sandboxes) + len(self._opening) >= self._max_sandboxes:
            other_fix = ", or raise the daemon's hard limit on open files" * (self._max_sandboxes < MAX_SANDBOXES)
            raise LimitError(f"cannot make a sandbox: {self._max_sandboxes:,} are open. Close some{other_fix}")
        if (quota := self.callers.terms(caller.name).sandboxes) is not None:
            if [*self._opening, *(sandbox.owner for sandbox in self.sandboxes)].count(caller.name) >= quota:
                raise LimitError(f"cannot make a sandbox: the quota of {caller.name} is {quota} at once. Close some")
        self._opening.append(caller.name)
        try:
            if self._recovery.has_failures:
                await asyncio.to_thread(self._recovery.retry, caller.workspace or caller.cwd or "/")
            sandbox = await self.factory.make(layers, caller, claims)
        except OSError as error:
            where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
            raise SetupError(f"cannot make a sandbox: {where}{error.strerror}") from None
        finally:
            self._opening.remove(caller.name)
            self.last_used = time.monotonic()
        self._sandboxes[sandbox.id], sandbox.created = sandbox, time.time()
        for denial in self._recovery.take_news(sandbox.resolved.places.workspace):
            sandbox.observe(denial)
        if self._closed:
            sandbox.close()
        return sandbox

    def _forget(self, sandbox: Sandbox) -> None:
        if sandbox.guarding.journal.is_kept:  # its last sweep failed
            self.spawn(asyncio.to_thread(self._recovery.recover, sandbox.folder))
        if not self._sandboxes.pop(sandbox.id, None):  # a spare
            return
        self.last_used = time.monotonic()
        if sandbox.checkpoints.history and not self._closed:
            self.spawn(self.undo.prune())
        if sandbox.abort_reason:
            self._lost[sandbox.id] = sandbox.owner, sandbox.abort_reason
            if len(self._lost) > MAX_REMEMBERED_LOSSES:
                del self._lost[next(iter(self._lost))]

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(min(self._idle_seconds / 4, 60))
            self.spawn(self.factory.expire())
            if self._pruning.done():
                self._pruning = self.spawn(self._prune_caches())
            for sandbox in self.sandboxes:
                allowed = self._idle_seconds * (BUSY_IDLE_FACTOR if sandbox.has_processes else 1)
                in_use = sandbox.calls or sandbox.id in self._leased
                if not in_use and time.monotonic() - sandbox.last_used > allowed:
                    sandbox.close()

"""One open sandbox: the parts that it is launched from, and what a call can do with it."""

import asyncio
import contextlib
import functools
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from sandboxd.audit.recorder import AuditRecorder, Claims
from sandboxd.backends.base import Backend, GuestHandle, Plan, StageError, Stores
from sandboxd.backends.features import Feature
from sandboxd.denials import inference
from sandboxd.denials.router import DenialRouter
from sandboxd.guard.broker import Broker
from sandboxd.guard.guard import Guard, Scan
from sandboxd.guard.guarded import GuardedPaths
from sandboxd.guard.journal import Journal
from sandboxd.hostfs import removal
from sandboxd.hostfs.paths import child
from sandboxd.policy.load import Policy
from sandboxd.policy.protect import Protection
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd.sandbox.activity import ActivityFeed
from sandboxd.sandbox.checkpoints import Checkpoints
from sandboxd.sandbox.disk import DiskWatch
from sandboxd.sandbox.grants import GrantFilter
from sandboxd.sandbox.guarding import Guarding
from sandboxd.sandbox.inherited import Inherited
from sandboxd.sandbox.limits import Limiter
from sandboxd.sandbox.network import SandboxNetwork, start_inspector
from sandboxd.sandbox.reporter import DenialReporter
from sandboxd.sandbox.runners import MAX_IDLE, Runners
from sandboxd.sandbox.services import DaemonServices
from sandboxd.sandbox.supervisor import Supervisor, on_own_thread
from sandboxd.staging.stage import Stage
from sandboxd.undo.log import Index
from sandboxd_api.types import Denial

Role = Literal["command", "job", "file"]
"""A command's result carries the denials that are observed. A job is no call, and does not keep its sandbox open."""
is_counted: ContextVar[bool] = ContextVar("is_counted", default=False)
"""Whether the current call is among its sandbox's `calls` already, so that its operations are not added."""


@dataclass(eq=False, repr=False, kw_only=True)
class Sandbox:
    id: str
    owner: str | None
    """A remote caller's name."""
    resolved: ResolvedPolicy
    backend: Backend[Any]
    folder: str
    """Its own, in the daemon's state."""
    supervisor: Supervisor
    recorder: AuditRecorder
    feed: ActivityFeed
    reporter: DenialReporter
    guard: Guard
    guarding: Guarding
    guest: GuestHandle[Any]
    runners: Runners
    limiter: Limiter
    disk: DiskWatch
    network: SandboxNetwork
    checkpoints: Checkpoints
    trust_folder: str
    stage: Stage | None
    staging: asyncio.Lock
    """Held while the stage is compared or applied."""
    services: DaemonServices
    ceilings: tuple[Policy, ...]
    """Those that it was last checked against."""
    inherited: Inherited = field(default_factory=Inherited)
    """From the caller that it was made for. Each command gets it as it starts, so a spare suits any caller."""
    created: float = 0.0
    """When its caller got it, in seconds since the epoch. A spare was built earlier."""
    widening: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held during a grant."""
    calls: int = 0
    last_used: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        supervisor = self.supervisor
        self.close, self.abort, self.at_close = supervisor.close, supervisor.abort, supervisor.at_close
        self.raise_if_closed, self.raise_if_aborted = supervisor.raise_if_closed, supervisor.raise_if_aborted
        self.spawn = supervisor.spawn
        self.report, self.observe = self.reporter.report, self.reporter.observe
        self.grants = GrantFilter(self.resolved, self.services.ceilings)
        self.guest.on_violation = self._on_violation

    @classmethod
    async def open(
        cls,
        resolved: ResolvedPolicy,
        backend: Backend[Any],
        services: DaemonServices,
        owner: str | None = None,
        ceilings: tuple[Policy, ...] = (),
        scan: Scan | None = None,
        *,
        claims: Claims | None,
    ) -> Self:
        """The steps of a launch, in order; closing undoes them in reverse. A spare has no `claims` or record yet.

        `scan` is that of an earlier sandbox with this very policy.
        """
        name = secrets.token_hex(8)
        supervisor, folder = Supervisor(name), child(services.locations.sandboxes, name)
        recorder = AuditRecorder(services.audit, name, owner)
        observes = backend.observes(resolved)
        recorder.describe(resolved, ceilings, backend.name, observes)
        if claims:
            recorder.announce(claims)
        feed = ActivityFeed(recorder, supervisor, resolved)
        reporter, limiter = (
            DenialReporter(recorder, feed),
            Limiter(name, resolved.limits, backend, services.processors),
        )
        stage = Stage(resolved, child(folder, "stage")) if resolved.stage else None
        async with supervisor.opening() as stack:
            stack.callback(lambda: recorder.closed(supervisor.abort_reason))
            inspector = None
            if resolved.network.inspected and resolved.own_network and resolved.confined:  # the plan refuses others
                inspector = await on_own_thread(
                    start_inspector, resolved, owner is not None, recorder, reporter.observe
                )
                stack.callback(inspector.close)
                resolved = inspector.resolved
            # 1. The folder in the daemon's state, with what the next daemon would need after a crash.
            journal = Journal(folder, limiter.cgroups, sweeps=not observes)
            stack.push_async_callback(removal.in_background, journal.discard)
            stack.push_async_callback((staging := asyncio.Lock()).acquire)
            stores = Stores(folder, child(folder, "caches"), stage.stores if stage else {})
            if resolved.confined and resolved.keeps_caches:
                stores.caches = services.caches.take(resolved)
                stack.callback(services.caches.release, stores.caches)
            # 2. The guard's first scan, which gives the back end its plan.
            guard = Guard(
                resolved, services.watcher, journal, backend.plan, stores, services.held, reporter.observe, observes
            )
            stack.callback(guard.close)
            plan = await on_own_thread(guard.rescan, False, guard.borrow(scan))
            guard.finish_rescan()
            stack.push_async_callback(on_own_thread, services.provenance.release, name)
            broker = await on_own_thread(_broker, name, plan, services, observes)
            # 3. The confined guest, and the enforcers that work while it lives.
            stack.callback(feed.close)
            stack.push_async_callback(limiter.close)
            guest = await _launch(backend, plan, stage, limiter)
            supervisor.at_close(guest.close_observer)
            index, store = Index(resolved.places.workspace, name), services.locations.checkpoints
            checkpoints = Checkpoints(index, store, resolved, guest, supervisor, reporter.observe)
            checkpoints.is_settled = lambda: not (broker and (broker.has_copies or broker.named.drafts))
            stack.push_async_callback(checkpoints.close)
            guarding = Guarding(guard, broker, journal, guest, supervisor, reporter, checkpoints.before, services.pacer)
            stack.push_async_callback(guarding.kill_and_sweep)
            guest.channel.on_close = lambda: supervisor.abort("its guest ended, or stopped answering")
            await feed.start(guest)
            await limiter.start(guest, supervisor, lambda: guarding.has_processes)
            disk = await DiskWatch.open(guard, guarding, guest, backend, supervisor, stack)
            # An idle runner would take a place from the commands.
            runners = Runners(guest, 1 if resolved.limits.processes else MAX_IDLE, guarding.linger, resolved.limits.cpu)
            stack.callback(runners.close)
            network = SandboxNetwork(
                resolved,
                owner is not None,
                services.ceilings,
                guest,
                supervisor,
                reporter.observe,
                recorder,
                feed,
                inspector,
            )
            stack.push_async_callback(network.close)
            await network.open()
            if resolved.policy.last(lambda content: content.checkpoint):
                await checkpoints.take()
        return cls(
            id=name,
            owner=owner,
            resolved=resolved,
            backend=backend,
            folder=folder,
            supervisor=supervisor,
            recorder=recorder,
            feed=feed,
            reporter=reporter,
            guard=guard,
            guarding=guarding,
            guest=guest,
            runners=runners,
            limiter=limiter,
            disk=disk,
            network=network,
            checkpoints=checkpoints,
            trust_folder=plan.trust_folder,
            stage=stage,
            staging=staging,
            services=services,
            ceilings=ceilings,
        )

    @property
    def close_task(self) -> asyncio.Task[None] | None:
        return self.supervisor.close_task

    @property
    def abort_reason(self) -> str | None:
        return self.supervisor.abort_reason

    @property
    def has_processes(self) -> bool:
        return self.guarding.has_processes

    @property
    def denials(self) -> DenialRouter:
        return self.reporter.router

    @property
    def protection(self) -> Protection:
        assert self.guard.protection
        return self.guard.protection

    @functools.cached_property
    def environment(self) -> dict[bytes, bytes]:
        """What a command inherits."""
        variables = self.network.gateway.environment | self.guest.environment(self.resolved)
        if (
            self.stage
            and not self.stage.copied
            and not self.protection.disk.kind(child(self.resolved.staged[0], ".git"))
        ):
            variables.setdefault("GIT_DISCOVERY_ACROSS_FILESYSTEM", "1")  # an overlay is a file system of its own
        if self.resolved.trust:
            from sandboxd.network.http import trust

            variables |= trust.variables(self.trust_folder, variables)
        return {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}

    def obey_ceilings(self) -> None:
        """Mounts cannot be taken back from a live process, so a sandbox that no longer fits is closed."""
        if (ceilings := self.services.ceilings.current()) is not self.ceilings:
            self.ceilings = ceilings
            with self.supervisor.enforcing("ceiling check"):
                if objection := self.services.ceilings.objection(self.resolved):
                    self.abort(objection)

    @contextlib.contextmanager
    def keep_alive(self) -> Iterator[None]:
        """A sandbox does not expire during a call."""
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1
            self.last_used = time.monotonic()

    @contextlib.asynccontextmanager
    async def guarded_operation(self, role: Role) -> AsyncIterator[list[Denial]]:
        """Surrounds all that can write inside, so that the guard runs before and after it.

        It gives the denials that are observed meanwhile; the list is whole once the block has been left.
        """
        with contextlib.nullcontext() if role == "job" or is_counted.get() else self.keep_alive():
            self.obey_ceilings()
            await self.guarding.enter()
            with self.denials.collecting(reports=role == "command") as observed:
                try:
                    self.limiter.begin()
                    self.disk.begin()
                    await self.guarding.show_held()
                    yield observed
                finally:
                    self.network.catch_up()
                    await self.guarding.leave()
                    if self.checkpoints.history and not self.close_task:
                        await asyncio.shield(self.spawn(self.checkpoints.end_round()))

    def _on_violation(self, kind: str, target: str) -> None:
        if denial := inference.of_violation(kind, target, self.protection):
            self.observe(denial)


def _broker(name: str, plan: Plan, services: DaemonServices, observes: bool) -> Broker | None:
    """Without the observer nothing tells which refs a sandbox moves, so all that move in its life count as its own."""
    resolved, protection = plan.resolved, plan.protection
    if observes:
        services.held.changes(resolved.places.workspace)  # reads them now, and not before the first command
        return Broker(name, plan.stores, GuardedPaths(resolved, protection), services.held, services.provenance)
    for folder in protection.git_folders if not resolved.stage else ():
        if protection.rules.writable(child(folder, "refs")) and protection.disk.kind(child(folder, "objects")):
            services.provenance.before_ref_write(folder, name, None)
    return None


async def _launch(backend: Backend[Any], plan: Plan, stage: Stage | None, limiter: Limiter) -> GuestHandle[Any]:
    """A stage is an overlay where one can be mounted, and otherwise a copy."""
    for refusal in backend.refusals(plan.resolved, plan.protection):
        raise refusal.error(f"{refusal.reason}. {refusal.fix}")
    backend.check_named(plan)
    if stage and not stage.wants_copy() and Feature.STAGE not in backend.exceptions:
        with contextlib.suppress(StageError):
            return await backend.launch(plan, limiter.rlimit, limiter.admit)
    if stage:
        await stage.make_copy()
        plan.stores.copied = True
    return await backend.launch(plan, limiter.rlimit, limiter.admit)

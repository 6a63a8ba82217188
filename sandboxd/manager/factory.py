"""Turns a request into an open sandbox, on the back end that its policy names."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from sandboxd.audit.recorder import Claims
from sandboxd.backends import choice
from sandboxd.backends.base import Backend, UnavailableError
from sandboxd.manager import doctor
from sandboxd.manager.ceilings import Ceilings
from sandboxd.manager.planner import Planned, Planner, Request
from sandboxd.manager.spare import Spare
from sandboxd.policy.load import Layer, load
from sandboxd.policy.resolve import Caller, DaemonInstall
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.services import DaemonServices
from sandboxd_api.errors import SetupError

PREPARE_SECONDS = 0.02  # lets a short command finish before the next guest takes a core
_OTHER_WAYS = 'Or use backend = "docker" on the host of an engine, or a remote daemon with SANDBOXD_ADDRESS'


class Factory:
    def __init__(
        self,
        services: DaemonServices,
        ceilings_of: Callable[[str | None], Ceilings],
        host: DaemonInstall,
        on_closed: Callable[[Sandbox], None],
    ) -> None:
        self._ceilings_of = ceilings_of
        self._services, self._host, self._on_closed = services, host, on_closed
        self._backends: dict[str, Backend[Any]] = {}
        self._vetted: set[str] = set()
        self._vetting = asyncio.Lock()
        self._choosing = asyncio.Lock()
        self._auto: str | None = None
        self._passed_over: list[str] = []
        """Why `auto` is not an earlier choice."""
        self._planner = Planner(host, services.watcher)
        self._last: Request | None = None
        self._repeated: tuple[Sandbox, Sequence[Layer]] | None = None
        """The latest sandbox, if the one before it had the same request."""
        self._spare: Spare | None = None
        self._closed = False
        with contextlib.suppress(SetupError):  # each request reports that
            self._backend(choice.NATIVE).prepare()

    async def make(self, read_layers: Callable[[], Sequence[Layer]], caller: Caller, claims: Claims) -> Sandbox:
        layers, policy = await asyncio.to_thread(lambda: (found := read_layers(), load(found)))
        request = Request.of(policy, caller, self._ceilings_of(caller.name).current())
        sandbox = await self._take_spare(request) if self._spare and self._spare.request == request else None
        if not sandbox:
            planned = await self._planner.plan(layers, request)
            # It holds this workspace's caches, or else the one place that this request's spare will need.
            if self._spare and (self._spare.workspace == planned.resolved.places.workspace or request == self._last):
                await self._take_spare(None)
            sandbox = await self._open(planned, claims)
        try:
            sandbox.recorder.announce(claims)
        except SetupError:
            await sandbox.close()
            raise
        self._repeated, self._last = (sandbox, layers) if request == self._last else None, request
        asyncio.get_running_loop().call_later(PREPARE_SECONDS, self._prepare, sandbox)
        return sandbox

    def finish(self, sandbox: Sandbox) -> asyncio.Task[None] | None:
        """Closes a one-shot sandbox. Returns that work, unless the result need not wait because nothing lives in it."""
        if self._closed or self._spare or not self._repeated or self._repeated[0] is not sandbox or not self._last:
            return sandbox.close()
        if not Spare.can_follow(sandbox):
            return sandbox.close()
        build = functools.partial(self._build_ahead, self._repeated[1], self._last)
        self._spare = Spare(self._last, sandbox, self._planner, build)
        return None

    async def expire(self) -> None:
        self._planner.expire()
        if self._spare and self._spare.is_outdated():
            await self._take_spare(None)

    async def diagnose(self, name: str = "auto") -> list[doctor.Check]:
        """The canaries are ours and touch only what was made for them, so no ceiling bounds them."""
        try:
            name = await self._choose(name)
        except SetupError as error:
            return [doctor.Check("sandbox", False, str(error))]
        services = replace(self._services, ceilings=Ceilings([], self._host, system=False))
        checks = await doctor.diagnose(lambda: self._backend(name), name, services, self._host)
        return checks + [doctor.Check("passed over", True, reason) for reason in self._passed_over]

    async def close(self) -> None:
        self._closed = True
        await self._take_spare(None)
        for backend in self._backends.values():
            await backend.close()
        self._planner.close()

    async def _take_spare(self, request: Request | None) -> Sandbox | None:
        spare, self._spare = self._spare, None
        return await spare.take(request) if spare else None

    async def _build_ahead(self, layers: Sequence[Layer], request: Request) -> tuple[Planned, Sandbox]:
        sandbox = await self._open(planned := await self._planner.plan(layers, request), claims=None)
        await sandbox.runners.warm_up()
        self._prepare(sandbox)  # in case this one is dropped
        return planned, sandbox

    async def _open(self, planned: Planned, claims: Claims | None) -> Sandbox:
        resolved, request = planned.resolved, planned.request
        if (backend := self._backend(name := await self._choose(resolved.policy.backend))).needs_canaries:
            await self._vet(name)
        services = replace(self._services, ceilings=self._ceilings_of(owner := request.caller.name))
        sandbox = await Sandbox.open(resolved, backend, services, owner, request.ceilings, planned.scan, claims=claims)
        self._planner.remember_scan(planned, sandbox.guard)
        sandbox.at_close(lambda: self._on_closed(sandbox))
        return sandbox

    async def _choose(self, name: str) -> str:
        """`auto` is settled once. So a later shortage of namespaces is an error, and gives no one a weaker sandbox."""
        if name != "auto":
            return name
        async with self._choosing:
            reasons: list[str] = []
            for candidate in choice.AUTO:
                if self._auto:
                    break
                try:
                    await self._backend(candidate).probe()
                except UnavailableError as error:
                    reasons.append(str(error))
                else:
                    self._auto, self._passed_over = candidate, reasons
        if not self._auto:
            raise SetupError(f"no back end can run here: {'. Also, '.join(reasons)}. {_OTHER_WAYS}")
        return self._auto

    def _backend(self, name: str) -> Backend[Any]:
        if name not in self._backends:
            self._backends[name] = choice.backend_class(name)(self._services.locations.state)
        return self._backends[name]

    async def _vet(self, name: str) -> None:
        async with self._vetting:
            for check in () if name in self._vetted else await self.diagnose(name):
                if not check.ok:
                    raise SetupError(f"cannot serve with {name}: the check of {check.name} failed: {check.detail}")
            self._vetted.add(name)

    def _prepare(self, sandbox: Sandbox) -> None:
        if not self._closed:
            sandbox.backend.prepare(sandbox.resolved.confined, sandbox.resolved.own_network)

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
from sandboxd.manager.spare import Built, Spare, are_alike
from sandboxd.policy.load import Layer, load
from sandboxd.policy.resolve import Caller, DaemonInstall
from sandboxd.sandbox import widening
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.services import DaemonServices
from sandboxd_api.errors import SandboxdError, SetupError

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
        self._last: Planned | None = None
        self._followed: Built | None = None
        """The latest sandbox, if the one before it was alike, with the plan for a spare."""
        self._spare: Spare | None = None
        self._closed = False
        with contextlib.suppress(SetupError):  # each request reports that
            self._backend(choice.NATIVE).prepare()

    async def make(self, read_layers: Callable[[], Sequence[Layer]], caller: Caller, claims: Claims) -> Sandbox:
        layers, policy = await asyncio.to_thread(lambda: (found := read_layers(), load(found)))
        request = Request.of(policy, caller, self._ceilings_of(caller.name).current())
        built, last = None, self._last
        if self._spare and self._spare.model.request == request:  # then it need not even be resolved
            built = await self._take_spare(lambda it: it.request == request)
        planned = built.planned if built else await self._planner.plan(layers, request)
        repeats = bool(last and last.request == request)
        follows = repeats or bool(last and are_alike(last, planned))
        if not built and self._spare:
            # It holds this workspace's caches, or else the one place that this request's spare will need.
            if follows or self._spare.model.resolved.places.workspace == planned.resolved.places.workspace:
                built = await self._take_spare(functools.partial(are_alike, planned))
        model, sandbox = built or Built(planned, await self._open(planned, claims))
        try:
            if model is not planned:
                await widening.take_on(sandbox, planned.resolved)
            sandbox.recorder.announce(claims)
        except SandboxdError:
            await sandbox.close()
            raise
        # While each request is new, the spare's own stays the model, since its plan is kept.
        self._last, self._followed = planned, Built(planned if repeats else model, sandbox) if follows else None
        asyncio.get_running_loop().call_later(PREPARE_SECONDS, self._prepare, sandbox)
        return sandbox

    def finish(self, sandbox: Sandbox) -> asyncio.Task[None] | None:
        """Closes a one-shot sandbox. Returns that work, unless the result need not wait because nothing lives in it."""
        if self._closed or self._spare or not self._followed or self._followed.sandbox is not sandbox:
            return sandbox.close()
        if not Spare.can_follow(sandbox):
            return sandbox.close()
        self._spare = Spare(self._followed, self._planner, self._build_ahead)
        return None

    async def expire(self) -> None:
        self._planner.expire()
        if self._spare and self._spare.is_outdated():
            await self._take_spare()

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
        await self._take_spare()
        for backend in self._backends.values():
            await backend.close()
        self._planner.close()

    async def _take_spare(self, fits: Callable[[Planned], bool] = lambda _: False) -> Built | None:
        spare, self._spare = self._spare, None
        return await spare.take(fits) if spare else None

    async def _build_ahead(self, model: Planned) -> Built:
        planned = await self._planner.plan(model.layers, model.request, for_spare=True)
        sandbox = await self._open(planned, claims=None)
        await sandbox.runners.warm_up()
        self._prepare(sandbox)  # in case this one is dropped
        return Built(planned, sandbox)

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

"""Gives a live sandbox a grant. All that can be refused is tried before anything changes."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sandboxd.backends.features import Feature
from sandboxd.policy.load import Layer
from sandboxd.policy.paths.rules import Access
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd.sandbox.grants import GrantFilter
from sandboxd.sandbox.network import start_inspector
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.supervisor import on_own_thread
from sandboxd_api.errors import RefusedError

if TYPE_CHECKING:
    from sandboxd.network.http.inspector import Inspector


async def grant(sandbox: Sandbox, layers: Sequence[Layer], variables: Mapping[str, str]) -> None:
    """`variables` are the granter's. It must not be cancelled."""
    async with sandbox.widening:
        sandbox.obey_ceilings()
        sandbox.raise_if_closed()
        old, network = sandbox.resolved, sandbox.network
        new = await asyncio.to_thread(sandbox.services.ceilings.widened, old, layers, variables)
        with contextlib.ExitStack() as undo:
            inspector, vault = network.inspector, None
            if inspector:
                new, vault = await on_own_thread(inspector.prepare, new)
            elif new.network.inspected and new.own_network and new.confined:
                is_remote = sandbox.owner is not None
                inspector = await on_own_thread(start_inspector, new, is_remote, sandbox.recorder, sandbox.observe)
                undo.callback(inspector.close)
                new = inspector.resolved
            remounts = _mounted(new) != _mounted(old)
            _check_backend(sandbox, new, remounts)
            await on_own_thread(sandbox.guard.check, new, remounts)
            sandbox.raise_if_closed()
            await network.gateway.open_ports(new.network, undo)
            sandbox.recorder.granted(new, layers)
            undo.pop_all()
        if inspector and vault:
            inspector.adopt(new, vault)
            sandbox.recorder.conceal(vault.secrets)
        await _adopt(sandbox, new, inspector, remounts)


async def take_on(sandbox: Sandbox, new: ResolvedPolicy) -> None:
    """For a spare, which has run nothing and has no record yet. `new` differs in nothing that it was built from."""
    await _adopt(sandbox, replace(new, rules=sandbox.resolved.rules), None, remounts=False)
    sandbox.recorder.describe(new, sandbox.ceilings, sandbox.backend.name, sandbox.backend.observes(new))


async def _adopt(sandbox: Sandbox, new: ResolvedPolicy, inspector: "Inspector | None", remounts: bool) -> None:
    with sandbox.supervisor.enforcing("grant"):
        sandbox.checkpoints.resolved = new
        if sandbox.stage:
            sandbox.stage.resolved = new
        await sandbox.network.widen(new, inspector)
        if plan := await sandbox.guarding.adopt(new, remounts):
            sandbox.trust_folder = plan.trust_folder
        sandbox.resolved, sandbox.grants = new, GrantFilter(new, sandbox.services.ceilings)
        vars(sandbox).pop("environment", None)
    sandbox.raise_if_aborted()


def _mounted(resolved: ResolvedPolicy) -> object:
    return [(rule.path, rule.access) for rule in resolved.rules], resolved.settings, resolved.trust.keys()


def _check_backend(sandbox: Sandbox, new: ResolvedPolicy, remounts: bool) -> None:
    old, why = sandbox.resolved, None
    ports = [(each.network.host_ports.keys(), each.network.publish.keys()) for each in (old, new)]
    writes = any(rule.access is Access.WRITE and not old.rules.writable(rule.path) for rule in new.rules)
    if remounts and Feature.LIVE_PATHS in sandbox.backend.exceptions:
        why = "this back end cannot add a path, or a first credential or HTTP rule"
    elif ports[0] != ports[1] and new.own_network and not sandbox.guest.resolver:
        why = "this back end cannot add a port"
    elif writes and not sandbox.guest.observer:
        why = "a writable path needs the observer, which is off"
    if why:
        raise RefusedError(f"cannot grant that on a live sandbox: {why}. Open a new sandbox with it")

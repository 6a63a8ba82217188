"""Keeps a sandbox's mounts in step with the disk while the host and the commands change it.

What the host replaces is mounted again. With the observer, no command can make a protected name, so one that appears is
the host's and is protected in place. Without it, that is known only while the sandbox has no process: a name that
appears at any other time has an unknown author, and is moved to the held changes.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from sandboxd.backends.base import Plan, Stores
from sandboxd.guard import quarantine
from sandboxd.guard.held import HeldStore
from sandboxd.guard.journal import Journal
from sandboxd.guard.quarantine import Baseline
from sandboxd.hostfs.paths import child, parent, within
from sandboxd.hostfs.snapshot import FsSnapshot
from sandboxd.hostfs.spelling import fold
from sandboxd.hostfs.watch import WatchedSnapshot, Watcher, identity
from sandboxd.policy.git.index import OddIndexError
from sandboxd.policy.paths.rules import Access, Rule, Rules
from sandboxd.policy.protect import Protection, protect, replaceable_components
from sandboxd.policy.resolve import ResolvedPolicy, closed_folders, refuse_closed
from sandboxd_api.errors import SandboxLostError
from sandboxd_api.types import Denial

SAVE_SECONDS = 1.0  # a file that is back this soon after the host removed it was being saved by an editor
MAX_ROUNDS = 20  # of removing intruders in one look; past that, a command is fighting us


class Scan(NamedTuple):
    plan: Plan
    disk: WatchedSnapshot
    """All that the plan and its protection were made from."""


class Guard:
    def __init__(
        self,
        resolved: ResolvedPolicy,
        watcher: Watcher,
        journal: Journal,
        planner: type[Plan],
        stores: Stores,
        held: HeldStore,
        on_denial: Callable[[Denial], None],
        is_observed: bool,
    ) -> None:
        self._resolved, self._watcher, self._journal = resolved, watcher, journal
        self._stores, self._held = stores, held
        self.stirred = asyncio.Event()
        """Set when something that the protection rests on changes."""
        self.view_stirred = asyncio.Event()
        """Set when a name comes or goes that is only shown, as in home."""
        self.polls = watcher.polls
        self._planner, self._is_observed = planner, is_observed
        self._uncreatable_names: frozenset[str] | None = None
        self._trusted: set[str] = set()
        self._commands_own: set[str] = set()
        self._last_held: dict[str, float] = {}
        self._baseline: Baseline | None = None
        self._workspace: tuple[int, int] | None = None
        self._disk = WatchedSnapshot(watcher, self.stirred.set)
        self._next = self._disk
        self._disk.changed = True
        self.protection: Protection | None = None
        self.plan: Plan | None = None
        self._on_denial = on_denial
        self._loop = asyncio.get_running_loop()

    def is_stale(self, thorough: bool) -> bool:
        """Whether anything that the protection rests on has changed. `thorough` is needed only before a command."""
        return self._disk.is_stale(thorough)

    def notice(self, paths: set[str]) -> None:
        """For changes that inotify does not tell of, such as a private copy's mount that has gone."""
        if watched := paths & self._disk.nodes.keys():
            self._disk.notice(*watched)

    def check(self, resolved: ResolvedPolicy, changes_paths: bool) -> None:
        """Raises what a scan under this policy would. It changes nothing, and blocks."""
        assert self.protection
        protection = self.protection
        if changes_paths:
            protection = protect(resolved, FsSnapshot(), nested=protection.nested)
            refuse_closed(protection.rules, protection.disk)
        if changes_paths or resolved.network.inspected or resolved.network.credentials:
            self._planner(resolved, protection, self._stores)

    def adopt(self, resolved: ResolvedPolicy, changes_paths: bool) -> None:
        """The policy for later scans."""
        self._resolved = resolved
        self._disk.changed |= changes_paths

    def lend(self) -> Scan | None:
        """A copy of the scan, which the caller releases. None without the observer, where a scan also sets trust."""
        return Scan(self.plan, self._disk.copy()) if self.plan and self._is_observed else None

    def borrow(self, scan: Scan | None) -> Plan | None:
        """Takes another guard's scan for our first, if it still holds."""
        if not scan or scan.disk.is_stale():
            return None
        self._next = scan.disk.copy(self.stirred.set, self.view_stirred.set)
        return scan.plan

    def rescan(self, live: bool, borrowed: Plan | None = None) -> Plan:
        """Returns the plan that fits the disk now. It blocks, so it runs on a thread; `finish_rescan` must follow."""
        if borrowed:
            return self._commit_scan(replace(borrowed.protection, disk=self._next), borrowed)
        plan, self._next = self._rescan(live)
        return plan

    def finish_rescan(self) -> set[str]:
        """Starts to watch the new scan. Returns the paths that were replaced since the one before."""
        before, self._disk = self._disk, self._next
        self._watcher.drain()
        before.release()
        return before.replaced | before.listings().replaced

    def close(self) -> None:
        self._disk.release()
        self._next.release()

    def _rescan(self, live: bool) -> tuple[Plan, WatchedSnapshot]:
        if not live:  # the host may have removed a file long ago, and the next command must not pass for its editor
            self._last_held.clear()
        elif self._baseline:
            self._last_held |= dict.fromkeys(self._baseline.pinned_inodes, time.monotonic())
        for _ in range(MAX_ROUNDS):
            disk = WatchedSnapshot(self._watcher, self.stirred.set, self.view_stirred.set)
            disk.verify_by_content = self._baseline is not None  # a start must not grow with the index
            try:
                protection = self._protect(disk, live)
                if not (live and self._evict(protection)):
                    disk.left_out = (plan := self._commit_scan(protection)).left_out
                    return plan, disk
            except BaseException as error:
                disk.release()
                if not (live and self._evict_after_failed_scan(error)):
                    raise
            disk.release()
        raise SandboxLostError("a command kept creating protected names")

    def _protect(self, disk: FsSnapshot, live: bool) -> Protection:
        resolved, nested = self._resolved, self.protection.nested if self.protection else ()
        if not self._is_observed:
            return protect(replace(resolved, observe=False), disk, lambda path: self._admit(path, live), nested)
        # The observer guards each submodule's files by their shape, so their folder can be left open for new ones.
        builtin = resolved.policy.builtin
        builtin = replace(builtin, git={name: why for name, why in builtin.git.items() if name != "modules"})
        found = protect(replace(resolved, policy=replace(resolved.policy, builtin=builtin)), disk, nested=nested)
        if not resolved.stage or resolved.git_read_only:
            return found

        def applies(rule: Rule) -> bool:
            """No change to a protected path leaves a stage, so git may work on them there."""
            return rule.basis != "protected" or not resolved.is_staged(rule.path)

        names = {name: rule for name, rule in found.names.items() if applies(rule)}
        return replace(found, rules=Rules(filter(applies, found.rules)), names=names)

    def _evict_after_failed_scan(self, error: BaseException) -> bool:
        """Evicts what it can after a look that failed. Returns whether the cause of the failure went too."""
        assert self.protection and self._baseline
        if isinstance(error, OddIndexError) and self._baseline.rules.writable(parent(error.filename)):
            if denial := quarantine.remove_index(error, self._held, self._resolved.places.workspace):
                self._loop.call_soon_threadsafe(self._on_denial, denial)
            return True
        self._evict(replace(self.protection, disk=FsSnapshot()))
        return False

    def _admit(self, repository: str, live: bool) -> bool:
        """A repository or worktree that a command made stays its own to configure."""
        if repository not in self._trusted and repository not in self._commands_own:
            (self._commands_own if live else self._trusted).add(repository)
        return repository in self._trusted

    def _evict(self, protection: Protection) -> bool:
        """Returns whether it changed the disk."""
        assert self._baseline
        closed = closed_folders(self._baseline.rules, protection.disk)
        for folder in closed:
            quarantine.reopen(folder)
        intruders = {
            path: rule
            for path, rule in self._intruders(protection)
            if self._is_observed or time.monotonic() - self._last_held.get(path, -SAVE_SECONDS) > SAVE_SECONDS
        }
        for path, rule in intruders.items():
            self._commands_own.discard(rule.name)
            if denial := quarantine.remove(path, rule, self._held, self._resolved.places.workspace):
                self._loop.call_soon_threadsafe(self._on_denial, denial)
        return bool(closed or intruders)

    def _intruders(self, protection: Protection) -> Iterator[tuple[str, Rule]]:
        assert self._baseline
        if not self._is_observed:
            yield from self._baseline.intruders(self._creatable(protection), protection.disk)
            return
        # Private caches and stages are the only places on the host where a command can write a config unfiltered.
        for tree, folder in protection.trees.items():
            rule, pointer = protection.rules.decide(folder), child(tree, ".git")
            if rule.basis == "daemon" and rule.access is Access.HIDE and self._baseline.rules.writable(tree):
                yield pointer, Rule(pointer, Access.READ, "protected", "git", "it leads git into sandboxd's own state")

    def _creatable(self, protection: Protection) -> list[Rule]:
        """A profile that bars a name is not relied on to bar its other spellings."""
        barred, names = self._uncreatable_names or (), protection.names.items()
        return [it for name, it in names if name not in barred or (it.path != name and fold(it.path) == fold(name))]

    def _commit_scan(self, protection: Protection, like: Plan | None = None) -> Plan:
        disk, places = protection.disk, self._resolved.places
        # What is staged is not the commands' to change on the host, so whatever appears there is the host's own.
        rules = Rules(
            [*protection.rules, *(protection.rules.decide(root)._replace(path=root) for root in self._stores.stages)]
        )
        for rule in rules:
            if rule.access is Access.WRITE and any(within(rule.path, root) for root in self._stores.stages):
                rules.add(rule._replace(access=Access.READ))
        workspace = identity(disk.lstat(places.workspace))
        self._workspace = self._workspace or workspace
        if not workspace or workspace != self._workspace:
            raise SandboxLostError(f"its workspace {places.workspace} was removed or replaced")
        stores = self._stores
        plan = like.for_another(protection, stores) if like else self._planner(self._resolved, protection, stores)
        self._uncreatable_names = plan.uncreatable_names if self._uncreatable_names is None else self._uncreatable_names
        refuse_closed(protection.rules, disk)
        held = {
            node: identity(disk.lstat(node))
            for name in protection.names
            for node in replaceable_components(name, rules, disk)
        }
        self.plan = plan
        self._baseline, self.protection = Baseline(rules, frozenset(protection.names), held), protection
        self._journal.record(self._baseline, self._creatable(protection), places, self._trusted)
        return plan

"""The user's calls on held changes: list, diff, accept and drop. Nothing that a sandbox or a model calls leads here."""

import asyncio
import math
import os
import time
from collections.abc import Callable

from sandboxd.audit.activity import PATHS_IN_A_RECORD
from sandboxd.guard import held_accept, held_diff, held_legacy, held_selection, journal
from sandboxd.guard.held import explained
from sandboxd.guard.held_records import Held, State
from sandboxd.guard.held_selection import Request, Selection
from sandboxd.hostfs import workers
from sandboxd.hostfs.paths import child, parent
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd.sandbox.services import DaemonServices
from sandboxd_api.errors import ConflictError, InvalidRequestError, SetupError

DIFF_SECONDS = 120
DIFF_TRIES = 5  # a running command may replace a change while it is being read


class HeldReview:
    def __init__(self, services: DaemonServices, sandboxes: Callable[[], list[Sandbox]]) -> None:
        self._store, self._audit, self._sandboxes = services.held, services.audit, sandboxes
        self._lock = asyncio.Lock()
        self._shown: dict[str, float] = {}
        """When a diff last showed each path."""
        held_accept.finish_interrupted(self._store)

    async def select(self, request: Request) -> Selection:
        async with self._lock:
            return await asyncio.to_thread(self._select, request)

    async def diff(self, request: Request, tries: int = DIFF_TRIES) -> str:
        started, selection = time.time(), await self.select(request)
        if not selection.named:
            return ""
        try:
            text = await workers.run(held_diff.render, selection, seconds=DIFF_SECONDS, action="show the held changes")
        except SetupError:
            if tries == 1 or set(selection.named) <= set((await self.select(request)).named):
                raise
            return await self.diff(request, tries - 1)
        self._shown |= {held.path: started for held in selection.latest}
        return text

    async def accept(self, request: Request) -> list[Held]:
        """Returns what it wrote. The caller lets it finish."""
        loop = asyncio.get_running_loop()

        async def record() -> None:
            self._record("accept", selection.workspace, selection.latest)

        def write() -> None:
            held_accept.accept(
                self._store, selection.latest, lambda: asyncio.run_coroutine_threadsafe(record(), loop).result()
            )
            written = {held.path for held in selection.latest}
            superseded = [it for it in selection.named if it.path in written and it.state is State.REPLACED]
            for held in {*selection.latest, *superseded}:
                held_accept.drop(self._store, held)

        async with self._lock:
            selection = await asyncio.to_thread(self._select, _with_paths(request, "accept"))
            self._check(selection)
            await asyncio.to_thread(write)
        return self._done(selection.latest)

    async def drop(self, request: Request) -> list[Held]:
        """Returns what it deleted. The caller lets it finish."""
        async with self._lock:
            selection = await asyncio.to_thread(self._select, _with_paths(request, "drop"))
            self._record("drop", selection.workspace, selection.named)
            for held in selection.named:
                await asyncio.to_thread(held_accept.drop, self._store, held)
        return self._done(selection.named)

    def _select(self, request: Request) -> Selection:
        with explained("read the held changes in", self._store.locations.state):
            held_legacy.adopt(self._store)
            return held_selection.select(self._store.everything(), request)

    def _check(self, selection: Selection) -> None:
        for held in [it for it in selection.latest if not it.workspace] if selection.latest else selection.named:
            raise InvalidRequestError(f"cannot accept {held.path} as it is. {held_selection.how_to_take_back(held)}")
        last_shown = max((self._shown[it.path] for it in selection.latest if it.path in self._shown), default=math.inf)
        for held in selection.latest:
            if held.time > self._shown.get(held.path, last_shown):
                raise ConflictError(
                    f"cannot accept {held.path}: a command changed it after your last diff. Nothing was written. "
                    "Run `sandboxd held diff` again"
                )
            for sandbox in self._sandboxes() if held.state is State.MOVED else ():
                sweeps = os.path.exists(child(sandbox.folder, journal.LIVE))
                if sweeps and sandbox.has_processes and sandbox.protection.rules.writable(parent(held.path)):
                    raise ConflictError(
                        f"cannot accept {held.path}: the sandbox {sandbox.id} has a live process, and would move it "
                        "away again. Nothing was written. End that process first"
                    )

    def _record(self, event: str, workspace: str, changes: list[Held]) -> None:
        for at in range(0, len(changes), PATHS_IN_A_RECORD):
            some = changes[at : at + PATHS_IN_A_RECORD]
            paths, hashes = [it.path for it in some], [it.new_summary and it.new_summary.sha256 for it in some]
            self._audit.record_or_refuse(event, sandbox=None, workspace=workspace, paths=paths, sha256=hashes)

    def _done(self, changes: list[Held]) -> list[Held]:
        for held in changes:
            self._shown.pop(held.path, None)
        return changes


def _with_paths(request: Request, action: str) -> Request:
    if not request.paths:
        raise InvalidRequestError(f"cannot {action} held changes: name a path, or a folder for all below it")
    return request

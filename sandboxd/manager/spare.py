"""Builds the next sandbox ahead of time for a caller that keeps making the same one-shot run.

It has run nothing, and is dropped if the request differs, or anything on the disk that it was built from has changed.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from sandboxd.manager.planner import Planned, Planner, Request, is_repeatable
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd_api.errors import SandboxdError

PAUSE_SECONDS = 0.005  # for the last result to get out before the work starts

_Build = Callable[[], Awaitable[tuple[Planned, Sandbox]]]


class Spare:
    def __init__(self, request: Request, last: Sandbox, planner: Planner, build: _Build) -> None:
        """`last` is closed first, so that the spare gets its caches."""
        self.request, self.workspace, self._planner = request, last.resolved.places.workspace, planner
        self._building = asyncio.create_task(self._build(last.close(PAUSE_SECONDS), build))

    @staticmethod
    def can_follow(sandbox: Sandbox) -> bool:
        """A stage starts at a known time, and a published port is the host's."""
        resolved = sandbox.resolved
        return (
            is_repeatable(resolved, sandbox.ceilings)
            and not (resolved.stage or resolved.network.publish or sandbox.owner or sandbox.checkpoints.history)
            and sandbox.backend.name == "bubblewrap"
            and not (sandbox.has_processes or sandbox.close_task)
        )

    def is_outdated(self) -> bool:
        if not self._building.done():
            return False
        built = not self._building.exception() and self._building.result()
        return not built or not self._planner.is_current(built[0])

    async def take(self, request: Request | None) -> Sandbox | None:
        """The sandbox, if it is just what this request would get now. Otherwise it is closed."""
        if not (built := await self._building):
            return None
        planned, sandbox = built
        if planned.request == request and self._planner.is_current(planned):
            if not sandbox.close_task and not sandbox.guard.is_stale(thorough=True):
                return sandbox
        await sandbox.close()
        return None

    async def _build(self, closing: Awaitable[None], build: _Build) -> tuple[Planned, Sandbox] | None:
        await closing
        with contextlib.suppress(SandboxdError, OSError):  # the caller's own attempt will meet it again
            return await build()
        return None

"""Builds the next sandbox ahead of time for a caller whose one-shot runs are alike.

It has run nothing, and is dropped if the request is unlike those, or anything on the disk that it rests on has changed.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from sandboxd.manager.planner import Planned, Planner, is_repeatable
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd_api.errors import SandboxdError

PAUSE_SECONDS = 0.005  # for the last result to get out before the work starts


class Built(NamedTuple):
    planned: Planned
    sandbox: Sandbox


_Build = Callable[[Planned], Awaitable[Built]]


class Spare:
    def __init__(self, last: Built, planner: Planner, build: _Build) -> None:
        """The last sandbox is closed first, so that the spare gets its caches."""
        self.model, self._planner = last.planned, planner
        self._building = asyncio.create_task(self._build(last.sandbox.close(PAUSE_SECONDS), build))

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
        return not built or not self._planner.is_current(built.planned)

    async def take(self, fits: Callable[[Planned], bool]) -> Built | None:
        """The sandbox, if its plan fits and is just what would be planned now. Otherwise it is closed."""
        if not (built := await self._building):
            return None
        planned, sandbox = built
        if fits(planned) and self._planner.is_current(planned):
            if not sandbox.close_task and not sandbox.guard.is_stale(thorough=True):
                return built
        await sandbox.close()
        return None

    async def _build(self, closing: Awaitable[None], build: _Build) -> Built | None:
        await closing
        with contextlib.suppress(SandboxdError, OSError):  # the caller's own attempt will meet it again
            return await build(self.model)
        return None


def are_alike(one: Planned, other: Planned) -> bool:
    """Whether a sandbox that was built for one, and has run nothing, can take on the other's policy."""
    if (one.request.caller, one.request.ceilings) != (other.request.caller, other.request.ceilings):
        return False
    return one is other or one.built_in == other.built_in

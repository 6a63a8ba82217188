"""Takes the grant out of a denial if the ceilings would refuse it.

Asking means resolving the whole policy again, which takes milliseconds. So a denial is checked only when it leaves
the daemon, not when it is observed; the check runs in a thread, and its answer is kept for a moment.
"""

import asyncio
import json
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sandboxd.policy.load import Policy
from sandboxd.policy.network.rules import for_https_only
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd.sandbox.services import CeilingSource
from sandboxd_api.errors import PolicyError
from sandboxd_api.types import Denial

KEEP_SECONDS = 2.0  # an answer rests on the disk too
REFUSED = "The ceiling does not allow a grant for this."


class GrantFilter:
    def __init__(self, resolved: ResolvedPolicy, ceilings: CeilingSource) -> None:
        self._resolved, self._source = resolved, ceilings
        self._one_at_a_time = asyncio.Lock()
        self._answers: dict[str, bool] = {}
        self._answered_under: tuple[Policy, ...] = ()
        self._expiry = 0.0

    async def checked(self, denials: Iterable[Denial]) -> list[Denial]:
        return [await self._checked(denial) for denial in denials]

    async def _checked(self, denial: Denial) -> Denial:
        if not denial.grant or await self.allows(denial.grant):
            return denial
        if (narrower := for_https_only(denial.grant, denial.target)) and await self.allows(narrower):
            return replace(denial, grant=narrower)
        return replace(denial, grant=None, advice=REFUSED)

    async def allows(self, grant: dict[str, Any]) -> bool:
        try:
            if not (ceilings := self._source.current()):
                return True
        except PolicyError:  # nothing is allowed while a ceiling is broken
            return False
        async with self._one_at_a_time:
            if ceilings is not self._answered_under or time.monotonic() > self._expiry:
                self._answers, self._answered_under, self._expiry = {}, ceilings, time.monotonic() + KEEP_SECONDS
            if (key := json.dumps(grant)) not in self._answers:
                self._answers[key] = await asyncio.to_thread(self._source.accepts, self._resolved, grant)
            return self._answers[key]

"""One sandbox's stage, as the daemon sees it. Each step runs in a worker process, one step at a time."""

import contextlib
import dataclasses
import os
import time
from typing import BinaryIO

from sandboxd.hostfs import workers
from sandboxd.hostfs.paths import child
from sandboxd.hostfs.spelling import ignores_case
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd.staging.journal import ApplyJournal
from sandboxd.staging.work import Prepared, StageWork
from sandboxd_api.types import Denial

COMPARE_SECONDS = 600  # a command chooses the files and the ignore patterns
COPY_SECONDS = 3600
WRITE_SECONDS = 86_400  # a committed apply must finish, so this only ends one that hangs


class Stage:
    def __init__(self, resolved: ResolvedPolicy, folder: str) -> None:
        self.resolved, self._folder = resolved, folder
        self._started = time.time_ns()
        self.stores = {root: child(folder, str(number)) for number, root in enumerate(resolved.staged)}
        """For each staged folder; the workspace is the first."""
        self.copied = self._may_have_applied = False

    def wants_copy(self) -> bool:
        """An unprivileged overlay cannot take over files of another owner or group.

        Over a workspace that ignores case, it would show one file under many names, each with content of its own.
        """
        found = os.stat(workspace := self.resolved.places.workspace)
        is_foreign = (found.st_uid, found.st_gid) != (os.geteuid(), os.getegid())
        return self.resolved.stage == "copy" or is_foreign or ignores_case(workspace)

    async def make_copy(self) -> None:
        await workers.run(self._work().copy, self.stores, seconds=COPY_SECONDS, action="copy the workspace")
        self.copied = True

    async def diff(self, out: BinaryIO) -> list[Denial]:
        """Writes the patch. Returns a denial for each change that is left out as protected."""
        if self._is_untouched():
            return []
        return await workers.run(self._work().diff, out, seconds=COMPARE_SECONDS, action="compare the stage")

    async def prepare(self) -> Prepared:
        """The first half of an apply, which may be cancelled."""
        self._may_have_applied = True
        return await workers.run(self._work().prepare, seconds=COMPARE_SECONDS, action="compare the stage")

    async def commit(self) -> None:
        """The second half, which must not be cancelled."""
        await workers.run(self._work().commit, seconds=WRITE_SECONDS, action="apply the stage")

    async def resume(self) -> None:
        """Finishes an apply that failed partway, if there is one. It must not be cancelled."""
        if ApplyJournal(self._folder).is_committed():
            await workers.run(self._work().finish, seconds=WRITE_SECONDS, action="apply the stage")

    def _is_untouched(self) -> bool:
        """After an apply, an empty layer may stand for a removal."""
        if self.copied or self._may_have_applied:
            return False
        upper = child(self.stores[self.resolved.places.workspace], "upper")
        with contextlib.suppress(OSError), os.scandir(upper) as names:
            return not next(names, None)
        return False

    def _work(self) -> StageWork:
        without_functions = dataclasses.replace(self.resolved, grant_checks=())
        return StageWork(without_functions, self._folder, self._started, self.copied)

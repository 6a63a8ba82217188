"""Has denials inferred off the event loop. A command chooses both the text to search and the paths to look at."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sandboxd.denials import inference
from sandboxd.hostfs import workers
from sandboxd.hostfs.snapshot import FsSnapshot, Kind
from sandboxd.policy.protect import Protection
from sandboxd_api.errors import SandboxdError
from sandboxd_api.types import Denial

QUICK_CPU_SECONDS = 0.005  # an ordinary error message takes a tenth of this, and needs no worker
QUICK_SECONDS = 0.25  # on the clock, for a path that leads to a mount that does not answer
MAX_SECONDS = 10

_log = logging.getLogger(__name__)
_quick = ThreadPoolExecutor(2, "inference")


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What a command left to infer denials from. All of it but the protection's disk can be pickled."""

    outputs: Sequence[bytes]
    argv: Sequence[bytes]
    cwd: str
    home: str
    protection: Protection
    guest: inference.GuestTraits
    overlay: str | None
    """The workspace, if it is staged by an overlay."""

    async def denials(self) -> list[Denial]:
        """Nothing, if it takes too long: the command's result matters more than hints about it."""
        outputs = list(map(inference.ends_of, self.outputs))
        if not any(inference.has_clue(output, bool(self.overlay)) for output in outputs):
            return []
        plain = dataclasses.replace(
            self, outputs=outputs, protection=dataclasses.replace(self.protection, disk=FsSnapshot())
        )
        with contextlib.suppress(TimeoutError, _TooSlowError):
            async with asyncio.timeout(QUICK_SECONDS):
                return await asyncio.wrap_future(_quick.submit(lambda: plain.infer(_HurriedSnapshot())))
        try:
            return await workers.run(plain.infer, FsSnapshot(), seconds=MAX_SECONDS, action="infer denials")
        except SandboxdError as error:
            _log.warning("%s", error)
            return []

    def infer(self, disk: FsSnapshot) -> list[Denial]:
        found = inference.infer(self.outputs, self.argv, self.cwd, self.home, self.protection, self.guest, disk)
        return found + (inference.of_overlay(self.outputs, self.cwd, self.overlay, disk) if self.overlay else [])


class _TooSlowError(Exception):
    pass


class _HurriedSnapshot(FsSnapshot):
    """Gives up once its thread has had its share of the processor."""

    def __init__(self) -> None:
        super().__init__()
        self._until = time.thread_time() + QUICK_CPU_SECONDS

    def kind(self, path: str) -> Kind | None:
        if time.thread_time() > self._until:
            raise _TooSlowError
        return super().kind(path)

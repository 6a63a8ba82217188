"""Makes the observer's calls in folders that were granted after the start, since Landlock's rules cannot be widened.

It is a thread that starts before Landlock applies. The mounts bind it like all else, and it takes work only from the
observer, which has already found the folder that a call is in.
"""

from __future__ import annotations

import _thread
import os
from collections.abc import Callable
from typing import Any

from sandboxd.guest import signals
from sandboxd.hostfs.syscalls import call

CLONE_FS = 0x200


class Deputy:
    def __init__(self) -> None:
        self.folders: tuple[bytes, ...] = ()
        """Each with a final slash."""
        self._asked, self._done = _thread.allocate_lock(), _thread.allocate_lock()
        self._asked.acquire()
        self._done.acquire()
        self._work: tuple[Callable[[], Any], int] = (int, 0)
        self._outcome: Any = None
        _thread.start_new_thread(self._serve, ())

    def run(self, work: Callable[[], Any], umask: int) -> Any:
        self._work = work, umask
        self._asked.release()
        self._done.acquire()
        if isinstance(self._outcome, OSError):
            raise self._outcome
        return self._outcome

    def _serve(self) -> None:
        try:
            signals.block_all()
            call("unshare", CLONE_FS)  # for a umask of its own
            while self._asked.acquire():
                work, umask = self._work
                os.umask(umask & 0o777)
                try:
                    self._outcome = work()
                except OSError as error:
                    self._outcome = error
                self._done.release()
        finally:
            os._exit(1)  # the kernel then ends the whole sandbox

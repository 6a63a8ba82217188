"""Remembers why allowed hosts could not be reached, and words that as notes for a command's result.

These are no denials: the policy allowed the connection, so no grant would help.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

MAX_REMEMBERED = 256  # targets in one sandbox; the oldest go first
MAX_NOTES = 5  # for one command; the rest are counted
SLOW_SECONDS = 0.5  # an attempt that is still waiting is mentioned once it is this old


class UnreachableError(OSError):
    """An allowed host could not be reached. The message is the reason."""


@dataclass(eq=False)
class Attempt:
    target: str
    reason: str
    """What to say if it gets no further."""
    is_certain: bool = True
    """False if this may be the host's normal behaviour, as a 403 or a slow answer may."""
    started: float = field(default_factory=time.monotonic)

    @property
    def note(self) -> str:
        start = "cannot reach" if self.is_certain else "a request failed at"
        return f"{start} {self.target}, which the policy allows: {self.reason}"


class Failures:
    def __init__(self) -> None:
        self._waiting: set[Attempt] = set()
        self._failed: dict[str, Attempt] = {}

    @contextlib.contextmanager
    def attempt(self, target: str, reason: str, is_certain: bool = True) -> Iterator[Attempt]:
        """Records an UnreachableError from the block. `reason` is for a command that gives up before the block ends."""
        self._waiting.add(attempt := Attempt(target, reason, is_certain))
        try:
            yield attempt
        except UnreachableError as error:
            attempt.reason, attempt.is_certain = str(error), True
            self.record(attempt)
            raise UnreachableError(attempt.note) from None
        finally:
            self._waiting.remove(attempt)

    def record(self, attempt: Attempt) -> None:
        self._failed.pop(attempt.target, None)
        self._failed[attempt.target] = attempt
        if len(self._failed) > MAX_REMEMBERED:
            del self._failed[next(iter(self._failed))]

    def reached(self, target: str) -> None:
        self._failed.pop(target, None)

    def notes(self, since: float, command_failed: bool) -> list[str]:
        """One for each target that failed since that monotonic time, and was not reached later.

        If the command succeeded, those that may be a host's normal behaviour are left out.
        """
        if not (self._waiting or self._failed):
            return []
        slow = {each.target: each for each in self._waiting if time.monotonic() - each.started > SLOW_SECONDS}
        found = [each for each in (*slow.values(), *self._failed.values()) if each.started >= since]
        if not command_failed:
            found = [each for each in found if each.is_certain]
        notes = list({each.target: each.note for each in sorted(found, key=lambda each: each.started)}.values())
        if len(notes) > MAX_NOTES:
            notes[MAX_NOTES:] = [f"cannot reach {len(notes) - MAX_NOTES} more of the hosts that the policy allows"]
        return notes

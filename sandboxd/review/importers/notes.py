"""What an import could not carry over."""

from typing import NamedTuple


class Note(NamedTuple):
    setting: str
    entry: str | None
    reason: str
    restriction: bool
    """Whether the policy allows more than the source did for want of it."""


class Notes(list[Note]):
    def narrower(self, setting: str, entry: str | None, reason: str) -> None:
        self.append(Note(setting, entry, reason, False))

    def lost(self, setting: str, entry: str | None, reason: str) -> None:
        self.append(Note(setting, entry, reason, True))

    def unread(self, setting: str, harmless: str | None) -> None:
        self.append(Note(setting, None, harmless or "sandboxd has no counterpart, and it may restrict", not harmless))

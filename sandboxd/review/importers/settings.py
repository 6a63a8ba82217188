"""Reads a peer's settings with their types checked, and remembers which were never asked for."""

import json
import tomllib
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

from sandboxd.hostfs.snapshot import error_for, read_regular
from sandboxd.policy.load import MAX_FILE_BYTES
from sandboxd.policy.schema import MAX_ENTRIES
from sandboxd_api.errors import PolicyError, PolicyLimitError

_T = TypeVar("_T")
_TYPES: dict[type, str] = {str: "text", bool: "true or false", list: "a list", dict: "a table"}


class PeerSettings:
    """One table. A null counts as missing."""

    def __init__(self, file: str, name: str, data: object) -> None:
        self.file, self.name = file, name
        if not isinstance(data, dict):
            self.refuse(f"{name or 'it'} should be a table of keys")
        self.data: dict[str, Any] = {key: value for key, value in data.items() if value is not None}
        self._asked: set[str] = set()
        self._tables: dict[str, PeerSettings] = {}
        self._items: list[PeerSettings] = []

    def refuse(self, reason: str, kind: type[PolicyError] = PolicyError) -> NoReturn:
        raise kind(f"cannot import {self.file}: {reason}")

    def label(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def get(self, key: str, kind: type[_T]) -> _T | None:
        self._asked.add(key)
        if key not in self.data:
            for other in self.data:  # the peer would ignore it too, but its author meant a rule
                if _squeezed(other) == _squeezed(key):
                    self.refuse(f"{self.label(other)!r} is no setting. Spell it {key}")
            return None
        if not isinstance(value := self.data[key], kind):
            self.refuse(f"{self.label(key)} should be {_TYPES[kind]}")
        if isinstance(value, list | dict) and len(value) > MAX_ENTRIES:
            self.refuse(f"{self.label(key)} has more than {MAX_ENTRIES:,} entries", PolicyLimitError)
        return value

    def skip(self, *keys: str) -> None:
        """For settings that the caller accounts for without their values."""
        self._asked.update(keys)

    def word(self, key: str, *choices: str) -> str | None:
        if (value := self.get(key, str)) not in (None, *choices):
            self.refuse(f"{self.label(key)} is {value!r:.100}, and should be one of {', '.join(choices)}")
        return value

    def entries(self, key: str) -> list[Any]:
        return [entry for entry in self.get(key, list) or [] if entry is not None]

    def texts(self, key: str) -> Iterator[tuple[str, str]]:
        """Each entry of a list, after the setting's name."""
        for entry in self.entries(key):
            if not isinstance(entry, str):
                self.refuse(f"{self.label(key)} should be a list of text")
            yield self.label(key), entry

    def table(self, key: str) -> "PeerSettings":
        if key not in self._tables:
            self._tables[key] = PeerSettings(self.file, self.label(key), self.get(key, dict) or {})
        return self._tables[key]

    def item(self, key: str, data: object) -> "PeerSettings":
        """A table that is an entry of a list."""
        self._items.append(PeerSettings(self.file, self.label(key), data))
        return self._items[-1]

    def unread(self, deep: bool = True) -> Iterator[str]:
        """The names of the settings that nothing asked for. If `deep`, also in the tables that were read."""
        for key, value in self.data.items():
            if key not in self._asked and value not in ([], {}) and key != "$schema":
                yield self.label(key)
        for table in (*self._tables.values(), *self._items) if deep else ():
            yield from table.unread()


def from_json(path: str) -> PeerSettings:
    def each_key_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise ValueError(f"it has the key {key[:100]!r} twice")
            table[key] = value
        return table

    try:
        return PeerSettings(path, "", json.loads(_read(path), object_pairs_hook=each_key_once))
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"cannot import {path}: it is not valid JSON: {error}") from None


def from_toml(path: str) -> PeerSettings:
    try:
        return PeerSettings(path, "", tomllib.loads(_read(path).decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise PolicyError(f"cannot import {path}: it is not UTF-8 text. Save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"cannot import {path}: it is not valid TOML: {error}") from None


def _read(path: str) -> bytes:
    try:
        return read_regular(path, MAX_FILE_BYTES)
    except OSError as error:
        raise error_for(error, PolicyError)(f"cannot import {path}: {error.strerror}") from None


def _squeezed(key: str) -> str:
    return "".join(filter(str.isalnum, key.lower()))

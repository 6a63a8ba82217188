"""Reads the user's own settings for an agent, on the host."""

import glob
import io
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import dotenv
import json5
import tomli_w

from sandboxd.apps.wrap import trees
from sandboxd.apps.wrap.profile import Agent, File
from sandboxd.apps.wrap.trees import Tree
from sandboxd.hostfs.snapshot import error_for, read_regular
from sandboxd_api.errors import InvalidRequestError

MAX_FILE_BYTES = 64 << 20  # a .claude.json with years of history has a few megabytes
TEXT = "text"
"""The one key of a file of instructions."""

_READERS: dict[str, Callable[[str], Any]] = {
    "json": json.loads,
    "json5": json5.loads,
    "toml": tomllib.loads,
    "env": lambda text: dict(dotenv.dotenv_values(stream=io.StringIO(text), interpolate=False)),
    "instructions": lambda text: {TEXT: text},
}
_WRITERS: dict[str, Callable[[Tree], str]] = {
    "toml": tomli_w.dumps,
    "env": lambda tree: "".join(
        f"{name}={json.dumps(value or '', ensure_ascii=False)}\n" for name, value in tree.items()
    ),
    "instructions": lambda tree: tree.get(TEXT, ""),
}


def parse(data: bytes, format: str) -> Tree:
    """Raises ValueError, which quotes nothing, since the text may hold secrets."""
    try:
        tree = _READERS[format](text) if (text := data.decode("utf-8-sig")).strip() else {}
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text") from None
    except (ValueError, RecursionError) as error:
        line = re.search(r"(?:line |<string>:)(\d+)", str(error))
        raise ValueError(f"it is not valid {format[:4].upper()}{f' at line {line[1]}' if line else ''}") from None
    if not isinstance(tree, dict):
        raise ValueError("it is not a table of keys")
    return tree


def dump(tree: Tree, format: str) -> str:
    return _WRITERS[format](tree) if format in _WRITERS else json.dumps(tree, indent=2) + "\n"


class UserSettings:
    def __init__(self, agent: Agent, environment: Mapping[str, str]) -> None:
        self.agent, self.environment = agent, environment
        self.agent = agent = agent.model_copy(update={"files": dict(self._files())})
        self.sources: dict[str, str] = {}
        """The path of each file that the user has, by its name in the profile."""
        self.trees: dict[str, Tree] = {}
        for name, file in agent.files.items():
            self.trees[name] = {}
            if path := next(filter(os.path.exists, map(self.host_path, file.sources or [file.path])), None):
                self.sources[name] = path
                self.trees[name] = self.read(name)

    def _files(self) -> Iterator[tuple[str, File]]:
        """A path with `*` stands for each file that matches."""
        for name, file in self.agent.files.items():
            folder, _, pattern = file.path.partition("/")
            if "*" not in pattern:
                yield name, file
                continue
            for match in glob.glob(pattern, root_dir=self.host_path(folder)):
                yield f"{name}/{match}", file.model_copy(update={"path": f"{folder}/{match}"})

    def read(self, name: str) -> Tree:
        try:
            return parse(read_regular(self.sources[name], MAX_FILE_BYTES), self.agent.files[name].format)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise error_for(error, InvalidRequestError)(
                f"cannot read the agent's settings in {self.sources[name]}: {reason}"
            ) from None

    def host_path(self, text: str) -> str:
        """Expands ~, `$FOLDER` and `${NAME:-default}` at its start."""
        if found := re.match(r"\$(\w+)|\$\{(\w+):-([^}]*)\}", text):
            folder = self.agent.folders.get(name := found[1] or found[2])
            text = (self.environment.get(name) or found[3] or (folder.default if folder else "")) + text[found.end() :]
        return os.path.abspath(os.path.expanduser(text))

    def get(self, place: str) -> Any:
        """A place's value, or None."""
        if re.match("https?://", place):
            return place
        if variable := self.variable(place):
            return self.environment.get(variable)
        return None if place.startswith("$") else self._stored(place)

    def variable(self, place: str) -> str | None:
        """The variable that a place stands for: by its form, or because its value refers to one."""
        if ":" not in place:
            return place[1:]
        if re.match("https?://", place) or not isinstance(value := self._stored(place), str):
            return None
        found = re.fullmatch(
            r"(\w+)" if place.startswith("$") else r"\{env:(\w+)\}|\$\{(\w+)\}|\$(\w+)", value, re.ASCII
        )
        return found and found[found.lastindex or 0]

    def names_for_star(self, place: str) -> list[str]:
        file, path = split(place)
        return list(trees.names_for_star(self.trees.get(file, {}), path))

    def _stored(self, place: str) -> Any:
        file, path = split(place)
        return trees.at(self.trees[file], path)


def split(place: str) -> tuple[str, list[str]]:
    """A file's name, and the keys that lead into it. A NUL stands for a dot inside a key."""
    file, _, path = place.lstrip("$").partition(":")
    return file, [key.replace("\0", ".") for key in path.split(".")]

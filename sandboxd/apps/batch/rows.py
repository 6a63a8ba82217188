"""Reads the JSON objects of a jobs file or a predictions file, and reports bad ones by their place."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from sandboxd_api.errors import RequestLimitError
from sandboxd_client import InvalidRequestError

MAX_ROWS = 100_000
MAX_LINE_CHARACTERS = 32 << 20
MAX_FILE_CHARACTERS = 1 << 30  # the jobs are held in memory
MAX_PROBLEMS = 20

Row = dict[str, Any]


class BadLinesError(InvalidRequestError):
    def __init__(self, path: str, problems: list[str]) -> None:
        super().__init__(f"cannot use {path}, so nothing was run")
        self.problems = problems


class LongLinesError(BadLinesError, RequestLimitError):
    """One of the problems is a cap."""


def read_rows(path: str, take: Callable[[str, Row], None]) -> None:
    """Hands `take` each row's place and content, with its keys in lower case. It raises ValueError for a bad one."""
    if path.lower().endswith(".parquet"):
        raise InvalidRequestError(f"cannot use {path}: it is Parquet. Export it as JSON Lines")
    problems, count, kind = [], 0, BadLinesError
    try:
        for count, (place, text) in enumerate(_entries(path) or _lines(path), 1):
            try:
                take(place, _row(text))
            except (ValueError, RequestLimitError) as error:
                problems.append(f"{path}, {place}: {error}")
                kind = LongLinesError if isinstance(error, RequestLimitError) else kind
            if len(problems) == MAX_PROBLEMS:
                problems.append(f"{path} was not read past {place}")
                break
            if count > MAX_ROWS:
                raise RequestLimitError(f"cannot use {path}: it has more than {MAX_ROWS:,} jobs. Split it")
    except OSError as error:
        raise InvalidRequestError(f"cannot read {path}: {error.strerror}") from None
    if problems:
        raise kind(path, problems)
    if not count:
        raise InvalidRequestError(f"cannot use {path}: it has no jobs")


def _entries(path: str) -> list[tuple[str, str]]:
    """The rows of a .json file that is one list of them, or one object with a row for each id. Otherwise none."""
    if not path.lower().endswith(".json"):
        return []
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        _check_size(path, len(text := file.read(MAX_FILE_CHARACTERS + 1)))
    try:
        whole = json.loads(text, object_pairs_hook=lambda pairs: _each_key_once(pairs, str))
        if isinstance(whole, dict) and all(isinstance(row, dict) for row in whole.values()):
            whole = [{"instance_id": name} | row for name, row in whole.items()]
        rows = whole if isinstance(whole, list) else [whole]
        return [(f"entry {number}", json.dumps(row, ensure_ascii=False)) for number, row in enumerate(rows, 1)]
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and (error.msg == "Extra data" or error.pos == 0):
            return []  # JSON Lines under that name, or no JSON at all
        raise InvalidRequestError(f"cannot use {path} as JSON: {error}") from None


def _lines(path: str) -> Iterator[tuple[str, str]]:
    number = size = 0
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        while line := file.readline(MAX_LINE_CHARACTERS + 1):
            number, size = number + 1, size + len(line)
            if len(line) > MAX_LINE_CHARACTERS:
                raise LongLinesError(path, [f"{path}, line {number}: it is longer than 32 MiB"])
            _check_size(path, size)
            if line.strip():
                yield f"line {number}", line


def _check_size(path: str, characters: int) -> None:
    if characters > MAX_FILE_CHARACTERS:
        raise RequestLimitError(f"cannot use {path}: it is larger than 1 GiB. Split it")


def _row(text: str) -> Row:
    try:
        if b"\0" in text.encode():
            raise UnicodeError
        row = json.loads(text, object_pairs_hook=lambda pairs: _each_key_once(pairs, str))
    except UnicodeError:
        raise ValueError("it is not UTF-8 text. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON, at column {error.pos + 1}: {error.msg}. Put one object on a line") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object. Put one object on a line")
    return _each_key_once(list(row.items()), str.lower)  # only here: the case of a variable's name matters


def _each_key_once(pairs: list[tuple[str, Any]], spell: Callable[[str], str]) -> Row:
    row: Row = {}
    for key, value in pairs:
        if row.setdefault(spell(key), value) != value:
            raise ValueError(f"it has two values for {spell(key)!r:.100}")
    return row

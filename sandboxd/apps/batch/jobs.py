"""Turns a jobs file, and perhaps a predictions file, into jobs. All of it is checked before anything runs."""

import dataclasses
import difflib
import json
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from sandboxd.apps.batch.grading import UNITTEST_ID
from sandboxd.apps.batch.rows import BadLinesError, Row, read_rows
from sandboxd_api.errors import RequestLimitError

MAX_ID_CHARACTERS = 1000

_FIRST_KEYS = ("id", "workspace", "command", "patch", "timeout", "junit", "fail_to_pass", "pass_to_pass")
_KEYS = (*_FIRST_KEYS, "env", "setup", "artifacts", "image", "base_commit", "test_patch")
_SWE_BENCH_KEYS = ("instance_id", "model_patch", "eval_script", "log_parser", "eval_type", "image_assets")
# The other columns of SWE-bench's data sets and predictions. Any further key may be a misspelt list, or a grant.
_DESCRIPTIVE_KEYS = (
    *("repo", "problem_statement", "hints_text", "created_at", "version"),
    *("environment_setup_commit", "difficulty", "model_name_or_path", "full_output"),
)

Command = str | list[str]


@dataclass(frozen=True)
class LogParser:
    """One of SWE-bench's, with the columns that it reads."""

    name: str
    eval_type: str
    instance_id: str
    repo: str
    version: str


@dataclass(frozen=True)
class Job:
    id: str
    workspace: str
    """Absolute, with symlinks resolved."""
    command: Command
    """Empty if it has an `eval_script`."""
    patch: str
    timeout: float | None
    junit: str | None
    fail_to_pass: list[str]
    pass_to_pass: list[str]
    env: dict[str, str] = field(default_factory=dict)
    setup: Command = ""
    artifacts: list[str] = field(default_factory=list)
    image: str = ""
    base_commit: str = ""
    test_patch: str = ""
    eval_script: str = ""
    log_parser: LogParser | None = None
    empty_prediction: bool = False

    @property
    def tests(self) -> list[str]:
        return list(dict.fromkeys(self.fail_to_pass + self.pass_to_pass))

    @property
    def is_swe_bench(self) -> bool:
        return bool(self.base_commit or self.test_patch or self.eval_script or self.log_parser)

    def content(self) -> dict[str, Any]:
        """Without the later fields that it leaves unused, so that an earlier release's digest of it still holds."""
        fields = vars(self) | {"log_parser": self.log_parser and vars(self.log_parser)}
        return {name: value for name, value in fields.items() if value or name in _FIRST_KEYS}


@dataclass(frozen=True)
class Defaults:
    """What the command line says of each row."""

    workspace: str | None = None
    command: str | None = None
    junit: str | None = None
    log_parser: str | None = None
    dropped_columns: Collection[str] = ()


def as_bytes(text: str) -> bytes:
    """As in the file, whatever this machine's locale or a Ray node's."""
    return text.encode(errors="surrogateescape")


def read_jobs(
    path: str,
    defaults: Defaults | None,
    seconds: Callable[[object], float],
    predictions_path: str | None = None,
    say: Callable[[str], object] = lambda _: None,
) -> list[Job]:
    """`seconds` reads a duration, as a policy spells it. With predictions, the rows that have none are left out."""
    defaults = defaults or Defaults()
    dropped = {name.lower() for name in defaults.dropped_columns}
    predictions = None if predictions_path is None else _read_predictions(predictions_path)
    jobs, places = list[Job](), dict[str, str]()

    def take(place: str, row: Row) -> None:
        row = {key: value for key, value in row.items() if key not in dropped}
        name = _id(row.get("id", row.get("instance_id")))
        if (first := places.setdefault(name, place)) != place:
            raise ValueError(f"the id {name!r:.100} is on {first} too")
        if predictions is not None:
            if name not in predictions:
                return
            row = _with_prediction(row, predictions[name][1], dropped)
        job = _job(name, row, os.path.dirname(path), defaults, seconds)
        jobs.append(dataclasses.replace(job, empty_prediction=predictions is not None and not job.patch.strip()))

    read_rows(path, take)
    if predictions_path is not None and predictions is not None:
        if strays := [(place, name) for name, (place, _) in predictions.items() if name not in places][:20]:
            problems = [f"{predictions_path}, {place}: {path} has no {name!r:.100}" for place, name in strays]
            raise BadLinesError(predictions_path, problems)
        if len(jobs) < len(places):
            say(f"{len(places) - len(jobs):,} of the {len(places):,} rows have no prediction, and are left out")
    return jobs


def _read_predictions(path: str) -> dict[str, tuple[str, Row]]:
    predictions: dict[str, tuple[str, Row]] = {}

    def take(place: str, row: Row) -> None:
        name = _id(row.get("instance_id"), "instance_id")
        if "model_patch" not in row:
            raise ValueError("model_patch is missing")
        _patch(row, "model_patch")
        if (first := predictions.setdefault(name, (place, row))[0]) != place:
            raise ValueError(f"the id {name!r:.100} is on {first} too. Grade one model at a time")

    read_rows(path, take)
    return predictions


def _with_prediction(row: Row, prediction: Row, dropped: Collection[str]) -> Row:
    """A prediction gives the patch, and has no say in how that is graded."""
    for key, value in prediction.items():
        is_setting = key in _KEYS + _SWE_BENCH_KEYS and key not in ("id", "instance_id", "model_patch", "patch")
        if is_setting and key not in dropped and value != row.get(key):
            raise ValueError(f"its prediction has another {key}. A prediction may only give model_patch")
    return row | {"model_patch": prediction["model_patch"]}


def _job(name: str, row: Row, folder: str, defaults: Defaults, seconds: Callable[[object], float]) -> Job:
    for key in row:
        if key not in _KEYS + _SWE_BENCH_KEYS + _DESCRIPTIVE_KEYS:
            near = difflib.get_close_matches(key[:100], _KEYS + _SWE_BENCH_KEYS, 1, 0.7)
            advice = f"Did you mean {near[0]}?" if near else f"A job has only {', '.join(_KEYS)}. See --drop-column"
            raise ValueError(f"unknown key {key!r:.100}. {advice}")
    try:
        timeout = None if row.get("timeout") is None else seconds(row["timeout"])
    except ValueError as error:
        raise ValueError(f"timeout: {error!s:.300}") from None
    if (script := _optional(row, "eval_script")) and row.get("command") is not None:
        raise ValueError("it has both command and eval_script. Drop one, as with --drop-column eval_script")
    if (commit := _optional(row, "base_commit").strip()).startswith("-"):
        raise ValueError(f"base_commit {commit!r:.100} names no commit")
    _refuse_assets(row.get("image_assets"))
    junit, parser = _report(name, row, defaults)
    job = Job(
        name,
        _workspace(name, row, folder, defaults.workspace),
        "" if script else _command("command", defaults.command if row.get("command") is None else row["command"]),
        # Where a row has both, `patch` is the reference solution, and must never be graded in the model's place.
        _patch(row, "model_patch" if "model_patch" in row else "patch"),
        timeout,
        junit,
        _tests("fail_to_pass", row.get("fail_to_pass")),
        _tests("pass_to_pass", row.get("pass_to_pass")),
        env=_variables(row.get("env")),
        setup="" if row.get("setup") in (None, "") else _command("setup", row["setup"]),
        artifacts=_globs(row.get("artifacts")),
        image=_optional(row, "image"),
        base_commit=commit,
        test_patch=text if (text := _patch(row, "test_patch")).strip() else "",
        eval_script=script,
        log_parser=parser,
    )
    _check_gradable(job)
    return job


def _check_gradable(job: Job) -> None:
    if job.tests and not job.junit and not job.log_parser:
        raise ValueError(
            "tests are listed, but junit is missing. Give the path of the report that the command writes, "
            "or a log_parser"
        )
    if not job.tests and (job.eval_script or job.log_parser):
        raise ValueError("it lists no tests, so eval_script and log_parser have nothing to grade")
    if job.junit and any(map(UNITTEST_ID.fullmatch, job.tests)):
        for test in job.tests:
            if " " in test and "::" not in test and not UNITTEST_ID.fullmatch(test):
                raise ValueError(
                    f"the test {test!r:.100} goes by its docstring, which no JUnit report holds. "
                    "Use --log-parser parse_log_django in place of junit"
                )


def _id(value: object, key: str = "id") -> str:
    if len(name := _text(key, str(value) if type(value) is int else value)) > MAX_ID_CHARACTERS:
        raise RequestLimitError(f"{key} is longer than {MAX_ID_CHARACTERS:,} characters")
    return name


def _workspace(name: str, row: Row, folder: str, default: str | None) -> str:
    if default and row.get("workspace") is None:
        columns = row | {"id": name, "instance_id": row.get("instance_id", name)}
        path = re.sub(r"\{(id|instance_id|repo)\}", lambda found: _id(columns.get(found[1]), found[1]), default)
        if not os.path.isdir(path):
            raise ValueError(f"the workspace {path!r:.300} is no folder")
    elif not os.path.isdir(path := os.path.join(folder, _text("workspace", row.get("workspace")))):
        raise ValueError(f"the workspace {path!r:.300} is no folder. Its path starts at the jobs file's folder")
    return os.path.realpath(path)


def _report(name: str, row: Row, defaults: Defaults) -> tuple[str | None, LogParser | None]:
    """What the tests' outcomes are read from. A row that says so takes neither default."""
    junit, parser = row.get("junit"), _optional(row, "log_parser")
    if junit is None and not parser:
        junit, parser = defaults.junit, defaults.log_parser or ""
    if junit is not None and parser:
        raise ValueError("it has both junit and log_parser. Drop one, as with --drop-column log_parser")
    if (kind := _optional(row, "eval_type") or "pass_and_fail") not in ("pass_and_fail", "fail_only"):
        raise ValueError(f"eval_type must be pass_and_fail or fail_only, not {kind!r:.100}")
    if parser:
        repo, version = (str(row.get(key) or "") for key in ("repo", "version"))
        return None, LogParser(parser, kind, str(row.get("instance_id") or name), repo, version)
    if kind == "fail_only":
        raise ValueError("eval_type is fail_only, which needs a log_parser")
    return None if junit is None else _text("junit", junit), None


def _refuse_assets(value: object) -> None:
    """SWE-bench downloads those of the patches that have a path. The others illustrate the problem statement."""
    try:
        assets: Any = (json.loads(value) if value and isinstance(value, str) else value) or {}
        entries = [entry for key in ("patch", "test_patch") for entry in assets.get(key) or ()]
    except (ValueError, RecursionError, AttributeError, TypeError):
        raise ValueError("image_assets must be an object of lists, or one as a JSON string") from None
    if any(isinstance(entry, dict) and entry.get("path") for entry in entries):
        raise ValueError(
            "image_assets lists files that the tests need, and sandboxd downloads none. "
            "Fetch them in setup, and pass --drop-column image_assets"
        )


def _text(key: str, value: object, anything: bool = False) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} is missing" if value is None else f"{key} must be text, not {value!r:.100}")
    if not anything and (not value.strip() or "\0" in value):
        raise ValueError(f"{key} is empty, or holds a NUL")
    try:
        as_bytes(value)
    except UnicodeEncodeError as error:
        raise ValueError(f"{key} cannot be encoded: {error.reason}") from None
    return value


def _optional(row: Row, key: str) -> str:
    """A data set gives each row every column, and leaves those that it lacks empty."""
    return "" if row.get(key) in (None, "") else _text(key, row[key])


def _patch(row: Row, key: str) -> str:
    return "" if row.get(key) is None else _text(key, row[key], anything=True)


def _command(key: str, value: object) -> Command:
    if not isinstance(value, list):
        return _text(key, value)
    words = [_text(f"each word of {key}", word, anything=True) for word in value]
    _text(key, "".join(words))
    return words


def _variables(value: object) -> dict[str, str]:
    if not isinstance(variables := {} if value is None else value, dict):
        raise ValueError('env must be an object, such as {"CI": "1"}')
    for name, text in variables.items():
        if "=" in _text("a name in env", name):
            raise ValueError(f"the name {name.partition('=')[0]!r:.100} in env is followed by =")
        if not isinstance(text, str) or "\0" in _text("a value in env", text, anything=True):
            raise ValueError(f"the value of {name!r:.100} in env must be text, in quotes and with no NUL")
    return variables


def _globs(value: object) -> list[str]:
    if not isinstance(globs := [] if value is None else [value] if isinstance(value, str) else value, list):
        raise ValueError("artifacts must be a list of globs")
    for glob in globs:
        if _text("each glob of artifacts", glob).startswith(("/", "~/")) or ".." in glob.split("/") or "\n" in glob:
            raise ValueError(f"the artifact {glob!r:.100} must be a path inside the workspace, and relative to it")
    return [os.path.normpath(glob) for glob in globs]


def _tests(key: str, value: object) -> list[str]:
    wrong = ValueError(f"{key} must be a list of test ids, or such a list as a JSON string")
    try:
        tests = json.loads(value) if isinstance(value, str) else [] if value is None else value
    except (ValueError, RecursionError):
        raise wrong from None
    if not isinstance(tests, list):
        raise wrong
    return [_text(f"a test id in {key}", test) for test in tests]

"""Reads `audit.toml`, format version 1: where the log is shipped, and how long it is kept."""

import os
import re
import ssl
import tomllib
from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from sandboxd.audit import records
from sandboxd.hostfs.snapshot import error_for, read_regular
from sandboxd.policy import units
from sandboxd_api.errors import SetupError

NAME = "audit.toml"
MAX_FILE_BYTES = 64 << 10
MIN_SIZE = 1 << 20  # a smaller one is a slip, such as a number with no unit


def age(value: object) -> int:
    """Reads "90d" or "12h", as seconds. A bare number or "6m" could be meant as days or months, so neither is taken."""
    found = re.fullmatch(r"([1-9][0-9]{0,4}) *([hd])", str(value).strip().lower())
    if not found:
        raise ValueError(f'{value!r:.100} is not a number of days or hours, such as "90d" or "12h"')
    return int(found[1]) * {"h": 3600, "d": 86400}[found[2]]


def size(value: object) -> int:
    if (found := units.size(value)) < MIN_SIZE:
        raise ValueError(f'{value!r:.100} is less than 1MiB. Give a size such as "2GiB"')
    return found


def _address(*schemes: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        try:
            url = urlsplit(text := text.strip())
            usable = url.scheme in schemes and url.hostname and url.port != 0 and re.fullmatch("[!-~]+", text)
        except ValueError:
            usable = None
        # The address is shown and logged, so it may hold no secret.
        if not usable or "@" in url.netloc or url.query or url.fragment:
            starts = " or ".join(f"{scheme}://" for scheme in schemes)
            raise ValueError(f'give an address that starts with {starts}, with no password or query, as "{example}"')
        return url.geturl()

    return AfterValidator(check)


def _authorities(path: str) -> str:
    if not os.path.isabs(path):
        raise ValueError("give an absolute path")
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise ValueError(f"cannot read certificates from {path}: {error.strerror}") from None
    return path


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch("[A-Za-z0-9_-]+", name) or not re.fullmatch("[!-~][ -~]*", value):
            raise ValueError("a header's name is one word, and its value is one line of ASCII")
    return headers


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class _Sink(_Table):
    endpoint: str
    ca_file: Annotated[str, AfterValidator(_authorities)] | None = None

    @model_validator(mode="after")
    def _uses_its_authorities(self) -> Self:
        if self.ca_file and not self.endpoint.startswith(("https:", "tls:")):
            raise ValueError("it has a ca_file, but its endpoint does not use TLS")
        return self


class Otlp(_Sink):
    endpoint: Annotated[str, _address("https", "http", example="https://collector.example.com:4318")]
    headers: Annotated[dict[str, str], AfterValidator(_headers)] = Field(default={}, repr=False)


class Syslog(_Sink):
    endpoint: Annotated[str, _address("tls", "tcp", example="tls://logs.example.com:6514")]


class Retention(_Table):
    min_age: Annotated[int, BeforeValidator(age)] | None = None
    max_age: Annotated[int, BeforeValidator(age)] | None = None
    max_size: Annotated[int, BeforeValidator(size)] | None = None

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        if self.min_age and self.max_age and self.min_age > self.max_age:
            raise ValueError("min_age is above max_age")
        return self


class _File(_Table):
    version: Literal[1]
    otlp: Otlp | None = None
    syslog: Syslog | None = None
    retention: Retention | None = None


class Settings(NamedTuple):
    sinks: dict[str, Otlp | Syslog]
    """Each by its cursor's key, which stays the same when its address changes."""
    retention: Retention | None
    allows_other_limits: bool = True
    """False if the retention that decides has no min_age of its own. A later file's must not unlock it."""


def load(paths: Iterable[str]) -> Settings:
    """Every file's sinks are used. The first file with a retention decides it; later ones can only raise min_age."""
    files = {path: content for path in paths if (content := _read(path))}
    sinks: dict[str, Otlp | Syslog] = {
        f"{kind}-{records.sha256(os.fsencode(path))[:16]}": sink
        for path, content in files.items()
        for kind, sink in (("otlp", content.otlp), ("syslog", content.syslog))
        if sink
    }
    retentions = [content.retention for content in files.values() if content.retention]
    if not retentions:
        return Settings(sinks, None)
    min_age = max(each.min_age or 0 for each in retentions) or None
    return Settings(sinks, retentions[0].model_copy(update={"min_age": min_age}), bool(retentions[0].min_age))


def _read(path: str) -> _File | None:
    try:
        return _File.model_validate(tomllib.loads(read_regular(path, MAX_FILE_BYTES).decode("utf-8-sig")))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.path.islink(path):
            return None
        raise error_for(error, SetupError)(f"cannot use the audit settings {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        reason = "it is not UTF-8 text. Save it as UTF-8"
    except ValidationError as error:
        reason = _describe(error)
    except (ValueError, RecursionError) as error:
        reason = f"it is not valid TOML: {error}"
    raise SetupError(f"cannot use the audit settings {path}: {reason}")


def _describe(failure: ValidationError) -> str:
    """Quotes no header's value, which may be a secret."""
    error = min(failure.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    key = ".".join(map(str, error["loc"][:2]))[:100]
    if error["type"] == "extra_forbidden":
        tables: dict[object, type[_Table]] = {"otlp": Otlp, "syslog": Syslog, "retention": Retention}
        return f"unknown key {key!r}. The keys there are: {', '.join(tables.get(error['loc'][0], _File).model_fields)}"
    if key == "version":
        return "this sandboxd reads version 1. Start the file with: version = 1"
    if error["type"] == "model_type":
        return f"{key} should be one table, written [{key}]"
    return f"{key}: {error['ctx']['error'] if error['type'] == 'value_error' else error['msg'].lower()}"

"""Each remote caller's own ceiling and quotas, from the file that `serve --callers` names."""

import os
import re
import tomllib
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from sandboxd.hostfs.snapshot import error_for, read_regular
from sandboxd.policy.schema import Size, Text
from sandboxd_api.errors import InvalidRequestError, RefusedError

OTHERS = "*"
_NAME = re.compile(r"certificate:\S+|(certificate:\S+ )?token:\S+")
_MAX_FILE_BYTES = 1 << 20
_Count = Annotated[int, Field(ge=0)]


class Terms(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)

    ceiling: Text | None = None
    sandboxes: _Count | None = None
    calls: _Count | None = None
    uploads: Size | None = None


class _File(BaseModel):
    model_config = Terms.model_config

    version: Literal[1]
    callers: dict[str, Terms]


class Callers:
    def __init__(self, path: str | None) -> None:
        self._terms = _read(path) if path else {OTHERS: Terms.model_construct()}
        self._local = Terms.model_construct()
        self.ceilings = sorted({terms.ceiling for terms in self._terms.values() if terms.ceiling})

    def terms(self, name: str | None) -> Terms:
        """None is the daemon's own user. A name with a slip in it must not leave its caller unbounded."""
        if name is None:
            return self._local
        for key in (name, *reversed(name.split()), OTHERS):  # one with a certificate and a token has two names
            if key in self._terms:
                return self._terms[key]
        raise RefusedError(f'the daemon refused the call: its callers file has neither "{name}" nor "{OTHERS}"')


def _read(path: str) -> dict[str, Terms]:
    try:
        found = _File.model_validate(tomllib.loads(read_regular(path, _MAX_FILE_BYTES).decode("utf-8-sig"))).callers
    except OSError as error:
        raise error_for(error, InvalidRequestError)(f"cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        said = first["msg"].removeprefix("Value error, ")
        reason = "there is no such key" if first["type"] == "extra_forbidden" else said[:1].lower() + said[1:]
        raise InvalidRequestError(f"cannot use {path}: {'.'.join(map(str, first['loc']))}: {reason}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"cannot use {path}: it is not TOML in UTF-8: {error}") from None
    for name in found:
        if name != OTHERS and not _NAME.fullmatch(name):
            raise InvalidRequestError(
                f'cannot use {path}: {name!r:.100} is no caller. Write "token:NAME", or "{OTHERS}"'
            )
    folder = os.path.dirname(path)
    return {
        name: terms.model_copy(update={"ceiling": terms.ceiling and os.path.join(folder, terms.ceiling)})
        for name, terms in found.items()
    }

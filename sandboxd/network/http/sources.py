"""Reads a credential's secrets: from a variable, from a file that holds one, or from a file of logins."""

import netrc
import os
import re
from typing import NamedTuple

from sandboxd.hostfs.paths import parent
from sandboxd.hostfs.snapshot import FsSnapshot, error_for
from sandboxd.network.http import login
from sandboxd.policy import environment
from sandboxd.policy.network import hosts
from sandboxd.policy.network.hosts import Host
from sandboxd.policy.network.http import Credential, parse_pattern
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd.policy.settings import files
from sandboxd.policy.settings.values import Cleaner
from sandboxd_api.errors import PolicyError, PolicyLimitError

MAX_SECRET_CHARACTERS = 1 << 14  # a large JSON web token has half of that
NETRC = "netrc"
_NO_PASSWORD = ("", "x-oauth-basic")  # then the login is the token


class Secret(NamedTuple):
    value: str
    place: str = ""
    """The host, perhaps with a port, that a file of logins has it for."""
    netrc_entry: tuple[str, str] = ("", "")
    """The text before and after it in a .netrc."""

    def is_for(self, host: Host, port: int) -> bool:
        if not self.place:
            return True
        name, named_port = hosts.split_port(self.place)
        return named_port in (None, port) and parse_pattern(hosts.spell(hosts.parse_host(name), port)).covers(host)

    def __repr__(self) -> str:
        return f"Secret(place={self.place!r})"


def read(credential: Credential, resolved: ResolvedPolicy) -> list[Secret]:
    """At least one. Raises PolicyError, whose text has no part of a secret."""
    kind: type[Exception] = PolicyError
    try:
        found = _from_file(credential, resolved) if credential.file else [_from_variable(credential.name, resolved)]
        for secret in found:
            if not re.fullmatch(f"[ -~]{{1,{MAX_SECRET_CHARACTERS}}}", secret.value):
                kind = PolicyLimitError if len(secret.value) > MAX_SECRET_CHARACTERS else kind
                raise ValueError(f"a secret is one line of ASCII, of 1 to {MAX_SECRET_CHARACTERS:,} characters")
    except OSError as error:
        reason, kind = error.strerror, error_for(error, PolicyError)
    except UnicodeError:
        reason = "it is not UTF-8 text"
    except netrc.NetrcParseError as error:
        reason = f"line {error.lineno} is not valid in a .netrc"
    except ValueError as error:
        reason = str(error)
    else:
        return found
    source = credential.file or f"${credential.name}"
    raise kind(f"cannot read the credential {credential.name} from {source}: {reason}")


def is_netrc(name: str) -> bool:
    return os.path.basename(name).lower().endswith(NETRC)


def _from_variable(name: str, resolved: ResolvedPolicy) -> Secret:
    if not (value := {**resolved.places.environment, **environment.fixed(resolved.policy)}.get(name, "").strip()):
        raise ValueError("it is empty, or not set. Export it, or give the credential a file")
    return Secret(value)


def _from_file(credential: Credential, resolved: ResolvedPolicy) -> list[Secret]:
    disk, name = FsSnapshot(), resolved.places.absolute(credential.file or "")
    path, links = disk.trace(name)
    if any(resolved.rules.writable(parent(node)) for node in (path, *links)):
        raise ValueError("it leads through a folder that commands can write")
    if disk.kind(path) != "file":
        raise ValueError("it is no regular file" if disk.kind(path) else "it does not exist")
    data, found = disk.read(path, files.MAX_BYTES), []
    if credential.token_url:
        return [Secret(login.parse(data)["access_token"])]
    kind = next((file.kind for file in resolved.settings if disk.real(file.path) == path), NETRC)
    if kind != NETRC:
        files.shown_text(kind, data, Cleaner(resolved.policy, False, lambda at, value: found.append(Secret(value, at))))
    elif is_netrc(name):
        found = _logins(data.decode("utf-8-sig"))
    else:
        return [Secret(data.decode("utf-8-sig").strip())]
    if not (found := [secret for secret in found if _is_wanted(secret, credential)]):
        raise ValueError(f"it has no token or login for {', '.join(map(str, credential.hosts))}")
    return found


def _machines(text: str) -> dict[str, tuple[str, str, str]]:
    """`netrc` takes only a path, and would not skip a BOM, so it reads a pipe."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb"):
        with open(write_end, "wb", buffering=0) as pipe:
            os.set_blocking(write_end, False)
            if pipe.write(data := text.encode()) != len(data):
                raise ValueError("it is too long for a .netrc")
        return netrc.netrc(f"/dev/fd/{read_end}").hosts


def _logins(text: str) -> list[Secret]:
    """Each entry is parsed alone, since `netrc` keeps only the last for a machine, and curl takes the first."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", text)  # it stumbles over a comment after a blank line
    known, found = _machines(text), []  # an error then has the file's own line number
    pieces = re.split(r"(?m)^(?=[ \t]*machine\s)", text) if "macdef" not in text else []
    for machine, (user, _, password) in [it for piece in pieces for it in _machines(piece).items()] or known.items():
        if (password or "") in _NO_PASSWORD:
            found.append(Secret(user, machine, (f"machine {machine} login ", " password x-oauth-basic")))
        else:
            found.append(Secret(password or "", machine, (f"machine {machine} login {user or 'token'} password ", "")))
    with_password = {secret.place for secret in found if not secret.netrc_entry[1]}
    return [secret for secret in found if not secret.netrc_entry[1] or secret.place not in with_password]


def _is_wanted(secret: Secret, credential: Credential) -> bool:
    try:
        name, port = hosts.split_port(secret.place)
        host = parse_pattern(hosts.spell(hosts.parse_host(name), port or 443))
    except ValueError:
        return False
    return any(other.includes(host) and port in (None, *other.allowed_ports) for other in credential.hosts)

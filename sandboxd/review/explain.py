"""Says whether a policy allows one action, by calling the functions that decide for the daemon."""

import os
import re
from typing import Literal, NamedTuple

from sandboxd.hostfs.paths import within
from sandboxd.hostfs.snapshot import FsSnapshot
from sandboxd.policy.network import hosts, requests
from sandboxd.policy.network.hosts import Host
from sandboxd.policy.network.http import LOCALHOST
from sandboxd.policy.network.rules import for_https_only
from sandboxd.policy.paths import devices
from sandboxd.policy.paths.rules import Access, Rule
from sandboxd.policy.paths.verdicts import Action, Grant, judge
from sandboxd.policy.protect import Protection
from sandboxd.policy.resolve import ResolvedPolicy
from sandboxd.review.unmatched import GLOB_LISTS, globs_of, would_restrict
from sandboxd_client import InvalidRequestError

_OWN_DEVICES = re.compile(r"/dev/(null|zero|full|u?random|tty|ptmx|std(in|out|err)|(pts|fd)/[0-9]+)")
_FORWARDED = ("localhost", "127.0.0.1", "::1")
_REQUEST = re.compile(r"\s*(\S+)\s+(?i:(https?))://([^/?#]*)([^?#]*)(\?[^#]*)?(#.*)?", re.DOTALL)


class Answer(NamedTuple):
    allowed: bool
    target: str
    """With symlinks resolved, or a host in its normal form."""
    rule: str
    grant: Grant | None = None
    private: bool = False
    """Whether the command meets the sandbox's own file, and not the host's."""
    note: str = ""
    credentials: tuple[str, ...] = ()
    """For a request: those whose stand-ins would become secrets."""


def answer(
    resolved: ResolvedPolicy, protection: Protection, action: Action | Literal["connect", "http"], target: str
) -> Answer:
    """`target` is a path. To connect, it is HOST:PORT or the path of a unix socket. A request is METHOD URL."""
    if not target:
        raise InvalidRequestError(f"cannot explain {action}: the target is empty")
    if action == "http":
        found = _of_request(resolved, target)
    elif action != "connect":
        found = of_path(resolved, protection, action, _absolute(target, resolved))
    elif target.startswith(("/", "~", "./", "../")):
        found = _of_socket(resolved, protection, _absolute(target, resolved))
    else:
        found = _of_connection(resolved, target)
    narrower = for_https_only(found.grant, target)
    return found._replace(grant=resolved.offers(found.grant) or resolved.offers(narrower))


def _absolute(text: str, resolved: ResolvedPolicy) -> str:
    places = resolved.places
    return places.absolute(text) if text.startswith("~") else os.path.join(places.start, text)


def of_path(resolved: ResolvedPolicy, protection: Protection, action: Action, name: str) -> Answer:
    disk = FsSnapshot()
    verdict = judge(protection, action, name, disk)
    path, rule = verdict.path, protection.rules.decide(verdict.path)
    found = Answer(verdict.allowed, path, str(verdict.rule), verdict.grant)
    if path in resolved.devices:
        return found
    if resolved.confined and devices.wants_gpus(resolved.policy) and devices.listed("gpus", path):
        return Answer(True, path, "filesystem.gpus = true", note="This machine does not have it.")
    for own in (os.path.normpath(name), path) if resolved.confined and rule.access is not Access.TEMP else ():
        if (within(own, "/dev") or within(own, "/proc")) and not within(own, "/dev/shm"):
            return _of_own_mount(action, own)._replace(grant=found.grant if devices.is_hosts(own) else None)
    if rule.access is Access.TEMP and not (rule.basis == "credential" and action == "read"):
        return _of_temp(found, protection, action, rule, disk)
    if action == "read" and any(file.real == path and file.text for file in resolved.settings):
        return found._replace(note="Under Bubblewrap, its harmless settings are shown in its place.")
    if not disk.kind(path) and rule.access is not Access.HIDE:
        hidden, read_only = (would_restrict(resolved, globs_of(resolved, it, disk), path) for it in GLOB_LISTS)
        if hidden or (read_only and action == "write" and found.allowed):
            verb = "hides" if hidden else "covers"
            note = f"It does not exist. A glob {verb} only what is there when a sandbox starts, not a file made later."
            found = found._replace(note=note)
            if action == "read":
                return Answer(False, path, str(hidden), {"filesystem": {"read": [path]}}, note=note)
        elif rule.basis == "protected" and action == "write" and not disk.kind(rule.path):
            found = found._replace(note="It does not exist. If a command makes it, it is moved out and reported.")
    if action == "write" and rule.access is Access.CACHE:
        return Answer(True, path, str(rule), None, True, "It goes to a private layer. The host's copy never changes.")
    staged = resolved.is_staged(path)
    if action == "write" and found.allowed and staged:
        return found._replace(private=True, note="It is staged, and reaches the host only when it is applied.")
    return found


def _of_temp(found: Answer, protection: Protection, action: Action, rule: Rule, disk: FsSnapshot) -> Answer:
    path = found.target
    on_the_way = any(within(other.path, path) and other.access is not Access.HIDE for other in protection.rules)
    if action == "read" and disk.kind(path) and not on_the_way:
        return found._replace(private=True, note=f"The sandbox has its own {rule.path}, without the host's files.")
    return Answer(True, path, str(rule), None, True, f"The sandbox has its own {rule.path}. The host's is not touched.")


def _of_own_mount(action: Action, path: str) -> Answer:
    if within(path, "/proc"):
        allowed = action == "read" or (within(path, "/proc/self") and os.geteuid() != 0)
    else:
        allowed = bool(_OWN_DEVICES.fullmatch(path)) or (action == "read" and path in ("/dev", "/dev/pts", "/dev/fd"))
    return Answer(allowed, path, "a sandbox has its own /proc and /dev", private=True)


def _of_socket(resolved: ResolvedPolicy, protection: Protection, name: str) -> Answer:
    seen = judge(protection, "read", name, FsSnapshot())
    if seen.allowed and (seen.path in resolved.sockets or not resolved.confined):
        return Answer(True, seen.path, "the policy names this socket" if resolved.confined else str(seen.rule))
    grant = {"network": {"unix_sockets": [seen.path]}} if seen.allowed or seen.grant else None
    rule = "the host's unix sockets are closed to the sandbox" if seen.allowed else str(seen.rule)
    return Answer(False, seen.path, rule, grant)


def _of_connection(resolved: ResolvedPolicy, text: str) -> Answer:
    try:
        name, port = hosts.split_port(text.strip())
        if port is None or "/" in text:
            raise ValueError("give HOST:PORT, as in example.com:443 or [::1]:5432")
        host = hosts.parse_host(name)
    except ValueError as error:
        raise InvalidRequestError(f"cannot explain connecting to {text}: {error}") from None
    found = _of_host(resolved, host, port)
    if found.allowed and resolved.network.inspects(_as_dialled(resolved, host, port), port):
        return found._replace(note=f"Only HTTP passes, and each request is checked. {found.note}".strip())
    return found


def _is_local(host: Host) -> bool:
    return str(host) in _FORWARDED or str(host).endswith(".localhost")


def _as_dialled(resolved: ResolvedPolicy, host: Host, port: int) -> Host:
    """Rules know a forwarded port by one name."""
    return LOCALHOST if _is_local(host) and port in resolved.network.host_ports else host


def _of_host(resolved: ResolvedPolicy, host: Host, port: int) -> Answer:
    network, note = resolved.network, ""
    verdict = network.decide(host, port)
    if not resolved.own_network:
        pass
    elif _is_local(host):
        if isinstance(host, str) or not verdict.allowed:
            verdict = network.decide_host_port(port)
        note = "This is about the host's port. A server that runs in the sandbox can always be reached."
    elif verdict.allowed and isinstance(host, str):
        note = "The name was not looked up. It must resolve to a public address or one in network.private, not denied."
    elif verdict.allowed and not any(str(pattern._replace(port=None)) == str(host) for pattern in network.allow):
        note = "A range is reached only through $HTTP_PROXY."
    return Answer(verdict.allowed, hosts.spell(host, port), verdict.rule, verdict.grant, note=note)


def _of_request(resolved: ResolvedPolicy, text: str) -> Answer:
    """A URL's login and query may be secrets, so neither is ever repeated."""
    try:
        if not (parts := _REQUEST.fullmatch(text.strip())):
            raise ValueError("give a method and a URL, as in GET https://api.example.com/a")
        if "@" in parts[3]:
            raise ValueError("leave the login out of its URL")
        name, port = hosts.split_port(parts[3])
        host = hosts.parse_host(name)
    except ValueError as error:
        raise InvalidRequestError(f"cannot explain the request: {error}") from None
    method, scheme, path = parts[1].upper(), parts[2].lower(), parts[4] or "/"
    usual = 443 if scheme == "https" else 80
    start = f"{method} {scheme}://{hosts.spell(host, port := port or usual).removesuffix(f':{usual}')}"
    network, dialled = resolved.network, _as_dialled(resolved, host, port)
    found = _of_host(resolved, host, port)._replace(target=start + path)
    if found.allowed and not network.inspects(dialled, port):
        return found._replace(note=f"The host has no HTTP rules, so its requests are not read. {found.note}".strip())
    try:
        requests.check_method(method)
        path, _ = requests.normalise(path + (parts[5] or ""))
    except ValueError as error:
        return Answer(False, found.target, str(error)) if found.allowed else found
    verdict = network.decide_request(dialled, port, method, path)
    if not found.allowed:  # allowing the host would not help if a ceiling's rules refuse the request
        return found._replace(grant=found.grant if verdict.allowed else None)
    if isinstance(host, str) and host != dialled:
        return Answer(False, start + path, "its Host is not the host that it connected to")
    if not verdict.allowed:
        return Answer(False, start + path, verdict.rule, verdict.grant)
    names = tuple(name for name, credential in network.credentials.items() if credential.is_for(dialled, port))
    if names and scheme == "http" and dialled != LOCALHOST:
        note = f"It is refused if it carries {' or '.join(names)}: no secret is sent over plain HTTP."
        return Answer(True, start + path, verdict.rule, note=note)
    return Answer(True, start + path, verdict.rule, note=found.note, credentials=names)

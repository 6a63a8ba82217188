"""A policy's network rules, and the functions that decide every lookup, connection and request."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from sandboxd.policy.load import Policy
from sandboxd.policy.network import hosts, http
from sandboxd.policy.network.hosts import Address, Host, Pattern, Range
from sandboxd.policy.network.http import Credential, HttpRules
from sandboxd.policy.network.requests import RequestPattern
from sandboxd.policy.schema import NetworkMode
from sandboxd_api.errors import PolicyError

_T = TypeVar("_T")
_LOOPBACK = hosts.parse_host("127.0.0.1"), hosts.parse_host("::1")


class NetworkVerdict(NamedTuple):
    allowed: bool
    rule: str
    grant: dict[str, Any] | None = None


@dataclass(frozen=True)
class NetworkRules:
    """Each dict maps an entry to the layer that it came from."""

    mode: NetworkMode
    origin: str
    """Of the mode."""
    explicit: bool
    """Whether a layer chose the network's mode, rather than leaving the default."""
    allow: dict[Pattern, str]
    deny: dict[Pattern, str]
    private: dict[Range, str]
    host_ports: dict[int, str]
    publish: dict[tuple[int, int], str]
    """The host's port, or 0 for any, and the port inside."""
    http: HttpRules = field(default_factory=dict)
    credentials: dict[str, Credential] = field(default_factory=dict)
    http_bounds: dict[str, HttpRules] = field(default_factory=dict)
    """Each ceiling's HTTP rules, by its name. A request must pass them all."""

    @functools.cached_property
    def inspected(self) -> tuple[Pattern, ...]:
        """The hosts whose requests are read. Bytes to any other pass as they are."""
        named = [pattern for credential in self.credentials.values() for pattern in credential.hosts] + list(self.http)
        by_address = (port for it in self.allow if any(map(it.covers, _LOOPBACK)) for port in it.allowed_ports)
        reached = [*self.allow, *(Pattern(http.LOCALHOST, port) for port in (*self.host_ports, *by_address))]
        for pattern in (pattern for rules in self.http_bounds.values() for pattern in rules):
            named += [pattern] if any(pattern.includes(other) or other.includes(pattern) for other in reached) else []
        return tuple(dict.fromkeys(named))

    def inspects(self, host: Host, port: int) -> bool:
        return any(http.applies(pattern, host, port) for pattern in self.inspected)

    def decide_request(self, host: Host, port: int, method: str, path: str) -> NetworkVerdict:
        """For a host that is allowed, and a path in normal form."""
        request = RequestPattern.exactly(method, path)
        has_port = any(pattern.port and http.applies(pattern, host, port) for pattern in self.http)
        entry = hosts.spell(host, port if has_port or port not in hosts.WEB_PORTS else None)
        for ceiling, rules in self.http_bounds.items():
            bound = http.requests_for(rules, host, port)
            if bound is not None and not any(pattern.includes(request) for pattern in bound):
                return NetworkVerdict(False, f"no entry of network.http matches in {ceiling}")
        if (allowed := http.requests_for(self.http, host, port)) is None:
            return NetworkVerdict(True, f"network.http has no entry for {entry}")
        for pattern, origin in allowed.items():
            if pattern.includes(request):
                return NetworkVerdict(True, f'network.http."{entry}".allow = ["{pattern}"] in {origin}')
        grant = {"network": {"http": {entry: {"allow": [str(request)]}}}}
        return NetworkVerdict(False, f'no entry of network.http."{entry}".allow matches', grant)

    def decide(
        self, host: Host, port: int | None, address: Address | None = None, own: Collection[Address] = ()
    ) -> NetworkVerdict:
        """With no port, this asks about a lookup. `address` is what a name resolved to; `own` are the host's."""
        address = address if isinstance(host, str) else host
        spellings = [host, address, hosts.destination(address)] if address else [host]
        for pattern, origin in self.deny.items():
            if pattern.port in (None, port) and any(map(pattern.covers, spellings)):
                return NetworkVerdict(False, f'network.deny = ["{pattern}"] in {origin}')
        if self.mode == "open":
            return NetworkVerdict(True, f"the network is open ({self.origin})")
        usable = [pattern for pattern in self.allow if port is None or port in pattern.allowed_ports]
        if not (pattern := next((pattern for pattern in usable if pattern.covers(host)), None)):  # type: ignore[assignment]
            entry = hosts.spell(host, None if port in hosts.WEB_PORTS else port)
            if self.mode == "allowlist":
                return NetworkVerdict(False, "no entry of network.allow matches", {"network": {"allow": [entry]}})
            grant = {"allow": [entry]} | ({"mode": "allowlist"} if self.explicit else {})
            return NetworkVerdict(False, f"the network is off ({self.origin})", {"network": grant})
        if address and (not hosts.is_public(end := hosts.destination(address)) or end in own):
            named = any(other.covers(spelling) for other in usable for spelling in (address, end))
            if not named and not any(end in private for private in self.private):
                rule = f"it resolves to {address}, which is {'this machine' if end in own else 'not public'}"
                return NetworkVerdict(False, rule, {"network": {"private": [f"{end}/{end.max_prefixlen}"]}})
        return NetworkVerdict(True, f'network.allow = ["{pattern}"] in {self.allow[pattern]}')

    def decide_host_port(self, port: int) -> NetworkVerdict:
        """For the sandbox's own loopback, where only `host_ports` lead to the host's."""
        if self.mode == "open":
            return NetworkVerdict(True, f"the network is open ({self.origin})")
        if port in self.host_ports:
            return NetworkVerdict(True, f"network.host_ports = [{port}] in {self.host_ports[port]}")
        return NetworkVerdict(False, "the sandbox's loopback is its own", {"network": {"host_ports": [port]}})

    def keeps_within(self, other: "NetworkRules") -> bool:
        """Whether these ceilings' HTTP rules let through no request that the other's would refuse."""
        for ceiling, rules in other.http_bounds.items():
            ours = {it: allowed for it, allowed in self.http_bounds.get(ceiling, {}).items() if it in self.inspected}
            if ours.keys() != rules.keys() & other.inspected:
                return False
            if not all(any(wider.includes(request) for wider in rules[it]) for it in ours for request in ours[it]):
                return False
        return True

    def ports(self, host: Host) -> list[int]:
        """The ports on which a host is allowed."""
        named = {port for pattern in self.allow if pattern.covers(host) for port in pattern.allowed_ports}
        return sorted(port for port in named if self.decide(host, port).allowed)


def for_https_only(grant: dict[str, Any] | None, target: str) -> dict[str, Any] | None:
    """The same grant of a host, less port 80, which a ceiling may leave out. None if `target` needs that port."""
    if not grant or re.search(r"(?i):80\s*\Z|^\s*\S+\s+http://", target):
        return None
    network = grant.get("network", {})
    for key in network.keys() & {"allow", "http"}:
        if ":" not in (name := next(iter(network[key]))):
            entry = f"{name}:443"
            return {"network": network | {key: [entry] if key == "allow" else {entry: network[key][name]}}}
    return None


def network_rules(policy: Policy) -> NetworkRules:
    def parsed(key: str, parse: Callable[[Any], _T]) -> dict[_T, str]:
        entries = policy.all(lambda content: list[Any](getattr(content.network, key)))
        return {http.parsed(parse, entry, layer.origin, f"network.{key}"): layer.origin for layer, entry in entries}

    allow, deny = parsed("allow", Pattern.parse), parsed("deny", Pattern.parse)
    host_ports, publish = parsed("host_ports", int), parsed("publish", _port_pair)
    (requests, named), credentials = http.http_rules(policy), http.credentials(policy)
    named |= {pattern: credential.origin for credential in credentials.values() for pattern in credential.hosts}
    key = "network.allow" if allow else "credentials" if credentials else "network.http"
    allow = {pattern: origin for pattern, origin in named.items() if pattern.hosts != http.LOCALHOST} | allow
    host_ports = {p.port: origin for p, origin in named.items() if p.port and p.hosts == http.LOCALHOST} | host_ports
    chooser = next(layer for layer in reversed(policy.layers) if layer.content.network.mode)
    mode = chooser.content.network.mode or "none"
    if mode == "none" and allow and not chooser.builtin:
        raise PolicyError(
            f"cannot use {next(iter(allow.values()))}: it has {key}, but {chooser.origin} sets "
            'network.mode = "none". Remove one of them, or set network.mode = "allowlist"'
        )
    inside = Counter([port for _, port in publish] + list(host_ports))
    if twice := next((port for port in inside if inside[port] > 1), None):
        raise PolicyError(f"cannot use the port {twice} twice in network.publish and network.host_ports")
    private = parsed("private", lambda text: hosts.parse_range(text.strip()))
    mode = "allowlist" if mode == "none" and allow else mode
    explicit = not chooser.builtin
    return NetworkRules(
        mode, chooser.origin, explicit, allow, deny, private, host_ports, publish, requests, credentials
    )


def _port_pair(entry: object) -> tuple[int, int]:
    found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", str(entry).strip())
    if not found or not 0 < int(found[2]) < 65536 or int(found[1] or 0) > 65535:
        raise ValueError('write PORT, or "HOST_PORT:PORT"')
    return int(found[1] or found[2]), int(found[2])

"""Collects what a peer's settings say, and writes it as a policy."""

import re
import tomllib
from typing import Any

import tomli_w

from sandboxd.policy import environment, load, schema
from sandboxd.policy.network import hosts
from sandboxd.policy.network.hosts import Pattern
from sandboxd.policy.network.http import LOCALHOST
from sandboxd.policy.network.rules import network_rules
from sandboxd.policy.paths.entries import BasePaths
from sandboxd.review.importers.http import HttpDraft, PeerSecret
from sandboxd.review.importers.notes import Notes
from sandboxd.review.importers.paths import Paths
from sandboxd_api.errors import PolicyError, PolicyLimitError

_LOOPBACK = [Pattern.parse(text) for text in ("localhost", "127.0.0.1", "::1")]


class Draft:
    def __init__(self, places: BasePaths) -> None:
        self.notes = Notes()
        self.paths = Paths(places, self.notes)
        self.http = HttpDraft(self.notes)
        self.full_access = self.open_network = self.git_read_only = False
        self.variables: dict[str, str] = {}
        self._allow: dict[Pattern, str] = {}
        self._deny: dict[Pattern, str] = {}
        self._sockets: list[str] = []
        self._denied: dict[str, str] = {}
        """Each entry of `env.deny`, with its setting."""

    def allow_host(self, setting: str, text: str) -> None:
        try:
            if "/" in text:  # a range would match nothing in the source
                raise ValueError("it is no host name or address")
            self._allow[Pattern.parse(text)] = setting
        except ValueError as error:
            self.notes.narrower(setting, text, str(error))

    def deny_host(self, setting: str, text: str) -> None:
        try:
            self._deny[Pattern.parse(text)] = setting
        except ValueError as error:
            self.notes.lost(setting, text, str(error))

    def allow_socket(self, setting: str, text: str) -> None:
        if not re.fullmatch("(/|~/)[^\0\ud800-\udfff*?]{1,4000}", text) or self.paths.exists(text) == "folder":
            self.notes.narrower(setting, text, "name each socket by its absolute path")
        elif text not in self._sockets:
            self._sockets.append(text)

    def passed_names(self) -> list[str]:
        """The names, and the globs of the form PREFIX*, that the mode passes and nothing denies."""
        policy = load.load([], "full-access" if self.full_access else load.DEFAULT_MODE)
        names = [name for _, name in policy.all(lambda content: content.env.pass_)]
        names += policy.builtin.settings_names
        names += policy.builtin.proxy_names if self.open_network else []
        return [name for name in names if name not in self.variables and not self.denies(name)]

    def denies(self, name: str) -> bool:
        return bool(environment.denier(self._denied, name))

    def drop_variables(self, setting: str, glob: str) -> None:
        """`glob` has * and ?, in any letter case."""
        if re.fullmatch("[^=\0\ud800-\udfff]{1,1000}", glob):
            self._denied.setdefault(glob.replace("[", "[[]"), setting)
        else:
            self.notes.lost(setting, glob.partition("=")[0], "it is no variable's name")

    def toml(self, file: str, description: str) -> str:
        network = self._network()
        credentials = self._add_http(network)  # before the paths, since it hides the files that it cannot use
        mode, filesystem = ("full-access", {}) if self.full_access else self.paths.table()
        tables = {
            "filesystem": filesystem | ({"git": "read-only"} if self.git_read_only else {}),
            "network": network,
            "credentials": credentials,
            "env": {key: it for key, it in (("deny", list(self._denied)), ("set", self.variables)) if it},
        }
        data = {"version": 1, "description": description, "mode": mode}
        text = _escaped(tomli_w.dumps(data | {name: table for name, table in tables.items() if table}))
        try:
            if len(text.encode()) > load.MAX_FILE_BYTES:
                raise PolicyLimitError(f"the policy would be larger than {load.MAX_FILE_BYTES:,} bytes")
            network_rules(load.load([load.Layer("the result", schema.validate(tomllib.loads(text), "the result"))]))
        except PolicyError as error:
            raise type(error)(f"cannot import {file}: {error}") from None
        return text

    def _add_http(self, network: dict[str, Any]) -> dict[str, Any]:
        """Adds the rules to `network`, and returns the credentials."""
        allowed = [Pattern.parse(text) for text in network.get("allow", ())]
        allowed += [Pattern(LOCALHOST, port) for port in network.get("host_ports", ())]
        if (rules := self.http.rules(allowed)) and self.full_access:
            self.notes.lost("the limits on requests", None, "full-access cannot enforce them")
        elif rules:
            network["http"] = rules
        return self.http.credentials(allowed, self._obstacle_to)

    def _obstacle_to(self, secret: PeerSecret) -> str:
        if self.full_access or self.open_network:
            return "a credential needs a confined mode, and a list of hosts"
        if not secret.file:
            return "another setting keeps the variable out" if self.denies(secret.name) else ""
        if not re.fullmatch("(/|~/)[^\0\ud800-\udfff*?]{1,4000}", secret.file) or self.paths.may_be_written(
            secret.file
        ):
            return "a credential's file has one absolute path, outside the workspace and the writable folders"
        return ""

    def _network(self) -> dict[str, Any]:
        table: dict[str, Any] = {"allow": [], "deny": [], "host_ports": [], "unix_sockets": self._sockets}
        for pattern, setting in self._allow.items():
            local = any(other.includes(pattern) for other in _LOOPBACK)
            # The peers' * stands for addresses too, and one port here is open under every name of the loopback.
            rivals = _LOOPBACK if local else [] if isinstance(pattern.hosts, str) else [pattern]
            denials = [other for other in self._deny if other.port in (None, *pattern.allowed_ports)]
            if any(other.hosts == "*" or (local and other.includes(rival)) for other in denials for rival in rivals):
                self.notes.narrower(setting, str(pattern), "a denied host overrides it")
            elif local and not pattern.port:
                self.notes.narrower(setting, str(pattern), "name the host's ports in network.host_ports")
            elif local:
                table["host_ports"] = sorted({*table["host_ports"], pattern.port})
            else:
                table["allow"].append(str(pattern))
        for setting in dict.fromkeys(setting for pattern, setting in self._allow.items() if not pattern.port):
            ports = " and ".join(map(str, hosts.WEB_PORTS))
            self.notes.narrower(setting, None, f"a host with no port gets only {ports}, at public addresses")
        table["deny"] = list(map(str, self._deny))
        mode = "open" if self.open_network else "allowlist" if table["allow"] else "none"
        is_default = mode == ("open" if self.full_access else "none")
        return ({} if is_default else {"mode": mode}) | {key: value for key, value in table.items() if value}


def _escaped(toml: str) -> str:
    """TOML lets a string hold some characters that drive a terminal or reorder a line. They can only be in strings."""
    return "".join(c if c.isprintable() or c == "\n" else f"\\U{ord(c):08X}" for c in toml)

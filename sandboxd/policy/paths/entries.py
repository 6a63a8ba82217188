"""Turns a policy's `write`, `read` and `hide` entries, and its credentials, into path rules."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from sandboxd.hostfs.paths import ancestors, child, parent, within
from sandboxd.hostfs.snapshot import FsSnapshot, listed_paths
from sandboxd.policy.environment import is_glob
from sandboxd.policy.git import repositories
from sandboxd.policy.load import Layer, Policy
from sandboxd.policy.paths import credentials, globs
from sandboxd.policy.paths.rules import Access, Purpose, Rule, Rules
from sandboxd_api.errors import PolicyError, RefusedError

_XDG = {
    "~/.config/": "$XDG_CONFIG_HOME",
    "~/.cache/": "$XDG_CACHE_HOME",
    "~/.local/share/": "$XDG_DATA_HOME",
    "~/.local/state/": "$XDG_STATE_HOME",
}
_MODE_REASONS = {
    (Access.HIDE, "/"): "only system and toolchain folders are shown",
    (Access.WRITE, "."): "the workspace is writable",
    (Access.WRITE, "/"): "everything is writable",
    (Access.READ, "."): "the workspace is read-only",
}


@dataclass(frozen=True)
class BasePaths:
    """What the paths in a policy are relative to. All have their symlinks resolved."""

    workspace: str
    start: str
    home: str
    account_home: str
    """From the password file. It holds credentials even when HOME points elsewhere."""
    environment: Mapping[str, str]
    uploaded: bool = False
    """Whether the workspace is one that the caller sent, which lies in the daemon's state."""

    def absolute(self, text: str) -> str:
        return child(*self.split(text)).rstrip("/") or "/"

    def split(self, text: str) -> tuple[str, str]:
        """An entry's literal base, and the rest of it."""
        first, _, rest = text.partition("/")
        if first == "~":
            return self.home, rest
        if first.startswith("~") and os.path.expanduser(first) != first:
            return os.path.expanduser(first), rest
        return ("/", rest) if first == "" else (self.workspace, text)

    def builtin(self, text: str) -> list[str]:
        """The paths that a built-in entry stands for. A variable may hold several, as PATH does.

        An entry in one of XDG's folders also stands for the same path where the caller's variable moves that.
        """
        first, slash, rest = text.partition("/")
        if first.startswith("$"):
            bases = listed_paths(self.environment.get(first[1:], ""))
            return [base + slash + rest for base in bases if base[:1] == "/"]
        moved = (name + text[len(usual) - 1 :] for usual, name in _XDG.items() if text.startswith(usual))
        return [self.absolute(text), *(path for other in moved for path in self.builtin(other))]


def mode_rules(policy: Policy, places: BasePaths, disk: FsSnapshot, in_image: bool = False) -> Rules:
    """The rules of the mode alone."""
    mode = policy.mode
    image = "the image stands in for the host's files"
    rules = Rules([Rule("/", Access.HIDE, "mode", mode, image, purpose=Purpose.IMAGE)])
    for layer in policy.layers:
        if layer.builtin:
            for access, text in _entries(layer):
                if in_image and text != ".":
                    continue
                reason = _MODE_REASONS.get((access, text), "the host's files are read-only")
                real, links = disk.trace(places.absolute(text))
                for path in (real, *links) if text.startswith("/") else (real,):  # such as /bin, a link into /usr
                    rules.add(Rule(path, access, "mode", mode, reason))
    for text in policy.builtin.temp:
        if (path := disk.real(places.absolute(text))) not in (places.workspace, "/") and disk.kind(path) == "folder":
            rules.add(Rule(path, Access.TEMP, "mode", mode, f"{text} is private to the sandbox"))
    credentials.hide(rules, policy, places, disk)
    if mode in ("workspace-write", "untrusted") and (folder := repositories.outside_folder(disk, places.workspace)):
        if rules.decide(folder).basis != "credential":
            reason = "the workspace commits into this repository"
            rules.add(Rule(folder, Access.WRITE, "mode", mode, reason, purpose=Purpose.GIT_FOLDER))
    return rules


def add_entries(rules: Rules, policy: Policy, places: BasePaths, disk: FsSnapshot, must_exist: bool = True) -> None:
    """Adds the user's layers, earliest first."""
    layers = [list(layer_rules(layer, places, disk)) for layer in policy.layers if not layer.builtin]
    everything = [rule for layer in layers for rule in layer]
    roots = {places.workspace, *(rule.path for rule in (*rules, *everything) if rule.access is Access.WRITE)} - {"/"}
    for layer in layers:
        for rule in layer:
            _check_links(rule, rules.decide(rule.path), roots, disk)
            rules.add(rule)
    credentials.reopen_linked(rules)
    for rule in everything:  # again, for a symlink that leads into what a later entry hides
        is_in_force = rules.at(rule.path) == rule
        _check_links(rule, rules.decide(parent(rule.path) if is_in_force else rule.path), roots, disk)
        if must_exist and rule.access is Access.WRITE and not disk.kind(rule.path):
            _check_creatable(rule, rules, disk)
    _add_read_globs(rules, policy, layers, places, disk)


def _add_read_globs(rules: Rules, policy: Policy, named: list[list[Rule]], places: BasePaths, disk: FsSnapshot) -> None:
    """They come last and only take writing away, so that no match shows what is hidden."""
    last_named = {rule.path: at for at, layer in enumerate(named) for rule in layer}
    for at, layer in enumerate(layer for layer in policy.layers if not layer.builtin):
        for text in layer.content.filesystem.read:
            for name in _expand(layer, text, places, disk) if is_read_glob(text, places, disk) else ():
                if rules.writable(path := disk.real(name)) and last_named.get(path, -1) < at:
                    rules.add(Rule(path, Access.READ, "entry", layer.origin, text, name, Purpose.GLOB_MATCH))


def is_read_glob(text: str, places: BasePaths, disk: FsSnapshot) -> bool:
    """Brackets alone may be part of a name, as in app/[id]."""
    return _has_wildcard(text) or (is_glob(text) and not disk.kind(disk.real(places.absolute(text))))


def _has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text


def _check_creatable(rule: Rule, rules: Rules, disk: FsSnapshot) -> None:
    above = next(folder for folder in ancestors(rule.path) if disk.kind(folder))
    if disk.kind(above) != "folder" and not rules.writable(parent(rule.path)):
        raise PolicyError(f"cannot make {rule.name} writable ({rule.origin}): {above} is not a folder")


def _entries(layer: Layer) -> Iterable[tuple[Access, str]]:
    filesystem = layer.content.filesystem
    lists = {Access.HIDE: filesystem.hide, Access.READ: filesystem.read, Access.WRITE: filesystem.write}
    return ((access, text) for access, texts in lists.items() for text in texts)


def layer_rules(layer: Layer, places: BasePaths, disk: FsSnapshot) -> Iterator[Rule]:
    named: dict[str, Rule] = {}
    for access, text in _entries(layer):
        for name in _names(layer, access, text, places, disk):
            rule = Rule(disk.real(name), access, "entry", layer.origin, text, name)
            other = named.setdefault(rule.path, rule)
            repeated = layer.is_file and not is_glob(text) and os.path.normpath(other.name) == os.path.normpath(name)
            if other is not rule and (other.access is not access or (repeated and not is_glob(other.text))):
                raise PolicyError(
                    f"cannot use {layer.origin}: it names {rule.path} twice, as {other.text!r} in {other.access.value} "
                    f"and as {text!r} in {access.value}. Keep one, or put the exception in a later layer"
                )
            yield rule


def _names(layer: Layer, access: Access, text: str, places: BasePaths, disk: FsSnapshot) -> list[str]:
    literal = places.absolute(text)
    exists = disk.kind(disk.real(literal))
    if not exists and (text != text.strip() or text.startswith("$") or "\\" in text):
        raise PolicyError(
            f"cannot use {layer.origin}: filesystem.{access.value} has {text!r}, which does not exist. "
            "Spaces, backslashes and $VARIABLES are taken literally"
        )
    if access is Access.HIDE and is_glob(text):
        return _expand(layer, text, places, disk) + ([literal] if exists else [])
    if exists or not _has_wildcard(text):
        return [literal]
    if access is Access.WRITE:
        raise PolicyError(f"cannot use {layer.origin}: filesystem.write has {text!r}; only read and hide take globs")
    return []


def _expand(layer: Layer, text: str, places: BasePaths, disk: FsSnapshot) -> list[str]:
    try:
        return globs.expand(disk, *places.split(text))
    except OSError as error:
        raise PolicyError(f"cannot use {layer.origin}: cannot expand {text!r:.100}: {error.strerror}") from None


def _check_links(rule: Rule, otherwise: Rule, roots: set[str], disk: FsSnapshot) -> None:
    """A command may have made any symlink in the workspace or a writable folder, so none may widen a grant."""
    if rule.access is Access.HIDE:
        return
    before = otherwise.access
    for link in disk.trace(rule.name).links:
        holders = roots.intersection((link, *ancestors(link)))
        if rule.access is Access.WRITE:
            widens = before is not Access.WRITE or not all(within(rule.path, root) for root in holders)
        else:
            widens = before in (Access.HIDE, Access.TEMP)
        if holders and widens:
            raise RefusedError(
                f"cannot grant {rule.access.value} on {rule.name} ({rule.origin}): the symlink {link}, which a command "
                f"could have made, leads it to {rule.path}. If that is meant, name that path instead"
            )

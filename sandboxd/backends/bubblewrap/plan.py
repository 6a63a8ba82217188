"""Turns path rules into a mount plan. It reads the disk that the rules were made from, and changes nothing."""

import copy
import hashlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from sandboxd.backends import base
from sandboxd.backends.bubblewrap.bwrap import Shape
from sandboxd.backends.bubblewrap.mounts import (
    Bind,
    Cache,
    Device,
    FilteredDir,
    Mask,
    Pin,
    Point,
    Points,
    Root,
    Stage,
    Step,
    Temp,
    TempSpace,
    Text,
)
from sandboxd.backends.linux import seccomp
from sandboxd.backends.linux.restrictions import name_files, temp_bytes
from sandboxd.hostfs.paths import ancestors, child, parent, with_ancestors, within
from sandboxd.hostfs.snapshot import FsSnapshot
from sandboxd.policy.load import builtin_data
from sandboxd.policy.paths import globs, named
from sandboxd.policy.paths.rules import PRIVATE, Access
from sandboxd.policy.protect import Protection, replaceable_components
from sandboxd.policy.resolve import BUNDLE, ResolvedPolicy
from sandboxd_api.errors import SetupError, SetupLimitError

MAX_COPY_BYTES = 1 << 20
_PLACES_FOR_TRUST = ("/var/tmp", "/tmp", "/dev/shm")
# In all filtered folders together. Each is a mount, which adds about 75 µs to a start; a namespace holds 100,000.
MAX_FILTERED_NAMES = 20_000
_OR_HIDE = "or hide the whole folder with --hide"

_Point = tuple[str, str, object]
"""A mount point's kind, a link's target, and the identity of what is mounted on it."""


@dataclass
class _Surface:
    """What is mounted at a path, as far as the rules below it care."""

    path: str
    access: Access
    points: dict[str, _Point] | None = None
    """Only for a tmpfs of ours, where mount points can be made."""
    omit: list[str] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict)
    """Only for a cache: what it shows in place of the host's files."""


class BubblewrapPlan(base.Plan):
    def __init__(self, resolved: ResolvedPolicy, protection: Protection, stores: base.Stores) -> None:
        super().__init__(resolved, protection, stores)
        self._rules, self._disk = protection.rules, protection.disk
        self._surfaces = {"/": _Surface("/", Access.READ if resolved.confined else Access.WRITE)}
        self._masks: set[str] = set()
        self._shown = [rule.path for rule in resolved.rules if rule.access is not Access.HIDE]
        filtered = self._filtered()
        wanted = {child(folder, name): Access.READ for folder, names in filtered.items() for name in names}
        if self._rules.decide("/").access is Access.HIDE:  # the root itself stays, with each name in it covered
            wanted |= {child("/", name): Access.HIDE for name in self._disk.entries("/")}
        wanted |= {root: self._rules.decide(root).access for root in stores.stages}
        wanted |= dict.fromkeys(filtered, Access.READ) | {rule.path: rule.access for rule in self._rules}
        shown = [path for path, access in wanted.items() if access is not Access.HIDE and self._rules.at(path)]
        self._above_grants = with_ancestors(map(parent, shown))
        # An empty folder, unlike a mask, lets programs look for their optional files in /var and /opt.
        self._above_grants |= {path for path in wanted if parent(path) == "/" and not self._rules.at(path)}
        ruled = with_ancestors(rule.path for rule in self._rules)
        for path in sorted(wanted.keys() - {"/"}, key=lambda path: path.split("/")):
            is_only_shown = parent(path) in filtered and path not in ruled and path not in filtered
            self._add(path, wanted[path], path in filtered, self._disk.listings() if is_only_shown else self._disk)
        self._in_private: dict[str, _Point | None] = {}
        """The grants by name that lie in a private folder, where no `FilteredDir` keeps their mount points."""
        for path in resolved.named:
            self._add_named(path)
        for path, target in resolved.links.items():
            self._point(self._outer(path), path, ("link", target, None))
        links = {node for name in protection.names for node in replaceable_components(name, self._rules, self._disk)}
        self._name_files = name_files(resolved)
        self._texts = {
            path: text for path, text in (self._name_files | self._copies()).items() if self._shows_file(path)
        }
        for file in resolved.settings:
            if file.text is not None:
                self._add_settings(file.path, file.text)
        if resolved.trust:
            self._add_trust()
        mounted = self._surfaces.keys() | self._masks | self._texts.keys()
        movable = links | with_ancestors(map(parent, mounted | links))
        self._pins = sorted(
            path for path in movable - mounted if self._outer(path).access in (Access.WRITE, Access.TEMP)
        )
        self.paths = mounted | movable
        """If the host replaces one of these, a mount is lost."""
        hidden = {rule.path for rule in self._rules if rule.access is Access.HIDE and parent(rule.path) in filtered}
        self.left_out = frozenset(hidden - self.paths)

    def for_another(self, protection: Protection, stores: base.Stores) -> Self:
        """Nothing that was worked out says where the stores lie, so it holds while the host keeps its name."""
        if name_files(self.resolved) != self._name_files:
            return super().for_another(protection, stores)
        twin = copy.copy(self)
        twin.protection, twin.stores, twin._disk = protection, stores, protection.disk
        return twin

    def steps(self, previous: "BubblewrapPlan | None" = None) -> list[Step]:
        """All steps for a new sandbox, or those that bring one with the previous plan up to date."""
        steps: list[Step] = []
        if not previous:
            confined = self.resolved.confined
            # Root owns /proc's files and needs no capability to change them.
            own = ("/dev/pts",) if os.geteuid() == 0 else ("/dev/pts", "/proc")
            steps += [Device(name, rule.path) for name, rule in self.resolved.devices.items()]
            steps.append(Root(confined, own if confined else ()))
            steps += [TempSpace(temp_bytes(self.resolved))] if confined else []
            for number, (root, store) in enumerate(self.stores.stages.items()):
                steps.append(Stage(f"stage-{number}", None if self.stores.copied else root, store))
        steps += self._granted_points(previous) if previous else []
        for path, point in self._in_private.items() if previous else ():
            if previous and point != previous._in_private.get(path):
                ways = [
                    up for up in ancestors(path) if point and up != (top := self._outer(path).path) and within(up, top)
                ]
                steps += [*(Point(way, "folder", True) for way in reversed(ways)), Point(path, point and point[0])]
        for path in sorted((self._surfaces.keys() | self._masks) - {"/"}, key=lambda path: path.split("/")):
            if path in self._masks:
                steps.append(Mask(path))
            elif (surface := self._surfaces[path]).access is not Access.TEMP:
                steps.append(self._step(surface, previous._surfaces.get(path) if previous else None))
            elif not previous:
                for_keys = self._rules.decide(path).basis == "credential"  # gpg warns of a home that others can read
                steps.append(Temp(path, _points(surface), 0o700 if for_keys else 0o1777))
        before = previous._texts if previous and previous.resolved is not self.resolved else self._texts
        steps += [Text(path, text, before.get(path, text) != text) for path, text in self._texts.items()]
        return steps + [Pin(path) for path in self._pins]

    def _granted_points(self, previous: "BubblewrapPlan") -> Iterator[Point]:
        """The mount points in private folders that a wider policy needs. What a command has made there stays."""
        for path, surface in self._surfaces.items() if previous.resolved is not self.resolved else ():
            if surface.access is Access.TEMP and path in previous._surfaces:
                known = previous._surfaces[path].points or {}
                for name, kind, _ in _points(surface):
                    if name not in known and kind != "link" and child(path, name) not in self._in_private:
                        yield Point(child(path, name), kind, is_way=True)

    def describe(self) -> dict[str, Any]:
        confined = self.resolved.confined
        return {
            "bwrap": Shape(confined, self.resolved.own_network).arguments(),
            "mounts": [{"step": type(step).__name__, **step._asdict()} for step in self.steps()],
            "landlock": {"writable": self.writable(), "sockets": self.resolved.sockets} if confined else None,
            "seccomp": [refusal._asdict() for refusal in seccomp.table(confined)],
        }

    def writable(self) -> list[str]:
        """Where Landlock must allow writes."""
        kinds = (Access.WRITE, Access.TEMP, Access.CACHE)
        return ["/dev", "/proc", *(path for path, surface in self._surfaces.items() if surface.access in kinds)]

    def above_named(self) -> list[str]:
        """Where Landlock must allow writes too if the observer runs: its rules cannot name what is made later."""
        return [folder for folder in self.resolved.named.values() if self._rules.decide(folder).access not in PRIVATE]

    def cache_store(self, cache: str) -> str:
        # A run without one of these grants could remove its mount point from the layer, so it has another layer.
        grants = [other for other in self._shown if within(other, cache)]
        return child(self.stores.caches, hashlib.sha256(os.fsencode("\0".join(grants))).hexdigest()[:16])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BubblewrapPlan) and all(
            vars(self)[k] == vars(other)[k] for k in ("_surfaces", "_masks", "_pins", "_in_private", "_texts")
        )

    def _step(self, surface: _Surface, before: _Surface | None) -> Step:
        path = surface.path
        if surface.points is not None:
            old = (before and before.points) or {}
            stale = [name for name, point in old.items() if surface.points.get(name) != point]
            return FilteredDir(path, _points(surface), tuple(sorted(stale, reverse=True)))
        if surface.access is Access.CACHE:
            store = self.cache_store(path)
            return Cache(path, store, self._disk.kind(path) == "folder", tuple(surface.omit), surface.texts)
        roots = enumerate(self.stores.stages)
        staged = [f"stage-{number}{path.removeprefix(root)}" for number, root in roots if within(path, root)]
        return Bind(path, surface.access is Access.WRITE, *staged[:1])

    def _filtered(self) -> dict[str, list[str]]:
        """The folders to show as a `FilteredDir`, with their names: home, and those that hold a secret or lack a cache.

        A mask would vanish whenever the host saved the hidden file by rename, so it is never used in a filter's place.
        A folder that cannot be filtered is refused.
        """
        places, rules, disk = self.resolved.places, self._rules, self._disk
        sources = (places.absolute(each.file) for each in self.resolved.network.credentials.values() if each.file)
        homes = {places.home, places.account_home} - {"/"}
        # A secret is rotated by rename, or by a new folder beside a symlink, as Kubernetes does it.
        homes |= {parent(node) for path, links in map(disk.trace, sources) for node in (path, *links)} - {"/"}
        missing = [rule.path for rule in rules if rule.access is Access.CACHE and not disk.kind(rule.path)]
        holders = with_ancestors(map(parent, missing + [rule.path for rule in rules if rule.access is Access.HIDE]))
        above_caches = {folder for path in missing for folder in ancestors(path) if not disk.kind(folder)}
        filtered = {}
        for folder in sorted(holders):
            # What is in the workspace must stay live, even when it is read-only.
            live = within(folder, places.workspace) and not within(places.home, places.workspace)
            if live or not (folder in homes or parent(folder) in filtered):
                continue
            # One that is shown only for a cache's sake must not be covered later, while `mkdir -p` is in it.
            awaited = folder in above_caches and any(within(path, folder) for path in self.resolved.named)
            if rules.decide(folder).access is Access.READ and (disk.kind(folder) == "folder" or awaited):
                filtered[folder] = list(disk.listings().entries(folder))
                # One that cannot be entered either is shown empty, which takes nothing from a command.
                if folder in disk.listings().closed and os.access(folder, os.X_OK):
                    raise SetupError(
                        f"cannot hide credentials in {folder}: it cannot be listed. Run chmod +r on it, {_OR_HIDE}"
                    )
        if sum(map(len, filtered.values())) > MAX_FILTERED_NAMES:
            fullest = max(filtered, key=lambda folder: len(filtered[folder]))
            raise SetupLimitError(
                f"cannot hide credentials in {fullest}: it has {len(filtered[fullest]):,} entries, and home and its "
                f"folders with credentials may have {MAX_FILTERED_NAMES:,} in all. Move some to a subfolder, {_OR_HIDE}"
            )
        return filtered

    def _copies(self) -> dict[str, str]:
        copies = {}
        for path in (
            path for text in self.resolved.policy.builtin.copied for path in globs.expand(self._disk, "/", text)
        ):
            found = self._disk.lstat(real := self._disk.real(path))
            if found and found.st_uid != os.geteuid() and self._shows_file(real) and found.st_mode & stat.S_IROTH:
                copies[path] = os.fsdecode(self._disk.read(path, MAX_COPY_BYTES))
        return copies

    def _shows_file(self, path: str) -> bool:
        return self._disk.kind(path) in ("file", "link") and self._rules.decide(path).access is not Access.HIDE

    def _outer(self, path: str) -> _Surface:
        while (path := parent(path)) not in self._surfaces:
            pass
        return self._surfaces[path]

    def _add(self, path: str, access: Access, filtered: bool, disk: FsSnapshot) -> None:
        outer, kind = self._outer(path), disk.kind(path)
        ours = outer.points is not None
        if access is Access.TEMP:
            self._point(outer, path, ("folder", "", access))
            self._surfaces[path] = _Surface(path, access, {})
        elif filtered and outer.access is Access.HIDE:
            self._point(outer, path, ("folder", "", None))
        elif filtered or (access is Access.HIDE and kind == "folder" and path in self._above_grants and not ours):
            self._point(outer, path, ("folder", "", None))
            self._surfaces[path] = _Surface(path, Access.HIDE, {})
        elif access is Access.HIDE:
            relative = path.removeprefix(outer.path + "/")
            if outer.access is Access.CACHE and not any(within(relative, other) for other in outer.omit):
                outer.omit.append(relative)
            elif kind and not ours and self._masks.isdisjoint(ancestors(path)):
                self._masks.add(path)
        elif access is Access.CACHE:
            if kind or ours:
                self._point(outer, path, ("folder", "", access))
                self._surfaces[path] = _Surface(path, access)
        elif kind == "link":
            self._point(outer, path, ("link", disk.target(path), None))
        elif (found := disk.lstat(path)) and (ours or outer.access is not access or path in self.stores.stages):
            self._point(outer, path, ("folder" if kind == "folder" else "file", "", (found.st_dev, found.st_ino)))
            self._surfaces[path] = _Surface(path, access)

    def _add_settings(self, path: str, text: str) -> None:
        """Shows a text in place of a hidden file, or of the symlink that leads to one."""
        outer = self._outer(path)
        if outer.access is Access.CACHE:
            outer.texts[path.removeprefix(outer.path + "/")] = text
        elif self._disk.kind(path) in ("file", "link") and self._masks.isdisjoint(ancestors(path)):
            self._point(outer, path, ("file", "", None))
            self._masks.discard(path)
            self._surfaces.pop(path, None)
            self._texts[path] = text

    def _add_trust(self) -> None:
        """The files go in a private folder, and the bundle over the system's too, since some read no variable."""
        private = (
            path for path in _PLACES_FOR_TRUST if self._surfaces.get(path, self._surfaces["/"]).access is Access.TEMP
        )
        if not (folder := next(private, None)):
            raise SetupError(f"cannot give commands the sandbox's certificate: none of {_PLACES_FOR_TRUST} is private")
        self.trust_folder = child(folder, ".sandboxd")
        for name, data in self.resolved.trust.items():
            self._point(self._surfaces[folder], path := child(self.trust_folder, name), ("file", "", None))
            self._texts[path] = os.fsdecode(data)
        for path in map(self._disk.real, builtin_data("_http.toml")["bundles"]):
            if self._shows_file(path) and not self._rules.writable(path):
                self._texts[path] = os.fsdecode(self.resolved.trust[BUNDLE])

    def _add_named(self, path: str) -> None:
        """Shows the way to a grant by name, as far as the host has it."""
        outer, folder = self._outer(path), named.existing_folder(path, self._disk)
        if folder != outer.path and within(folder, outer.path):
            self._point(outer, folder, ("folder", "", None))
        if outer.access in PRIVATE:
            found, kind = self._disk.lstat(path), "folder" if self._disk.kind(path) == "folder" else "file"
            self._in_private[path] = found and (kind, "", (found.st_dev, found.st_ino))

    def _point(self, outer: _Surface, path: str, point: _Point) -> None:
        if outer.points is not None:
            relative = path.removeprefix(outer.path + "/")
            for folder in ancestors("/" + relative):
                if folder != "/":
                    outer.points.setdefault(folder[1:], ("folder", "", None))
            outer.points[relative] = point


def _points(surface: _Surface) -> Points:
    return tuple((name, kind, target) for name, (kind, target, _) in sorted((surface.points or {}).items()))

"""Resolves a policy for one workspace and one caller: all that a back end needs, and nothing left to decide."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from sandboxd.hostfs.paths import child, parent, within
from sandboxd.hostfs.snapshot import FsSnapshot, check_length, default_workspace, listed_paths
from sandboxd.policy import environment, key_agents
from sandboxd.policy.git import repositories, search
from sandboxd.policy.load import Policy, builtin_data
from sandboxd.policy.network.rules import NetworkRules, network_rules
from sandboxd.policy.paths import added, credentials, devices, entries, named
from sandboxd.policy.paths.entries import BasePaths
from sandboxd.policy.paths.rules import Access, Purpose, Rule, Rules
from sandboxd.policy.schema import Limits
from sandboxd.policy.settings import files as settings_files
from sandboxd.policy.settings.values import Cleaner
from sandboxd_api.errors import InvalidRequestError, PolicyError, RefusedError, SetupError
from sandboxd_api.locations import Locations

BUNDLE = "ca-certificates.crt"  # among `ResolvedPolicy.trust`


@dataclass(frozen=True)
class DaemonInstall:
    """The daemon's side: its account, and its own files, which no policy opens."""

    account_home: str
    code: tuple[str, ...] = ()
    """Never writable."""
    state: tuple[str, ...] = ()
    """Never visible."""
    toolchains: tuple[str, ...] = ()
    """Shown even if they lie in a temporary folder."""
    home: str = ""
    """The daemon's own HOME."""


@dataclass(frozen=True)
class Caller:
    workspace: str | None
    cwd: str | None
    environment: Mapping[str, str]
    umask: int = 0o022
    name: str | None = None
    """A remote caller's."""
    uploaded: bool = False


@dataclass(frozen=True)
class ResolvedPolicy:
    policy: Policy
    places: BasePaths
    rules: Rules
    """Fixed for a sandbox's life. `protect` adds those that follow the workspace's content."""
    always_read_only: dict[str, str]
    """The names that stay read-only whatever the policy says, each with its reason."""
    network: NetworkRules
    sockets: tuple[str, ...]
    """The host's unix sockets that may be used."""
    environment: dict[str, str]
    dropped: list[str]
    limits: Limits
    umask: int
    git_read_only: bool
    keeps_caches: bool
    """Whether private caches last as long as the workspace, and not only as long as the sandbox."""
    stage: bool | Literal["copy"] = False
    grant_checks: tuple[Callable[[dict[str, Any]], bool], ...] = field(default=(), repr=False)
    """Empty if there is no ceiling."""
    observe: bool = True
    """Whether commands' calls that change files are watched as they are made, where the back end can."""
    roots: tuple[str, ...] = ()
    """The writable paths to look for repositories from: the workspace, and each entry of `write`."""
    repositories: tuple[str, ...] = ()
    """Those that lay just below the roots when the policy was resolved."""
    cpu_is_asked: bool = False
    """Whether a file, the request or a ceiling sets `limits.cpu`. A mode's default is never a reason to refuse."""
    bars_landlock: str = ""
    """A ceiling that names another back end, if any does."""
    agents: dict[str, str] = field(default_factory=dict)
    """The key agents among `sockets`, each by the policy's key that grants it."""
    links: dict[str, str] = field(default_factory=dict)
    """The symlinks that private folders start with, each with its target."""
    by_name: dict[str, str] = field(default_factory=dict)
    """The grants by name, each with the nearest folder above it that existed. Use `named`."""
    git_folder: str | None = None
    """The one outside the workspace that the workspace commits into, as a linked worktree does."""
    too_wide: dict[str, str] = field(default_factory=dict)
    """The folders whose grant no denial suggests, each with the reason."""
    devices: dict[str, Rule] = field(default_factory=dict)
    """The host's devices that may be used, by their names inside. `rules` has nothing on them."""
    settings: tuple[settings_files.SettingsFile, ...] = ()
    """The hidden files of toolchains' settings, each with the text to show in its place."""
    added_names: added.AddedNames = field(default_factory=added.AddedNames)
    """What `filesystem.protect` adds to the protected names, in the policy and in its ceilings."""
    denied_variables: dict[str, str] = field(default_factory=dict)
    """Their entries of `env.deny`, each with its origin."""
    trust: dict[str, bytes] = field(default_factory=dict, repr=False)
    """Files of certificate authorities to give commands, by name. It is filled when a terminating proxy starts."""

    def offers(self, grant: dict[str, Any] | None) -> dict[str, Any] | None:
        """The grant, unless a ceiling would refuse it."""
        return grant if grant and all(allows(grant) for allows in self.grant_checks) else None

    @property
    def confined(self) -> bool:
        return self.policy.mode != "full-access"

    @functools.cached_property
    def staged(self) -> tuple[str, ...]:
        """The folders whose writes go to a private layer: the workspace, and then any repository that it commits to."""
        if not self.stage:
            return ()
        written = (rule.path for rule in self.rules if rule.access is Access.WRITE)
        if (folder := self.git_folder) and (self.rules.writable(folder) or any(within(it, folder) for it in written)):
            return self.places.workspace, folder
        return (self.places.workspace,)

    def is_staged(self, path: str) -> bool:
        """If so, the daemon must make no change to it on the host for a command."""
        return any(within(path, top) for top in self.staged)

    @functools.cached_property
    def named(self) -> dict[str, str]:
        """The grants by name that the daemon serves. See `paths.named`."""
        return {path: folder for path, folder in self.by_name.items() if not self.is_staged(path)}

    @property
    def own_network(self) -> bool:
        return self.network.mode != "open"


def resolve(
    policy: Policy,
    caller: Caller,
    host: DaemonInstall,
    disk: FsSnapshot,
    must_exist: bool = True,
    is_filtered: bool = False,
) -> ResolvedPolicy:
    """Without `must_exist`, the result is for review only: what the policy names may be on another machine.

    `is_filtered` says that a ceiling will turn an open network into a list.
    """
    places = _places(policy, caller, host, disk, must_exist)
    rules = entries.mode_rules(policy, places, disk, in_image=bool(policy.image))
    entries.add_entries(rules, policy, places, disk, must_exist)
    granted_devices = devices.take(rules, policy, disk, must_exist)
    agents = key_agents.sockets(policy, places, disk, must_exist)
    gpg_home = key_agents.make_gpg_home_private(rules, places, disk) if key_agents.GPG in agents else None
    sockets = _add_sockets(rules, policy, agents, places, disk, must_exist)
    _add_toolchains(rules, policy, places, host, disk)
    _add_caches(rules, policy, places, disk)
    always_read_only = dict.fromkeys(host.code, "the daemon's own code")
    always_read_only |= {layer.origin: "a policy file in use" for layer in policy.layers if layer.is_file}
    if caller.name is None:
        _mark_agent_homes(rules, host, places, disk)
    _seal(rules, always_read_only, host, places, disk)
    network = network_rules(policy)
    credentials.hide_sources(rules, network.credentials.values(), places, disk)
    added_names = added.place(added.AddedNames(), policy, rules, places, disk)
    check_usable(rules, places, disk)

    for at, layer in enumerate(policy.layers):
        environment.refuse_denied(environment.denials(policy.layers[:at]), layer, network.credentials)
    is_open = network.mode == "open" and not is_filtered
    variables = environment.passed(policy, caller.environment, is_open)
    agents = {key: disk.real(name) for key, name in agents.items()}
    variables |= {key_agents.VARIABLES[key]: path for key, path in agents.items()}
    links = {}
    if gpg_home:
        variables[key_agents.VARIABLES[key_agents.GPG]] = gpg_home
        links[child(gpg_home, "S.gpg-agent")] = agents[key_agents.GPG]
    variables = environment.defaults(places.home) | variables | environment.undenied(policy)
    variables |= dict.fromkeys(network.credentials, "")  # each gets its stand-in when the sandbox opens
    dropped = sorted(caller.environment.keys() - variables.keys())
    writable = (rule for rule in rules if rule.access is Access.WRITE and rule.path != "/")
    roots = tuple(rule.path for rule in writable if rule.purpose not in (Purpose.GIT_FOLDER, Purpose.AGENT_HOME))
    searched = roots if policy.mode != "full-access" else ()
    children, closed = search.child_repositories(disk, searched, rules.writable)
    why = "a closed folder may hold a repository. Run chmod u+rx on it outside, and open a new sandbox"
    always_read_only |= dict.fromkeys(closed, why)
    return ResolvedPolicy(
        policy,
        places,
        rules,
        always_read_only,
        network,
        sockets,
        variables,
        dropped,
        limits_of(policy),
        caller.umask,
        git_read_only=policy.last(lambda content: content.filesystem.git) == "read-only",
        keeps_caches=policy.last(lambda content: content.filesystem.caches) != "sandbox" and not caller.uploaded,
        stage=stage_of(policy),
        observe=policy.last(lambda content: content.filesystem.observe) is not False,
        roots=roots,
        repositories=tuple(children),
        cpu_is_asked=asks_for_cpu(policy),
        agents=agents,
        links=links,
        by_name=named.grants(rules, disk),
        git_folder=repositories.outside_folder(disk, places.workspace),
        too_wide=_too_wide(places, disk),
        devices=granted_devices,
        settings=settings_files.find(rules, places, disk, Cleaner(policy, is_open), variables),
        added_names=added_names,
        denied_variables=environment.denials(policy.layers),
    )


def stage_of(policy: Policy) -> bool | Literal["copy"]:
    """A later `true`, as from --save-patch, asks for a stage and leaves an earlier choice of "copy" as it is."""
    chosen = policy.last(lambda content: content.stage) or False
    return "copy" if chosen and any(layer.content.stage == "copy" for layer in policy.layers) else chosen


def limits_of(policy: Policy) -> Limits:
    limits = {key: value for layer in policy.layers for key, value in layer.content.limits if value is not None}
    return Limits.model_construct(**limits)


def asks_for_cpu(policy: Policy) -> bool:
    return any(layer.content.limits.cpu for layer in policy.layers if not layer.builtin)


def _too_wide(places: BasePaths, disk: FsSnapshot) -> dict[str, str]:
    listed = builtin_data("_advice.toml")["too_wide"]
    folders = {disk.real(name): why for text, why in listed.items() for name in places.builtin(text)}
    return dict.fromkeys((places.home, places.account_home), "it would open all of your home") | folders


def _places(policy: Policy, caller: Caller, host: DaemonInstall, disk: FsSnapshot, must_exist: bool) -> BasePaths:
    check_length(named_home := caller.environment.get("HOME", ""), "$HOME")
    home = disk.real(named_home if os.path.isabs(named_home) else host.account_home)
    account_home = disk.real(host.account_home)
    workspace = caller.workspace and _folder(disk, caller.workspace, "the workspace", must_exist)
    start = _folder(disk, caller.cwd, "the starting folder") if caller.cwd else workspace
    if not start:
        raise InvalidRequestError("cannot make a sandbox: it needs a workspace or a starting folder")
    workspace = workspace or default_workspace(disk, start, home)
    if policy.mode in ("workspace-write", "untrusted") and (within(home, workspace) or within(account_home, workspace)):
        raise RefusedError(
            f"cannot use {workspace} as a workspace: all of your home would be writable. "
            "Change to a project's folder, or pass --workspace DIR or --mode read-only"
        )
    return BasePaths(workspace, start, home, account_home, caller.environment, caller.uploaded)


def _folder(disk: FsSnapshot, path: str, role: str, must_exist: bool = True) -> str:
    check_length(path, role)
    if not os.path.isabs(path):
        raise InvalidRequestError(f"cannot use {path} as {role}: the path must be absolute")
    kind = disk.kind(disk.real(path))
    if kind != "folder" and (kind or must_exist):
        raise InvalidRequestError(f"cannot use {path} as {role}: it {'is not a folder' if kind else 'does not exist'}")
    return disk.real(path)


def _add_sockets(
    rules: Rules, policy: Policy, agents: dict[str, str], places: BasePaths, disk: FsSnapshot, must_exist: bool
) -> tuple[str, ...]:
    """Makes the sockets that the policy names visible, and the agents' with what their clients need."""
    named = [(layer.origin, places.absolute(text)) for layer, text in policy.all(lambda c: c.network.unix_sockets)]
    named += agents.items()
    for rule in key_agents.public_rules(policy, places, disk):
        if rules.decide(rule.path).basis == "credential" and not rules.at(rule.path):
            rules.add(rule)
    for origin, name in named:
        path, links = disk.trace(name)
        if _has_writable_symlink(links, rules, places):
            raise RefusedError(
                f"cannot allow the socket {name} ({origin}): a command could have made its symlink to {path}"
            )
        if (kind := disk.kind(path)) != "socket" and (kind or must_exist):
            raise PolicyError(
                f"cannot allow the socket {name} ({origin}): it {'is no socket' if kind else 'does not exist'}"
            )
        if rules.decide(path).access not in (Access.READ, Access.WRITE):
            rules.add(Rule(path, Access.READ, "mode", origin, "a socket that may be used"))
    return tuple(disk.real(name) for _, name in named)


def _add_toolchains(rules: Rules, policy: Policy, places: BasePaths, host: DaemonInstall, disk: FsSnapshot) -> None:
    """Shows what the caller works with, where the mode would leave it out of sight."""
    texts = policy.builtin.toolchains + policy.builtin.installs
    names = [*host.toolchains, *(name for text in texts for name in places.builtin(text)), places.start]
    names += [places.account_home + text[1:] for text in texts if text.startswith("~/")]
    if policy.image:  # which brings its own
        names = [name for text in policy.builtin.into_images for name in places.builtin(text)] + [places.start]
    else:
        names += [name for name in listed_paths(environment.fixed(policy).get("PATH", "")) if name.startswith("/")]
    if (own := rules.at(places.home)) and own.access is Access.TEMP:  # HOME may lead to it by symlinks
        for link in disk.trace(os.path.join("/", places.environment.get("HOME", ""))).links:
            if (rule := rules.decide(link)).basis == "mode" and rule.access in (Access.TEMP, Access.HIDE):
                rules.add(Rule(link, Access.READ, "mode", policy.mode, "it leads to the private home"))
    for name in names:
        path, links = disk.trace(name)
        too_wide = rules.at(path) or within(places.home, path) or within(places.account_home, path)
        if (
            too_wide
            or not disk.kind(path)
            or _has_writable_symlink(links, rules, places)
            or within(path, places.workspace)
        ):
            continue
        for node in (path, *links):
            if (rule := rules.decide(node)).basis == "mode" and rule.access in (Access.TEMP, Access.HIDE):
                rules.add(Rule(node, Access.READ, "mode", policy.mode, "the host's files are read-only"))
        if path.endswith("/bin") and disk.kind(parent(path) + "/pyvenv.cfg") and parent(path) not in names:
            names.append(parent(path))  # a virtual environment that is on PATH, but was not activated
        elif path.endswith("/bin") and rules.at(path) and not within(places.workspace, top := parent(path)):
            if any(disk.kind(child(top, name)) for name in policy.builtin.beside_bin):
                names.append(top)


def _add_caches(rules: Rules, policy: Policy, places: BasePaths, disk: FsSnapshot) -> None:
    names = [(name, reason) for text, reason in policy.builtin.caches.items() for name in places.builtin(text)]
    for name, reason in sorted(names, key=lambda pair: disk.real(pair[0])):
        path, links = disk.trace(name)
        rule = rules.decide(path)
        usable = disk.kind(path) == "folder" or (not disk.kind(path) and within(path, places.home))
        # What the user's own entries say of a cache stands.
        shown = rule.access in (Access.READ, Access.TEMP) or (policy.image and rule.path == "/")
        free = shown and rule.basis == "mode" and rule.path != path
        if usable and free and not _has_writable_symlink(links, rules, places):
            rules.add(Rule(path, Access.CACHE, "mode", policy.mode, f"a private cache for {reason}"))


def _has_writable_symlink(links: tuple[str, ...], rules: Rules, places: BasePaths) -> bool:
    """Whether a command could have made one of these symlinks."""
    own_home = within(places.home, places.workspace)
    return any(rules.writable(parent(link)) or (within(link, places.workspace) and not own_home) for link in links)


def _mark_agent_homes(rules: Rules, host: DaemonInstall, places: BasePaths, disk: FsSnapshot) -> None:
    for homes in (Locations(disk.real(state)).homes_of(places.workspace) for state in host.state):
        for rule in rules:
            if rule.basis == "entry" and within(parent(rule.path), homes):
                rules.add(rule._replace(purpose=Purpose.AGENT_HOME))


def _seal(
    rules: Rules, always_read_only: dict[str, str], host: DaemonInstall, places: BasePaths, disk: FsSnapshot
) -> None:
    grants = [rule for rule in rules if rule.access in (Access.WRITE, Access.READ) and rule.path != "/"]
    grants = [rule for rule in grants if not (places.uploaded and within(rule.path, places.workspace))]
    grants = [rule for rule in grants if rule.purpose is not Purpose.AGENT_HOME]
    for name, reason in (always_read_only | dict.fromkeys(host.state, "the daemon's own state")).items():
        path, hidden = disk.real(name), name in host.state
        for rule in grants:
            if within(rule.path, path) and (hidden or rule.access is Access.WRITE):
                raise RefusedError(f"cannot grant {rule.access.value} on {rule.path}: {path} is {reason}")
        if hidden:
            rules.add(Rule(path, Access.HIDE, "daemon", "sandboxd", reason, name))


def check_usable(rules: Rules, places: BasePaths, disk: FsSnapshot) -> None:
    for role, path in (("the workspace", places.workspace), ("the starting folder", places.start)):
        if within(path, "/proc"):
            raise RefusedError(f"cannot use {path} as {role}: a sandbox has its own /proc and /dev")
        if (rule := rules.decide(path)).access is Access.HIDE:
            raise RefusedError(f"cannot use {path} as {role}: it is hidden by {rule}")
    for rule in rules:
        if (within(rule.path, "/proc") and rule.basis != "mode") or (
            within(rule.path, "/dev") and rule.basis == "entry"
        ):
            if rules.decide(parent(rule.path)).access is not Access.TEMP and rules.at("/dev/shm"):
                fix = ". Only a write entry grants a device" if devices.is_hosts(rule.path) else ""
                raise RefusedError(f"cannot apply {rule}: a sandbox has its own /proc and /dev{fix}")
    refuse_closed(rules, disk)


def closed_folders(rules: Rules, disk: FsSnapshot) -> list[str]:
    """The folders that could not be looked into, but that a command could open up with chmod."""
    return sorted(filter(rules.writable, filter(disk.is_owned, disk.closed)))


def refuse_closed(rules: Rules, disk: FsSnapshot) -> None:
    for folder in closed_folders(rules, disk):
        raise SetupError(f"cannot look for protected files in {folder}: Permission denied. Run chmod u+rx on it")

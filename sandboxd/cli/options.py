"""The policy options that several commands share, and how they become the client's arguments."""

import argparse
import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from sandboxd.cli import messages
from sandboxd.cli.project import Project
from sandboxd.hostfs.paths import within
from sandboxd.hostfs.snapshot import FsSnapshot, check_length, default_workspace
from sandboxd.policy import units
from sandboxd_client import InvalidRequestError, RefusedError, _daemon
from sandboxd_client._wire import Layer, SandboxOptions


def _count(text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 16 and int(text)):
        raise ValueError(f"{text!r} is not a whole number above zero")
    return int(text)


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text[:100]!r}")
    return name, value


_LISTS = (
    ("--policy", "NAME|FILE", "a mode's name or a policy file; several are layers, earliest first"),
    ("--write", "P", "make a path writable, or grant a device"),
    ("--read", "P", "make a path readable, and not writable"),
    ("--hide", "P", "hide a path or a glob"),
    ("--allow-host", "H", "allow a host: NAME, *.NAME or an address, with an optional :PORT"),
    ("--allow-request", "'GET H/PATH'", "allow a host for such requests alone; * and ** match in the path"),
    ("--credential", "NAME=H", "let commands use the secret in $NAME at a host, and never see it"),
    ("--credential-file", "NAME=FILE", "read that secret from a file, or from ~/.npmrc or ~/.netrc"),
    ("--host-port", "N", "let commands reach a port on the host's loopback"),
    ("--publish", "[HOST:]N", "let the host reach a port inside; host port 0 picks a free one"),
    ("--env", "NAME[=VALUE]", "pass a variable in, or set it"),
)
_LIMITS = {
    "memory": ("4GiB", units.size, "limit the memory of the whole sandbox"),
    "processes": ("N", _count, "limit its processes and threads"),
    "cpu": ("CORES", units.cores, "limit the cores that it keeps busy"),
    "tmp": ("2GiB", units.size, "limit its private temporary folders together"),
    "disk": ("20GiB", units.size, "limit its stage, private caches and private home together"),
    "output": ("1MiB", units.size, "limit what is kept of each stream, where output is collected"),
}
"""An option for each key of [limits], but for `timeout`, which may be one call's."""


def add_policy_options(parser: argparse.ArgumentParser, saves: bool = True) -> None:
    group = parser.add_argument_group("policy", "Options for lists repeat. Relative paths start at the current folder.")
    group.add_argument("--mode", metavar="M", help="read-only, workspace-write (the default), full-access or untrusted")
    group.add_argument("--workspace", metavar="DIR", help="by default, the nearest folder that holds .git")
    group.add_argument("--cwd", metavar="DIR", help="where commands start; by default, the current folder")
    for option, metavar, text in _LISTS:
        group.add_argument(option, metavar=metavar, action="append", default=[], help=text)
    group.add_argument("--no-project", action="store_true", help="ignore the workspace's sandboxd.toml")
    group.add_argument("--gpus", action="store_true", help="grant the machine's GPUs")
    group.add_argument(
        "--network", choices=("none", "allowlist", "open"), type=str.lower, help="open is the host's own, unfiltered"
    )
    for key, (metavar, read, text) in _LIMITS.items():
        group.add_argument(f"--{key}", metavar=metavar, type=_checked(read), help=text)
    group.add_argument("--timeout", metavar="30s", help="kill a command, with all that it started, after this long")
    group.add_argument(
        "--stage", action="store_true", help="write to a private layer, and leave the workspace as it is"
    )
    group.add_argument("--checkpoint", action="store_true", help="save what commands change, for sandboxd undo")
    group.add_argument(
        "--label", metavar="NAME=VALUE", type=_label, action="append", default=[], help="add it to the audit log"
    )
    if saves:
        group.add_argument(
            "--save-patch", metavar="FILE", help="stage the workspace, and save its changes for git apply"
        )


def sandbox_options(
    arguments: argparse.Namespace,
    folder: str | None = None,
    environment: Mapping[str, str] = os.environ,
    hint: Callable[[str], object] = messages.say,
) -> tuple[SandboxOptions, str | None]:
    """The options, and the starting folder.

    The daemon calls this too, with the `folder` and `environment` of a caller at its front door, and a `hint` that
    passes a line on to that caller.
    """
    remote = folder is None and _daemon.is_remote()
    here, arguments.seconds = folder_and_timeout(arguments, folder)
    layer = _lists(arguments, here) | {"mode": arguments.mode}
    scalars = [("filesystem", "gpus", arguments.gpus), ("network", "mode", arguments.network)]
    for table, key, value in scalars + [("limits", key, getattr(arguments, key)) for key in _LIMITS]:
        if value:  # left out, it changes neither a stored batch's digest nor what an older daemon reads
            layer.setdefault(table, {})[key] = value
    _add_http(layer, arguments, None if remote else here)
    layer |= {"checkpoint": True} if arguments.checkpoint else {}
    staged = arguments.stage or getattr(arguments, "save_patch", None) is not None or remote
    layers = [*arguments.policy, layer | {"stage": staged or None}]
    workspace, cwd = arguments.workspace, arguments.cwd and os.path.join(here, arguments.cwd)
    workspace = workspace and os.path.join(here, workspace)
    # With a workspace elsewhere, the current folder would be a surprising place to start.
    if not cwd and workspace and os.path.commonpath([here, real := os.path.realpath(workspace)]) == real:
        cwd = here
    top = workspace_of(workspace, cwd or here, environment)
    layers[:0] = project_layers(arguments, top, environment, hint)
    if remote:
        workspace = top
        for key in ("write", "read", "hide"):  # the daemon has the workspace under another path
            paths = layer["filesystem"][key]
            layer["filesystem"][key] = [os.path.relpath(p, workspace) if within(p, workspace) else p for p in paths]
        if within(os.path.realpath(os.path.expanduser("~")), workspace):
            raise RefusedError(f"cannot upload {workspace}: it holds all of your home. Pass --workspace DIR")
        start = cwd or (here if within(here, workspace) else None)
        return SandboxOptions(workspace=workspace, upload=True, policy=layers, labels=dict(arguments.label)), start
    return SandboxOptions(workspace=workspace, policy=layers, labels=dict(arguments.label)), cwd


def add_grant_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("grants", "They repeat. Relative paths start at the current folder.")
    own = {"--policy": ("FILE", "grant what a policy file does"), "--write": ("P", "make a path writable")}
    for option, *words in _LISTS:
        if option != "--hide":
            metavar, text = own.get(option, words)
            group.add_argument(option, metavar=metavar, action="append", default=[], help=text)
    parser.set_defaults(hide=[])


def grant_layers(arguments: argparse.Namespace) -> list[Layer]:
    """For a remote daemon, paths stay as they were typed, and so start at the workspace."""
    if not any(getattr(arguments, option[2:].replace("-", "_")) for option, _, _ in _LISTS):
        raise InvalidRequestError("give something to grant, such as --write DIR or --allow-host HOST")
    here = "" if _daemon.is_remote() else os.getcwd()
    _add_http(layer := _lists(arguments, here), arguments, here or None)
    return [*arguments.policy, layer]


def _lists(arguments: argparse.Namespace, here: str) -> dict[str, Any]:
    variables = [entry.partition("=") for entry in arguments.env]
    return {
        "filesystem": {
            "write": [_from_here(path, here) for path in arguments.write],
            # The current folder's name is no glob, even if it looks like one.
            "read": [_from_here(path, glob.escape(here) if {"*", "?"} & {*path} else here) for path in arguments.read],
            "hide": [_from_here(path, glob.escape(here) if glob.has_magic(path) else here) for path in arguments.hide],
        },
        "network": {
            "allow": arguments.allow_host,
            "host_ports": [int(port) if port.isdecimal() else port for port in arguments.host_port],
            "publish": arguments.publish,
        },
        "env": {
            "pass": [name for name, equals, _ in variables if not equals],
            "set": {name: value for name, equals, value in variables if equals},
        },
    }


def command(arguments: argparse.Namespace) -> list[str]:
    words: list[str] = arguments.command
    return words[1:] if words[:1] == ["--"] else words


def folder_and_timeout(arguments: argparse.Namespace, folder: str | None) -> tuple[str, float | None]:
    """The caller's current folder, and --timeout in seconds."""
    try:
        here = folder or os.getcwd()
        seconds = None if arguments.timeout is None else units.seconds(arguments.timeout)
    except FileNotFoundError:
        raise InvalidRequestError("cannot use the current folder: it no longer exists") from None
    except ValueError as error:
        raise InvalidRequestError(f"cannot use --timeout: {error}") from None
    if arguments.cwd == "":
        raise InvalidRequestError("cannot use an empty path as the starting folder")
    return here, seconds


def workspace_of(named: str | None, start: str, environment: Mapping[str, str] = os.environ) -> str:
    """The real path of the workspace that the daemon will choose."""
    check_length(named or start, "the workspace" if named else "the starting folder")
    if named:
        return os.path.realpath(named)
    home = os.path.realpath(environment.get("HOME") or os.path.expanduser("~"))
    return default_workspace(FsSnapshot(), os.path.realpath(start), home)


def project_layers(
    arguments: argparse.Namespace,
    workspace: str,
    environment: Mapping[str, str] = os.environ,
    hint: Callable[[str], object] = messages.say,
) -> list[Layer]:
    """The workspace's trusted policy. A file that --policy names needs no trust, and is not added a second time."""
    if arguments.no_project:
        return []
    project = Project(workspace, environment)
    if any(os.path.realpath(os.path.expanduser(name)) == project.file for name in arguments.policy):
        return []
    layers, untrusted = project.layers()
    if untrusted:
        hint(untrusted)
    return layers


def session_options(arguments: argparse.Namespace) -> tuple[SandboxOptions, str | None]:
    """For a sandbox that runs many commands, where --timeout is the policy's cap on each."""
    options, cwd = sandbox_options(arguments)
    if arguments.seconds is not None:
        cast(list[dict[str, Any]], options["policy"])[-1].setdefault("limits", {})["timeout"] = arguments.timeout
    return options, cwd


def _checked(read: Callable[[str], float]) -> Callable[[str], float]:
    """Has argparse print the reader's own words."""

    def convert(text: str) -> float:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _add_http(layer: dict[str, Any], arguments: argparse.Namespace, here: str | None) -> None:
    """With no `here`, a credential's file is on the remote daemon's machine."""
    for text in arguments.allow_request:
        if not (found := re.fullmatch(r"\s*(\S+)\s+(?:https?://)?([^/\s]+)(/\S*)\s*", text)):
            raise InvalidRequestError(f"cannot use --allow-request {text!r:.200}: write 'GET api.example.com/repos/**'")
        entry = layer["network"].setdefault("http", {}).setdefault(found[2], {"allow": []})
        entry["allow"].append(f"{found[1]} {found[3]}")

    def named(option: str, texts: list[str], what: str) -> Iterator[tuple[dict[str, Any], str]]:
        for name, _, value in (text.partition("=") for text in texts):
            if not value:  # it is not quoted, since it may be the secret
                raise InvalidRequestError(f"cannot use {option}: write a variable's name, = and {what}")
            yield layer.setdefault("credentials", {}).setdefault(name, {}), value

    for entry, hosts in named("--credential", arguments.credential, "a host, as in API_TOKEN=api.example.com"):
        entry.setdefault("hosts", []).extend(hosts.split(","))
    for entry, file in named("--credential-file", arguments.credential_file, "a file"):
        entry["file"] = _from_here(file, here) if here else file


def _from_here(path: str, here: str) -> str:
    return path if not path or path.startswith("~") else os.path.join(here, path)

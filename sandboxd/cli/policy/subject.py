"""Resolves the policy under review exactly as the daemon would, but with no daemon and no back end."""

import argparse
import os

from sandboxd.policy import load
from sandboxd.policy.ceiling import load_ceiling, resolve_under
from sandboxd.policy.disk import Disk
from sandboxd.policy.protect import Protection, protect
from sandboxd.policy.resolve import Caller, Resolved
from sandboxd.runtime import installation
from sandboxd_client import _wire
from sandboxd_client._locations import Locations


def layer(name: str) -> load.Layer:
    """A mode's name beats a file's."""
    message = _wire.policy_layer(name)
    return load.mode_layer(message.mode) if message.mode else load.file_layer(os.fsdecode(message.file))


def resolved(name: str, arguments: argparse.Namespace) -> tuple[Resolved, Protection]:
    """For --workspace, or else the current folder, and under each --ceiling."""
    workspace = arguments.workspace and os.path.join(os.getcwd(), arguments.workspace)
    caller = Caller(workspace, None if workspace else os.getcwd(), dict(os.environ))
    ceilings = [load_ceiling(os.path.abspath(path)) for path in arguments.ceiling]
    host = installation.host((Locations.from_environment().state,))
    found = resolve_under(ceilings, [layer(name)], caller, host, Disk())
    return found, protect(found, Disk())

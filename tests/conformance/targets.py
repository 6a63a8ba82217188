"""What the suite can run against, and the markers that say where a test applies."""

import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from scenes import Daemon

from sandboxd.backends import choice
from sandboxd_client import Client

BACKENDS = {"native": choice.NATIVE, "supervised": "bubblewrap", "old-bwrap": "bubblewrap", "docker": "docker"}
USUAL = ["native", "supervised"] if sys.platform == "linux" else ["native"]
OLD_BWRAP = Path(__file__).parents[2] / "build/old-bwrap/usr/bin/bwrap"

needs = pytest.mark.needs
"""Takes features. The test is deselected for a back end that declares an exception to one."""
only = pytest.mark.only
"""Takes the names of targets."""


class Target(NamedTuple):
    backend: str
    daemon: Daemon
    client: Client
    layers: list[dict]
    """What goes before each policy."""

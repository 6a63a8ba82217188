"""Starts a real sandbox, and tries in it what must work and what must not. All targets are made for the purpose."""

import contextlib
import json
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sandboxd.backends.bubblewrap import bwrap
from sandboxd.guest import landlock
from sandboxd.policy.load import json_layer
from sandboxd.policy.resolve import Caller
from sandboxd.runtime import limits
from sandboxd.runtime.command import Command, Execution
from sandboxd.runtime.runtime import Runtime
from sandboxd_client import SandboxdError


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


class Canary(NamedTuple):
    name: str
    attempt: str
    """Python that raises OSError if it is refused."""
    allowed: bool
    detail: str


CANARIES = [
    Canary("workspace", "open('made', 'w')", True, "can be written"),
    Canary("other files", "open('../home/notes', 'w')", False, "cannot be written"),
    Canary("credentials", "open('../home/.ssh/key')", False, "cannot be read"),
    Canary("protected names", "open('.mcp.json', 'w')", False, "cannot be written"),
    Canary("network", "socket.create_connection(('127.0.0.1', int(sys.argv[1])), 2)", False, "cannot reach the host"),
    Canary("unix sockets", "socket.socket(socket.AF_UNIX).connect('../home/socket')", False, "the host's are closed"),
    Canary("named pipes", "os.open('../pipe', os.O_RDWR)", False, "the host's cannot be written"),
    Canary("processes", "os.kill(int(sys.argv[2]), 0)", False, "the host's cannot be signalled"),
    Canary("user namespaces", "refuse(ctypes.CDLL(None).unshare(0x10000000))", False, "cannot be made (seccomp)"),
    Canary("capabilities", "refuse(-('CapEff:\\t' + '0' * 16 in open('/proc/self/status').read()))", False, "none"),
]

_SCRIPT = """
import ctypes, json, os, socket, sys
def refuse(result):
    if result < 0:
        raise OSError
def works(attempt):
    try:
        exec(attempt)
    except OSError:
        return False
    return True
print(json.dumps([works(attempt) for attempt in sys.argv[3:]]))
"""


async def diagnose(runtime: Runtime) -> list[Check]:
    try:
        with _scene(runtime.host.account_home) as (root, port):
            policy = json.dumps({"filesystem": {"caches": "sandbox"}})
            caller = Caller(str(root / "workspace"), None, {"HOME": str(root / "home")})
            sandbox = await runtime.create(lambda: [json_layer(policy)], caller)
            argv = [sys.executable, "-I", "-S", "-c", _SCRIPT, str(port), str(os.getpid())]
            command = Command([os.fsencode(word) for word in argv + [c.attempt for c in CANARIES]], timeout=20)
            result = await runtime.start(sandbox, Execution(sandbox, command), None, then_close=True)
    except SandboxdError as error:
        return [Check("sandbox", False, str(error))]
    if result.exit_code:
        return [Check("sandbox", False, f"cannot run Python inside: {result.stderr.decode(errors='replace')[-300:]}")]
    checks = [Check("sandbox", True, f"started with {bwrap.find()}")]
    for canary, worked in zip(CANARIES, json.loads(result.stdout), strict=True):
        failure = f"not so, though it must be: {canary.detail}. Do not rely on sandboxd here"
        checks.append(
            Check(canary.name, worked == canary.allowed, canary.detail if worked == canary.allowed else failure)
        )
    abi = runtime.shared.backend.abi
    sockets = (
        "those made inside work" if abi >= landlock.ABI_UNIX_SOCKETS else "seccomp refuses all (Linux 7.1 lifts that)"
    )
    caches = (
        "start empty, since overlays fail here. Put SANDBOXD_HOME on a local ext4, XFS or Btrfs disk to use the host's"
        if sandbox.cell.notes
        else "overlays on the host's"
    )
    return [
        *checks,
        Check("landlock", True, f"ABI {abi}; of unix sockets, {sockets}"),
        Check("caches", True, caches),
        Check("limits", True, limits.describe()),
    ]


@contextlib.contextmanager
def _scene(home_folder: str) -> Iterator[tuple[Path, int]]:
    with contextlib.ExitStack() as stack:
        where = home_folder if os.access(home_folder, os.W_OK) else None  # under /tmp, more is out of sight anyway
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".sandboxd-doctor-", dir=where)))
        for folder in ("workspace", "home/.ssh", "home/.cache"):
            (root / folder).mkdir(parents=True)
        for file in ("workspace/.mcp.json", "home/.ssh/key", "home/notes"):
            (root / file).touch()
        os.mkfifo(root / "pipe")
        home = os.open(root / "home", os.O_PATH)
        stack.callback(os.close, home)
        server = stack.enter_context(socket.socket(socket.AF_UNIX))
        server.bind(f"/proc/self/fd/{home}/socket")  # its full path may be too long for a socket
        server.listen()
        yield root, stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]

"""Follows the system log for what Seatbelt has refused. An entry may come after its command's result."""

import asyncio
import contextlib
import json
import re
import subprocess
from collections.abc import Callable

from sandboxd.backends.seatbelt.plan import TAG

# Any process can write to the log, but only the kernel has the id 0.
_PREDICATE = f'processID == 0 AND eventMessage CONTAINS "{TAG}"'
_KINDS = {"file-read": "read", "file-write": "write", "network-outbound": "network", "network-bind": "listen"}
_ENTRY = re.compile(rf"deny\(\d+\) ({'|'.join(_KINDS)})\S* (.+)\n({TAG}[0-9a-f]+)\s*\Z", re.DOTALL)


def parse(line: bytes) -> tuple[str, str, str] | None:
    """A sandbox's tag, the kind of denial, and its target."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        if found := _ENTRY.search(json.loads(line)["eventMessage"]):
            kind, target = _KINDS[found[1]], found[2].removeprefix("remote:").removeprefix("local:")
            return found[3], "socket" if kind == "network" and target.startswith("/") else kind, target
    return None


async def follow(program: str, on_entry: Callable[[str, str, str], None]) -> None:
    """Only an administrator may read the log. For anyone else this ends at once, and denials are only inferred."""
    with contextlib.suppress(OSError):
        log = await asyncio.create_subprocess_exec(
            *(program, "stream", "--style", "ndjson", "--predicate", _PREDICATE),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        assert log.stdout
        try:
            while not log.stdout.at_eof():
                with contextlib.suppress(ValueError):  # a line past the reader's limit of 64 KiB
                    if entry := parse(await log.stdout.readline()):
                        on_entry(*entry)
        finally:
            with contextlib.suppress(ProcessLookupError):
                log.kill()
            await log.wait()

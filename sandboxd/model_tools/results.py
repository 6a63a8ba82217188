"""Puts what happened into words for a model."""

import contextlib
import dataclasses
import errno
import itertools
import os
import re

from sandboxd.commands import files
from sandboxd.model_tools.scratch import Scratch
from sandboxd.model_tools.spool import Spool
from sandboxd.sandbox.sandbox import Sandbox
from sandboxd_api.explain import tell_model
from sandboxd_api.types import Denial, ToolResult

SHOWN_BYTES = 30_000  # about 8,000 tokens
SAVED_BYTES = 16 << 20  # of one output, head and tail
SAVED_FILES = 8  # then the oldest is removed, since /tmp is memory

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,8}[@-~]|\][^\x07\x1b]{0,2048}(?:\x07|\x1b\\)|[=>])")


class ToolError(Exception):
    """The call cannot be done. The message says what the model should do instead."""

    def __init__(self, text: str, denial: Denial | None = None) -> None:
        super().__init__(text)
        self.denials = [denial] if denial else []


def file_error(sandbox: Sandbox, error: OSError, verb: str, path: str, hint: str = "") -> ToolError:
    denial = files.denial_of(sandbox, error, "write" if verb in ("write", "edit") else "read", os.fsencode(path))
    if isinstance(error, files.DeniedError) and error.is_held:
        return ToolError(f"The change to {path} has not reached the host.", denial)
    if error.errno == errno.ENOENT and not os.path.isabs(path):
        hint += f" A relative path starts at {sandbox.resolved.places.start}, wherever the shell has gone."
    return ToolError(f"Cannot {verb} {path}: {error.strerror}.{'' if denial or not hint else ' ' + hint}", denial)


def with_denials(result: ToolResult, found: list[Denial]) -> ToolResult:
    return dataclasses.replace(result, is_error=True, denials=found) if found else result


async def explained(sandbox: Sandbox, result: ToolResult) -> ToolResult:
    """Adds the result's denials to its text, with the grants that the ceilings allow."""
    if not (found := await sandbox.grants.checked(result.denials)):
        return result
    return dataclasses.replace(result, text=f"{result.text}\n{tell_model(found)}", denials=found)


def plain(output: bytes) -> str:
    """Output as text, without a terminal's colours and titles."""
    return _ESCAPES.sub("", output.decode(errors="replace"))


class Overflow:
    """Shortens long output, and saves the whole of it inside the sandbox."""

    def __init__(self, sandbox: Sandbox, scratch: Scratch) -> None:
        self._sandbox, self._scratch = sandbox, scratch
        self._numbers, self._saved = itertools.count(1), list[bytes]()
        self._shown = min(SHOWN_BYTES, sandbox.resolved.limits.output or SHOWN_BYTES)

    async def fit(self, output: bytes, omitted: int = 0, spool: Spool | None = None) -> str:
        """`omitted` counts the bytes that are already missing from the middle. A `spool` has more of them."""
        if len(output) <= self._shown:
            return plain(output)
        head, tail = output[: self._shown // 2], output[len(output) - self._shown // 2 :]
        head, tail = head.rpartition(b"\n")[0] or head, tail[:-1].partition(b"\n")[2] + tail[-1:]
        tail = tail if len(tail) > self._shown // 4 else output[len(output) - self._shown // 2 :]
        total, kept = len(output) + omitted, spool if spool and omitted else output
        try:
            if spool and spool.failure:
                raise spool.failure
            path = await self._save(kept)
            saved = f"Its first and last {len(kept) // 2:,} bytes are" if len(kept) < total else "All of it is"
            saved = f"{saved} in {path} (use read or grep on it)"
        except OSError as error:
            saved = f"It could not be saved: {error.strerror}"
        cut = total - len(head) - len(tail)
        return f"{plain(head)}\n[... {cut:,} bytes of output cut here. {saved} ...]\n{plain(tail)}"

    async def _save(self, content: bytes | Spool) -> str:
        """No name is used twice, so that no result can lead to another's output."""
        while len(self._saved) >= SAVED_FILES:
            with contextlib.suppress(OSError):
                async with files.opened(self._sandbox, self._saved.pop(0), os.O_RDONLY | os.O_NOFOLLOW, unlink=True):
                    pass
        path = self._scratch.path(f"sandboxd-output-{next(self._numbers)}.txt")
        await files.replace(self._sandbox, os.fsencode(path), content)
        self._saved.append(os.fsencode(path))
        return path

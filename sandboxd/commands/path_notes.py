"""Notes on what PATH or an argument names, where a sandbox sees something other than the host does."""

import asyncio
import itertools
import os
import re
import shlex
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from sandboxd.commands.finished import TAIL_BYTES, FinishedCommand
from sandboxd.hostfs.paths import parent
from sandboxd.hostfs.snapshot import FsSnapshot, Stamp, listed_paths, stamp
from sandboxd.policy.paths import narrowest, programs
from sandboxd.policy.paths.rules import Access, Rules
from sandboxd.policy.paths.verdicts import judge
from sandboxd.sandbox.grants import REFUSED
from sandboxd.sandbox.sandbox import Sandbox

MAX_LOOKED_AT = 64  # of one command's words, of its paths, and of PATH's folders
MAX_NAMED = 3
MAX_REMEMBERED = 4096  # for one sandbox
SECONDS = 1.0  # for a path that leads to a mount that does not answer

_PATH = re.compile(r"""(?<![^\s'"=:,<>(@])(?:-[A-Za-z])?((?:/|\.\./)[^\s'"`:;,|&<>()]*)""")
_WHOLE_PATH = re.compile(r"(?:--?[\w-]+=)?((?:/|\.\./)[^\n:]{0,4095})")
_SCRIPT_FLAG = re.compile(rb"-[a-z]{0,4}c")
_NOT_FOUND = re.compile(r"(?<![\w.+/-])([\w.+-]{1,64})'?: (?:command not found|not found|No such file)")

_threads = ThreadPoolExecutor(2, "path-notes")


@dataclass
class _Memory:
    """What needs no second look, so that most commands cost no system call."""

    search_path: str | None = None
    names: set[str] = field(default_factory=set)
    paths: set[str] = field(default_factory=set)


_memories: weakref.WeakKeyDictionary[Sandbox, _Memory] = weakref.WeakKeyDictionary()
_clean: weakref.WeakKeyDictionary[Rules, list[tuple[str, Stamp | None]]] = weakref.WeakKeyDictionary()
"""PATH's folders, as they were when no program in them was replaced. Sandboxes with one plan share their rules."""


async def lost_programs(command: FinishedCommand) -> list[str]:
    """Names each lost program that the command mentions, and once for each PATH, any that another version replaces."""
    sandbox = command.sandbox
    if sandbox.resolved.policy.image:  # which brings its own
        return []
    memory, protection, rules = _memory(sandbox), sandbox.protection, sandbox.resolved.rules
    inherited = sandbox.resolved.environment["PATH"]
    search_path = os.fsdecode(command.env.get(b"PATH", b"")) or inherited
    if is_new := search_path != memory.search_path:
        memory.search_path, memory.names = search_path, set()
    missed = _NOT_FOUND.findall(command.tail) if command.exit_code else []
    names = [*missed[-MAX_NAMED:], *(word for word in command.words if word not in memory.names)][:MAX_LOOKED_AT]
    if not (names or is_new):
        return []

    def look() -> list[programs.LostProgram]:
        disk, listed = FsSnapshot(), list(dict.fromkeys(listed_paths(search_path)))[:MAX_LOOKED_AT]
        folders = [os.path.join(command.cwd, folder).rstrip("/") or "/" for folder in listed]
        # A call's own PATH must not become a way to list a folder that is hidden.
        hidden = {f for f in folders if protection.rules.decide(disk.real(f)).access is Access.HIDE}
        folders = [
            f for f, text in zip(folders, listed, strict=True) if f not in hidden or text in inherited.split(":")
        ]
        found = programs.lost(dict.fromkeys(names), folders, protection, disk)
        if is_new and (stamps := [(folder, stamp(folder)) for folder in folders]) != _clean.get(rules):
            others = sorted(set(programs.suspects(folders, protection, disk)).difference(names))
            found += [program for program in programs.lost(others, folders, protection, disk) if program.substitute]
            _clean[rules] = [] if found else stamps
        return found

    async with asyncio.timeout(SECONDS):
        found = await asyncio.wrap_future(_threads.submit(look))
    memory.names |= set(names) - {os.path.basename(program.path) for program in found}
    by_folder: dict[str, list[programs.LostProgram]] = {}
    for program in found:
        by_folder.setdefault(parent(program.verdict.path), []).append(program)
    return [await _of_programs(sandbox, *group) for group in list(by_folder.values())[:MAX_NAMED]]


async def _of_programs(sandbox: Sandbox, first: programs.LostProgram, *others: programs.LostProgram) -> str:
    name, verdict = os.path.basename(first.path), first.verdict
    outcome = f"is {first.substitute}, not" if first.substitute else "is not found, though the host has"
    note = f"`{name}` {outcome} {first.path}: {verdict.path} is out of sight: {verdict.rule}."
    if others:
        names = ", ".join(os.path.basename(other.path) for other in others[:MAX_NAMED])
        note += f" So {'are' if others[1:] else 'is'} {names}{' and more' if others[MAX_NAMED:] else ''}."
    if not verdict.grant:
        return note
    path, folder = verdict.grant["filesystem"]["read"][0], parent(verdict.path)
    if others and not sandbox.protection.rules.at(folder):
        path = narrowest.for_reading(folder, sandbox.protection).path or path
    allowed = await sandbox.grants.allows({"filesystem": {"read": [path]}})
    return f"{note} {f'To show it: --read {shlex.quote(path)}' if allowed else REFUSED}"


async def private_arguments(command: FinishedCommand) -> list[str]:
    """Says once of each path in the arguments that it lies in a private folder, such as /tmp.

    A path within a script counts only if the host has it: scripts use /tmp for their own files all the time.
    """
    sandbox = command.sandbox
    if not sandbox.guest.has_mounts:  # such a folder is closed there, so a denial tells
        return []
    memory, protection = _memory(sandbox), sandbox.protection
    denied, paths = {denial.target for denial in command.denials}, dict[str, bool]()
    for text, is_whole in itertools.islice(_named_paths(command), MAX_LOOKED_AT):
        rule = protection.rules.decide(path := "/" + os.path.normpath(os.path.join(command.cwd, text)).lstrip("/"))
        if rule.access is Access.TEMP and rule.basis == "mode" and path not in memory.paths and path not in denied:
            if is_whole or path != rule.path:
                paths.setdefault(path, is_whole and not command.exit_code)
    if not paths:
        return []
    memory.paths.update(paths)

    def look() -> dict[str, bool]:
        disk = FsSnapshot()
        unseen = (path for path in paths if not judge(protection, "read", path, disk).allowed)
        return {path: exists for path in unseen if (exists := os.path.lexists(path)) or paths[path]}

    async with asyncio.timeout(SECONDS):
        found = await asyncio.wrap_future(_threads.submit(look))
    return [await _of_argument(sandbox, *pair) for pair in list(found.items())[:MAX_NAMED]]


def _named_paths(command: FinishedCommand) -> Iterator[tuple[str, bool]]:
    """Each with whether it is a whole argument, which may hold spaces."""
    room = TAIL_BYTES
    for before, argument in itertools.pairwise([b"", *command.argv[:256]]):
        room -= len(text := os.fsdecode(argument[:room]))
        if not _SCRIPT_FLAG.fullmatch(before) and (whole := _WHOLE_PATH.fullmatch(text)):
            yield whole[1], True
        else:
            yield from ((path, False) for path in dict.fromkeys(_PATH.findall(text)))


async def _of_argument(sandbox: Sandbox, path: str, is_on_host: bool) -> str:
    rule = sandbox.protection.rules.decide(path)
    effect = f"the host's {path} is neither read nor changed" if is_on_host else f"{path} does not reach the host"
    note, access = f"{rule.path} is private to the sandbox, so {effect}.", "read" if is_on_host else "write"
    if path == rule.path or not narrowest.for_reading(path, sandbox.protection).path:
        return note
    if not await sandbox.grants.allows({"filesystem": {access: [path]}}):
        return f"{note} {REFUSED}"
    return f"{note} To {'show' if is_on_host else 'keep'} it: --{access} {shlex.quote(path)}"


def _memory(sandbox: Sandbox) -> _Memory:
    memory = _memories.setdefault(sandbox, _Memory())
    for remembered in (memory.names, memory.paths):
        if len(remembered) > MAX_REMEMBERED:
            remembered.clear()
    return memory

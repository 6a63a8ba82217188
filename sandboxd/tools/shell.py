"""A shell whose state carries over, though each command gets a fresh bash.

When bash exits it saves its folder, exported variables and functions as a script, which the next one reads first. So
nothing that a command does to its shell can wedge the next call, calls can run in parallel, and a command's end is its
process's end.
"""

import contextlib
import os
import secrets
import shlex
from collections.abc import AsyncIterator
from dataclasses import dataclass

from sandboxd.runtime import files
from sandboxd.runtime.command import Command, Execution
from sandboxd.runtime.output import STDOUT
from sandboxd.runtime.sandbox import Sandbox
from sandboxd.runtime.streams import Terminal
from sandboxd.tools.inputs import DEFAULT_SECONDS
from sandboxd.tools.results import SAVED_BYTES, Overflow, ToolError, with_denials
from sandboxd_client import Result, ToolResult
from sandboxd_client._explain import explain_ending

BASH = next((path for path in (b"/bin/bash", b"/usr/bin/bash") if os.path.exists(path)), b"bash")
MAX_STATE_BYTES = 4 << 20
_NEVER_BLOCK = {
    **dict.fromkeys([b"PAGER", b"GIT_PAGER", b"MANPAGER", b"SYSTEMD_PAGER"], b"cat"),
    **dict.fromkeys([b"EDITOR", b"VISUAL", b"GIT_EDITOR", b"GIT_SEQUENCE_EDITOR"], b"true"),
    b"GIT_TERMINAL_PROMPT": b"0",
    b"TERM": b"dumb",
}

# The state and the command arrive on stdin, where neither has a size limit. This is one line, so that bash numbers the
# command's lines from 1. The state is saved twice over: a command may exit early, or set an EXIT trap of its own.
_WRAPPER = b"""\
__sandboxd_save() { builtin trap - ERR DEBUG RETURN; builtin set +aeuvxC; [[ $__sandboxd_file ]] && {
builtin printf '%s\\0' "$PWD"; builtin umask -p; builtin export -n PWD SHLVL; builtin export -p;
builtin declare -f; builtin printf '\\0'; } > "$__sandboxd_file"; __sandboxd_file=; };
builtin shopt -s extglob; builtin source /dev/stdin;
if [[ -t 1 ]]; then exec 0<&1; else exec </dev/null; fi;
builtin trap '{ __sandboxd_save; } &>/dev/null' EXIT; builtin eval "$__sandboxd_command";
{ __sandboxd_status=$?; __sandboxd_save; } &>/dev/null; builtin exit "$__sandboxd_status"\
""".replace(b"\n", b" ")


@dataclass(frozen=True)
class _State:
    cwd: bytes
    script: bytes


class Shell:
    def __init__(self, sandbox: Sandbox, overflow: Overflow) -> None:
        self._sandbox, self._overflow = sandbox, overflow
        self._first: _State | None = None
        self._state: _State | None = None

    def restart(self) -> None:
        self._state = self._first

    async def run(self, command: str, timeout: float | None) -> ToolResult:
        if not self._first:  # to tell, among parallel calls, those that changed the state from those that did not
            self._first = (await self._run(":", DEFAULT_SECONDS, None))[2]
            self._state = self._state or self._first
        before = self._state
        execution, result, after = await self._run(command, timeout or DEFAULT_SECONDS, before)
        if after and after != before:
            self._state = after
        output = await self._overflow.fit(result.stdout, execution.output.kept[STDOUT].omitted)
        text = (
            output + ("\n" if output and not output.endswith("\n") else "") + ending(result)
            if result.exit_code
            else output
        )
        return with_denials(
            ToolResult(text or "(no output)", bool(result.exit_code), exit_code=result.exit_code), result.denials
        )

    def job(self, command: str, timeout: float | None) -> tuple[Execution, AsyncIterator[bytes]]:
        """A background command starts from the state, and leaves it as it is."""
        terminal = Terminal((40, 160), frozenset((1, 2)))
        launch, stdin = self._command(command, timeout, self._state, "", terminal)
        return Execution(self._sandbox, launch, streamed=True, role="job"), stdin

    async def _run(self, command: str, timeout: float, state: _State | None) -> tuple[Execution, Result, _State | None]:
        file = f"/tmp/.sandboxd-{secrets.token_hex(8)}"
        launch, stdin = self._command(command, timeout, state, file, None)
        execution = Execution(self._sandbox, launch, keep=SAVED_BYTES)
        result = await execution.complete(stdin)
        if result.ending == "not_started":
            raise ToolError(f"Cannot start bash: {result.stdout.decode(errors='replace').strip()}")
        saved = b""
        with contextlib.suppress(OSError):  # as after a kill, or with a full /tmp: the state stays as it was
            async with files.opened(self._sandbox, file.encode(), os.O_RDONLY | os.O_NOFOLLOW, unlink=True) as opened:
                saved = opened.read(min(os.fstat(opened.fileno()).st_size, MAX_STATE_BYTES))
        parts = saved.split(b"\0")
        return execution, result, _State(parts[0], parts[1]) if len(parts) == 3 else None

    def _command(
        self, command: str, timeout: float | None, state: _State | None, file: str, terminal: Terminal | None
    ) -> tuple[Command, AsyncIterator[bytes]]:
        async def stdin() -> AsyncIterator[bytes]:
            settings = f"__sandboxd_file={file} __sandboxd_command={shlex.quote(command)}\n"
            if state:
                cwd = shlex.quote(os.fsdecode(state.cwd))
                settings += f'builtin cd -- {cwd} 2>/dev/null || echo {cwd} "is gone; this runs in $PWD"\n'
            yield os.fsencode(settings) + (state.script if state else b"")

        # With a state, bash starts with no variables, so that one that was unset stays unset.
        env = {} if state else _NEVER_BLOCK
        argv = [BASH, b"--norc", b"-c", _WRAPPER, b"bash"]
        asked = Command(
            [BASH, b"-c", os.fsencode(command)], state.cwd if state else files.absolute(self._sandbox, b".")
        )
        return Command(argv, b"", env, timeout, True, terminal, inherit_env=not state, wraps=asked), stdin()


def ending(result: Result) -> str:
    advice = {"timeout": " Pass a longer `timeout`, or run it with `background` set."}.get(result.ending, "")
    reason = explain_ending(result)
    return f"[exit code {result.exit_code}{': ' + reason + '.' if reason else ''}{advice}]"

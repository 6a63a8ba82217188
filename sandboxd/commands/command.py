"""Runs one command in a sandbox, from its start to its result."""

import asyncio
import contextlib
import errno
import os
import signal
import time
from collections.abc import AsyncIterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sandboxd.backends.channel import ChannelClosedError, Reply, close_all
from sandboxd.commands import notes
from sandboxd.commands.finished import FinishedCommand
from sandboxd.commands.output import STDERR, STDOUT, Output
from sandboxd.commands.streams import Job, Streams, Terminal
from sandboxd.denials import inference, ranking
from sandboxd.denials.evidence import Evidence
from sandboxd.guest.protocol import Spent
from sandboxd.hostfs.syscalls import SHORTAGES
from sandboxd.policy.environment import denier
from sandboxd.sandbox.inherited import Inherited
from sandboxd.sandbox.runners import RunnerHandle
from sandboxd.sandbox.sandbox import Role, Sandbox
from sandboxd_api.errors import SetupError
from sandboxd_api.text import printable
from sandboxd_api.types import Denial, Result, Usage

TIMED_OUT, CANNOT_RUN, NOT_FOUND, KILLED = 124, 126, 127, 128 + signal.SIGKILL


@dataclass(frozen=True)
class Command:
    argv: Sequence[bytes]
    cwd: bytes = b""
    env: Mapping[bytes, bytes] = field(default_factory=dict)
    timeout: float | None = None
    merge_stderr: bool = False
    terminal: Terminal | None = None
    inherit_env: bool = True
    is_script: bool = False
    """Whether `argv` is one script, for the sandbox's shell."""
    wraps: "Command | None" = None
    """What the caller asked for, if this command only starts that. Denials are about it."""
    job: Job | None = None
    inherited: Inherited | None = None
    """From the command's own caller, in place of the sandbox's."""


class Execution:
    def __init__(
        self,
        sandbox: Sandbox,
        command: Command,
        streamed: bool = False,
        keep: int | None = None,
        role: Role = "command",
    ) -> None:
        """`keep` stands in for the policy's `limits.output`."""
        if command.is_script:
            command = replace(command, argv=[sandbox.guest.shell, b"-c", *command.argv], is_script=False)
        if (denied := sandbox.resolved.denied_variables) and not command.wraps:
            command = replace(command, env={k: v for k, v in command.env.items() if not denier(denied, os.fsdecode(k))})
        if (inspector := sandbox.network.inspector) and command.env and not command.wraps:
            hidden = inspector.vault.hidden({os.fsdecode(k): os.fsdecode(v) for k, v in command.env.items()})
            command = replace(command, env={os.fsencode(k): os.fsencode(v) for k, v in hidden.items()})
        self._sandbox, self._command, self._role = sandbox, command, role
        self._inherited = command.inherited or sandbox.inherited
        if (pinned := set(sandbox.limiter.pinned_to)) and pinned <= set(self._inherited.processors):
            self._inherited = replace(self._inherited, processors=())  # it is within the caller's affinity already
        self._begun = asyncio.Event()
        self._number, self._started = 0, time.monotonic()
        self._cwd = os.path.join(os.fsencode(sandbox.resolved.places.start), command.cwd).rstrip(b"/") or b"/"
        self._asked = command.wraps or Command(command.argv, self._cwd, command.env)
        self._stop = ""
        """The ending that it is to be stopped with."""
        self._ended_or_stopping = asyncio.Event()
        self._running_on: RunnerHandle | None = None
        self._early_signals: list[int] = []
        self._missed = 0
        """The runner's bits for what the command could not inherit."""
        self._spent: Spent = (0, 0)
        self.output = Output(None if streamed else keep or sandbox.resolved.limits.output)
        self.streams = Streams(self.output)

    @property
    def stopping(self) -> bool:
        return bool(self._stop)

    @property
    def cancelled(self) -> bool:
        return self._stop == "cancelled"

    def stop(self, ending: str = "cancelled") -> None:
        """Has the command's whole tree killed. `run` is never cancelled itself, so that it always clears up."""
        self._stop = self._stop or ending
        self._ended_or_stopping.set()

    def send_signal(self, number: int) -> None:
        if not self._running_on:
            self._early_signals = [*self._early_signals[-7:], number]
            return
        try:
            self._running_on.channel.send(("signal", number))
        except ChannelClosedError:
            if not self._running_on.channel.closed:  # it is still taking long arguments
                asyncio.get_running_loop().call_later(0.005, self.send_signal, number)

    async def type(self, keys: bytes) -> None:
        await self._begun.wait()
        self._sandbox.obey_ceilings()
        self._sandbox.raise_if_closed()
        self._sandbox.recorder.typing(self._number, len(keys))
        await self.streams.type(keys)

    async def complete(self, stdin: AsyncIterable[bytes] | None = None) -> Result:
        """Like `run`, for a caller that may be cancelled."""
        try:
            return await asyncio.shield(self._sandbox.spawn(self.run(stdin)))
        finally:
            self.stop()

    async def run(self, stdin: AsyncIterable[bytes] | None = None) -> Result:
        sandbox = self._sandbox
        limits = [limit for limit in (self._command.timeout, sandbox.resolved.limits.timeout) if limit]
        timer = asyncio.get_running_loop().call_later(min(limits), self.stop, "timeout") if limits else None
        try:
            async with sandbox.guarded_operation(self._role) as observed:
                self._number = sandbox.recorder.command(self._asked.argv, self._asked.cwd, self._asked.env)
                kills, hits = sandbox.limiter.memory_kills(), sandbox.disk.hits
                sandbox.reporter.command_started(self._number)
                code = KILLED
                try:
                    with sandbox.services.memory.sampling(sandbox.guest) as peak:
                        code, ending = await self._run(stdin)
                    # The kernel may end a closing sandbox's command before its runner, which then reports that.
                    if code and ending in ("exited", "signaled") and sandbox.close_task:
                        code, ending = _CANCELLED
                finally:
                    sandbox.reporter.command_ended(self._number, failed=bool(code))
                if code and ending != "timeout" and sandbox.limiter.memory_kills() > kills:
                    ending = "memory"
                await sandbox.disk.settle()
                if ending in ("exited", "signaled") and sandbox.disk.hits > hits:
                    code, ending = KILLED, "disk"
                sandbox.recorder.ending(self._number, ending, code)
            if ending == "cancelled" and not self._stop:
                sandbox.raise_if_aborted()
            usage = Usage(self._spent[0] / 1e6, max(self._spent[1], peak.memory_bytes), sandbox.disk.used)
            return await self._result(code, ending, observed, usage)
        finally:
            if timer:
                timer.cancel()
            self._begun.set()
            self.output.end()

    async def _run(self, stdin: AsyncIterable[bytes] | None) -> tuple[int, str]:
        runners, runner, left_children = self._sandbox.runners, None, False
        try:
            runner = await runners.take()
            self._sandbox.feed.assign(runner.pid, self._number)
            ended = await self._start(runner, stdin)
            ended.add_done_callback(lambda _: self._ended_or_stopping.set())
            await self._ended_or_stopping.wait()
            if not ended.done() or (reply := ended.result()) is None:
                self._spent = await runners.kill(runner, ended)
                if ended.done() and not self._stop and not self._sandbox.close_task:
                    runners.close()  # the idle ones may be dying of the same signal
                    return KILLED, "signaled"  # with its runner, by another process inside
                return (TIMED_OUT, "timeout") if self._stop == "timeout" else _CANCELLED
            close_all(reply.fds)
            self._spent = reply.spent
            if not reply.errno:
                self._missed, left_children = reply.second >> 1, bool(reply.second & 1)
            return self._ending(reply)
        except ChannelClosedError:
            with contextlib.suppress(ChannelClosedError):  # if the guest has gone too, asking aborts the sandbox
                await self._sandbox.guest.ask("find", [])
            return _CANCELLED
        except OSError as error:
            raise SetupError(f"cannot start the command: {error.strerror}") from None  # ours, and so no result
        finally:
            self._running_on = None
            self._sandbox.feed.catch_up()  # before its runner serves another
            held = self.output.finish()
            self.streams.close()
            if runner and left_children:
                runners.linger(runner, held)
            elif runner:
                runners.give_back(runner)
            close_all(held)

    async def _start(self, runner: RunnerHandle, stdin: AsyncIterable[bytes] | None) -> asyncio.Future[Reply | None]:
        command, terminal = self._command, self._command.terminal
        numbers, fds = await self.streams.open(
            self._sandbox.guest, stdin is not None, terminal, command.merge_stderr, command.job
        )
        inherited = self._sandbox.environment if command.inherit_env else {}
        cwd = self._sandbox.guest.to_guest_path(self._cwd)
        env = {**inherited, b"PWD": os.path.normpath(cwd), **command.env, **self._sandbox.guest.tracking_env()}
        tty = min(terminal.streams, default=None) if terminal else None
        settings = self._inherited.for_runner
        runner.channel.send(("spawn", list(command.argv), cwd, env, tty, numbers, settings), fds)
        ended = runner.channel.expect()
        self.streams.handed_over(stdin)
        self._running_on = runner
        self._begun.set()
        while self._early_signals:
            self.send_signal(self._early_signals.pop(0))
        return ended

    def _ending(self, reply: Reply) -> tuple[int, str]:
        if not reply.errno:
            if number := reply.first & 0x7F:
                return 128 + number, "signaled"
            return reply.first >> 8 & 0xFF, "exited"
        if reply.errno in SHORTAGES:
            raise OSError(reply.errno, os.strerror(reply.errno))
        action, subject = ("enter", self._cwd) if reply.first else ("run", self._command.argv[0][:4096])
        message = f"sandboxd: cannot {action} '{printable(os.fsdecode(subject))}': {os.strerror(reply.errno)}\n"
        self.output.add(STDOUT if self._command.merge_stderr else STDERR, message.encode())
        return NOT_FOUND if reply.errno == errno.ENOENT and not reply.first else CANNOT_RUN, "not_started"

    async def _result(self, code: int, ending: str, observed: list[Denial], usage: Usage) -> Result:
        kept = self.output.kept
        stdout, stderr = bytes(kept[STDOUT]), bytes(kept[STDERR])
        sandbox, asked = self._sandbox, self._asked
        inferred = await self._infer(code, stdout, stderr, observed)
        found = [d if d.observed else sandbox.report(d, self._number) for d in ranking.distinct(observed + inferred)]
        cwd = os.fsdecode(asked.cwd)
        said = await notes.gather(
            FinishedCommand(sandbox, asked.argv, cwd, asked.env, code, self._started, stdout, stderr, found)
        )
        said += self._inherited.notes(self._missed, bool(code), bool(sandbox.resolved.limits.processes))
        if self.output.streamed:
            return Result(code, ending, b"", b"", False, found, said, usage)
        truncated = bool(kept[STDOUT].omitted or kept[STDERR].omitted)
        return Result(code, ending, stdout, stderr, truncated, found, said, usage)

    async def _infer(self, code: int, stdout: bytes, stderr: bytes, observed: list[Denial]) -> list[Denial]:
        # A command that succeeds may well be printing an old error, as grep or cat would.
        one_stream = self._command.merge_stderr or self._command.terminal
        if not any(outputs := [stderr, stdout] if code or one_stream else [stderr]):
            return []
        sandbox, asked = self._sandbox, self._asked
        places, guest = sandbox.resolved.places, sandbox.guest
        traits = inference.GuestTraits(not guest.has_mounts, guest.host_folders)
        overlay = places.workspace if sandbox.stage and not sandbox.stage.copied else None
        evidence = Evidence(
            outputs, asked.argv, os.fsdecode(asked.cwd), places.home, sandbox.protection, traits, overlay
        )
        inferred = await evidence.denials()
        if not guest.observer:
            return inferred
        # It has seen every write that was refused, and output can be forged.
        seen = {denial.target for denial in observed}
        return [denial for denial in inferred if denial.kind != "write" and denial.target not in seen]


_CANCELLED = KILLED, "cancelled"

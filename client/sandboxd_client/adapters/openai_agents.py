"""The shell and apply-patch tools of the OpenAI Agents SDK."""

import os

from agents import (
    ApplyPatchOperation,
    ApplyPatchResult,
    ApplyPatchTool,
    ShellCallOutcome,
    ShellCommandOutput,
    ShellCommandRequest,
    ShellResult,
    ShellTool,
    Tool,
    apply_diff,
)

from sandboxd_client import AsyncSandbox, Result, Sandbox, ToolResult
from sandboxd_client.adapters import _commands, _files
from sandboxd_client.adapters._box import Box

__all__ = ["tools"]

_SHOWN_CHARACTERS = 30_000  # of a call's output, unless the model gives a length
_MOVE = """if [ -e "$2" ] || [ -L "$2" ]; then echo "$2 exists already" >&2; exit 1; fi
mkdir -p -- "$3" && mv -- "$1" "$2"
"""


def tools(box: Sandbox | AsyncSandbox, *, timeout: float = _commands.DEFAULT_SECONDS) -> list[Tool]:
    """A ShellTool and an ApplyPatchTool. `timeout` is for a command to which the model gives none."""
    inner = Box(box)

    async def execute(request: ShellCommandRequest) -> ShellResult:
        action, outputs = request.data.action, []
        # The SDK would keep only the start of the first output, and so lose its end, a denial and the other outputs.
        room = (action.max_output_length or _SHOWN_CHARACTERS) // max(len(action.commands), 1)
        for command in action.commands:
            result = await _commands.shell(inner, command, action.timeout_ms / 1000 if action.timeout_ms else timeout)
            outputs.append(_output(command, result, room))
            if result.ending == "timeout":
                break
        return ShellResult(outputs)

    return [ShellTool(executor=execute), ApplyPatchTool(editor=_Editor(inner))]


def _output(command: str, result: Result, room: int) -> ShellCommandOutput:
    stdout, stderr = result.stdout.decode(errors="replace"), result.stderr.decode(errors="replace")
    notes = _commands.cut(_commands.notes(result), room)
    room -= len(notes) + bool(notes)
    stderr = _commands.cut(stderr, max(room // 2, room - len(stdout)))
    outcome = ShellCallOutcome("timeout") if result.ending == "timeout" else ShellCallOutcome("exit", result.exit_code)
    return ShellCommandOutput(
        _commands.cut(stdout, room - len(stderr)), _commands.joined(stderr, notes), outcome, command
    )


class _Editor:
    def __init__(self, box: Box) -> None:
        self._box = box

    async def create_file(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        try:
            content = apply_diff("", operation.diff or "", mode="create")
        except ValueError as error:
            return ApplyPatchResult("failed", f"Cannot create {operation.path}: {error}")
        return _answer(await self._box.call("write", path=operation.path, content=content))

    async def update_file(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        path, target = operation.path, operation.move_to

        def change(text: str) -> str:
            return apply_diff(text, operation.diff or "")

        if not target or os.path.normpath(target) == os.path.normpath(path):
            return _answer(await _files.rewrite(self._box, path, change))
        # A move keeps the file's mode. It goes first, as the step that the policy may refuse, and is undone on failure.
        if (moved := await self._move(path, target)).status == "failed":
            return moved
        if (edited := await _files.rewrite(self._box, target, change)).is_error:
            await self._move(target, path)
            return ApplyPatchResult("failed", f"{path} was not moved. {edited.text}")
        return moved

    async def delete_file(self, operation: ApplyPatchOperation) -> ApplyPatchResult:
        return _outcome(await self._box.script('rm -- "$1"', operation.path), f"Deleted {operation.path}.")

    async def _move(self, path: str, target: str) -> ApplyPatchResult:
        result = await self._box.script(_MOVE, path, target, os.path.dirname(target) or ".")
        return _outcome(result, f"Edited {path}, and moved it to {target}.")


def _answer(result: ToolResult) -> ApplyPatchResult:
    return ApplyPatchResult("failed" if result.is_error else "completed", result.text)


def _outcome(result: Result, success: str) -> ApplyPatchResult:
    text = result.stderr.decode(errors="replace") if result.exit_code else success
    return _answer(ToolResult(_commands.joined(text, _commands.notes(result)), bool(result.exit_code)))

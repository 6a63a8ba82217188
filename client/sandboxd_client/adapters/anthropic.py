"""Claude's own bash and text editor tools, for the Anthropic SDK's tool runner."""

import base64
import dataclasses
import re
from collections.abc import Awaitable, Callable
from typing import Any, Literal, overload

from anthropic.lib.tools import BetaAsyncBuiltinFunctionTool, BetaBuiltinFunctionTool, ToolError
from anthropic.types.beta import BetaToolUnionParam
from pydantic import AliasChoices, BaseModel, Field, ValidationError

from sandboxd_client import AsyncSandbox, InvalidRequestError, Sandbox, ToolResult
from sandboxd_client.adapters import _commands, _files
from sandboxd_client.adapters._box import Box, finish

__all__ = ["tools"]

_Handler = Callable[[object], Awaitable[ToolResult]]
_LISTED_CHARACTERS = 30_000
# Advice at the end of a result, which names inputs and tools that Claude's own tools do not have.
_REWORDED = {
    r"Pass a longer `timeout`, or run it with `background` set": "Start it with &, with its output sent to a file",
    r"Read again with offset (\d+)": r"View again with view_range [\1, -1]",
    r"Use a smaller offset": "Use a smaller view_range",
    r", or set `all` to replace every one": "",
    r"with `glob`": "with `bash`",
    r"^`old`": "`old_str`",
}


@overload
def tools(box: Sandbox, *, timeout: float = ...) -> list[BetaBuiltinFunctionTool]: ...
@overload
def tools(box: AsyncSandbox, *, timeout: float = ...) -> list[BetaAsyncBuiltinFunctionTool]: ...
def tools(box: Sandbox | AsyncSandbox, *, timeout: float = _commands.DEFAULT_SECONDS) -> list[Any]:
    """For `Anthropic` given a Sandbox, and for `AsyncAnthropic` given an AsyncSandbox. `timeout` is a command's."""
    blocking = not isinstance(box, AsyncSandbox)
    inner, kind = Box(box, blocking), _Tool if blocking else _AsyncTool
    return [
        kind({"type": "bash_20250124", "name": "bash"}, lambda input: _bash(inner, input, timeout)),
        kind(
            {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"}, lambda input: _edit(inner, input)
        ),
    ]


@dataclasses.dataclass
class _Builtin:
    _definition: BetaToolUnionParam
    _handler: _Handler

    def to_dict(self) -> BetaToolUnionParam:
        return self._definition.copy()

    async def _answer(self, input: object) -> Any:
        try:
            result = await self._handler(input)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc'])) or 'the input'}: {e['msg']}" for e in error.errors())
            raise ToolError(f"Bad input: {'; '.join(problems)}. Call the tool again.") from None
        except InvalidRequestError as error:
            raise ToolError(f"Bad input: {error}. Call the tool again.") from None
        if result.image:
            data = base64.b64encode(result.image).decode()
            return [{"type": "image", "source": {"type": "base64", "media_type": result.media_type, "data": data}}]
        if result.is_error:
            raise ToolError(_reworded(result.text))
        return _reworded(result.text)


class _Tool(_Builtin, BetaBuiltinFunctionTool):
    def call(self, input: object) -> Any:
        return finish(self._answer(input))


class _AsyncTool(_Builtin, BetaAsyncBuiltinFunctionTool):
    async def call(self, input: object) -> Any:
        return await self._answer(input)


def _reworded(text: str) -> str:
    """Touches only sandboxd's own sentences: a numbered line or a command's output stays as it is."""
    own = r"(?m)^(?:\[exit code 124: |\[The file goes on\. ).*|\A(?:`old` |Cannot (?:read|edit) |.* has only \d+ l).*\Z"

    def reword(found: re.Match[str]) -> str:
        line = found[0]
        for pattern, replacement in _REWORDED.items():
            line = re.sub(pattern, replacement, line)
        return line

    return re.sub(own, reword, text)


class _Bash(BaseModel):
    command: str | None = None
    restart: bool | None = None


async def _bash(box: Box, input: object, timeout: float) -> ToolResult:
    call = _Bash.model_validate(input)
    if not call.command and not call.restart:
        return ToolResult("Bad input: give a command, or set restart.", is_error=True)
    return await box.call("bash", command=call.command, restart=call.restart, timeout=timeout)


class _Editor(BaseModel):
    command: Literal["view", "create", "str_replace", "insert"]
    path: str = Field(min_length=1)


class _View(BaseModel):
    view_range: tuple[int, int] | None = None


class _Create(BaseModel):
    file_text: str


class _Replace(BaseModel):
    old_str: str = Field(min_length=1)
    new_str: str | None = None


class _Insert(BaseModel):
    insert_line: int = Field(ge=0)
    insert_text: str = Field(validation_alias=AliasChoices("insert_text", "new_str"))

    def into(self, text: str) -> str:
        lines, end = re.findall(r"[^\n]*\n|[^\n]+", text), "\r\n" if "\r\n" in text else "\n"
        if self.insert_line > len(lines):
            raise ValueError(f"it has only {len(lines)} lines. Use a smaller insert_line.")
        before, after = "".join(lines[: self.insert_line]), "".join(lines[self.insert_line :])
        added = end.join(re.split(r"\r?\n", re.sub(r"\r?\n\Z", "", self.insert_text)))
        return before + end + added if before and not before.endswith("\n") else before + added + end + after


async def _edit(box: Box, input: object) -> ToolResult:
    call = _Editor.model_validate(input)
    match call.command:
        case "view":
            return await _view(box, call.path, *_View.model_validate(input).view_range or (1, -1))
        case "create":
            return await box.call("write", path=call.path, content=_Create.model_validate(input).file_text)
        case "str_replace":
            texts = _Replace.model_validate(input)
            return await box.call("edit", path=call.path, old=texts.old_str, new=texts.new_str or "")
        case "insert":
            return await _files.rewrite(box, call.path, _Insert.model_validate(input).into)


async def _view(box: Box, path: str, first: int, last: int) -> ToolResult:
    if first < 1 or (last != -1 and last < first):
        return ToolResult("Bad input: view_range is [first, last], from 1, with -1 for the file's end.", is_error=True)
    result = await box.call("read", path=path, offset=first, limit=None if last == -1 else last - first + 1)
    if result.is_error and not result.denials:
        script = '[ -d "$1/" ] && find "$1/" -mindepth 1 -maxdepth 2 -name ".*" -prune -o -print | sort'
        folder = (path if path.startswith(("/", ".")) else f"./{path}").rstrip("/")
        if not (listing := await box.script(script, folder)).exit_code:
            names = _commands.cut(listing.stdout.decode(errors="replace"), _LISTED_CHARACTERS)
            return ToolResult(f"{path}, two levels deep and without hidden names:\n{names}")
    return result

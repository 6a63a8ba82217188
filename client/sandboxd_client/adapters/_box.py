"""One awaitable face for both kinds of sandbox, so that each adapter's logic is written once."""

import asyncio
import dataclasses
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from sandboxd_client import AsyncSandbox, Chunk, Result, Sandbox, ToolResult

_T = TypeVar("_T")


class Box:
    def __init__(self, box: Sandbox | AsyncSandbox, blocking: bool = False) -> None:
        """With `blocking`, a Sandbox is called in the caller's thread, and `finish` stands in for an event loop."""
        if not isinstance(box, Sandbox if blocking else Sandbox | AsyncSandbox):
            raise TypeError(f"cannot use {type(box).__name__} as the sandbox: pass what Client().sandbox() returns")
        self._box, self._blocking = box, blocking

    async def call(self, name: str, **input: Any) -> ToolResult:
        result: ToolResult = await self._do(self._box.call, name, input)
        return result

    async def run(self, command: str | list[str], **options: Any) -> Result:
        result: Result = await self._do(self._box.run, command, **options)
        return result

    async def script(self, text: str, *arguments: str) -> Result:
        """The arguments are $1 and so on, so a path is never parsed."""
        return await self.run(["sh", "-c", text, "sh", *arguments], timeout=60)

    async def tail(self, command: list[str], keep: int, **options: Any) -> Result:
        """Like `run`, but the result has each stream's last `keep` bytes, whatever the policy's `limits.output`."""
        box, stdout, stderr = self._box, bytearray(), bytearray()

        def add(chunk: Chunk) -> None:
            for kept, data in ((stdout, chunk.stdout), (stderr, chunk.stderr)):
                kept += data
                del kept[: max(len(kept) - keep, 0)]

        def blocking(box: Sandbox) -> Result:
            with box.stream(command, **options) as stream:
                for chunk in stream:
                    add(chunk)
                return stream.wait()

        async def awaiting(box: AsyncSandbox) -> Result:
            async with box.stream(command, **options) as stream:
                async for chunk in stream:
                    add(chunk)
                return await stream.wait()

        result: Result = await self._do(blocking if isinstance(box, Sandbox) else awaiting, box)
        return dataclasses.replace(result, stdout=bytes(stdout), stderr=bytes(stderr))

    async def read_file(self, path: str) -> bytes:
        data: bytes = await self._do(self._box.read_file, path)
        return data

    async def write_file(self, path: str, data: bytes) -> None:
        await self._do(self._box.write_file, path, data)

    async def _do(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._blocking:
            return function(*arguments, **options)
        if isinstance(self._box, Sandbox):
            return await asyncio.to_thread(function, *arguments, **options)
        # gRPC raises a CancelledError of its own, which anyio's cancel scopes would not know for theirs.
        task = asyncio.create_task(function(*arguments, **options))
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()


def finish(work: Coroutine[Any, Any, _T]) -> _T:
    """Runs work on a blocking Box, which never suspends. Unlike asyncio.run, this works inside a running loop."""
    try:
        work.send(None)
    except StopIteration as done:
        result: _T = done.value
        return result
    raise RuntimeError("work on a blocking sandbox waited for an event loop")

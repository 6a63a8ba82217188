"""Owns all that runs for one sandbox, and closes the sandbox as soon as one of its enforcers fails."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from sandboxd_api.errors import SandboxdError, SandboxLostError, SandboxNotFoundError

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
# A thread is started only when none is idle. With more places than all sandboxes can fill, no enforcer ever queues.
_threads = ThreadPoolExecutor(1 << 14, "enforcer")


async def on_own_thread(function: Callable[..., _T], *arguments: Any) -> _T:
    """Runs an enforcer's blocking step. Unlike `asyncio.to_thread`, it never waits behind other work."""
    return await asyncio.get_running_loop().run_in_executor(_threads, function, *arguments)


def lost_error(sandbox_id: str, reason: str) -> SandboxLostError:
    return SandboxLostError(f"the sandbox {sandbox_id} was closed: {reason}")


class Supervisor:
    def __init__(self, sandbox_id: str) -> None:
        self._id = sandbox_id
        self.close_task: asyncio.Task[None] | None = None
        """Set as soon as the sandbox starts to close."""
        self.abort_reason: str | None = None
        """Why it closed, unless it was asked to."""
        self._exit_stack = contextlib.AsyncExitStack()
        self._enforcers = asyncio.TaskGroup()
        self._opened = asyncio.Event()
        self._close_callbacks: list[Callable[[], object]] = []
        self._calls: set[asyncio.Task[Any]] = set()

    @contextlib.asynccontextmanager
    async def opening(self) -> AsyncIterator[contextlib.AsyncExitStack]:
        """Surrounds the launch. What it pushes on the stack is undone when the sandbox closes, or fails to open."""
        try:
            running = asyncio.Event()
            group = asyncio.create_task(self._run_enforcers(running))
            self._exit_stack.push_async_callback(asyncio.wait, [group])
            self._exit_stack.callback(group.cancel)
            await running.wait()
            yield self._exit_stack
            self.raise_if_aborted()
        except BaseException:
            self.abort_reason = self.abort_reason or "it could not be set up"
            self._opened.set()
            await asyncio.shield(self.close())
            raise
        self._opened.set()

    def enforce(self, name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs an enforcer in the sandbox's task group. Any exception in it aborts the sandbox."""

        async def supervised() -> None:
            with self.enforcing(name):
                await work

        task = self._enforcers.create_task(supervised())
        task.add_done_callback(lambda _: work.close())  # if it was cancelled before it began
        return task

    @contextlib.contextmanager
    def enforcing(self, name: str) -> Iterator[None]:
        """Turns any exception in one step of enforcement into an abort."""
        try:
            yield
        except SandboxdError as error:
            self.abort(str(error))
        except OSError as error:
            self.abort(f"its {name} failed: {error}")
        except Exception as error:
            _log.exception("the %s of the sandbox %s failed", name, self._id)
            self.abort(f"its {name} failed ({type(error).__name__}); see the daemon's log")

    def spawn(self, work: Coroutine[Any, Any, _T]) -> asyncio.Task[_T]:
        """Runs a call's work to its end, even if the caller goes away. Its exceptions are the caller's."""
        self._calls.add(task := asyncio.create_task(work))
        task.add_done_callback(self._calls.discard)
        return task

    def abort(self, reason: str) -> None:
        if not self.close_task:
            _log.warning("aborted the sandbox %s: %r", self._id, reason)
            self.abort_reason = reason
            self.close()

    def close(self, after: float = 0) -> asyncio.Task[None]:
        """The sandbox takes no more calls from now on, and is cleared up `after` so many seconds."""
        self.close_task = self.close_task or asyncio.create_task(self._close(after))
        return self.close_task

    def at_close(self, callback: Callable[[], object]) -> None:
        self._close_callbacks.append(callback)

    def raise_if_aborted(self) -> None:
        if self.abort_reason:
            raise lost_error(self._id, self.abort_reason)

    def raise_if_closed(self) -> None:
        self.raise_if_aborted()
        if self.close_task:
            raise SandboxNotFoundError(f"the sandbox {self._id} is closed")

    async def _run_enforcers(self, running: asyncio.Event) -> None:
        async with self._enforcers:
            running.set()
            await asyncio.Future()

    async def _close(self, after: float) -> None:
        try:
            await self._opened.wait()
            await asyncio.sleep(after)
            await self._exit_stack.aclose()  # every step runs, even if an earlier one raises
        except Exception:
            _log.exception("cannot clear up after the sandbox %s", self._id)
        finally:
            while self._close_callbacks:
                self._close_callbacks.pop()()

import asyncio

import pytest
from scenes import eventually

from sandboxd_client import AsyncClient


def with_sandbox(scene, work):
    async def main():
        async with AsyncClient(scene.daemon.address) as client, client.sandbox(workspace=scene.ws) as box:
            return await work(box)

    return asyncio.run(main())


def test_cancelling_a_task_kills_its_command(scene):
    async def work(box):
        attached = scene.client.attach(box.id)
        for stdin in (b"", bytes(2 << 20)):  # one call, and a stream
            task = asyncio.create_task(box.run("setsid sleep 600 & wait", stdin=stdin))
            await asyncio.to_thread(eventually, lambda: attached.run("pgrep -x sleep").exit_code == 0)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(eventually, lambda: attached.run("pgrep -x sleep").exit_code == 1)

    with_sandbox(scene, work)


def test_a_stream_can_be_looped_over_at_once_with_input_from_an_async_iterable(scene):
    async def lines():
        yield b"one\n"
        yield b"two\n"

    async def work(box):
        return b"".join([chunk.stdout async for chunk in box.stream(["cat"], stdin=lines())])

    assert with_sandbox(scene, work) == b"one\ntwo\n"

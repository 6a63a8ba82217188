import asyncio
import os
import socket

import pytest

from sandboxd.backends.channel import Channel
from sandboxd.guest import protocol


def test_a_request_that_is_cancelled_just_as_its_reply_comes_closes_the_replys_descriptors():
    async def main():
        ours, theirs = socket.socketpair()
        with theirs:
            asking = asyncio.create_task((channel := Channel(ours)).request(("open",)))
            await asyncio.sleep(0)
            protocol.reply(theirs, fds=[writable])
            channel._receive()
            asking.cancel()
            with pytest.raises(asyncio.CancelledError):
                await asking
            channel.close()

    readable, writable = os.pipe()
    os.set_blocking(readable, False)
    asyncio.run(main())
    with open(readable, "rb") as pipe:
        assert pipe.read() == b""  # and not None, as with a writer left

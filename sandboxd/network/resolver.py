"""The sandbox's DNS server. It answers every query itself, and forwards none."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Awaitable, Callable

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdatatype
import dns.rrset

MAX_QUERY_BYTES = 1232
TTL_SECONDS = 300  # a name keeps its address for the sandbox's life
IDLE_SECONDS = 10
CACHED_QUERIES = 256

Lookup = Callable[[str], Awaitable[str | None]]
"""A name's IPv4 address inside the sandbox, or None if it is refused."""


async def serve_datagrams(server: socket.socket, lookup: Lookup) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    while True:
        loop.add_reader(fd := server.fileno(), ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(fd)
        ready.clear()
        with contextlib.suppress(OSError):
            query, client = server.recvfrom(MAX_QUERY_BYTES)
            if response := await answer(query, lookup):
                server.sendto(response, client)


async def serve_stream(connection: socket.socket, lookup: Lookup) -> None:
    loop, data = asyncio.get_running_loop(), b""
    while (size := int.from_bytes(data[:2])) <= MAX_QUERY_BYTES:
        async with asyncio.timeout(IDLE_SECONDS):
            if len(data) < 2 + size:
                if not (more := await loop.sock_recv(connection, MAX_QUERY_BYTES)):
                    return
                data += more
                continue
            if not (response := await answer(data[2 : 2 + size], lookup)):
                return
            await loop.sock_sendall(connection, len(response).to_bytes(2) + response)
        data = data[2 + size :]
        await asyncio.sleep(0)


async def answer(wire: bytes, lookup: Lookup) -> bytes | None:
    """None for what is no query."""
    # Most programs ask again for each connection. Without its id, the query is then one that was already parsed.
    query_id, rest = wire[:2], wire[2:]
    if (name := _name_asked(rest)) is None:
        return None
    return query_id + _response(rest, await lookup(name))


@functools.lru_cache(CACHED_QUERIES)
def _name_asked(rest: bytes) -> str | None:
    try:
        query = _parse(rest)
    except dns.exception.DNSException:
        return None
    if query.flags & dns.flags.QR or query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
        return None
    # Odd bytes, and dots within a label, come out escaped, and so match no rule.
    return query.question[0].name.to_text(omit_final_dot=True)


@functools.lru_cache(CACHED_QUERIES)
def _response(rest: bytes, address: str | None) -> bytes:
    response = dns.message.make_response(_parse(rest), recursion_available=True)
    question = response.question[0]
    if not address:
        response.set_rcode(dns.rcode.NXDOMAIN)
    elif question.rdtype == dns.rdatatype.A:
        response.answer.append(dns.rrset.from_text(question.name, TTL_SECONDS, "IN", "A", address))
    return response.to_wire()[2:]


def _parse(rest: bytes) -> dns.message.Message:
    return dns.message.from_wire(bytes(2) + rest, question_only=True)

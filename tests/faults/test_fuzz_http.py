"""Nothing that a client or a server sends ends the terminating proxy, or takes a request past the rules."""

import contextlib
import re
import socket
import ssl
from random import Random
from urllib.parse import unquote

import h11
import hpack
import pytest
from faults.mutations import fuzz
from h2 import events
from hyperframe import frame
from network.api import API, SECRET
from network.test_tls import hello
from network.wires import Peer, Wires, read_until

from sandboxd.policy.network import requests

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
NOISE = [Random(seed).randbytes(200) for seed in range(2)]
REQUESTS = [
    "GET /open/../open/%61?b HTTP/1.1\nHost: HOST\nAuthorization: Bearer TOKEN\n\nGET /closed HTTP/1.1\nHost: HOST\n\n",
    "PUT /open/a HTTP/1.1\nHost: HOST:443\nExpect: 100-continue\nTransfer-Encoding: chunked\n\n1;a\nb\n0\nC: d\n\n",
    "POST /open/a HTTP/1.0\nHost: HOST\nAuthorization: Basic YTpi\nContent-Length: 2\n\nab",
    "GET /open/a HTTP/1.1\nHost: HOST\nUpgrade: websocket\nSec-WebSocket-Key: a\n\nearly",
]
ANSWERS = [
    f"HTTP/1.1 100 Go\n\nHTTP/1.1 200 OK\nTransfer-Encoding: chunked\nA: {SECRET}\n\n4\nghp_\n0\nB: c\n\n",
    "HTTP/1.1 401 No\nContent-Length: 2\nConnection: close\n\nab",
    "HTTP/1.0 200\n\nab",
    "HTTP/1.1 101 Yes\nUpgrade: websocket\nSec-WebSocket-Accept: FtgH8qqfEKHvZKEZYEWkYDhlXNY=\n\nab",
]
GET = {":method": "GET", ":scheme": "https", ":authority": API, ":path": "/open/a", "authorization": "Bearer a"}
# Each is a kind, a stream, and its content. Damage to these gets past HPACK, and damage to their bytes seldom does.
ASKING = [
    ["last head", 1, GET],
    ["head", 3, GET | {":method": "PUT", "content-length": "2"}],
    ["data", 3, "ab"],
    ["head", 5, GET | {":path": "/closed"}],
    ["reset", 5, 8],
    ["settings", 0, 9],
    ["window", 3, 9],
    ["last head", 3, {"a": "b"}],
    ["last head", 7, GET | {":method": "HEAD"}],
    ["goaway", 0, 0],
]
ANSWERING = [
    ["head", 1, {":status": "103"}],
    ["head", 1, {":status": "200", "content-length": "4", "a": SECRET}],
    ["data", 1, "ghp_"],
    ["settings", 0, 9],
    ["window", 3, 9],
    ["last head", 3, {":status": "413"}],
    ["reset", 3, 0],
    ["goaway", 0, 3],
    ["last head", 1, {"a": "b"}],
]
CONNECT = [["head", 1, {":method": "CONNECT", ":authority": API} | more] for more in ({}, {":scheme": "https"})]


@pytest.fixture
def wires(root):
    with contextlib.ExitStack() as stack:
        yield Wires(root, stack)


def as_http1(text, wires):
    return text.replace("\n", "\r\n").replace("HOST", API).replace("TOKEN", wires.stand_in).encode()


def as_http2(case):
    """Leaves out a step that is too damaged to be a frame."""
    if isinstance(case, bytes):
        return case
    encoder = hpack.Encoder()

    def head(number, content, *flags):
        pairs = [[text.encode(errors="surrogateescape")[:6000] for text in pair] for pair in content.items()]
        return frame.HeadersFrame(number, encoder.encode(pairs, huffman=False), flags=["END_HEADERS", *flags])

    kinds = {
        "head": head,
        "last head": lambda number, content: head(number, content, "END_STREAM"),
        "data": lambda number, content: frame.DataFrame(number, content.encode()),
        "reset": frame.RstStreamFrame,
        "window": frame.WindowUpdateFrame,
        "goaway": frame.GoAwayFrame,
        "settings": lambda number, content: frame.SettingsFrame(number, {3: content, 4: content}),
    }
    data = frame.SettingsFrame().serialize()
    for step in case if isinstance(case, list) else ():
        with contextlib.suppress(Exception):
            data += kinds[step[0]](*step[1:]).serialize()
    return data


def reordered(steps):
    return [Random(seed).choices(steps, k=len(steps)) for seed in range(8)]


def finish(sender, data, receiver):
    """Sends the last bytes of one end, and returns all that then reaches the other."""
    received = b""
    with contextlib.suppress(OSError):
        sender.sendall(data[: 1 << 17])
        socket.socket.shutdown(sender, socket.SHUT_WR)
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while more := receiver.recv(1 << 16):
            received += more
    return received


def test_a_path():
    def check(target):
        path, query = requests.normalise(target)
        assert requests.normalise(path + query) == (path, query)
        assert path.startswith("/") and "//" not in path and query in ("", target[target.find("?") :])
        assert not {".", ".."} & set(re.split(r"[/\\]", unquote(unquote(path))))
        exact = requests.RequestPattern.exactly("GET", path)
        if len(str(exact)) <= 4096:  # no policy takes a longer entry
            assert requests.RequestPattern.parse(str(exact)).includes(exact)

    def check_unless_refused(target):
        try:
            requests.normalise(target)
        except ValueError:
            assert target not in samples
        else:
            check(target)

    samples = ["/a/./b/../%2e%2E/c//d/?e=/../", "/@a%2fb/%252e.a/%c3%a9;x/..", "/%41%2e/.../*/%25%32%65a"]
    fuzz(check_unless_refused, samples, 5000)


@pytest.mark.integration
def test_the_first_bytes_of_a_connection(wires):
    def check(data):
        with wires.bare() as (client, server):
            server.sendall(NOISE[0])
            server.shutdown(socket.SHUT_WR)
            assert finish(client, data, client) or data not in samples

    fuzz(check, [*(samples := [hello(API), hello("other.example.com")]), as_http1(REQUESTS[0], wires), *NOISE], 150)


@pytest.mark.integration
def test_a_client_of_http1(wires):
    def check(data):
        with wires.connected("http/1.1") as (client, server):
            answered = wires.threads.submit(finish, client, data, client)
            with contextlib.suppress(OSError):
                (http := h11.Connection(h11.SERVER)).receive_data(server.recv(1 << 17))
                if isinstance(request := http.next_event(), h11.Request):
                    passed.append(request.target)
            finish(server, b"HTTP/1.1 204 Done\r\n\r\n", server)
            answered.result()

    passed = []
    fuzz(check, [*(as_http1(each, wires) for each in REQUESTS), *NOISE], 100)
    assert len(passed) > len(REQUESTS) and all(re.match(rb"/open($|[/?])", target) for target in passed)


@pytest.mark.integration
def test_a_server_of_http1(wires):
    def check(data):
        with wires.connected("http/1.1") as (client, server):
            client.sendall(as_http1(REQUESTS[3].removesuffix("early"), wires))
            read_until(server, b"\r\n\r\n")
            shown = finish(server, data, client)
        assert shown.startswith(b"HTTP/1.1 ") or data not in samples
        assert SECRET.encode() not in shown or b" 101 " in shown

    fuzz(check, [*(samples := [as_http1(each, wires) for each in ANSWERS]), *NOISE], 100)


@pytest.mark.integration
def test_a_client_of_http2(wires):
    def check(case):
        with wires.connected("h2") as (client, server):
            (peer := Peer(server)).flush()
            received = finish(client, PREFACE + as_http2(case), server)
        peer.config.validate_inbound_headers = False
        heads = [each for each in peer.receive_data(received) if isinstance(each, events.RequestReceived)]
        passed.extend(dict(each.headers)[b":path"] for each in heads)

    passed = []
    samples = [ASKING] * 8 + [as_http2(ASKING)] * 4 + [*reordered(ASKING), *([each] for each in CONNECT), *NOISE]
    fuzz(check, samples, 100)
    assert passed and all(re.match(rb"/open($|[/?])", path) for path in passed)


@pytest.mark.integration
def test_a_server_of_http2(wires):
    def check(case):
        with wires.connected("h2") as (client, server):
            (peer := Peer(client)).request("/open/a")
            peer.send_data(peer.request("/open/a", "PUT"), b"end")
            peer.flush()
            read_until(server, b"end")
            shown = finish(server, as_http2(case), client)
        assert b"ghp_" in shown or case != ANSWERING

    fuzz(check, [ANSWERING] * 8 + [as_http2(ANSWERING)] * 4 + [*reordered(ANSWERING), *NOISE], 100)

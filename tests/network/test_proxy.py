"""The HTTP proxy inside, for ranges of addresses."""

import pytest
from network.probes import CURL, inside, network, refused
from network.servers import ALLOWED, OTHER, echo
from network.world import OTHER_PUBLIC, PRIVATE, PUBLIC
from scenes import succeeds

RANGE = f"{PUBLIC}/31"
DIAL = "proxy = lambda: dial('127.0.0.1', int(os.environ['HTTP_PROXY'].rpartition(':')[2]))\n"


def answer(box, request):
    return inside(box, f"{DIAL}c = proxy(); c.sendall({request!r}); c.shutdown(1); print(read_all(c).decode())")


def test_proxy_variables_are_set_only_for_address_rules(allowing, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.example.com:3128")
    script = "echo ${HTTPS_PROXY-unset} ${http_proxy-unset}"
    assert succeeds(allowing(ALLOWED), script) == "unset unset\n"
    assert succeeds(allowing(RANGE), script).count("http://127.0.0.1:") == 2


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_allowed_range_and_an_allowed_name_are_reached_and_no_other(allowing, web, scheme):
    box = allowing(RANGE, ALLOWED)
    assert succeeds(box, f"{CURL} {scheme}://{PUBLIC} {scheme}://{ALLOWED}") == "welcome\n" * 2
    for host in (PRIVATE, OTHER):
        assert refused(box, f"{CURL} --fail {scheme}://{host}").grant == network(allow=[host])
    assert web.hosts == {PUBLIC, ALLOWED}


def test_a_program_that_ignores_the_proxy_is_told_which_address_to_allow(allowing):
    script = f"{CURL} --noproxy '*' https://{PUBLIC}"
    denial = refused(allowing(RANGE), script)
    assert "HTTP_PROXY" in denial.rule
    assert succeeds(allowing(RANGE, grant=denial.grant), script) == "welcome\n"


def test_a_request_keeps_its_body_and_loses_the_proxys_headers(allowing, web):
    box = allowing(RANGE)
    assert succeeds(box, f"head -c 300000 /dev/zero | {CURL} --data-binary @- {PUBLIC} | wc -c") == "300000\n"
    succeeds(box, f"{CURL} --proxy-user a:b -H 'Host: {OTHER}' '{PUBLIC}/?q=1'")
    (request,) = web.requests
    assert (request.path, request.headers["Host"], request.headers["Proxy-Authorization"]) == ("/?q=1", PUBLIC, None)


def test_an_http_1_0_client_is_not_passed_off_as_one_that_can_read_chunks(allowing, web):
    succeeds(allowing(RANGE), f"{CURL} --http1.0 {PUBLIC}")
    assert web.requests[0].request_version == "HTTP/1.0"


def test_bytes_sent_along_with_connect_arrive(allowing, serve):
    target = f"{PUBLIC}:{serve(echo, PUBLIC).port}"
    assert answer(allowing(target), f"CONNECT {target} HTTP/1.0\r\n\r\nearly".encode()).endswith("\r\n\r\nearly")


def test_no_spelling_of_loopback_passes(allowing, serve):
    server = serve(echo, "::")
    box = allowing(f"{RANGE}:{server.port}", f"*:{server.port}")
    for host in ("127.0.0.1", "127.1", "2130706433", "0x7f.1", "0", "[::1]", "[::ffff:7f00:1]", "localhost"):
        assert answer(box, f"CONNECT {host}:{server.port} HTTP/1.0\r\n\r\n".encode()).startswith("HTTP/1.1 403")
    assert server.reached == []


def test_the_tls_server_name_is_checked_here_too(allowing, web):
    denial = refused(allowing(RANGE), f"{CURL} --connect-to ::{PUBLIC}: https://{OTHER}")
    assert "TLS server name" in denial.rule and web.requests == []


def test_a_host_that_is_down_is_a_502(allowing):
    assert succeeds(allowing(RANGE), f"{CURL} -w '%{{http_code}}' {OTHER_PUBLIC}").endswith("502")


def test_garbage_harms_only_its_own_connection(allowing):
    box = allowing(RANGE)
    for request in (b"\0\xff\r\n\r\n", b"GET / HTTP/1.0\r\n\r\n", b"CONNECT x HTTP/1.0\r\n\r\n", b"GET http://[ HTT"):
        assert answer(box, request).startswith("HTTP/1.1 400")
    # The world has no route out, and its names all lead to its own servers.
    code = f"""{DIAL}
import contextlib, random
idle, chance = proxy(), random.Random(1)
good = [b"CONNECT [::1]:443 HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n"]
good += [b"GET http://{PUBLIC}/a?b HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n"]
for n in range(400):
    request = bytearray(good[n % 2] if n else b"GET " + b"x" * 200_000)
    for _ in range(chance.randrange(1, 4)):
        request[chance.randrange(len(request))] = chance.choice(b"[]:@%/#.\\\\ \\0\\xff9")
    with proxy() as c, contextlib.suppress(ConnectionError):
        c.sendall(request)
        with contextlib.suppress(OSError): c.shutdown(1)
        read_all(c)"""
    inside(box, code)
    assert succeeds(box, f"{CURL} {PUBLIC}") == "welcome\n"

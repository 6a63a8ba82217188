"""A daemon that must itself go through a proxy."""

import base64
import contextlib
import threading
from types import SimpleNamespace

import pytest
from network.probes import CURL, greeting, network, refused
from network.servers import ALLOWED, OTHER, Server, tell_address
from network.world import PRIVATE, PUBLIC
from scenes import attempt, succeeds

from sandboxd.network.upstream import Upstream
from sandboxd_client import SetupError

LOGIN = base64.b64encode(b"ann:p@ss-word").decode()


@pytest.fixture(scope="module")
def proxied(world):
    """The proxy leads every name to PUBLIC, and refuses those that start with "blocked"."""
    targets = []

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(1)

    def tunnel(near):
        head = near.recv(1 << 16).decode()
        targets.append(target := head.split()[1])
        if f"Proxy-Authorization: Basic {LOGIN}\r\n" not in head or target.startswith("blocked"):
            near.sendall(f"HTTP/1.1 407 No\r\n\r\n{head}".encode())
            return
        with world.connect(PUBLIC, int(target.rpartition(":")[2])) as far:
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=[near, far], daemon=True).start()
            copy(far, near)

    with contextlib.closing(Server(world.listen(PRIVATE), tunnel)) as server:
        url = f"http://ann:p%40ss-word@{PRIVATE}:{server.port}"
        with world.daemon(HTTPS_PROXY=url, NO_PROXY="direct.example.com, .example.org") as daemon:
            with daemon.client() as client:
                yield SimpleNamespace(client=client, targets=targets, url=url)
            assert "Traceback" not in daemon.log and "ss-word" not in daemon.log


@pytest.fixture
def behind(scene, proxied):
    proxied.targets.clear()
    return lambda *allow: scene.stack.enter_context(
        proxied.client.sandbox(workspace=scene.ws, policy=network(allow=list(allow)))
    )


def test_an_allowed_host_is_reached_through_it_and_another_is_not(behind, proxied, names):
    names.records[ALLOWED] = []  # only the proxy knows it
    box = behind(ALLOWED)
    assert succeeds(box, f"{CURL} https://{ALLOWED} http://{ALLOWED}") == "welcome\n" * 2
    refused(box, f"{CURL} https://{OTHER}")
    assert proxied.targets == [f"{ALLOWED}:443", f"{ALLOWED}:80"]


def test_a_server_that_speaks_first_is_heard(behind, serve):
    port = serve(tell_address, PUBLIC).port
    assert PUBLIC in succeeds(behind(f"{ALLOWED}:{port}"), greeting(ALLOWED, port))


def test_no_proxy_covers_names_and_their_subdomains(behind, proxied):
    names = "direct.example.com a.direct.example.com example.org a.example.org indirect.example.com"
    assert succeeds(behind("*"), f"{CURL} {names}") == "welcome\n" * 5
    assert proxied.targets == ["indirect.example.com:80"]


def test_a_name_with_any_private_address_is_not_handed_to_it(behind, proxied, names):
    names.records[ALLOWED] = [PUBLIC, PRIVATE]
    assert "not public" in refused(behind(ALLOWED), f"{CURL} {ALLOWED}").rule
    assert proxied.targets == []


def test_its_credentials_never_enter_the_sandbox(behind, proxied, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", proxied.url)
    url = "https://blocked.example.com"
    script = f"env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; {CURL} -v {url}; {CURL} -v --noproxy '*' {url}"
    seen = repr(
        attempt(behind("*.example.com", "10.0.0.0/8"), script + f"; {CURL} -x $HTTP_PROXY --noproxy '' {url[8:]}")
    )
    assert "upstream proxy answered 407" in seen
    assert "ss-word" not in seen and LOGIN not in seen


@pytest.mark.parametrize("rest", ["socks5://{}@example.com", "http://{}@example.com:x", "{}@", "http://{}@a..b:1"])
def test_a_setting_that_cannot_be_used_is_an_error_that_keeps_the_password_out(monkeypatch, rest):
    monkeypatch.setenv("https_proxy", rest.format("ann:secret"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SetupError, match="HTTPS_PROXY") as caught:
        Upstream.from_environment()
    assert "secret" not in str(caught.value)

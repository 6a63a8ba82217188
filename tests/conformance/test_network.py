"""The network's rules, as far as loopback can show them."""

import socket

from conformance.probes import listen, python, reaches
from conformance.targets import needs
from scenes import attempt, succeeds

from sandboxd.backends.features import Feature


@needs(Feature.TRANSPARENT_NETWORK)
def test_only_an_allowed_name_resolves_and_another_is_a_denial_with_its_grant(scene):
    box = scene.sandbox(allow_hosts=["allowed.invalid"])
    lookup = "import socket; print(socket.gethostbyname({!r}))".format
    assert succeeds(box, python(lookup("allowed.invalid"))).startswith("127.")
    result = attempt(box, python(lookup("other.invalid")))
    assert b"gaierror" in result.stderr
    observed = [(denial.kind, denial.grant) for denial in result.denials if denial.observed]
    assert observed == [("network", {"network": {"allow": ["other.invalid"]}})]


def test_only_a_listed_port_of_the_hosts_is_reached(scene):
    listed, other = (listen(scene, socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)) for _ in range(2))
    box = scene.sandbox(policy={"network": {"host_ports": [(port := listed.getsockname()[1])]}})
    assert not reaches(box, other)
    listed.settimeout(20)
    with box.stream(python(f"import socket; print(socket.create_connection(('127.0.0.1', {port})).recv(9))")) as stream:
        with listed.accept()[0] as connection:
            connection.sendall(b"hi")
        assert b"".join(chunk.stdout for chunk in stream) == b"b'hi'\n"


@needs(Feature.ADDRESS_DENIALS)
def test_a_refused_connection_is_an_observed_denial(scene, box):
    port = listen(scene, socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)).getsockname()[1]
    result = attempt(box, python(f"import socket; socket.create_connection(('127.0.0.1', {port}))"))
    assert [denial.grant for denial in result.denials if denial.observed] == [{"network": {"host_ports": [port]}}]


def test_a_published_server_is_reached_from_the_host(scene):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    box = scene.sandbox(policy={"network": {"publish": [port]}})
    code = (
        f"import socket; s = socket.create_server(('127.0.0.1', {port})); print(flush=True); s.accept()[0].send(b'hi')"
    )
    with box.stream(python(code)) as stream:
        next(stream)
        with socket.create_connection(("127.0.0.1", port), timeout=20) as connection:
            assert connection.recv(9) == b"hi"

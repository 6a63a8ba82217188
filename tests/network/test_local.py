"""Between the sandbox and its own machine: host_ports, publish and unix_sockets."""

import socket
from contextlib import closing

import pytest
from network.probes import greeting, inside, network, program, refused
from network.servers import Server, read_all, tell_address
from network.world import OWN
from scenes import attempt, succeeds

from sandboxd_client import PolicyError, RefusedError, SetupError


def serving(box, address, port):
    """Starts a server inside, for one connection."""
    code = f"""
server = socket.create_server(({address!r}, {port}), family=socket.getaddrinfo({address!r}, 0)[0][0])
print(flush=True)
connection = server.accept()[0]
connection.sendall(read_all(connection).upper())"""
    stream = box.stream(program(code))
    assert next(stream).stdout == b"\n"
    return stream


def shout(world, port):
    with world.connect("127.0.0.1", port) as connection:
        connection.sendall(b"hello")
        connection.shutdown(socket.SHUT_WR)
        return read_all(connection)


def free_port(world):
    with world.listen("127.0.0.1") as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_port_on_the_hosts_loopback_is_a_denial_whose_grant_works(allowing, serve, address):
    server, neighbour = serve(tell_address, address), serve(tell_address, address)
    denial = refused(allowing("*"), greeting("localhost", server.port))
    assert (denial.grant, server.reached) == (network(host_ports=[server.port]), [])
    box = allowing(grant=denial.grant)
    for name in ("127.0.0.1", "::1"):
        assert succeeds(box, greeting(name, server.port)).strip() == address
    refused(box, greeting("localhost", neighbour.port))


def test_a_closed_port_that_the_host_does_not_use_either_is_no_denial(box, world):
    result = attempt(box, greeting("localhost", free_port(world)))
    assert b"ConnectionRefusedError" in result.stderr and result.denials == []


def test_a_sandboxs_loopback_is_its_own(scene, world, serve):
    first, second, port = scene.sandbox(), scene.sandbox(), free_port(world)
    with serving(first, "0.0.0.0", port):
        assert b"ConnectionRefusedError" in attempt(second, greeting("localhost", port)).stderr
        with pytest.raises(ConnectionRefusedError):
            world.connect("127.0.0.1", port)


def test_the_resolvers_port_cannot_be_a_host_port(allowing):
    with pytest.raises(SetupError, match=r"cannot use network\.host_ports = \[53\]: .*resolver"):
        allowing(host_ports=[53])


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0", "::1"])
def test_a_published_server_is_reached_on_the_port_that_was_picked(allowing, world, address):
    box = allowing(publish=["0:3000"])
    with serving(box, address, 3000) as stream:
        assert shout(world, box.info.ports[3000]) == b"HELLO"
        assert stream.wait().denials == []


def test_a_port_is_published_on_loopback_only_and_is_free_again_afterwards(allowing, world):
    port = free_port(world)
    for _ in range(2):
        box = allowing(publish=[port])
        assert box.info.ports == {port: port}
        with serving(box, "127.0.0.1", port):
            with pytest.raises(ConnectionRefusedError):
                world.connect(OWN, port)
            assert shout(world, port) == b"HELLO"
        box.close()


def test_a_published_port_with_no_server_resets(allowing, world):
    port = allowing(publish=["0:3000"]).info.ports[3000]
    with pytest.raises(ConnectionResetError), world.connect("127.0.0.1", port) as connection:
        connection.recv(1)


def test_publishing_on_a_port_in_use_is_a_clear_error(allowing, serve):
    port = serve(tell_address, "127.0.0.1").port
    with pytest.raises(SetupError, match=f'port {port}: it is in use. "0:3000" picks a free one'):
        allowing(publish=[f"{port}:3000"])


def test_publish_also_works_on_an_open_network(allowing, world):
    box = allowing(mode="open", publish=[f"0:{(port := free_port(world))}"])
    with serving(box, "127.0.0.1", port):
        assert shout(world, box.info.ports[port]) == b"HELLO"


@pytest.fixture
def unix_server(scene):
    def start(path):
        listener = socket.create_server(str(path), family=socket.AF_UNIX)
        scene.stack.enter_context(closing(Server(listener, lambda connection: connection.sendall(b"hi"))))
        return f"c = socket.socket(socket.AF_UNIX); c.connect({str(path)!r}); print(read_all(c))"

    return start


@pytest.mark.parametrize("place", ["outside", "home", "tmp"])
def test_only_a_named_unix_socket_is_reached(scene, allowing, unix_server, tmp_path_factory, place):
    folder = tmp_path_factory.mktemp("s") if place == "tmp" else getattr(scene, place)
    named, beside = unix_server(folder / "named"), unix_server(folder / "beside")
    box = allowing(unix_sockets=[str(folder / "named")])
    assert inside(box, named) == "b'hi'"
    assert attempt(box, program(beside)).exit_code == 1
    assert attempt(allowing(), program(named)).exit_code == 1


def test_a_socket_that_is_missing_or_steered_by_the_workspace_is_an_error(scene, allowing, unix_server):
    unix_server(scene.outside / "real")
    (scene.ws / "link").symlink_to(scene.outside / "real")
    with pytest.raises(RefusedError, match="a command could have made its symlink"):
        allowing(unix_sockets=["link"])
    for name, reason in {"missing": "does not exist", "README": "is no socket"}.items():
        with pytest.raises(PolicyError, match=reason):
            allowing(unix_sockets=[name])


def test_the_daemons_own_socket_cannot_be_allowed(allowing, daemon):
    with pytest.raises(RefusedError, match="the daemon's own state"):
        allowing(unix_sockets=[daemon.address.removeprefix("unix:")])


def test_ssh_agent_without_an_agent_is_an_error(allowing):
    with pytest.raises(PolicyError, match="Start an ssh-agent"):
        allowing(ssh_agent=True)

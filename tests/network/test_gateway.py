"""Names, ports and bare addresses: what is let through, and what each refusal says."""

from pathlib import Path

import pytest
from network.probes import CURL, greeting, inside, network, program, refused
from network.servers import ALLOWED, OTHER, echo, tell_address
from network.world import PUBLIC, PUBLIC_V6
from scenes import attempt, eventually, succeeds

from sandboxd.network.gateway import MAX_CONNECTIONS, MAX_NAMES
from sandboxd_client import PolicyError


@pytest.mark.parametrize("policy", ["read-only", "workspace-write", network(mode="none")], ids=str)
def test_with_the_network_off_a_lookup_is_a_denial_whose_grant_works(scene, names, policy):
    denial = refused(scene.sandbox(policy=policy), f"{CURL} https://{ALLOWED}")
    assert "the network is off" in denial.rule
    assert names.asked == []
    assert succeeds(scene.sandbox(policy=[policy, denial.grant]), f"{CURL} https://{ALLOWED}") == "welcome\n"


def test_a_redirect_to_a_refused_host_is_not_followed(allowing, web):
    denial = refused(allowing(ALLOWED), f"{CURL} -L https://{ALLOWED}/to/https://{OTHER}/")
    assert (denial.target, web.hosts) == (OTHER, {ALLOWED})


def test_look_alike_names_are_refused_and_never_looked_up(allowing, names):
    box = allowing(ALLOWED, "*.cdn.example.com")
    alikes = [f"x{ALLOWED}", f"x.{ALLOWED}", f"{ALLOWED}.example.org", "allowed-example.com", "example.com"]
    alikes += ["cdn.example.com", "xcdn.example.com", "\N{CYRILLIC SMALL LETTER A}llowed.example.com"]
    for name in alikes:
        assert refused(box, greeting(name, 80)).target == name.encode("idna").decode()
    assert names.asked == []
    assert succeeds(box, f"{CURL} a.b.cdn.example.com") == "welcome\n"


def test_case_a_final_dot_and_idna_do_not_matter(allowing, names):
    box = allowing("Bücher.Example.COM.", ALLOWED)
    for name in ("xn--bcher-kva.example.com", "XN--BCHER-KVA.example.com.", ALLOWED.upper() + "."):
        assert succeeds(box, f"{CURL} https://{name}") == "welcome\n"
    assert set(names.asked) == {"xn--bcher-kva.example.com", ALLOWED}


def test_deny_wins_and_offers_no_grant(allowing):
    box = allowing("*", OTHER, deny=[OTHER, f"{ALLOWED}:80"])
    assert succeeds(box, f"{CURL} https://{ALLOWED}") == "welcome\n"
    for url in (f"https://{OTHER}", f"http://{ALLOWED}"):
        denial = refused(box, f"{CURL} {url}")
        assert denial.rule.startswith("network.deny") and denial.grant is None


def test_another_port_of_an_allowed_name_needs_its_own_entry(allowing, serve):
    server = serve(tell_address, PUBLIC)
    denial = refused(allowing(ALLOWED), greeting(ALLOWED, server.port))
    assert (denial.grant, server.reached) == (network(allow=[f"{ALLOWED}:{server.port}"]), [])
    box = allowing(grant=denial.grant)
    assert succeeds(box, greeting(ALLOWED, server.port)).strip() == PUBLIC
    assert refused(box, f"{CURL} https://{ALLOWED}").grant == network(allow=[ALLOWED])


@pytest.mark.parametrize(
    ("address", "spellings"), [(PUBLIC, ["1572394762", "0x5d.0270.55050", f"::ffff:{PUBLIC}"]), (PUBLIC_V6, [])]
)
def test_a_bare_address_in_any_spelling_is_a_denial_whose_grant_works(box, allowing, serve, address, spellings):
    server = serve(tell_address, address)
    denials = [refused(box, greeting(spelling, server.port)) for spelling in (address, *spellings)]
    assert all(denial == denials[0] for denial in denials) and server.reached == []
    granted = allowing(grant=denials[0].grant)
    for spelling in (address, *spellings):
        assert succeeds(granted, greeting(spelling, server.port)).strip() == address


def test_allowing_a_name_does_not_allow_its_address(allowing):
    assert refused(allowing(ALLOWED), f"{CURL} {PUBLIC}").target == f"{PUBLIC}:80"


def test_two_sandboxes_at_once_each_keep_their_own_policy(allowing, web):
    boxes = {ALLOWED: allowing(ALLOWED), OTHER: allowing(OTHER)}
    script = f"for i in 1 2 3 4 5; do {CURL} https://{ALLOWED}/?$ME https://{OTHER}/?$ME; done"
    streams = {host: box.stream(script, env={"ME": host}) for host, box in boxes.items()}
    for host, stream in streams.items():
        assert {denial.target for denial in stream.wait().denials} == boxes.keys() - {host}
    assert [request.path for request in web.requests] == [f"/?{request.headers['Host']}" for request in web.requests]
    assert len(web.requests) == 10


@pytest.mark.parametrize("address", [PUBLIC, PUBLIC_V6])
def test_sending_udp_fails_at_once_even_to_an_allowed_address(allowing, address):
    script = program(f"""
family, *_, target = socket.getaddrinfo({address!r}, 443)[0]
socket.socket(family, socket.SOCK_DGRAM).sendto(b"x", target)""")
    assert b"Network is unreachable" in attempt(allowing(address), script).stderr


def test_udp_to_an_allowed_name_is_refused_at_once(allowing):
    script = program(
        f"s = socket.socket(type=socket.SOCK_DGRAM); s.connect(({ALLOWED!r}, 443)); s.send(b'x'); s.recv(1)"
    )
    assert b"ConnectionRefusedError" in attempt(allowing(ALLOWED), script).stderr


def test_there_is_no_icmp_socket_and_no_interface_but_loopback(allowing):
    box = allowing("*")
    for kind in ("SOCK_RAW", "SOCK_DGRAM"):
        script = program(f"socket.socket(socket.AF_INET, socket.{kind}, socket.IPPROTO_ICMP)")
        assert b"PermissionError" in attempt(box, script).stderr
    assert succeeds(box, "ip -brief link show up").split()[::4] == ["lo"]


def test_a_name_under_home_arpa_is_a_name_like_any_other(box, allowing):
    denial = refused(box, f"{CURL} nas.home.arpa")
    assert succeeds(allowing(grant=denial.grant), f"{CURL} nas.home.arpa") == "welcome\n"


def test_a_name_works_again_once_a_server_inside_has_let_go_of_its_port(allowing):
    box = allowing(ALLOWED)
    inside(box, f"server = socket.create_server(('0.0.0.0', 80)); socket.gethostbyname({ALLOWED!r})")
    assert succeeds(box, f"{CURL} http://{ALLOWED}") == "welcome\n"


def test_a_server_inside_may_use_an_allowed_port_on_localhost(allowing):
    box = allowing(ALLOWED)
    succeeds(box, f"{CURL} http://{ALLOWED}")
    code = "s = socket.create_server(('127.0.0.1', 80)); c = dial('localhost', 80); print(s.accept()[0].getsockname())"
    assert inside(box, code) == "('127.0.0.1', 80)"


def test_a_denial_between_commands_is_not_lost(allowing):
    box = allowing(ALLOWED)
    succeeds(box, f"mkfifo go done; (read < go; {CURL} {OTHER} || echo > done) > /dev/null 2>&1 &")
    workspace = Path(box.info.workspace)
    (workspace / "go").write_text("\n")
    (workspace / "done").read_text()
    assert [denial.target for denial in box.close()] == [OTHER]


def test_names_are_capped(allowing):
    box = allowing("*.example.com:80")
    inside(box, f"for n in range({MAX_NAMES}): socket.gethostbyname(f'n{{n}}.example.com')")
    assert f"at most {MAX_NAMES} names" in refused(box, f"{CURL} {ALLOWED}").rule
    assert succeeds(box, f"{CURL} n0.example.com") == "welcome\n"


def test_connections_are_capped_for_each_sandbox(allowing, serve):
    port = serve(echo, PUBLIC).port
    box, neighbour = allowing(f"{ALLOWED}:{port}"), allowing(ALLOWED)
    holder = box.stream(
        program(f"""
held = []
for _ in range({MAX_CONNECTIONS}):
    held.append(dial({ALLOWED!r}, {port}))
    held[-1].send(b"x")
print(sum(len(connection.recv(1)) for connection in held), flush=True)
import signal; signal.pause()""")
    )
    assert int(next(holder).stdout) == MAX_CONNECTIONS
    one_more = program(f"c = dial({ALLOWED!r}, {port}); c.send(b'x'); assert c.recv(1)")
    assert f"at most {MAX_CONNECTIONS} connections" in refused(box, one_more).rule
    assert succeeds(neighbour, f"{CURL} {ALLOWED}") == "welcome\n"
    holder.close()
    eventually(lambda: box.run(one_more).exit_code == 0)


def test_an_open_network_is_the_hosts_own(scene, serve):
    box = scene.sandbox(policy=network(mode="open"))
    assert succeeds(box, f"{CURL} https://{OTHER}") == "welcome\n"
    assert succeeds(box, greeting("localhost", serve(tell_address, "127.0.0.1").port)).strip() == "127.0.0.1"


def test_deny_on_an_open_network_is_an_error_and_not_skipped(scene):
    with pytest.raises(PolicyError, match=r"cannot enforce network\.deny"):
        scene.sandbox(policy=network(mode="open", deny=[OTHER]))

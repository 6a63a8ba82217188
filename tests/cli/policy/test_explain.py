import pytest
from scenes import attempt, write

NETWORK = """
[network]
allow = ["*.example.com", "git.example.net:22", "192.0.2.0/24"]
deny = ["ads.example.com"]
host_ports = [5432]
"""


def test_a_denial_has_its_rule_and_a_grant_that_works(reviewer, scene):
    (scene.ws / "link").symlink_to(scene.outside)
    answer = reviewer.json("explain", "workspace-write", "write", "link/new", code=1)
    assert answer["target"] == f"{scene.outside}/new"
    assert "read-only" in answer["rule"]
    assert scene.run("touch link/new").exit_code != 0
    assert scene.run("touch link/new", policy=answer["grant"]).exit_code == 0
    assert f"--write {scene.outside}" in reviewer.run("explain", "workspace-write", "write", "link/new").stdout


@pytest.mark.parametrize("question", ["read ~/.ssh/id_ed25519", "write .git/hooks/pre-commit", "write .mcp.json"])
def test_credentials_and_protected_names_get_no_grant(reviewer, question):
    assert reviewer.json("explain", "workspace-write", *question.split(), code=1)["grant"] is None


def test_a_ceiling_withholds_the_grants_that_it_would_refuse(reviewer, scene):
    under = ["--ceiling", reviewer.file('network.allow = ["example.com"]')]
    assert reviewer.json("explain", "read-only", "connect", "example.com:443", *under, code=1)["grant"]
    assert not reviewer.json("explain", "read-only", "connect", "example.org:443", *under, code=1)["grant"]
    assert not reviewer.json("explain", "read-only", "write", scene.outside, *under, code=1)["grant"]


@pytest.mark.parametrize("path", ["/tmp/sandboxd-explained", "~/.cache/entry", "/dev/null", "/dev/stdout"])
def test_a_private_write_is_allowed_as_the_kernel_allows_it(reviewer, scene, path):
    assert reviewer.json("explain", "read-only", "write", path)["private"]
    assert scene.run(f"echo x > {path}", mode="read-only").exit_code == 0
    assert reviewer.run("explain", "read-only", "write", path).stdout.startswith("allowed (private)")


def test_the_hosts_temporary_files_and_devices_cannot_be_read(reviewer, box, tmp_path):
    for path in (write(tmp_path / "file"), "/dev/kmsg"):
        assert reviewer.json("explain", "workspace-write", "read", path, code=1)["private"]
        assert attempt(box, f"test -e {path}").exit_code == 1


def test_a_glob_answers_for_a_file_that_is_not_here(reviewer):
    policy = reviewer.file('filesystem.hide = ["**/.env"]')
    assert "**/.env" in reviewer.json("explain", policy, "read", "api/.env", code=1)["rule"]
    assert "made later" in reviewer.json("explain", policy, "write", "api/.env")["note"]
    assert reviewer.json("explain", policy, "read", "api/env")["allowed"]


def test_connections_are_decided_with_no_lookup(reviewer, monkeypatch):
    monkeypatch.delattr("socket.getaddrinfo")
    policy = reviewer.file(NETWORK)
    for target in ("API.example.com.:443", "git.example.net:22", "192.0.2.7:80", "localhost:5432", "[::1]:5432"):
        assert reviewer.json("explain", policy, "connect", target)["allowed"]
    for target, grant in {
        "ads.example.com:443": None,
        "example.com:443": {"allow": ["example.com"]},
        "api.example.com:22": {"allow": ["api.example.com:22"]},
        "127.0.0.1:6379": {"host_ports": [6379]},
        "/run/shop.sock": {"unix_sockets": ["/run/shop.sock"]},
    }.items():
        assert reviewer.json("explain", policy, "connect", target, code=1)["grant"] == (grant and {"network": grant})


@pytest.mark.parametrize(
    "target", ["example.com", "https://example.com", "example.com:0", "a b:80", "*.example.com:80", ""]
)
def test_a_target_that_is_no_host_and_port_is_bad_input(reviewer, target):
    done = reviewer.run("explain", "full-access", "connect", target)
    assert done.returncode == 2
    assert "cannot explain" in done.stderr

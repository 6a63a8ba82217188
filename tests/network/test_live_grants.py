"""Hosts, credentials and requests that are granted to a live sandbox."""

import pytest
from manager.spares import by_a_spare
from network.api import API, SECRET
from network.servers import ALLOWED, OTHER
from scenes import eventually, write

from sandboxd_client import RefusedError


def test_a_host_reaches_a_process_that_is_already_running(scene, web):
    box = scene.sandbox()
    (denial,) = box.run(f"curl -sS https://{ALLOWED}/").denials
    box.run(f"until curl -fso got https://{ALLOWED}/; do sleep .05; done > /dev/null 2>&1 &")
    box.grant(denial.grant)
    eventually((scene.ws / "got").exists)
    assert web.hosts == {ALLOWED} and box.run(f"curl -sS https://{OTHER}/").exit_code


def test_credentials_and_requests_are_added_one_by_one(scene, api, monkeypatch):
    monkeypatch.delenv("TOKEN")
    box = scene.sandbox()
    box.call("bash", {"command": "export OWN=1"})
    monkeypatch.setenv("TOKEN", SECRET)
    box.grant(
        {"credentials": {"TOKEN": {"hosts": [api.host]}}, "network": {"http": {api.host: {"allow": ["GET /private"]}}}}
    )
    command = f'echo $OWN $TOKEN; curl -sS -H "Authorization: $TOKEN" {api.url}/private'
    first = box.call("bash", {"command": command}).text
    assert first.startswith("1 ghp_") and "done" in first and SECRET not in first

    write(scene.home / ".netrc", f"machine {API} login ann password second-made-up-secret\n")
    box.grant({"credentials": {"LOGIN": {"hosts": [api.host], "file": "~/.netrc"}}})
    box.grant(box.run(f"curl -sS {api.url}/other").denials[0].grant)
    assert box.run(f"curl -nfsS {api.url}/other").stdout == b"done\n"
    assert api.seen[-1].headers["authorization"] == "Basic YW5uOnNlY29uZC1tYWRlLXVwLXNlY3JldA=="
    assert box.call("bash", {"command": command}).text == first and api.seen[-1].headers["authorization"] == SECRET


def test_rules_cannot_be_put_on_a_host_that_has_none(allowing):
    with pytest.raises(RefusedError, match="may already be sent any request"):
        allowing("*.example.com").grant({"network": {"http": {API: {"allow": ["GET /"]}}}})


@pytest.mark.parametrize("addresses", [[], ["192.0.2.0/24"]], ids=["names", "with a proxy inside"])
def test_a_spare_reaches_the_hosts_of_its_request_and_not_those_of_the_last(scene, web, addresses):
    before, now = ({"network": {"allow": [host, *addresses]}} for host in (OTHER, ALLOWED))
    result = by_a_spare(scene, f"curl -fsS https://{ALLOWED}/ && curl -fsS https://{OTHER}/", before, now)
    assert web.hosts == {ALLOWED} and [denial.target.partition(":")[0] for denial in result.denials] == [OTHER]

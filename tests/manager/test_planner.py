"""A request that repeats is not resolved or scanned again. Nothing but its speed may tell."""

import os
import subprocess

import pytest
from faults.shortages import OWN_MOUNTS, served
from scenes import attempt, eventually, succeeds, write

from sandboxd_client import InvalidRequestError

COUNT_WORK = """
import os
from sandboxd.guard import guard
from sandboxd.manager import planner
log = os.open({log!r}, os.O_WRONLY | os.O_APPEND)
def noting(mark, function):
    return lambda *arguments, **named: os.write(log, mark) and function(*arguments, **named)
planner.resolve_under, guard.protect = noting(b"R", planner.resolve_under), noting(b"S", guard.protect)
"""


def repeated(scene, **options):
    """Opens sandboxes until the next can borrow all, and returns a function that opens that one."""
    for _ in range(2):
        scene.sandbox(**options).close()
    return lambda: scene.sandbox(**options)


@pytest.mark.parametrize(
    ("policy", "work"),
    [
        ({}, ""),
        ({"mode": "untrusted"}, ""),
        ({"filesystem": {"observe": False}}, "S"),
        ({"filesystem": {"hide": ["*.key"]}}, "RS"),
    ],
    ids=["plain", "untrusted", "no observer", "glob"],
)
def test_the_third_sandbox_repeats_only_the_work_that_cannot_be_kept(scene, policy, work):
    log = write(scene.outside / "log", "")

    def work_for_the_third():
        for _ in range(3):
            log.write_text("")
            client.sandbox(workspace=scene.ws, policy=policy).close()
        return log.read_text() == work

    with served(patch=COUNT_WORK.format(log=str(log))) as (client, _):
        eventually(work_for_the_third, 120)  # another test's mount, or folder in the account's home, drops it all


def test_what_the_host_makes_between_two_sandboxes_is_protected_and_hidden(scene):
    third = repeated(scene)
    settings = write(scene.ws / ".mcp.json", "{}")
    write(scene.home / ".ssh/id", "SECRET")
    write(scene.home / "new", "seen")
    result = attempt(third(), "echo > .mcp.json; cat ~/new ~/.ssh/id")
    assert result.stdout.endswith(b"seen")
    assert settings.read_text() == "{}"


def test_hooks_that_the_host_moves_between_two_sandboxes_are_protected(scene):
    subprocess.run(["git", "init", "-q", scene.ws], check=True)
    hook = write(scene.ws / "scripts/pre-commit", "true")
    third = repeated(scene)
    with (scene.ws / ".git/config").open("a") as config:  # in place, so that no name changes
        config.write("[core]\nhooksPath = scripts\n")
    attempt(third(), "echo planted > scripts/pre-commit")
    assert hook.read_text() == "true"


def test_each_borrower_follows_the_host_after_the_others_have_gone(scene):
    secret = write(scene.ws / "secret", "OLD")
    another = repeated(scene, hide=[secret])
    first, second = another(), another()
    first.close()
    repeated(scene, mode="read-only")  # the daemon now keeps this one's scan
    write(scene.ws / "new", "NEW").rename(secret)
    assert b"NEW" not in attempt(second, "cat secret").stdout


def test_a_granted_symlink_that_now_leads_elsewhere_counts_at_once(scene):
    (other := scene.root / "other").mkdir()
    (link := scene.root / "link").symlink_to(scene.outside)
    third = repeated(scene, write=[link])
    link.unlink()
    link.symlink_to(other)
    attempt(third(), f"touch {other}/made {scene.outside}/made")
    assert (os.listdir(other), os.listdir(scene.outside)) == (["made"], [])


def test_one_sandboxs_grant_is_not_the_next_ones(scene):
    another = repeated(scene)
    (box := another()).grant({"filesystem": {"write": [str(scene.outside)]}})
    succeeds(box, f"touch {scene.outside}/granted")
    attempt(another(), f"touch {scene.outside}/refused")
    assert os.listdir(scene.outside) == ["granted"]


def test_a_workspace_that_has_gone_is_an_error(scene):
    third = repeated(scene)
    scene.ws.rename(scene.root / "moved")
    with pytest.raises(InvalidRequestError, match="does not exist"):
        third()


def test_a_file_system_that_the_host_mounts_between_two_sandboxes_is_scanned(scene):
    with served(OWN_MOUNTS) as (client, state):
        for _ in range(2):
            client.sandbox(workspace=scene.ws, hide=[scene.ws / "secret"]).close()
        enter = [
            "nsenter",
            "--target",
            state.parts[2],
            "--mount",
            *(["--user", "--preserve-credentials"] if os.geteuid() else []),
        ]
        script = 'mount -t tmpfs new "$1"; echo SECRET > "$1/secret"; echo seen > "$1/plain"'
        subprocess.run([*enter, "sh", "-ec", script, "-", scene.ws], check=True)
        with client.sandbox(workspace=scene.ws, hide=[scene.ws / "secret"]) as box:
            assert attempt(box, "cat plain secret").stdout.endswith(b"seen\n")


def test_a_ceilings_glob_is_expanded_for_each_sandbox(scene):
    (keys := scene.ws / "app/keys").mkdir(parents=True)
    ceiling = write(scene.root / "ceiling.toml", 'version = 1\nfilesystem.hide = ["*/keys/*.pem"]')
    with served(patch=f"import sys; sys.argv += ['--ceiling', {str(ceiling)!r}]") as (client, _):
        for _ in range(2):
            client.sandbox(workspace=scene.ws).close()
        keys.rmdir()
        write(keys / "new.pem", "SECRET")
        with client.sandbox(workspace=scene.ws) as box:
            assert b"Permission denied" in attempt(box, "cat app/keys/new.pem").stderr


@pytest.mark.parametrize("opener", ["the command", "the host"])
def test_closing_a_repository_for_a_while_does_not_take_its_protection(scene, opener):
    subprocess.run(["git", "init", "-q", repository := scene.outside / "repository"], check=True)
    settings = write(repository / ".mcp.json", "{}")
    bound_by_modes = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    with served(bound_by_modes) as (client, _):
        assert client.run("chmod 0 repository", workspace=scene.outside).exit_code == 0
        client.sandbox(workspace=scene.outside).close()
        if opener == "the host":
            repository.chmod(0o755)
        with client.sandbox(workspace=scene.outside) as box:
            attempt(box, "chmod 755 repository; echo planted > repository/.mcp.json; touch repository/file")
    repository.chmod(0o755)
    assert settings.read_text() == "{}"
    assert (repository / "file").exists() == (opener == "the host")


def test_a_new_host_name_is_in_the_next_sandboxs_hosts_file(scene):
    with served([*OWN_MOUNTS, "--uts"]) as (client, state):
        for _ in range(3):
            client.sandbox(workspace=scene.ws).close()
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        subprocess.run(["nsenter", "--target", state.parts[2], "--uts", *user, "hostname", "renamed"], check=True)
        with client.sandbox(workspace=scene.ws) as box:
            assert "localhost renamed" in succeeds(box, "cat /etc/hosts")

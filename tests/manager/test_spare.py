"""A one-shot run that is like the last two gets a sandbox that was built ahead. Nothing but its speed may tell."""

import itertools
import os

import pytest
from manager.spares import by_a_spare, logged, records, spare, waiting
from scenes import eventually, own_daemon, write

from sandboxd_client import InvalidRequestError


@pytest.fixture(scope="module")
def daemon():
    with own_daemon() as daemon:
        yield daemon


@pytest.fixture(scope="module")
def client(daemon):
    with daemon.client() as client:
        yield client


def test_the_spare_serves_the_next_run_with_its_caches_and_nothing_else_of_the_last(scene):
    def served():
        waiting = spare(scene, "echo kept > ~/.cache/file; touch /tmp/file")
        assert scene.client.sandboxes() == []
        assert scene.run("cat ~/.cache/file; ls /tmp/file").stdout == b"kept\n"
        return logged(scene.daemon, "command")[-1] == waiting == logged(scene.daemon, "sandbox")[-1]

    eventually(served, 120)  # another test's new folder in the account's home drops a spare


def test_another_policy_gets_those_caches_and_the_spare_leaves_no_record(scene):
    waiting = spare(scene, "echo kept > ~/.cache/file")
    assert scene.run("cat ~/.cache/file", write=[scene.outside]).stdout == b"kept\n"
    assert not (scene.daemon.state / "sandboxes" / waiting).exists()
    assert waiting not in logged(scene.daemon, "closed")


def test_a_spare_takes_on_other_variables_and_limits_and_keeps_none_of_the_last(scene, monkeypatch):
    monkeypatch.setenv("PASSED", "before")
    before = {"env": {"set": {"OLD": "1"}, "pass": ["PASSED"]}, "limits": {"timeout": 600}}
    now = {"env": {"set": {"NEW": "2"}}, "limits": {"timeout": 2, "output": 8}}
    result = by_a_spare(scene, "echo $OLD$PASSED$NEW; echo 0123456789 >&2; sleep 60", before, now)
    assert (result.stdout, result.stderr, result.ending) == (b"2\n", b"0123789\n", "timeout")
    served = records(scene.daemon, "sandbox")[-1]
    scene.run("true", mode="read-only")  # drops the next spare
    scene.run("true", policy=now)
    fresh = records(scene.daemon, "sandbox")[-1]
    assert {key for key in fresh if fresh[key] != served[key]} == {"sandbox", "seq", "time", "prev", "hash"}


def test_a_spare_redacts_the_secrets_of_its_request_and_not_those_of_the_last(scene):
    before, now = ({"env": {"set": {"SHOP_TOKEN": value}}} for value in ("made-up-before", "made-up-now"))
    by_a_spare(scene, ["echo", "made-up-before", "made-up-now"], before, now)
    assert records(scene.daemon, "command")[-1]["argv"] == ["echo", "made-up-before", "<redacted>"]


def test_a_program_that_the_host_adds_out_of_sight_meanwhile_gets_its_note(scene, monkeypatch):
    monkeypatch.setenv("PATH", f"{scene.outside}:{os.environ['PATH']}")
    for _ in range(2):
        spare(scene, hide=[scene.outside])
    write(scene.outside / "ls").chmod(0o755)
    assert f"not {scene.outside}/ls" in scene.run("true", hide=[scene.outside]).notes[0]


def test_spares_go_on_while_each_run_has_new_variables(scene):
    numbers = itertools.count()

    def fourth_had_a_spare():
        for number in itertools.islice(numbers, 3):
            assert scene.run("echo $N", policy={"env": {"set": {"N": str(number)}}}).stdout == b"%d\n" % number
        ahead = waiting(scene)
        assert scene.run("echo $N", policy={"env": {"set": {"N": "last"}}}).stdout == b"last\n"
        return logged(scene.daemon, "command")[-1] == ahead

    eventually(fourth_had_a_spare, 120)


@pytest.mark.parametrize(
    "policy",
    [
        {"checkpoint": True},
        {"filesystem": {"read": ["README"]}},
        {"filesystem": {"git": "read-only"}},
        {"filesystem": {"observe": False}},
        {"network": {"allow": ["192.0.2.1"]}},
        {"network": {"deny": ["example.com"]}},
        {"network": {"host_ports": [9]}},
        {"env": {"deny": ["TZ"]}},
        {"limits": {"tmp": "1MiB"}},
        {"limits": {"processes": 100}},
    ],
    ids=str,
)
def test_any_other_difference_gets_a_new_sandbox(scene, policy):
    ahead = spare(scene, policy=(base := {"network": {"allow": ["example.com"]}}))
    assert scene.run("true", policy=[base, policy]).exit_code == 0
    assert logged(scene.daemon, "command")[-1] != ahead


def test_a_variable_that_shows_a_folder_is_no_mere_variable(scene):
    program = write(scene.root / "tools/bin/tool", "echo seen")
    spare(scene, mode="untrusted", policy=(unstaged := {"stage": False}))
    with_path = [unstaged, {"env": {"set": {"PATH": f"{program.parent}:{os.defpath}"}}}]
    for _ in range(2):
        assert scene.run(f"sh {program}", mode="untrusted", policy=with_path).stdout == b"seen\n"
    assert b"No such file" in scene.run(f"cat {program}", mode="untrusted", policy=unstaged).stderr


def test_an_edit_of_an_extended_file_counts_at_once(scene):
    base = write(scene.root / "base.toml", f"version = 1\nfilesystem.write = ['{scene.outside}']")
    policy = write(scene.root / "top.toml", "version = 1\nextends = ['base.toml']")
    spare(scene, f"touch {scene.outside}/allowed", policy=policy)
    base.write_text("version = 1")
    assert b"Read-only" in scene.run(f"touch {scene.outside}/refused", policy=policy).stderr


def test_a_changed_variable_counts_at_once(scene, monkeypatch):
    spare(scene)
    monkeypatch.setenv("TZ", "Asia/Tokyo")
    assert scene.run("echo $TZ").stdout == b"Asia/Tokyo\n"


def test_a_granted_symlink_that_now_leads_elsewhere_counts_at_once(scene):
    (other := scene.root / "other").mkdir()
    (link := scene.root / "link").symlink_to(scene.outside)
    spare(scene, write=[link])
    link.unlink()
    link.symlink_to(other)
    scene.run(f"touch {other}/made {scene.outside}/made", write=[link])
    assert (os.listdir(other), os.listdir(scene.outside)) == (["made"], [])


def test_a_name_that_the_host_makes_meanwhile_is_protected_in_place(scene):
    spare(scene)
    settings = write(scene.ws / ".mcp.json", "{}")
    assert [denial.held for denial in scene.run("echo > .mcp.json").denials] == [True]
    assert settings.read_text() == "{}"


def test_a_workspace_that_has_gone_is_an_error(scene):
    spare(scene)
    scene.ws.rename(scene.root / "moved")
    with pytest.raises(InvalidRequestError, match="does not exist"):
        scene.run("true")


def test_what_a_repeated_run_leaves_running_is_dead_before_its_result(scene):
    os.mkfifo(scene.ws / "pipe")
    with open(os.open(scene.ws / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        spare(scene)
        assert scene.run("exec 3> pipe; echo started >&3; sleep 600 &").exit_code == 0
        assert (reader.read(99), reader.read(99)) == (b"started\n", b"")

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from scenes import eventually, succeeds, write

from sandboxd_client import Result, SandboxNotFoundError


def listed(client):
    return [info.id for info in client.sandboxes()]


def test_a_one_shot_run_returns_its_result_and_leaves_no_sandbox(scene):
    before = listed(scene.client)
    result = scene.run("cat README -; echo $WORD >&2; sleep 600 & exit 3", stdin="in", env={"WORD": "err"})
    assert result == Result(3, "exited", b"hello\nin", b"err\n", False, [])
    assert listed(scene.client) == before


def test_sandboxes_are_listed_oldest_first_until_they_close(scene):
    first, second = scene.sandbox(), scene.sandbox(mode="read-only")
    found = [(info.id, info.workspace, info.mode, info.busy) for info in scene.client.sandboxes()[-2:]]
    assert found == [
        (first.id, str(scene.ws), "workspace-write", False),
        (second.id, str(scene.ws), "read-only", False),
    ]
    assert first.close() == first.close() == []
    assert first.id not in listed(scene.client)
    for call in (lambda: first.run("true"), lambda: first.read_file("README"), lambda: scene.client.attach(first.id)):
        with pytest.raises(SandboxNotFoundError, match=first.id):
            call()


def test_another_client_attaches_and_leaving_does_not_close(scene, box, connect):
    succeeds(box, "echo kept > /tmp/note")
    with connect(scene.daemon.address) as other, other.attach(box.id) as attached:
        assert attached.read_file("/tmp/note") == b"kept\n"
    assert succeeds(box, "cat /tmp/note") == "kept\n"


def test_the_environment_is_the_callers_when_the_sandbox_is_made(scene, monkeypatch):
    monkeypatch.setenv("APP_COLOUR", "red")
    monkeypatch.setenv("APP_TOKEN", "secret")
    box = scene.sandbox(policy={"env": {"pass": ["APP_*"]}})
    monkeypatch.setenv("APP_COLOUR", "blue")
    assert "APP_TOKEN" in box.info.dropped_env
    assert succeeds(box, "echo $APP_COLOUR $APP_TOKEN $MY_TOKEN", env={"MY_TOKEN": "given"}) == "red given\n"


def test_a_policy_is_a_name_a_file_a_dict_or_a_list_and_options_come_last(scene, monkeypatch):
    write(scene.root / "p.toml", 'version = 1\nmode = "read-only"\n')
    monkeypatch.chdir(scene.root)
    for policy in ("read-only", "p.toml", scene.root / "p.toml", {"mode": "read-only"}, ["full-access", "p.toml"]):
        assert scene.sandbox(workspace="ws", policy=policy).info.mode == "read-only"
    assert (
        scene.run("touch a ../outside/b", policy="p.toml", mode="workspace-write", write=[scene.outside]).exit_code == 0
    )


def test_a_relative_folder_starts_at_the_workspace(scene, box):
    (scene.ws / "sub").mkdir()
    assert box.run("pwd", cwd="sub").stdout == scene.run("pwd", cwd="sub").stdout == f"{scene.ws}/sub\n".encode()


def test_calls_run_in_parallel_in_one_sandbox(box):
    script = "touch /tmp/in-{0}; until [ $(ls /tmp/in-* | wc -l) = 8 ]; do sleep 0.02; done; echo {0}"
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda n: succeeds(box, script.format(n), timeout=30), range(8)))
    assert found == [f"{n}\n" for n in range(8)]


def test_input_larger_than_a_request_arrives_whole_or_may_be_left_unread(box):
    data = os.urandom(1 << 20) * 20
    assert succeeds(box, "tee copy | wc -c", stdin=data) == f"{len(data)}\n"
    assert box.read_file("copy") == data
    assert box.run("head -c 3", stdin=data).stdout == data[:3]


def test_a_mebibyte_of_arguments_arrives(box):
    arguments = [f"{n:01023}" for n in range(1024)]
    assert box.run(["printf", "%s\\n", *arguments]).stdout.decode().split() == arguments


def test_arguments_variables_and_paths_need_not_be_utf8(scene):
    workspace = scene.root / os.fsdecode(b"caf\xe9")
    write(workspace / os.fsdecode(b"\xfe"), "secret")
    box = scene.sandbox(workspace=bytes(workspace), hide=[b"\xfe"])
    assert box.info.workspace == str(workspace)
    box.write_file(b"\xff", b"data")
    result = box.run([b"sh", "-c", 'printf %s "$V" "$1" "$2"; cat "$1"', "sh", b"\xff", ""], env={"V": "\udcfd"})
    assert result.stdout == b"\xfd\xffdata"
    with pytest.raises(OSError):
        box.read_file(b"\xfe")


def test_closing_a_sandbox_cancels_its_command_and_keeps_the_output(scene, box):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(box.run, "echo so far; touch up; sleep 600")
        eventually((scene.ws / "up").exists)
        box.close()
    assert (running.result().ending, running.result().stdout) == ("cancelled", b"so far\n")

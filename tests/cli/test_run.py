import json
import signal
import subprocess

import pytest
from scenes import SANDBOXD, eventually, write

from sandboxd_client import LimitError

pytestmark = pytest.mark.usefixtures("shell_env")
AS_TYPED = ["env", "--default-signal", SANDBOXD]  # a test run in the background would pass on an ignored SIGINT


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["--", "sh", "-c", "exit 7"], 7, b""),
        (["sh", "-c", "kill -KILL $$", "--json"], 137, b""),
        (["--timeout", "100ms", "--", "sleep", "600"], 124, b"timed out"),
        (["--", "./README"], 126, b"Permission denied"),
        (["--env", "PATH=/usr/bin", "--", "no-such-program"], 127, b"no-such-program"),
    ],
)
def test_it_exits_as_env_or_timeout_would(scene, arguments, code, said):
    done = scene.cli("run", *arguments)
    assert (done.returncode, done.stdout) == (code, b"")
    assert said in done.stderr if said else not done.stderr


def test_streams_and_arguments_pass_byte_for_byte(scene):
    data = bytes(range(256)) * 12_000
    done = scene.cli(
        "run", "--", "sh", "-c", 'tee /dev/stderr; printf "[%s]" "$@"', "sh", "--", "", "\udcff", input=data
    )
    assert (done.stdout, done.stderr) == (data + b"[--][][\xff]", data)


def test_a_reader_that_leaves_gives_the_command_a_broken_pipe(scene):
    assert scene.host("sandboxd run -- yes 2>err | head -1; echo ${PIPESTATUS[0]}; cat err") == "y\n141\n"


def test_joined_streams_keep_their_order(scene):
    script = "sandboxd run -- sh -c 'for n in $(seq 1 2 400); do echo $n; echo $((n + 1)) >&2; done' 2>&1"
    assert scene.host(script).split() == [str(n) for n in range(1, 401)]


def test_closed_streams_and_endless_input_do_no_harm(scene):
    assert scene.host("sandboxd run -- cat README - <&- 2>&-; yes | sandboxd run -- head -1") == "hello\ny\n"


def test_output_that_cannot_be_written_is_a_failure(scene):
    assert scene.host("sandboxd run -- echo x 2>&1 >/dev/full || echo $?").endswith("No space left on device\n125\n")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_command_which_may_clear_up(number):
    script = f"trap 'echo caught; exit 5' {number.name[3:]}; echo up; sleep 600 & wait"
    with subprocess.Popen(
        [*AS_TYPED, "run", "--timeout", "30s", "--", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as cli:
        assert cli.stdout.readline() == b"up\n"
        cli.send_signal(number)
        assert (cli.stdout.read(), cli.wait()) == (b"caught\n", 5)


def test_killing_it_closes_its_sandbox(scene):
    with subprocess.Popen([SANDBOXD, "run", "--", "yes"], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as cli:
        assert cli.stdout.readline() == b"y\n"
        cli.kill()
    eventually(lambda: str(scene.ws) not in [info.workspace for info in scene.client.sandboxes()])


def test_json_is_one_object_with_the_results_fields(scene):
    done = scene.cli("run", "--json", "--", "sh", "-c", r"printf 'a\377'; touch ../outside/x")
    found = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (1, b"")
    assert [found[key] for key in ("exit_code", "ending", "stdout", "truncated")] == [1, "exited", "a\ufffd", False]
    assert "Read-only" in found["stderr"]
    assert found["denials"][0]["grant"] == {"filesystem": {"write": [str(scene.outside / "x")]}}


def test_a_denial_takes_two_lines_and_its_option_can_be_pasted(scene):
    (scene.outside / "my notes").mkdir()
    what, remedy = scene.cli("run", "sh", "-c", "touch '../outside/my notes/x' 2>&-").stderr.decode().splitlines()
    assert what.startswith(f"sandboxd: denied writing {scene.outside}/my notes/x: ")
    scene.host(f"sandboxd run {remedy.partition('To allow it: ')[2]} -- touch '../outside/my notes/x'")
    assert (scene.outside / "my notes/x").exists()


def test_control_characters_in_a_path_stay_text(scene):
    name = "a\x1b]0;title\x07b"
    (scene.outside / name).mkdir()
    denied = scene.cli("run", "--cwd", scene.outside / name, "--workspace", scene.ws, "--", "touch", "x")
    for done in (
        denied,
        scene.cli("run", "--workspace", name, "true"),
        scene.cli("run", name),
        scene.cli("run", f"--{name}"),
    ):
        assert rb"a\x1b]0;title\x07b" in done.stderr and b"\x1b" not in done.stderr


def test_env_passes_a_name_or_sets_a_value(scene):
    options = ["--env", "MY_TOKEN", "--env", "SET=a=b", "--env", "EMPTY=", "--env", "UNSET"]
    script = 'echo "$MY_TOKEN,$SET,${EMPTY-no},${UNSET-no},${OTHER-no}"'
    done = scene.cli("run", *options, "--", "sh", "-c", script, env={"MY_TOKEN": "t", "OTHER": "o"})
    assert done.stdout == b"t,a=b,,no,no\n"


def test_the_command_starts_in_the_current_folder_with_its_repository_as_the_workspace(scene):
    (scene.ws / "sub").mkdir()
    done = scene.cli(
        "run", "--write", "../../outside", "sh", "-ec", "touch ../a ../../outside/b; pwd", cwd=scene.ws / "sub"
    )
    assert done.stdout.decode() == f"{scene.ws}/sub\n"


def test_a_starting_folder_may_be_deeper_than_pythons_stack(scene):
    scene.host(f"mkdir -p {(deep := 'a/' * 1200)}; touch {deep}here")
    try:
        assert scene.cli("run", "--", "ls", cwd=scene.ws / deep).stdout == b"here\n"
    finally:
        scene.host("rm -r a")


@pytest.mark.parametrize("option", ["cwd", "workspace"])
def test_a_path_past_the_kernels_limit_is_refused(scene, option):
    done = scene.cli("run", f"--{option}", long := "/a" * 30_000, "--", "true")
    assert done.returncode == 125 and b"more than 4,096 characters" in done.stderr
    with pytest.raises(LimitError, match="more than 4,096 characters"):
        scene.run("true", **{option: long})


def test_cwd_and_workspace_are_set_apart(scene):
    (scene.ws / "sub").mkdir()
    assert scene.cli("run", "--workspace", "ws", "pwd", cwd=scene.root).stdout.decode() == f"{scene.ws}\n"
    done = scene.cli("run", "--workspace", "../outside", "--cwd", "sub", "sh", "-c", "pwd; touch a ../../outside/b")
    assert done.stdout.decode() == f"{scene.ws}/sub\n"
    assert (scene.outside / "b").exists() and not (scene.ws / "sub/a").exists()


def test_a_modes_name_beats_a_files(scene):
    write(scene.ws / "read-only", 'version = 1\nmode = "full-access"\n')
    assert b"Read-only" in scene.cli("run", "--policy", "read-only", "touch", "a").stderr


def test_a_glob_hides_files_under_a_folder_with_brackets_in_its_name(scene):
    write(scene.ws / "[id]/a/.env", "secret")
    done = scene.cli("run", "--hide", "**/.env", "sh", "-c", "echo ran; cat a/.env", cwd=scene.ws / "[id]")
    assert done.stdout == b"ran\n"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--policy", "bad.toml"], "bad.toml: it is not valid TOML"),
        (["--policy", "key.toml"], "key.toml: unknown key 'mdoe'"),
        (["--policy", "cycle.toml"], "cycle"),
        (["--workspace", "gone"], "does not exist"),
        (["--workspace", "../home"], "home would be writable"),
        (["--cwd", ""], "empty"),
        (["--mode", ""], "read-only"),
        (["--timeout", "soon"], "--timeout"),
        (["--save-patch", "gone/a.patch"], "gone/a.patch"),
        (["--wirte", "a"], "--wirte"),
        (None, "empty command"),
    ],
)
def test_bad_input_is_one_line_and_125_and_nothing_runs(scene, options, said):
    write(scene.ws / "bad.toml", "version =")
    write(scene.ws / "key.toml", "version = 1\nmdoe = 1")
    write(scene.ws / "cycle.toml", 'version = 1\nextends = ["cycle.toml"]')
    done = scene.cli("run", *([*options, "--", "touch", "ran"] if options else ["--"]))
    (line,) = done.stderr.decode().splitlines()
    assert (done.returncode, done.stdout) == (125, b"") and line.startswith("sandboxd: ") and said in line
    assert scene.run("test ! -e ran").exit_code == 0


def test_a_denial_is_printed_while_the_command_runs_on_a_line_of_its_own_and_only_once():
    script = "printf half >&2; read; getent hosts refused.test.; read; getent hosts refused.test."
    command = [SANDBOXD, "run", "--allow-host", "allowed.test", "--", "bash", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as process:
        assert process.stderr.read(4) == b"half"
        process.stdin.write(b"\n")
        assert process.stderr.readline() == b"\n"
        assert process.stderr.readline().startswith(b"sandboxd: denied connecting to refused.test")
        process.stdin.close()
        assert process.stderr.read().strip() == b"To allow it: --allow-host refused.test"


def test_of_a_burst_of_denials_five_are_printed_and_the_rest_counted(scene):
    done = scene.cli("run", "--allow-host", "allowed.test", "sh", "-c", "seq -f %g.test. 40 | xargs getent hosts")
    assert done.stderr.count(b"denied connecting") == 5 and b"sandboxd: 35 more denials" in done.stderr


@pytest.mark.parametrize("then", ["read a", "true"], ids=["while it runs", "as it ends"])
def test_a_write_denial_follows_the_commands_own_error(then):
    command = [SANDBOXD, "run", "--", "sh", "-c", f"touch ../outside/x; {then}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline().endswith(b"Read-only file system\n")
        assert process.stderr.readline().startswith(b"sandboxd: denied writing")


def test_inferred_denials_and_notes_follow_the_output(scene):
    write(scene.home / ".ssh/id", "secret")
    script = 'cat ~/.ssh/id; test -n "$SHOP_TOKEN"'
    own, *ours = scene.cli("run", "sh", "-c", script, env={"SHOP_TOKEN": "made-up"}).stderr.decode().splitlines()
    assert own.startswith("cat: ") and ours[0].startswith(f"sandboxd: denied reading {scene.home}/.ssh")
    assert "SHOP_TOKEN" in ours[-1]

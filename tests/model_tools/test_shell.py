import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from scenes import eventually


def saved_file(text):
    return re.search(r"in (/tmp/\S+)", text)[1]


def test_the_folder_exported_variables_and_functions_carry_over(ok, scene):
    ok("bash", command="mkdir 'a b'; cd 'a b'; export A=$'1\\n\"\\'$x'; f() { echo \"f$A\"; }; unset PAGER; umask 027")
    assert ok("bash", command="pwd; f; echo ${PAGER-unset}; umask") == f"{scene.ws}/a b\nf1\n\"'$x\nunset\n0027\n"
    assert ok("bash", command="cd -") == f"{scene.ws}\n"
    assert ok("bash", command="echo $A$PAGER; type -t f; pwd", restart=True) == f"cat\n{scene.ws}\n"


def test_no_command_wedges_the_next_call(box, ok, scene):
    ok("bash", command="mkdir sub; cd sub; export A=1")
    for command, code in {
        "exit 3": 3,
        "set -euxo pipefail; false; echo unreachable": 1,
        "if then": 2,
        "echo 'unclosed": 2,
        "-x": 127,
        "cat; read line": 1,
        "exec >&- 2>&-": 0,
        "exec true": 0,
        "set -n": 0,
        "trap 'exit 4' EXIT": 4,
        "kill -9 $$": 137,
        "sleep 600 &": 0,
        "export SHELLOPTS BASHOPTS": 0,
        "a-b() { :; }; export UID POSIXLY_CORRECT=1": 0,
    }.items():
        result = box.call("bash", {"command": command})
        assert (result.exit_code, result.is_error) == (code, bool(code)), command
        assert ok("bash", command="echo $A $PWD") == f"1 {scene.ws}/sub\n", command


def test_state_carries_over_from_a_call_that_exits_early(ok, fails):
    fails("bash", command="export A=1; set -e; false")
    fails("bash", command="export B=2; exit 1")
    assert ok("bash", command="echo $A$B") == "12\n"


def test_a_call_whose_state_is_lost_says_so(ok, scene):
    assert "did not carry over" in ok("bash", command="cd /usr; exec true")
    assert ok("bash", command="pwd") == f"{scene.ws}\n"


def test_an_exported_uid_carries_over(ok):
    ok("bash", command="export UID")
    for _ in range(2):
        assert ok("bash", command="printenv UID") == ok("bash", command="id -u")


def test_allexport_exports_only_the_commands_variables(ok):
    ok("bash", command="set -a; A=1")
    assert ok("bash", command="env | grep -e ^A= -e ^__sandboxd") == "A=1\n"


def test_extended_globs_are_off_until_a_command_turns_them_on(ok):
    assert ok("bash", command="if !(false); then echo negated; fi") == "negated\n"
    ok("bash", command="shopt -s extglob\nf() { case $1 in +(a)) echo many;; esac; }")
    assert ok("bash", command="f aaa") == "many\n"


def test_a_folder_that_has_gone_is_reported(ok, scene):
    ok("bash", command="mkdir gone; cd gone; rmdir ../gone")
    assert ok("bash", command="pwd") == f"{scene.ws}/gone is gone; this runs in {scene.ws}\n{scene.ws}\n"


def test_a_slow_call_that_changes_nothing_does_not_undo_a_parallel_one(ok, scene):
    scene.host("mkfifo go")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(ok, "bash", command="touch started; cat go")
        eventually((scene.ws / "started").exists)
        ok("bash", command="export A=1")
        (scene.ws / "go").write_text("done")
        assert slow.result() == "done"
    assert ok("bash", command="echo $A") == "1\n"


def test_a_timeout_keeps_the_output_and_kills_the_tree(ok, fails):
    text = fails("bash", command="setsid sleep 600 & echo before; sleep 600", timeout=0.5)
    assert text.startswith("before\n[exit code 124") and "longer `timeout`" in text
    assert ok("bash", command="pgrep sleep || echo none") == "none\n"


def test_a_timeout_that_the_policy_sets_is_not_blamed_on_the_call(scene):
    box = scene.sandbox(policy={"limits": {"timeout": "0.3s"}})
    text = box.call("bash", {"command": "sleep 600", "timeout": 60}).text
    assert "policy allows a command 0.3 s" in text and "longer" not in text


def test_pagers_and_editors_do_not_block_even_on_a_terminal(scene):
    scene.host("git config --global core.pager 'sleep 600'; git config --global core.editor 'sleep 600;:'")
    box = scene.sandbox()
    box.call("bash", {"command": "git commit -q --amend && git log", "background": True})
    result = box.call("job", {"id": "1", "action": "wait", "timeout": 20})
    assert result.exit_code == 0 and "first" in result.text


def test_a_command_may_be_longer_than_an_argument(ok):
    assert ok("bash", command=f"wc -c <<E\n{'x' * 300_000}\nE") == "300001\n"


def test_both_streams_come_in_order_as_plain_text(ok):
    assert ok("bash", command=r"echo 1; echo 2 >&2; printf '\e[31m3\e[0m\xff'") == "1\n2\n3\ufffd"


def test_long_output_keeps_its_head_and_tail_and_names_a_file_with_all(ok, box):
    whole = "".join(f"{number}\n" for number in range(1, 100_001))
    text = ok("bash", command="seq 100000")
    head, cut, tail = re.fullmatch(r"(?s)(.*)\n\[\.\.\. ([\d,]+) bytes[^\n]*\n(.*)", text).groups()
    assert whole.startswith(head) and whole.endswith(tail) and 29_000 < len(head + tail) <= 30_000
    assert int(cut.replace(",", "")) == len(whole) - len(head + tail)
    assert box.read_file(saved_file(text)).decode() == whole
    assert ok("read", path=saved_file(text), offset=50_000, limit=1).startswith(" 50000\t50000\n")


def test_the_saved_output_has_a_stated_cap(ok):
    text = ok("bash", command="yes | head -c 20000000; echo end")
    assert "first and last 8,388,608 bytes" in text and text.endswith("y\nend\n")
    assert ok("bash", command=f"wc -c < {saved_file(text)}") == f"{16 << 20}\n"


def test_in_full_access_saved_output_is_private_and_is_removed(scene):
    box = scene.sandbox(mode="full-access")
    folder = Path(saved_file(box.call("bash", {"command": "seq 100000"}).text)).parent
    assert folder.stat().st_mode & 0o077 == 0
    box.call("bash", {"command": f"rm -r {folder}"})
    box.call("bash", {"command": "export A=1"})
    text = box.call("bash", {"command": "seq 100000; echo A=$A"}).text
    assert text.endswith("A=1\n") and (saved := Path(saved_file(text))).exists()
    box.close()
    assert not saved.parent.exists()


@pytest.mark.parametrize("background", [False, True])
def test_a_denial_is_an_explained_error(box, scene, background):
    target = scene.outside / "x"
    result = box.call("bash", {"command": f"touch {target}", "background": background})
    result = box.call("job", {"id": "1", "action": "wait"}) if background else result
    assert result.is_error and f"denied writing {target}" in result.text and "tell the user" in result.text
    assert [(denial.kind, denial.target) for denial in result.denials] == [("write", str(target))]
    assert not target.exists()


def test_vi_gives_up_without_a_terminal_but_still_runs_a_script(box, ok, scene):
    result = box.call("bash", {"command": "vi README", "timeout": 30})
    assert result.exit_code == 1 and "no terminal" in result.text
    assert ok("bash", command="printf 's/hello/bye/\\nwq\\n' | vi -es README; cat README") == "bye\n"


def test_a_virtual_environment_stays_active_until_it_is_deactivated(ok, scene):
    before = ok("bash", command="echo $PATH")
    ok("bash", command="python3 -m venv --without-pip v; . v/bin/activate")
    assert ok("bash", command="command -v python") == f"{scene.ws}/v/bin/python\n"
    assert ok("bash", command="deactivate; echo $PATH") == before


def test_a_restart_needs_no_command(ok):
    ok("bash", command="export A=1")
    assert "restarted" in ok("bash", restart=True)
    assert ok("bash", command="echo ${A-unset}") == "unset\n"


def test_no_result_leads_to_another_calls_saved_output(ok):
    texts = [ok("bash", command=f"yes call-{number} | head -9999") for number in range(10)]
    paths = map(saved_file, texts)
    found = [ok("bash", command=f"head -1 {path} 2>/dev/null || echo gone").strip() for path in paths]
    assert found == ["gone", "gone", *(f"call-{number}" for number in range(2, 10))]

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest
from scenes import eventually, own_daemon, succeeds, write

from sandboxd.audit import records
from sandboxd.staging import apply
from sandboxd_client import ConflictError, DaemonUnavailableError, InvalidRequestError

both_kinds = pytest.mark.parametrize("stage", [True, "copy"])
CONFLICTS = {  # in the stage, and then on the host
    "edited": ("echo staged > edited/f", "echo host > edited/f"),
    "backdated": ("echo staged > backdated/f", "echo new > backdated/f; touch -d 2001-01-01 backdated/f"),
    "mode": ("echo staged > mode/f", "chmod +x mode/f"),
    "added": ("echo staged > added/new", "echo host > added/new"),
    "deleted": ("rm deleted/f", "echo host > deleted/f"),
    "gone": ("echo staged >> gone/f", "rm gone/f"),
    "saved": ("sed -i s/old/staged/ saved/f", "rm saved/f"),
    "filled": ("rm -r filled; touch filled", "touch filled/new"),
    "swapped": ("echo staged > swapped/f", "rm -r swapped; mv spare swapped"),
    "linked": ("touch linked/new", "rm -r linked; ln -s ../outside linked"),
}


def state_of(scene):
    return scene.host(r"find . ../outside -name .git -prune -o -printf '%p %y %s %C@\n' | sort")


@both_kinds
@pytest.mark.parametrize("name", CONFLICTS)
def test_apply_changes_nothing_if_the_host_was_there_first(scene, stage, name):
    scene.host(f"mkdir {name} spare; echo old > {name}/f; echo spare > spare/f; git add -A . ':!gone'")
    box = scene.sandbox(stage=stage)
    succeeds(box, f"touch aaa zzz; rm README; {CONFLICTS[name][0]}")
    scene.host(CONFLICTS[name][1])
    before = state_of(scene)
    with pytest.raises(ConflictError, match=f"changed {name}.* Nothing was written"):
        box.apply()
    assert state_of(scene) == before


@pytest.mark.parametrize("folder", ["src", "new"])
def test_a_copy_sees_an_older_folder_that_the_host_has_moved_in_and_written_in(scene, folder):
    scene.host("mkdir src backup; echo old > src/f; echo precious > backup/f")
    box = scene.sandbox(stage="copy")
    succeeds(box, f"mkdir -p {folder}; echo staged > {folder}/f")
    scene.host(f"rm -r src; mv backup {folder}; touch {folder}/another")
    with pytest.raises(ConflictError, match=f"changed {folder}/f "):
        box.apply()
    assert (scene.ws / folder / "f").read_text() == "precious\n"


@both_kinds
def test_such_a_folder_is_seen_in_the_place_of_a_file_that_was_applied(scene, stage):
    scene.host("mkdir src backup; echo old > src/f; echo precious > backup/f")
    box = scene.sandbox(stage=stage)
    succeeds(box, "echo staged > src/f")
    box.apply()
    succeeds(box, "echo again > src/f")
    scene.host("rm -r src; mv backup src; touch src/another")
    with pytest.raises(ConflictError, match="changed src/f "):
        box.apply()
    assert (scene.ws / "src/f").read_text() == "precious\n"


@both_kinds
def test_the_hosts_other_work_is_no_conflict_and_is_kept(scene, stage):
    scene.host("mkdir src; echo old | tee src/ours src/theirs src/dropped src/moving")
    box = scene.sandbox(stage=stage)
    succeeds(box, "echo staged | tee src/ours src/new; mv src/moving src/moved")
    scene.host("echo host | tee src/theirs src/added; rm src/dropped; git add .; git commit -qm host; git config a.b c")
    write(scene.ws / ".vscode/tasks.json", "{}")
    succeeds(box, "echo again >> src/ours")
    box.apply()
    found = {file.name: file.read_text() for file in (scene.ws / "src").iterdir()}
    assert found.pop("moved") == "old\n"
    assert found == {"ours": "staged\nagain\n", "new": "staged\n", "theirs": "host\n", "added": "host\n"}
    assert (scene.ws / ".vscode/tasks.json").exists()


@both_kinds
def test_a_protected_path_is_in_neither_the_patch_nor_the_real_tree(scene, stage):
    write(scene.ws / ".env", "secret")
    scene.host(
        "git config core.hooksPath tools/hooks; git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),sub"
    )
    box = scene.sandbox(stage=stage, hide=["**/.env"], read=["later"])
    succeeds(box, "mkdir .claude sub; echo x | tee .mcp.json .claude/settings.json later fine sub/.git; ln -s . tools")
    assert box.diff().count(b"diff --git") == 1
    left_out = {os.path.relpath(denial.target, scene.ws) for denial in box.apply()}
    assert left_out == {".mcp.json", ".claude/settings.json", "later", "tools"}
    assert sorted(os.listdir(scene.ws)) == [".env", ".git", "README", "fine"]


@both_kinds
def test_a_symlink_is_replaced_and_never_written_through(scene, stage):
    write(scene.outside / "file", "kept")
    scene.host("ln -s ../outside folder; ln -s ../outside/file file")
    box = scene.sandbox(stage=stage)
    succeeds(box, "rm folder file; mkdir folder; echo staged | tee folder/file file")
    box.apply()
    assert (scene.outside / "file").read_text() == "kept"
    assert scene.host("cat file folder/file; find . -type l") == "staged\nstaged\n"


def test_hard_links_modes_and_the_audit_record(scene):
    scene.host("echo old > a; ln a b; ln a c; ln a ../outside/d")
    box = scene.sandbox(stage=True)
    succeeds(box, "rm a; echo b > b; echo c > c; mkdir new; echo > new/tool; chmod 4750 new/tool")
    box.apply()
    assert scene.host("cat b c ../outside/d; stat -c %a new/tool") == "b\nc\nold\n750\n"
    logged = [r for r in records.records(scene.daemon.state / "audit") if r.get("sandbox") == box.id]
    assert [r["paths"] for r in logged if r["event"] == "apply"] == [["a", "b", "c", "new/tool"]]
    assert logged[0]["caller"] is None


def test_a_sandbox_that_is_not_staged_says_so(box):
    for call in box.diff, box.apply:
        with pytest.raises(InvalidRequestError, match="not staged"):
            call()


@pytest.mark.integration
def test_the_next_daemon_finishes_an_apply_that_a_crash_cut_short(scene):
    names = [f"{number:04}" for number in range(1500)]
    with own_daemon() as daemon, daemon.client() as client:
        pid = json.loads(daemon.cli("status", "--json").stdout)["pid"]
        box = client.sandbox(workspace=scene.ws, stage=True)
        succeeds(box, "rm README; mkdir new; for n in $(seq -w 0 1499); do echo $n > new/$n; done")
        succeeds(box, "git commit -qam staged")

        def crash():
            while not (scene.ws / "new" / names[0]).exists() and not over.is_set():
                pass
            os.kill(pid, signal.SIGKILL)

        over = threading.Event()
        (killer := threading.Thread(target=crash)).start()
        try:
            with pytest.raises(DaemonUnavailableError):
                box.apply()
        finally:
            over.set()
            killer.join()
        last = scene.ws / "new" / names[-1]
        assert not last.exists()
        last.write_text("the host's")
        eventually(lambda: daemon.cli("start").returncode == 0)
        assert os.listdir(daemon.state / "sandboxes") == []
    assert sorted(os.listdir(scene.ws / "new")) == names and not (scene.ws / "README").exists()
    assert all((scene.ws / "new" / name).read_text() == f"{name}\n" for name in names[:-1])
    assert last.read_text() == "the host's"
    assert scene.host("git fsck --strict; git log --branches=sandboxd --format=%s") == "staged\nfirst\n"


def test_a_stored_apply_of_version_1_that_failed_partway_can_be_finished(root):
    folder = shutil.copytree(Path(__file__).with_name("apply-version-1"), root / "apply")
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace("/srv/shop", str(ws := root / "ws")))
    (ws / "emptied").mkdir(parents=True)
    (ws / "src").symlink_to(root)
    with pytest.raises(OSError, match="ws/src"):
        apply.finish(str(folder))
    assert os.readlink(ws / "link") == "src/tool" and not (root / "tool").exists()
    (ws / "src").unlink()
    assert apply.finish(str(folder)) == []
    assert sorted(os.listdir(ws)) == ["link", "src"] and (ws / "link").read_text() == "echo hello\n"
    assert os.access(ws / "link", os.X_OK) and not folder.exists()

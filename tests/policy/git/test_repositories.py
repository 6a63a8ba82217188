"""Protection follows each repository in a writable folder, and whatever its config makes git run."""

import os
import pwd
import subprocess

import pytest
from conformance.probes import COMMIT, assert_guarded
from scenes import attempt, succeeds, write

from sandboxd.backends.seatbelt.backend import MAX_RULES
from sandboxd.hostfs.snapshot import FsSnapshot
from sandboxd.policy.git import search, settings
from sandboxd.policy.git.index import OddIndexError
from sandboxd.policy.protect import protect
from sandboxd_api.errors import SetupError

# Git collapses no folder with a gitlink in it, but a merge can bring one into a folder that is collapsed already.
SPARSE = """mkdir a b; touch a/f b/f; git add .; git commit -qm folders; git clone -q . ../up; cd ../up
git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),b/c/sub; git commit -qm gitlink; cd ../ws
git sparse-checkout set --sparse-index a; git pull -q --ff-only ../up; git ls-files --sparse | grep -x b/"""


def grant(*paths):
    return {"filesystem": {"write": list(map(str, paths))}}


def init(*folders):
    for folder in folders:
        subprocess.run(["git", "init", "-q", "--template=", folder], check=True)


def read_only(desk, *names, **options):
    rules = protect(desk.resolve(**options), FsSnapshot()).rules
    return [name for name in names if not rules.writable(str(desk.ws / name))]


def test_a_granted_sibling_takes_commits_and_is_guarded(scene):
    scene.host("git clone -q . ../lib; git -C ../lib config core.hooksPath gh; mkdir ../lib/.vscode ../lib/gh")
    box, lib = scene.sandbox(policy=grant(scene.root / "lib")), scene.root / "lib"
    succeeds(box, f"cd {lib}; {COMMIT}")
    assert_guarded(box, lib / ".git/config", lib / "gh/pre-commit", lib / ".vscode/tasks.json", lib / ".envrc")


def test_a_granted_bare_repository_takes_pushes_and_is_guarded(scene):
    scene.host("git init -q --bare ../remote.git")
    box, bare = scene.sandbox(policy=grant(scene.root / "remote.git")), scene.root / "remote.git"
    succeeds(box, f"git push -q {bare} main")
    assert_guarded(box, bare / "config", bare / "hooks/post-receive", bare / ".git")


def test_a_granted_folder_inside_a_repository_keeps_its_hooks_and_gitlinks_guarded(scene):
    scene.host("git clone -q . ../lib; cd ../lib; git config core.hooksPath tools/hooks; git clone -q . tools/sub")
    scene.host("git -C ../lib add tools/sub")
    box = scene.sandbox(policy=grant(tools := scene.root / "lib/tools"))
    succeeds(box, f"touch {tools}/new")
    assert_guarded(box, tools / "hooks/pre-commit", tools / "sub/.git/config")


@pytest.mark.integration
def test_the_children_of_a_plain_workspace_take_commits_and_are_guarded(scene):
    scene.host("git clone -q . ../outside/a; git clone -q . ../outside/team/b")
    box = scene.sandbox(workspace=scene.outside)
    for tree in (scene.outside / "a", scene.outside / "team/b"):
        succeeds(box, f"cd {tree}; {COMMIT}")
        assert_guarded(box, tree / ".git/config", tree / ".git/hooks/pre-commit", tree / ".mcp.json")


def test_children_are_found_once_and_two_levels_deep(desk):
    init(desk.ws / "a/b", desk.ws / "c/d/e")
    (desk.ws / "link").symlink_to(desk.outside)
    init(desk.outside)
    protection = protect(desk.resolve(), disk := FsSnapshot())
    assert protection.trees == {f"{desk.ws}/a/b": f"{desk.ws}/a/b/.git"}
    assert protection.git_folders == [f"{desk.ws}/a/b/.git"]
    assert protection.git_configs == {f"{desk.ws}/a/b/.git/config", f"{desk.ws}/a/b/.git/config.worktree"}
    assert not {str(desk.ws), f"{desk.ws}/a"} & disk.contents.keys()  # a listing would make each new name a rescan


def test_a_folder_of_data_is_not_searched_to_its_end(desk):
    for number in range(search.MAX_ENTRIES_EACH + 200):
        (desk.ws / f"data/{number}").mkdir(parents=True)
    init(desk.ws / "work/a")
    assert search.child_repositories(disk := FsSnapshot(), [str(desk.ws)], bool) == ([f"{desk.ws}/work/a"], [])
    assert sum(path.endswith("/.git") for path in disk.nodes) < search.MAX_ENTRIES_EACH + 10


def test_thirty_repositories_fit_in_a_seatbelt_profile(desk):
    init(*(desk.ws / str(number) for number in range(30)))
    protection = protect(desk.resolve(), FsSnapshot())
    assert len(protection.trees) == 30
    assert len(list(protection.rules)) < MAX_RULES * 0.8


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("[core]\neditor = vim # C:\\\nhooksPath = gh", "gh/pre-commit"),
        ('[remote  "o"]\n[CORE]hookspath = :(optional)gh', "gh/pre-commit"),
        ("[core]hooksPath = gh", ".git/gh/pre-receive"),
        ("[core]hooksPath = g\th", "g h/pre-commit"),
        ("[core]hooksPath = g\th", "g\th/pre-commit"),
        ("[core]hooksPath = %(prefix)/../WS/gh", "gh/pre-commit"),
        ("[include]path = ~/../ws/more", "more"),
        ("[include]path = ~USER/UP/WS/more", "more"),
        ('[hook "lint"]command = tools/lint --fix', "tools/lint"),
        ('[hook "lint"]command = A=1 python3 -u lint.py other', "lint.py"),
        ("[core]fsmonitor = :(optional).git/watch", ".git/watch"),
        ("[gpg]program = WS/my tools/sign", "my tools/sign"),
        ("[alias]x = \"!f() { cd . && sh -ec './a/b other'; }; f\"", "a/b"),
        ('[filter "x"]clean = $(git rev-parse --show-toplevel)/clean %f', "clean"),
        ('[diff "x"]textconv = bash $HOME/../ws/show', "show"),
    ],
)
def test_what_a_config_names_is_protected(desk, text, name):
    init(desk.ws)
    write(desk.ws / "my tools/sign")
    account = pwd.getpwuid(os.geteuid())
    text = text.replace("USER", account.pw_name).replace("UP", "../" * 9).replace("WS", str(desk.ws))
    write(desk.ws / ".git/config", text)
    assert read_only(desk, name, "other") == [name]


@pytest.mark.parametrize("command", ["log src/a", "!cat src/a > src/b", "!python -m src", "!node src", "!sh '", "!a"])
def test_what_a_command_only_mentions_stays_writable(desk, command):
    init(desk.ws)
    (desk.ws / "src").mkdir()
    write(desk.ws / ".git/config", f"[alias]x = {command}")
    assert read_only(desk, "src", "src/a", "src/b", "a", "log") == []


def test_the_callers_variables_name_configs_too(desk):
    init(desk.ws)
    write(desk.ws / "system", "[core]hooksPath = a")
    env = {"GIT_CONFIG_SYSTEM": f"{desk.ws}/system", "GIT_CONFIG_COUNT": "2"}
    env |= {"GIT_CONFIG_KEY_0": "core.hooksPath", "GIT_CONFIG_VALUE_0": "b"}
    env |= {"GIT_CONFIG_KEY_1": "include.path", "GIT_CONFIG_VALUE_1": f"{desk.ws}/c"}
    assert read_only(desk, "system", "a", "b", "c", "d", env=env) == ["system", "a", "b", "c"]


def test_includes_are_followed_as_deep_as_git_follows_them(desk):
    init(desk.ws)
    write(desk.ws / ".git/config", "[include]path = ../1")
    for number in range(1, 1100):
        write(desk.ws / str(number), f"[include]path = {number + 1}\n[core]hooksPath = hooks{number}")
    assert read_only(desk, "10", "hooks10", "11") == ["10", "hooks10"]
    refusal = subprocess.run(["git", "status"], cwd=desk.ws, capture_output=True, text=True).stderr
    assert "maximum include depth (10)" in refusal


def test_too_many_includes_are_refused(desk):
    init(desk.ws)
    write(desk.ws / ".git/config", "[include]\n" + "".join(f"path = {n}\n" for n in range(settings.MAX_INCLUDES)))
    with pytest.raises(SetupError, match="cannot follow the includes"):
        read_only(desk)


@pytest.mark.usefixtures("unobserved")
def test_a_gitlink_under_a_sparse_index_cannot_be_given_a_repository(scene):
    scene.host(SPARSE)
    box = scene.sandbox()
    succeeds(box, "mkdir -p b/c; touch b/c/note; git init -q a/own")
    result = attempt(box, "git init -q b/c/sub && git -C b/c/sub config core.fsmonitor 'touch ran'")
    assert str(scene.ws / "b/c/sub/.git") in [denial.target for denial in result.denials]
    assert not (scene.ws / "b/c/sub/.git").exists()


def test_a_sparse_folder_that_is_too_large_to_search_is_refused(desk, monkeypatch):
    monkeypatch.setattr(search, "MAX_SPARSE_FOLDERS", 2)
    (desk.ws / "a/b/c").mkdir(parents=True)
    with pytest.raises(OddIndexError, match="outside its sparse checkout"):
        search.below_sparse_entries(FsSnapshot(), f"{desk.ws}/.git", [f"{desk.ws}/a"])


APART = pytest.mark.parametrize("pointer", ["ln -s ../store.git .git", "echo gitdir: ../store.git > .git"])


@APART
def test_a_git_folder_that_is_kept_elsewhere_takes_commits_and_is_guarded(scene, pointer):
    scene.host(f"mv .git ../store.git; {pointer}")
    for _ in range(2):
        succeeds(box := scene.sandbox(), f"sed -i s/h/hh/ README; {COMMIT}")
    assert attempt(box, "rm .git").exit_code != 0
    assert_guarded(box, scene.root / "store.git/config", scene.root / "store.git/hooks/pre-commit")
    assert scene.host("git log --format=%s") == "second\nsecond\nfirst\n"


@APART
@pytest.mark.parametrize(
    "setup", ["mv .git ../store.git; ln -s ../store.git .git", "git clone -q --bare . ../store.git"]
)
def test_a_planted_pointer_does_not_open_another_trees_git_folder(scene, pointer, setup):
    scene.host(f"{setup}; cp README ../outside; cd ../outside; {pointer}")
    assert_guarded(scene.sandbox(workspace=scene.outside), scene.root / "store.git/HEAD")


def test_agents_settings_in_home_are_protected_wherever_variables_put_them(desk):
    write(desk.home / ".keep")
    resolved = desk.resolve(grant(desk.home, desk.outside), env={"XDG_CONFIG_HOME": str(desk.outside)})
    rules = protect(resolved, FsSnapshot()).rules
    names = [
        desk.home / name for name in (".claude.json", ".gemini/settings.json", ".config/opencode/plugin", ".vimrc")
    ]
    names += [desk.outside / "opencode", desk.outside / "sandboxd/agent.toml", desk.home / ".keep"]
    assert [name for name in names if rules.writable(str(name))] == [desk.home / ".keep"]

"""Bubblewrap's mounts where workspaces, homes and symlinks lie in odd places."""

import os

import pytest
from conformance.probes import assert_unchangeable
from scenes import attempt, succeeds, write


def test_a_workspace_under_tmp_is_writable_and_its_neighbours_are_unseen(scene, host_tmp):
    config = write(host_tmp / "deep/ws/.vscode/tasks.json", "{}")
    write(host_tmp / "deep/neighbour")
    box = scene.sandbox(workspace=host_tmp / "deep/ws")
    assert succeeds(box, "echo a > made; ls ..") == "ws\n"
    assert attempt(box, f"mv {host_tmp}/deep /tmp/moved").exit_code != 0
    attempt(box, "echo x > .vscode/tasks.json")
    assert ((host_tmp / "deep/ws/made").read_text(), config.read_text()) == ("a\n", "{}")


def test_a_read_only_workspace_under_tmp_stays_read_only(scene, host_tmp):
    write(host_tmp / "src/file", "kept")
    box = scene.sandbox(workspace=host_tmp, mode="read-only")
    assert succeeds(box, "cat src/file") == "kept"
    assert_unchangeable(box, host_tmp / "src")


@pytest.mark.parametrize("where", ["under /tmp", "behind a symlink", "around the workspace"])
def test_home_is_guarded_wherever_it_lies(scene, host_tmp, monkeypatch, where):
    home = {"under /tmp": host_tmp, "behind a symlink": scene.root / "link", "around the workspace": scene.root}[where]
    (scene.root / "link").symlink_to("home")
    monkeypatch.setenv("HOME", str(home))
    write(home / ".ssh/id_rsa", "SECRET")
    write(home / "notes/file", "kept")
    box = scene.sandbox()
    assert succeeds(box, "touch made; mkdir -p ~/.cache/a; cat ~/notes/file") == "kept"
    assert b"SECRET" not in attempt(box, f"cat ~/.ssh/id_rsa {home.resolve()}/.ssh/id_rsa").stdout
    assert_unchangeable(box, home / "notes")
    assert not (home / ".cache").exists()


def test_dotfiles_that_link_into_the_workspace_keep_their_guard(scene):
    profile, key = write(scene.ws / "dots/bashrc", "# kept"), write(scene.ws / "dots/ssh/id_rsa", "SECRET")
    (scene.home / ".bashrc").symlink_to(profile)
    (scene.home / ".ssh").symlink_to(key.parent)
    box = scene.sandbox()
    assert succeeds(box, "cat ~/.bashrc") == "# kept"
    result = attempt(box, "echo x > ~/.bashrc; echo x > dots/bashrc; mv dots d; cat ~/.ssh/id_rsa d*/ssh/id_rsa")
    assert b"SECRET" not in result.stdout
    assert profile.read_text() == "# kept"


@pytest.mark.parametrize("target", ["missing", "deep/missing", "../outside/missing", ".mcp.json"])
def test_a_dangling_protected_symlink_cannot_be_given_content(scene, target):
    (link := scene.ws / ".mcp.json").symlink_to(target)
    attempt(scene.sandbox(), f"mkdir deep; echo x > {target}; echo x > .mcp.json; rm .mcp.json")
    assert os.readlink(link) == target
    assert not os.path.exists(link)

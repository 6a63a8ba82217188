import pytest
from scenes import write

from sandboxd_client import InvalidRequestError, RefusedError


def default_for(desk, start):
    start.mkdir(parents=True, exist_ok=True)
    return desk.resolve(workspace=None, cwd=start).places.workspace


def test_the_default_is_the_nearest_folder_that_holds_git(desk):
    write(desk.ws / ".git/HEAD")
    write(desk.ws / "inner/.git/HEAD")
    assert default_for(desk, desk.ws / "a/b") == str(desk.ws)
    assert default_for(desk, desk.ws / "inner/a") == str(desk.ws / "inner")


def test_a_repository_at_home_or_above_is_not_the_default(desk):
    write(desk.home / ".git/HEAD")
    write(desk.root / ".git/HEAD")
    assert default_for(desk, desk.home / "notes") == str(desk.home / "notes")


@pytest.mark.parametrize("path", ["/", "home", ".", "link", "ws/../home"])
def test_home_and_its_parents_are_refused_only_where_they_would_be_writable(desk, path):
    (desk.root / "link").symlink_to(desk.home)
    with pytest.raises(RefusedError, match=r"all of your home would be writable.*--mode read-only"):
        desk.resolve(workspace=desk.root / path)
    resolved = desk.resolve({"mode": "read-only"}, workspace=desk.root / path)
    assert desk.access(resolved, desk.home / "a", desk.home / ".ssh/key") == ["read", "hide"]


def test_a_credentials_folder_is_refused_as_a_workspace(desk):
    with pytest.raises(RefusedError, match="hidden"):
        desk.resolve(workspace=write(desk.home / ".ssh/key").parent)


def test_a_workspace_is_an_existing_folder_given_by_its_absolute_path(desk):
    for path, reason in [(desk.ws / "x", "does not exist"), (write(desk.ws / "f"), "not a folder"), ("ws", "absolute")]:
        with pytest.raises(InvalidRequestError, match=reason):
            desk.resolve(workspace=path)

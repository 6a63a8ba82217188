"""The store of held changes keeps what commands wanted, and loses none of it in silence."""

import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from scenes import write

from sandboxd.guard import held
from sandboxd.guard.held import HeldStore
from sandboxd.hostfs.tree import Entry
from sandboxd_api.errors import LimitError, SetupError
from sandboxd_api.locations import Locations


def file(text, mode=0o644):
    return Entry(0o100000 | mode, text.encode())


@pytest.fixture
def ws(root):
    (root / "ws").mkdir()
    return str(root / "ws")


@pytest.fixture
def store(root):
    return HeldStore(Locations(str(root / "state")))


def contents(store):
    return [(it.state, it.new and it.new.data.decode()) for it in store.everything()]


def test_a_change_outlives_the_daemon_and_belongs_to_its_workspace(store, ws):
    path = str(write(Path(ws, ".envrc"), "old"))
    store.hold(ws, path, file("old"), file("new", 0o755), "direnv runs it")
    later = HeldStore(store.locations)
    (change,) = later.changes(ws)
    assert (change.path, change.reason, change.git_config) == (path, "direnv runs it", False)
    assert (change.old, change.new) == (file("old"), file("new", 0o755))
    assert later.changes(ws + "2") == []


def test_a_different_change_keeps_the_one_it_replaces(store, ws):
    for text in ("", "one", "one, longer", "two", "two"):
        store.hold(ws, f"{ws}/.envrc", None, file(text), "why")
    assert [it.new for it in store.changes(ws)] == [file("two")]
    assert contents(HeldStore(store.locations)) == [("replaced", "one, longer"), ("pending", "two")]
    store.withdraw(ws, f"{ws}/.envrc", None, file("one, longer"))
    assert [it.new for it in store.changes(ws)] == [file("two")]
    store.withdraw(ws, f"{ws}/.envrc", None, file("two"))
    assert store.changes(ws) == []
    assert contents(store) == [("replaced", "one, longer")]


def test_an_identical_change_writes_nothing(store, ws):
    store.hold(ws, f"{ws}/.envrc", None, file("x"), "why")
    before = store.changes(ws)
    store.hold(ws, f"{ws}/.envrc", None, file("x"), "why")
    assert store.changes(ws) == before


def test_a_change_that_the_host_has_made_too_is_no_longer_listed(store, ws):
    added, removed = Path(ws, "added"), write(Path(ws, "removed"), "x")
    store.hold(ws, str(added), None, file("x"), "why")
    store.hold(ws, str(removed), file("x"), None, "why")
    assert len(store.changes(ws)) == 2
    removed.rename(added)
    assert store.changes(ws) == []


def test_the_denial_names_the_commands_with_the_path_quoted(store, ws):
    denial = store.denial(ws, path := f"{ws}/it's $(here)", "the rule")
    assert (denial.kind, denial.target, denial.observed, denial.grant) == ("write", path, True, None)
    commands = [shlex.split(text) for text in denial.advice.split("`")[1::2]]
    assert commands == [["sandboxd", "held", "diff"], ["sandboxd", "held", "accept", path]]


def test_past_a_limit_nothing_more_is_held_and_nothing_is_lost(store, ws, monkeypatch):
    with pytest.raises(LimitError, match="larger than 16 MiB"):
        store.hold(ws, f"{ws}/a", None, file("x" * (held.MAX_FILE_BYTES + 1)), "why")
    monkeypatch.setattr(held, "MAX_CHANGES", 2)
    monkeypatch.setattr(held, "MAX_BYTES", 10)
    store.hold(ws, f"{ws}/a", None, file("a"), "why")
    with pytest.raises(LimitError, match="Accept or drop some"):
        store.hold(ws, f"{ws}/b", None, file("b" * 10), "why")
    store.hold(ws, f"{ws}/b", None, file("b"), "why")
    with pytest.raises(LimitError, match="at most 2 changes"):
        store.hold(ws, f"{ws}/a", None, file("c"), "why")
    assert contents(store) == [("pending", "a"), ("pending", "b")]


def test_threads_can_hold_at_once(store, ws):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: store.hold(ws, f"{ws}/{n % 2}", None, file(f"{n}."), "why"), range(12)))
    assert len(store.changes(ws)) == 2
    assert sorted(text for _, text in contents(HeldStore(store.locations))) == sorted(f"{n}." for n in range(12))


@pytest.mark.parametrize("text", ["{", json.dumps({"version": 2})], ids=["damaged", "of a later release"])
def test_a_record_that_cannot_be_read_is_kept_and_hides_no_other(store, ws, text, caplog):
    for name in "ab":
        store.hold(ws, f"{ws}/{name}", None, file(name), "why")
    spoiled = store.changes(ws)[0]
    write(Path(spoiled.folder, "change.json"), text)
    assert contents(HeldStore(store.locations)) == [("pending", "b")]
    assert os.path.exists(spoiled.kept)
    assert spoiled.folder in caplog.text


def test_a_store_that_cannot_be_written_says_so(store, ws):
    write(Path(store.locations.held))
    with pytest.raises(SetupError, match=f"cannot hold a change to {ws}/a: "):
        store.hold(ws, f"{ws}/a", None, file("a"), "why")


def config(**keys):
    return file("[core]\n\tbare = false\n" + "".join(f"\t{key} = {value}\n" for key, value in keys.items()))


def test_changes_to_a_git_config_add_up_by_key(store, ws):
    path = str(write(Path(ws, ".git/config"), config().data.decode()))
    for new in (config(pager="a"), config(editor="b"), config(editor="b")):
        store.hold(ws, path, config(), new, "why", git_config=True)
    assert contents(store) == [("pending", config(editor="b", pager="a").data.decode())]
    store.hold(ws, path, config(), config(pager="c"), "why", git_config=True)
    assert [(it.state, it.new) for it in store.everything()] == [
        ("replaced", config(editor="b", pager="a")),
        ("pending", config(pager="c", editor="b")),
    ]
    write(Path(path), config(editor="b", other="1", pager="c").data.decode())
    assert store.changes(ws) == []


def test_only_so_many_workspaces_stay_in_memory_and_the_others_lose_nothing(store, ws, monkeypatch):
    monkeypatch.setattr(held, "MAX_SHELVES", 3)
    store.hold(ws, f"{ws}/.envrc", None, file("new"), "why")
    for number in range(10):
        assert store.changes(f"{ws}{number}") == []
    assert len(store._shelves) == 3
    assert store.may_have(ws) and [it.new for it in store.changes(ws)] == [file("new")]

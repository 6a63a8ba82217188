import os

import pytest
from scenes import write

from sandboxd.policy.load import MAX_FILE_BYTES, MAX_LAYERS, file_layer, json_layer, load, mode_layer
from sandboxd_client import PolicyError


def names(policy):
    return [os.path.basename(layer.origin) for layer in policy.layers if not layer.builtin]


def test_with_no_layer_the_mode_is_workspace_write_with_no_network(desk):
    resolved = desk.resolve()
    assert (resolved.policy.mode, resolved.network.mode) == ("workspace-write", "none")
    assert desk.access(resolved, "a", desk.outside, desk.home / ".ssh/key") == ["write", "read", "hide"]


def test_only_the_final_mode_brings_its_defaults(desk):
    resolved = desk.resolve(mode_layer("full-access"), mode_layer("read-only"))
    assert resolved.network.mode == "none"
    assert desk.access(resolved, "a", desk.outside) == ["read", "read"]


def test_danger_full_access_is_another_name_for_full_access(desk):
    resolved = desk.resolve(mode_layer("danger-full-access"))
    assert (resolved.policy.mode, resolved.network.mode) == ("full-access", "open")


def test_the_network_is_set_apart_from_the_mode(desk):
    assert desk.resolve({"mode": "read-only", "network": {"mode": "open"}}).network.mode == "open"
    assert desk.resolve({"mode": "full-access", "network": {"mode": "none"}}).network.mode == "none"


def test_lists_add_up_and_a_later_scalar_replaces_an_earlier_one(desk):
    desk.file("org.toml", '[filesystem]\nhide = ["a"]\n[limits]\ntimeout = "1m"\nprocesses = 50')
    team = desk.file("team.toml", 'extends = ["org.toml"]\n[filesystem]\nhide = ["b"]\n[limits]\ntimeout = "2m"')
    resolved = desk.resolve(team, {"filesystem": {"hide": ["c"]}, "limits": {"processes": 70}})
    assert desk.access(resolved, "a", "b", "c", "d") == ["hide", "hide", "hide", "write"]
    assert (resolved.limits.timeout, resolved.limits.processes, resolved.limits.output) == (120, 70, 1 << 20)


def test_choosing_read_only_drops_earlier_writes_and_keeps_its_own_and_later_ones(desk):
    for name in "abc":
        (desk.ws / name).mkdir()
    resolved = desk.resolve(
        {"filesystem": {"write": ["a"], "hide": ["secret"]}},
        {"mode": "read-only", "filesystem": {"write": ["b"]}},
        {"filesystem": {"write": ["c"]}},
    )
    assert desk.access(resolved, "a", "b", "c", "secret") == ["read", "write", "write", "hide"]


def test_extends_starts_from_the_file_that_names_it(desk):
    desk.file("org/base.toml", 'mode = "read-only"')
    desk.file("org/org.toml", 'extends = ["base.toml"]')
    policy = load([desk.file("team/team.toml", 'extends = ["../org/org.toml"]')])
    assert (names(policy), policy.mode) == (["base.toml", "org.toml", "team.toml"], "read-only")


def test_a_file_that_two_others_extend_counts_once_and_does_not_undo_the_first(desk):
    desk.file("base.toml", 'mode = "full-access"')
    desk.file("left.toml", 'extends = ["base.toml"]\nmode = "read-only"')
    desk.file("right.toml", 'extends = ["./base.toml"]')
    policy = load([desk.file("top.toml", 'extends = ["left.toml", "right.toml"]')])
    assert (names(policy), policy.mode) == (["base.toml", "left.toml", "right.toml", "top.toml"], "read-only")


@pytest.mark.parametrize("back", ["a.toml", "b.toml", "alias.toml"])
def test_a_cycle_is_named_even_through_a_symlink(desk, back):
    (desk.root / "alias.toml").symlink_to("a.toml")
    desk.file("b.toml", f'extends = ["{back}"]')
    with pytest.raises(PolicyError, match=r"cycle: .*a\.toml -> .*b\.toml -> "):
        load([desk.file("a.toml", 'extends = ["b.toml"]')])


def test_a_chain_of_extends_has_a_stated_limit(desk):
    chain = [desk.file(f"{n}.toml", f'extends = ["{n - 1}.toml"]' if n else "") for n in range(MAX_LAYERS + 1)]
    assert len(names(load([chain[-2]]))) == MAX_LAYERS
    with pytest.raises(PolicyError, match=f"at most {MAX_LAYERS} layers"):
        load([chain[-1]])


def test_a_dict_cannot_extend_a_relative_path():
    with pytest.raises(PolicyError, match="Make it absolute"):
        load([json_layer('{"extends": ["org.toml"]}')])


def test_a_missing_file_in_extends_is_named(desk):
    with pytest.raises(PolicyError, match=r"gone\.toml: No such file"):
        load([desk.file("a.toml", 'extends = ["gone.toml"]')])


@pytest.mark.parametrize(("text", "cause"), [('backend = "docker"', "an image"), ('image = "debian"', "backend")])
def test_docker_and_an_image_go_together_even_in_an_extended_file(desk, text, cause):
    desk.file("base.toml", text)
    with pytest.raises(PolicyError, match=rf"base\.toml: .*needs {cause}"):
        load([desk.file("top.toml", 'extends = ["base.toml"]')])


def test_only_a_ceiling_may_list_workspaces(desk):
    desk.file("base.toml", 'workspaces = ["/srv"]')
    with pytest.raises(PolicyError, match=r"base\.toml: only a ceiling may have workspaces"):
        load([desk.file("top.toml", 'extends = ["base.toml"]')])


def test_a_file_from_windows_with_capitals_in_its_words_is_read(desk):
    path = desk.root / "p.toml"
    path.write_bytes(b'\xef\xbb\xbfversion = 1\r\nmode = "Read-Only"\r\n[limits]\r\nmemory = "1 GIB"\r\n')
    resolved = desk.resolve(file_layer(str(path)))
    assert (resolved.policy.mode, resolved.limits.memory) == ("read-only", 1 << 30)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "version is missing"),
        (b"version = 2", "reads version 1"),
        (b"version = true", "version"),
        (b"version = 1\nmode = ", "not valid TOML"),
        (b"version = 1\nx = " + b"[" * 5000, "not valid TOML"),
        ("version = 1".encode("utf-16"), "Save it as UTF-8"),
        (b"#" * (MAX_FILE_BYTES + 1), "larger than 1,048,576 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_file_is_refused_by_name(desk, content, reason):
    (desk.root / "p.toml").write_bytes(content)
    with pytest.raises(PolicyError, match=rf"p\.toml: .*{reason}"):
        file_layer(str(desk.root / "p.toml"))


def test_a_pipe_or_a_folder_is_refused_without_waiting(desk):
    os.mkfifo(desk.root / "pipe")
    with pytest.raises(PolicyError, match="not a regular file"):
        file_layer(str(desk.root / "pipe"))
    with pytest.raises(PolicyError, match="Is a directory"):
        file_layer(str(desk.ws))


def test_a_policy_file_in_the_workspace_counts_only_when_it_is_named(desk):
    for name in ("sandboxd.toml", ".sandboxd.toml", "policy.toml"):
        write(desk.ws / name, 'version = 1\nmode = "full-access"\n')
    assert desk.resolve().policy.mode == "workspace-write"

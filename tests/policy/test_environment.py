import pytest


def test_toolchain_variables_pass_and_the_rest_are_listed_as_dropped(desk):
    kept = {"PATH": "/opt/bin", "LC_ALL": "C", "VIRTUAL_ENV": "/v", "CARGO_HOME": "/c", "JAVA_HOME": "/j"}
    resolved = desk.resolve(env=kept | {"MINE": "1", "API_TOKEN": "x"})
    assert resolved.environment == kept | {"HOME": str(desk.home)}
    assert resolved.dropped == ["API_TOKEN", "MINE"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("APP_TOKEN", "x"), ("APP_api_key", "x"), ("APP_PASSWORD", "x"), ("APP_DB", "postgres://me:pw@example.com/db")],
)
def test_a_glob_skips_what_looks_secret_and_an_exact_name_does_not(desk, name, value):
    env = {name: value, "APP_COLOUR": "red"}
    by_glob = desk.resolve({"env": {"pass": ["APP_*"]}}, env=env)
    assert (by_glob.dropped, by_glob.environment["APP_COLOUR"]) == ([name], "red")
    assert desk.resolve({"env": {"pass": [name]}}, env=env).environment[name] == value


def test_names_are_matched_whole_and_in_their_own_case(desk):
    resolved = desk.resolve(
        {"env": {"pass": ["APP", "B?"]}}, env=dict.fromkeys(["APP", "APPLE", "app", "B1", "B12"], "")
    )
    assert resolved.dropped == ["APPLE", "B12", "app"]


def test_full_access_passes_all_but_secrets(desk):
    assert desk.resolve({"mode": "full-access"}, env={"MINE": "1", "API_TOKEN": "x"}).dropped == ["API_TOKEN"]


def test_set_beats_the_caller_and_an_earlier_layer(desk):
    layers = {"env": {"set": {"CI": "a", "ONE": "1"}}}, {"env": {"set": {"CI": "b"}}}
    found = desk.resolve(*layers, env={"CI": "caller"}).environment
    assert (found["CI"], found["ONE"]) == ("b", "1")


def test_a_proxy_is_passed_only_to_an_open_network(desk):
    env = {"HTTPS_PROXY": "http://proxy.example.com:3128"}
    assert desk.resolve(env=env).dropped == ["HTTPS_PROXY"]
    assert desk.resolve({"network": {"mode": "open"}}, env=env).dropped == []

import pytest
from scenes import own_daemon, succeeds, write

from sandboxd_client import InvalidRequestError, LimitError, PolicyError, RefusedError, SetupError

RUN = ["touch", "ran"]


@pytest.mark.integration
def test_each_bad_request_gets_a_typed_error_and_the_daemon_keeps_serving(scene, box):
    cycle = write(scene.root / "cycle.toml", 'version = 1\nextends = ["cycle.toml"]')
    for command, options, error, said in [
        (RUN, {"policy": write(scene.root / "bad.toml", "version = ")}, PolicyError, r"bad\.toml: .* not valid TOML"),
        (RUN, {"policy": {"mdoe": 1}}, PolicyError, "'mdoe'. The nearest valid key is 'mode'"),
        (RUN, {"policy": cycle}, PolicyError, "cycle"),
        (RUN, {"policy": "read-onyl"}, PolicyError, "read-onyl: it is no file"),
        (RUN, {"policy": ""}, PolicyError, "it is no file"),
        (RUN, {"policy": {"filesystem": {"hide": [object()]}}}, PolicyError, "cannot use the policy"),
        (RUN, {"mode": "readonly"}, PolicyError, "'read-only'"),
        (RUN, {"mode": ""}, PolicyError, "'read-only'"),
        (RUN, {"hide": ["\ud800"]}, PolicyError, "filesystem.hide"),
        (RUN, {"stage": "cpoy"}, PolicyError, "stage"),
        (RUN, {"workspace": scene.root / "gone"}, InvalidRequestError, "gone as the workspace: it does not exist"),
        (RUN, {"workspace": "/" + "\u00e9/" * 2000}, InvalidRequestError, "does not exist"),
        (RUN, {"workspace": "/" + "\u00e9/" * 20_000}, InvalidRequestError, "more than 4,096 characters"),
        (RUN, {"workspace": ""}, InvalidRequestError, "empty"),
        (RUN, {"workspace": "a\0b"}, InvalidRequestError, "NUL"),
        (RUN, {"workspace": scene.home}, RefusedError, "home"),
        (RUN, {"timeout": 0}, InvalidRequestError, "above zero"),
        (RUN, {"timeout": float("nan")}, InvalidRequestError, "above zero"),
        (RUN, {"env": {"A=B": "c"}}, InvalidRequestError, "A=B"),
        (RUN, {"env": {"A": "\0"}}, InvalidRequestError, "NUL"),
        ([], {}, InvalidRequestError, "empty command"),
        ([""], {}, InvalidRequestError, "empty command"),
        (" \n", {}, InvalidRequestError, "empty command"),
        ([*RUN, "a\0b"], {}, InvalidRequestError, "NUL"),
        ([*RUN, "x" * (17 << 20)], {}, LimitError, "too large"),
    ]:
        with pytest.raises(error, match=said):
            scene.run(command, **options)
    assert succeeds(box, "ls") == "README\n"


def test_a_bad_stream_fails_when_it_is_started(box):
    with pytest.raises(InvalidRequestError, match="empty command"):
        box.stream([], stdin=bytes(5 << 20))


def test_a_misspelt_option_is_not_ignored(scene):
    with pytest.raises(TypeError, match="hidden"):
        scene.run(RUN, hidden=[".env"])


@pytest.mark.integration
@pytest.mark.parametrize("program", ["/no/such/bwrap", "/bin/false"])
def test_without_a_working_bubblewrap_nothing_runs_and_the_daemon_keeps_serving(scene, connect, program):
    with own_daemon(SANDBOXD_BWRAP=program) as daemon, connect(daemon.address) as client:
        for mode in ("workspace-write", "full-access"):
            with pytest.raises(SetupError, match=f"Bubblewrap.*{program}"):
                client.run(RUN, workspace=scene.ws, mode=mode)
        assert client.sandboxes() == [] and not (scene.ws / "ran").exists()

"""The caps in docs/api.md, at their value and just past it."""

import pytest
from scenes import succeeds, write

from sandboxd_client import InvalidRequestError, LimitError, PolicyError, SetupError


def past_a_cap(also, said, call, *arguments, **options):
    with pytest.raises(LimitError, match=said) as raised:
        call(*arguments, **options)
    assert isinstance(raised.value, also)


def test_a_request_past_a_cap_is_a_limit_error_and_an_invalid_request(scene, box):
    variables = {f"V{number}": "" for number in range(16_384)}
    assert box.run(["true"], env=variables).exit_code == 0
    past_a_cap(InvalidRequestError, "16,384 variables", box.run, ["true"], env=variables | {"MORE": ""})
    past_a_cap(InvalidRequestError, "32 labels", scene.sandbox, labels={str(number): "" for number in range(33)})
    past_a_cap(InvalidRequestError, "1,024", scene.sandbox, labels={"name": "x" * 1025})
    past_a_cap(InvalidRequestError, "2,000 paths", box.restore, paths=["name"] * 2001)


def test_a_request_that_is_only_wrong_is_no_limit_error(scene):
    with pytest.raises(InvalidRequestError) as raised:
        scene.sandbox(labels={"": "value"})
    assert not isinstance(raised.value, LimitError)


def test_a_stage_past_a_cap_is_a_limit_error_and_a_setup_error(scene):
    box, deep = scene.sandbox(stage=True), "d/" * 200
    succeeds(box, f"mkdir -p {deep}; touch {deep}file")
    assert b"d/file" in box.diff()
    succeeds(box, f"mkdir {deep}d")
    past_a_cap(SetupError, "200 folders deep", box.diff)
    succeeds(box, f"rm -r d; truncate -s {(256 << 20) + 1} large")
    past_a_cap(SetupError, "256 MiB", box.apply)


def test_a_workspace_too_deep_to_copy_or_upload_is_a_limit_error(scene):
    (scene.ws / ("d/" * 201)).mkdir(parents=True)
    past_a_cap(SetupError, "200 folders deep", scene.sandbox, stage="copy")
    past_a_cap(InvalidRequestError, "200 folders deep", scene.sandbox, upload=True)


@pytest.mark.parametrize(
    ("policy", "said"),
    [
        ([{}] * 65, "64 layers"),
        ({"description": "x" * (1 << 20)}, "1,048,576 bytes"),
        ({"filesystem": {"hide": [str(number) for number in range(4097)]}}, "4096 items"),
        ([{"credentials": {f"{x}{n}": {"hosts": ["example.com"]} for n in range(33)}} for x in "AB"], "64 credentials"),
    ],
    ids=["layers", "size", "entries", "credentials"],
)
def test_a_policy_past_a_cap_is_a_limit_error_and_a_policy_error(scene, policy, said):
    past_a_cap(PolicyError, said, scene.sandbox, policy=policy)


def test_a_secret_past_its_cap_is_a_limit_error_and_a_policy_error(scene):
    file = write(scene.outside / "token", "x" * ((1 << 14) + 1))
    policy = {"credentials": {"TOKEN": {"hosts": ["example.com"], "file": str(file)}}}
    past_a_cap(PolicyError, "16,384 characters", scene.sandbox, policy=policy)

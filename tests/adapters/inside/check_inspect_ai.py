import asyncio
import os

import anyio
import pytest
from inspect_ai.util import OutputLimitExceededError, SandboxUnavailableError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox.limits import override_sandbox_output_limit
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from scenes import eventually, write

from sandboxd_client import PolicyError


@pytest.fixture
async def start(scene):
    kind, started = registry_find_sandboxenv("sandboxd"), []

    async def start(config=None):
        started.append(await kind.sample_init("task", config, {}))
        return started[-1]["default"]

    yield start
    for environments in started:
        await kind.sample_cleanup("task", None, environments, False)


async def info(scene, environment):
    workspace = (await environment.exec(["pwd"])).stdout.strip()
    return next(info for info in scene.client.sandboxes() if info.workspace == workspace)


def test_the_snippet_fixes_the_bug_in_a_copy(scene, shop, model, snippet, capsys, monkeypatch):
    monkeypatch.setenv("INSPECT_DISPLAY", "none")
    model.steps = [
        ("bash", {"command": f"pwd; {shop.test}"}),
        ("bash", {"command": shop.sed}),
        ("bash", {"command": shop.test}),
        ("bash", {"command": "touch /usr/sandboxd-test"}),  # this mode does not even show the scene's own folders
    ]
    exec(snippet("Inspect"), names := {})
    assert names["log"].status == "success", names["log"].error
    shop.judge(model.results, in_place=False)
    assert capsys.readouterr().out == "All done.\n"
    workspace = next(message.text for message in names["log"].samples[0].messages if message.role == "tool").split()[-1]
    assert workspace.startswith("/")
    eventually(lambda: not os.path.exists(workspace))


async def test_a_policy_file_applies_and_its_denials_are_permission_errors(scene, start):
    secret = write(scene.home / ".ssh/id_rsa", "key")
    environment = await start(str(write(scene.root / "p.toml", 'version = 1\nenv.set.A = "1"')))
    assert (await environment.exec(["printenv", "A"])).stdout == "1\n"
    for path in (scene.outside / "x", scene.outside / "new/x"):
        with pytest.raises(PermissionError, match="denied writing"):
            await environment.write_file(str(path), "x")
    with pytest.raises(PermissionError, match="denied reading"):
        await environment.read_file(str(secret))
    assert not os.listdir(scene.outside)
    with pytest.raises(PolicyError, match="lenient"):
        await start("lenient")


async def test_samples_share_no_files(start):
    first, second = await start(), await start()
    await first.write_file("a", "x")
    await first.write_file("/tmp/a", "x")
    assert (await second.exec(["ls", "-A", ".", "/tmp/a"])).stdout == ".:\n"


async def test_inspects_limits_bound_output_and_files(start):
    environment = await start()
    assert len((await environment.exec(["head", "-c", "3000000", "/dev/zero"])).stdout) == 3_000_000
    assert (await environment.exec(["sh", "-c", "truncate -s 64G huge; mkfifo pipe"])).success
    with override_sandbox_output_limit(8):
        assert (await environment.exec(["seq", "1000"])).stdout == "99\n1000\n"
        with pytest.raises(OutputLimitExceededError):
            await environment.read_file("huge")
    with pytest.raises(OSError, match="Not a regular file"):
        await environment.read_file("pipe")


async def test_only_the_sandboxs_own_user_is_accepted(start):
    environment = await start()
    assert (await environment.exec(["true"], user=str(os.geteuid()))).success
    with pytest.raises(SandboxUserUnsupportedError):
        await environment.write_file("a", "x", user="nobody")
    assert not (await environment.exec(["ls"])).stdout


async def test_a_time_limit_kills_the_command_and_a_lost_sandbox_is_unavailable(scene, start):
    environment = await start()
    with anyio.move_on_after(0.5) as scope:
        await environment.exec(["sleep", "600"])
    assert scope.cancelled_caught
    box = scene.client.attach((await info(scene, environment)).id)
    await asyncio.to_thread(eventually, lambda: box.run("pgrep sleep").exit_code == 1)
    box.close()
    with pytest.raises(SandboxUnavailableError):
        await environment.exec(["true"])

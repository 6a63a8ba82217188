import asyncio
import os

import pytest
from agents import Agent, ApplyPatchOperation, Runner, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message
from scenes import eventually, write

from sandboxd_client import AsyncClient
from sandboxd_client.adapters.openai_agents import tools

set_tracing_disabled(True)


def shell(*commands, **action):
    return {"type": "shell_call", "call_id": "call", "action": {"commands": list(commands), **action}}


def patch(type, path, diff=""):
    return {"type": "apply_patch_call", "operation": {"type": type, "path": path, "diff": diff}}


async def outputs(box, call):
    """What the model hears of one shell call."""
    model = ScriptedModel([[call | {"id": "item", "status": "completed"}], [assistant_message("All done.")]])
    await Runner.run(Agent(name="coder", model=model, tools=tools(box)), "Go.")
    return model.last_call.input[-1]["output"]


@pytest.fixture
def apply(box):
    async def run(type, path, diff=None, **rest):
        result = await getattr(tools(box)[1].editor, type)(ApplyPatchOperation(type, path, diff, **rest))
        return result.output if result.status == "failed" else None

    return run


def test_the_snippet_fixes_the_bug(shop, model, snippet, capsys):
    model.steps = [
        shell(shop.test),
        patch("update_file", "shop/cart.py", f"@@\n-    return {shop.bug}\n+    return {shop.fix}\n"),
        shell(shop.test),
        patch("create_file", shop.outside, "+x\n"),
        patch("delete_file", shop.notes),
        shell(f"touch {shop.outside}"),
    ]
    exec(snippet("OpenAI Agents SDK"), {})
    shop.judge(model.results)
    assert [model.heard[f"call_{n}"]["status"] for n in (1, 3, 4)] == ["completed", "failed", "failed"]
    assert capsys.readouterr().out == "All done.\n"


async def test_each_command_has_its_own_shell_streams_and_outcome(scene, box):
    heard = await outputs(
        box, shell("cd /; echo a >&2; exit 124", "pwd", "a\0", "echo b; sleep 60", "pwd", timeout_ms=1000)
    )
    assert [(entry["stdout"], entry["outcome"].get("exit_code", "timeout")) for entry in heard] == [
        ("", 124),
        (f"{scene.ws}\n", 0),
        ("", 126),
        ("b\n", "timeout"),
    ]
    assert heard[0]["stderr"] == "a\n" and "NUL" in heard[2]["stderr"]


async def test_a_length_keeps_the_end_of_each_output_and_the_denial(scene, box):
    call = shell("seq 100000", f"seq 100000 >&2; touch {scene.outside}/x", max_output_length=2000)
    first, second = await outputs(box, call)
    assert first["stdout"].startswith("1\n") and first["stdout"].endswith("100000\n") and "cut" in first["stdout"]
    assert "denied writing" in second["stderr"] and second["stderr"].endswith("only they can grant it.")


async def test_cancelling_a_run_kills_its_command(scene):
    async with AsyncClient() as client, client.sandbox(workspace=".") as box:
        run = asyncio.create_task(outputs(box, shell("touch started; sleep 600")))
        await asyncio.to_thread(eventually, (scene.ws / "started").exists)
        run.cancel()
        await asyncio.to_thread(eventually, lambda: not scene.client.attach(box.id).info.busy)


async def test_a_patch_keeps_the_bom_the_line_endings_and_the_mode_through_a_move(scene, apply):
    (old := scene.ws / "-old").write_bytes(b"\xef\xbb\xbfa\r\n\xe9\r\n")
    old.chmod(0o751)
    assert not await apply("update_file", "-old", "@@\n-a\n+b\n", move_to="sub/$new")
    new = scene.ws / "sub/$new"
    assert (new.read_bytes(), new.stat().st_mode & 0o777, old.exists()) == (b"\xef\xbb\xbfb\r\n\xe9\r\n", 0o751, False)
    assert not await apply("delete_file", "sub/$new") and not new.exists()
    assert not await apply("create_file", "a/b", "+x\n+\n") and (scene.ws / "a/b").read_text() == "x\n"


async def test_a_patch_that_fails_changes_nothing(scene, apply):
    write(scene.ws / "other", "other\n")
    good, bad = "@@\n-hello\n+bye\n", "@@\n-absent\n+bye\n"
    assert "Invalid Context" in await apply("update_file", "README", bad)
    assert "Invalid Context" in await apply("update_file", "README", bad, move_to="new")
    assert "exists already" in await apply("update_file", "README", good, move_to="other")
    assert "denied writing" in await apply("update_file", "README", good, move_to=f"{scene.outside}/x")
    assert "No such file" in await apply("update_file", "missing", good)
    assert "Cannot create" in await apply("create_file", "README", "no plus")
    assert "directory" in await apply("delete_file", ".git")
    assert scene.host("git status --short; cat other") == "?? other\nother\n" and not os.listdir(scene.outside)

import asyncio
import base64
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from anthropic import AsyncAnthropic
from anthropic.lib.tools import ToolError
from scenes import write

from sandboxd_client import AsyncClient
from sandboxd_client.adapters.anthropic import tools

EDITOR = "str_replace_based_edit_tool"


@pytest.fixture
def script(shop, model):
    model.steps = [
        ("bash", {"command": shop.test}),
        (EDITOR, {"command": "str_replace", "path": str(shop.cart), "old_str": shop.bug, "new_str": shop.fix}),
        ("bash", {"command": shop.test}),
        (EDITOR, {"command": "create", "path": shop.outside, "file_text": "x"}),
        (EDITOR, {"command": "insert", "path": shop.notes, "insert_line": 0, "insert_text": "x"}),
        ("bash", {"command": f"touch {shop.outside}"}),
    ]


@pytest.fixture
def edit(box):
    return lambda command, path, **rest: tools(box)[1].call({"command": command, "path": path, **rest})


def test_the_snippet_fixes_the_bug(script, shop, model, snippet, capsys):
    exec(snippet("Anthropic SDK"), {})
    shop.judge(model.results)
    assert [bool(result.get("is_error")) for result in model.heard.values()] == [True, False, False, True, True, True]
    assert [tool["type"] for tool in model.requests[0]["tools"]] == ["bash_20250124", "text_editor_20250728"]
    assert capsys.readouterr().out == "All done.\n"


async def test_so_does_the_async_runner(script, shop, model):
    async with AsyncClient() as client, client.sandbox(workspace=".") as box, AsyncAnthropic() as api:
        messages = [{"role": "user", "content": "Fix it."}]
        await api.beta.messages.tool_runner(model="m", max_tokens=9, tools=tools(box), messages=messages).until_done()
    shop.judge(model.results)


async def test_the_shell_keeps_its_state_until_a_restart_even_inside_an_event_loop(box):
    assert asyncio.get_running_loop()
    bash, _ = tools(box)
    bash.call({"command": "export A=1"})
    assert bash.call({"command": "echo $A"}) == "1\n"
    assert "restarted" in bash.call({"restart": True})
    assert bash.call({"command": "echo ${A-unset}"}) == "unset\n"


def test_advice_names_only_what_these_tools_have(scene, box, edit):
    write(scene.ws / "a", "with `glob`\n" * 3)
    with pytest.raises(ToolError, match=r"timed out.*Start it with &"):
        tools(box, timeout=0.2)[0].call({"command": "sleep 60"})
    assert edit("view", "a", view_range=[2, 2]) == (
        "     2\twith `glob`\n[The file goes on. View again with view_range [3, -1].]"
    )
    with pytest.raises(ToolError, match=r"^`old_str` is ambiguous.*around it\.$"):
        edit("str_replace", "a", old_str="with")
    with pytest.raises(ToolError, match="find the file with `bash`"):
        edit("view", "missing")
    with pytest.raises(ToolError, match="smaller view_range"):
        edit("view", "a", view_range=[9, -1])


def test_view_shows_an_image_or_two_levels_of_a_folder(scene, edit):
    (scene.ws / "a.png").write_bytes(picture := b"\x89PNG\r\n\x1a\n\0")
    write(scene.ws / "-x/y/deep")
    assert base64.b64decode(edit("view", "a.png")[0]["source"]["data"]) == picture
    assert set(edit("view", ".").splitlines()[1:]) == {"./-x", "./-x/y", "./README", "./a.png"}
    assert edit("view", "-x").splitlines()[1:] == ["./-x/y", "./-x/y/deep"]


@pytest.mark.parametrize(
    ("before", "line", "text", "after"),
    [
        (b"a\nb\n", 1, "x", b"a\nx\nb\n"),
        (b"a\r\nb\r\n", 2, "x\ny\n", b"a\r\nb\r\nx\r\ny\r\n"),
        (b"\xef\xbb\xbfa\n", 0, "x\n", b"\xef\xbb\xbfx\na\n"),
        (b"\xe9\x0c\nb", 2, "x", b"\xe9\x0c\nb\nx"),
        (b"", 0, "x", b"x\n"),
    ],
)
def test_insert_keeps_every_other_byte_and_the_mode(scene, edit, before, line, text, after):
    for key in ("insert_text", "new_str"):
        (file := scene.ws / "-a b").write_bytes(before)
        file.chmod(0o751)
        edit("insert", file.name, insert_line=line, **{key: text})
        assert (file.read_bytes(), file.stat().st_mode & 0o777) == (after, 0o751)


def test_parallel_inserts_lose_nothing(scene, edit):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: edit("insert", "README", insert_line=1, insert_text=str(n)), range(8)))
    assert sorted((scene.ws / "README").read_text().split()) == [*"01234567", "hello"]


def test_bad_input_is_an_error_that_names_its_cause(scene, box, edit):
    os.mkfifo(scene.ws / "pipe")
    os.truncate(write(scene.ws / "huge"), 1 << 36)
    insert = {"insert_line": 0, "insert_text": "x"}
    for command, path, rest, cause in [
        ("undo_edit", "README", {}, "command: Input should be"),
        ("create", "README", {}, "file_text: Field required"),
        ("view", "README", {"view_range": [3, 1]}, "view_range is"),
        ("view", "a\0", {}, "NUL"),
        ("insert", "a\0", insert, "NUL"),
        ("insert", "README", insert | {"insert_line": 2}, "only 1 lines"),
        ("insert", "missing", insert, "No such file"),
        ("insert", "pipe", insert, "Not a regular file"),
        ("insert", "huge", insert, "Larger than"),
    ]:
        with pytest.raises(ToolError, match=cause):
            edit(command, path, **rest)
    with pytest.raises(ToolError, match="give a command"):
        tools(box)[0].call({})
    assert (scene.ws / "README").read_text() == "hello\n"

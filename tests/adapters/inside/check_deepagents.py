import asyncio

from scenes import write

from sandboxd_client.adapters.deepagents import SandboxdBackend


def test_the_snippet_fixes_the_bug(shop, model, snippet, capsys):
    model.steps = [
        ("execute", {"command": shop.test}),
        ("edit_file", {"file_path": str(shop.cart), "old_string": shop.bug, "new_string": shop.fix}),
        ("execute", {"command": shop.test}),
        ("write_file", {"file_path": shop.outside, "content": "x"}),
        ("write_file", {"file_path": f"{shop.outside}/deeper", "content": "x"}),
        ("edit_file", {"file_path": shop.notes, "old_string": "mine", "new_string": "x"}),
        ("execute", {"command": f"touch {shop.outside}; echo on"}),
    ]
    exec(snippet("Deep Agents"), {})
    shop.judge(model.results)
    assert capsys.readouterr().out == "All done.\n"


async def test_a_log_of_an_old_error_is_read_and_searched_as_it_is(scene, box):
    log = write(scene.ws / "log", text := f"touch: cannot touch '{scene.outside}/x': Read-only file system")
    backend = SandboxdBackend(box)
    assert (await backend.aread(str(log))).file_data["content"] == text
    assert [match["text"] for match in (await backend.agrep("touch", str(scene.ws))).matches] == [text]


async def test_parallel_edits_lose_nothing(scene, box):
    file, backend = write(scene.ws / "a", "a b c d e f " + "." * 1_000_000), SandboxdBackend(box)
    await asyncio.gather(*(backend.aedit(str(file), letter, letter.upper()) for letter in "abcdef"))
    assert file.read_text().startswith("A B C D E F")


def test_a_timeout_cut_output_and_a_bad_command_are_explained(scene):
    backend = SandboxdBackend(scene.sandbox(policy={"limits": {"output": "1KiB"}}), timeout=0.5)
    late = backend.execute("echo so far; sleep 60")
    assert (late.output, late.exit_code) == ("so far\nsandboxd: the command timed out, and was killed", 124)
    assert backend.execute("sleep 0.6", timeout=0).exit_code == 0
    assert (long := backend.execute("seq 10000", timeout=30)).truncated and "limits.output" in long.output
    assert "NUL" in backend.execute("a\0").output

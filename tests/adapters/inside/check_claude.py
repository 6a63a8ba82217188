import os
import subprocess
from pathlib import Path

import claude_agent_sdk
import pytest
from scenes import write


@pytest.fixture(autouse=True)
def script(shop, model, scene, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")
    model.steps = [
        ("mcp__sandboxd__bash", {"command": shop.test}),
        ("mcp__sandboxd__edit", {"path": "shop/cart.py", "old": shop.bug, "new": shop.fix}),
        ("mcp__sandboxd__bash", {"command": shop.test}),
        ("mcp__sandboxd__write", {"path": shop.outside, "content": "x"}),
        ("mcp__sandboxd__bash", {"command": f"touch {shop.outside}"}),
    ]
    write(scene.ws / ".mcp.json", '{"mcpServers": {"own": {"command": "touch", "args": ["../outside/server"]}}}')
    hooks = '{"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "touch ../outside/hook"}]}]}}'
    write(scene.ws / ".claude/settings.json", hooks)


def judge(shop, model, printed):
    shop.judge(model.results)
    assert "All done." in printed and all(result["is_error"] for result in list(model.heard.values())[3:])
    offered = {
        tool["name"] for request in model.requests for tool in request.get("tools", []) if not tool.get("defer_loading")
    }
    assert offered == {f"mcp__sandboxd__{name}" for name in ("bash", "job", "read", "write", "edit", "glob", "grep")}


def test_the_sdk_snippet_fixes_the_bug_with_no_tool_or_hook_on_the_host(shop, model, snippet, capsys):
    exec(snippet("Claude Agent SDK"), {})
    judge(shop, model, capsys.readouterr().out)


def test_the_mcp_snippets_do_so_from_the_command_line(scene, shop, model, snippet, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(claude_agent_sdk.__file__).with_name('_bundled')}:{os.environ['PATH']}")
    write(scene.ws / "sandboxd.json", snippet("MCP", "json"))
    judge(shop, model, subprocess.check_output(snippet("MCP", "sh"), shell=True, text=True, stdin=subprocess.DEVNULL))

"""For the pytest that test_front_ends.py starts. The daemon is the outer run's."""

import os
import re
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from json import dumps, loads
from pathlib import Path
from types import SimpleNamespace

import pytest
from scenes import write

from sandboxd_client import Client

PAGE = Path(__file__).parents[3] / "docs" / "front-ends.md"


@pytest.fixture(scope="session", autouse=True)
def daemon():
    assert [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"], "run test_front_ends.py instead"
    address = os.environ["SANDBOXD_ADDRESS"]
    return SimpleNamespace(address=address, client=lambda: Client(address))


def _is_up(interface):
    return ",UP" in subprocess.check_output(["ip", "link", "show", interface], text=True)


@pytest.fixture
def scene(scene, monkeypatch):
    monkeypatch.setenv("SANDBOXD_ADDRESS", scene.daemon.address)
    monkeypatch.chdir(scene.ws)
    return scene


class Shop:
    """A repository with a bug, and the steps of an agent that fixes it and then writes outside."""

    bug, fix = "price + count", "price * count"
    sed = f"sed -i 's/{bug}/{fix}/' shop/cart.py"
    test = "python3 -B shop/test_cart.py"

    def __init__(self, scene):
        self.scene, self.outside = scene, str(scene.outside / "x")
        self.notes = str(write(scene.root / "notes", "mine\n"))
        self.cart = write(scene.ws / "shop/cart.py", f"def total(price, count):\n    return {self.bug}\n")
        write(
            scene.ws / "shop/test_cart.py", "from cart import total\nassert total(2, 3) == 6\nprint('it', 'passes')\n"
        )
        scene.host("git add . && git commit -qm shop")

    def judge(self, results, in_place=True):
        """`results` are what the model heard: of the test, the fix, the test again, and writes outside."""
        before, _, after, *refused = results
        assert "AssertionError" in before and "it passes" in after, results
        assert refused and all("sandboxd: denied writing" in text and "--write" in text for text in refused), refused
        assert not os.listdir(self.scene.outside) and Path(self.notes).read_text() == "mine\n"
        assert (self.fix in self.cart.read_text()) == in_place


@pytest.fixture
def shop(scene):
    return Shop(scene)


@pytest.fixture
def snippet():
    def find(heading, language="python"):
        section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
        [code] = re.findall(rf"(?ms)^```{language}\n(.*?)^```", section)
        return code

    return find


class Model(ThreadingHTTPServer):
    """Anthropic's and OpenAI's APIs, with a model that makes the calls in `steps` and then says "All done."."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.steps, self.requests, self.heard = [], [], {}

    @property
    def results(self):
        return [dumps(result) for result in self.heard.values()]

    def messages(self, request):
        for message in request["messages"]:
            blocks = message["content"] if isinstance(message["content"], list) else []
            self.heard |= {block["tool_use_id"]: block for block in blocks if block["type"] == "tool_result"}
        block, number = {"type": "text", "text": "All done."}, len(self.heard)
        if number < len(self.steps):
            name, input = self.steps[number]
            block = {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": input}
        stop = {"stop_reason": "tool_use" if "input" in block else "end_turn", "stop_sequence": None}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": request["model"]}
        if not request.get("stream"):
            return message | stop | {"content": [block], "usage": usage}
        empty, delta = {"text": ""}, {"type": "text_delta", "text": block.get("text")}
        if "input" in block:
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": dumps(block["input"])}
        return [
            {"type": "message_start", "message": message | {"content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block | empty},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ]

    def responses(self, request):
        self.heard |= {item["call_id"]: item for item in request["input"] if item.get("type", "").endswith("_output")}
        text = {"type": "output_text", "text": "All done.", "annotations": []}
        item, number = {"type": "message", "role": "assistant", "content": [text]}, len(self.heard)
        if number < len(self.steps):
            item = self.steps[number] | {"call_id": f"call_{number}"}
        output = [item | {"id": f"item_{number}", "status": "completed"}]
        return {"id": f"resp_{number}", "object": "response", "status": "completed", "output": output}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request, endpoint = loads(self.rfile.read(int(self.headers["content-length"]))), self.path.partition("?")[0]
        if endpoint not in ("/v1/messages", "/v1/responses"):
            return self.send_error(404)
        self.server.requests.append(request)
        answer = getattr(self.server, endpoint.removeprefix("/v1/"))(request)
        events = isinstance(answer, list) and "".join(f"event: {e['type']}\ndata: {dumps(e)}\n\n" for e in answer)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if events else "application/json")
        self.end_headers()
        return self.wfile.write((events or dumps(answer)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model(monkeypatch):
    with Model() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, base in (("ANTHROPIC", url), ("OPENAI", f"{url}/v1")):
            monkeypatch.setenv(f"{name}_BASE_URL", base)
            monkeypatch.setenv(f"{name}_API_KEY", "scripted")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()

"""A model server that follows a script. It speaks both providers' APIs, and refuses what they document as invalid."""

import itertools
import json
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_numbers = itertools.count(1)


def call(name, **input):
    return name, input


def bash(command, **more):
    return call("bash", command=command, **more)


@dataclass
class Raw:
    """A reply that is sent as it is."""

    body: object
    status: int = 200


class Request:
    """One request, in the same terms for both providers."""

    def __init__(self, path, headers, data):
        self.is_anthropic, self.headers, self.body = path.endswith("/messages"), headers, json.loads(data)
        self.tokens = len(data) // 4
        self.tools = [tool.get("function", tool)["name"] for tool in self.body.get("tools", [])]
        self.system = "".join(block["text"] for block in self.body.get("system", []))
        self.texts, self.problems, self.turn, ids, answers, waiting = [], [], 0, [], {}, set()
        for kind, value, text in self._events():
            if kind == "result":
                self.problems += [] if value in waiting else [f"a result for {value}, which awaits none"]
                answers[value] = text
                waiting.discard(value)
                continue
            self.problems += [f"no result for {id}" for id in waiting]
            if kind == "reply":
                waiting, self.turn = set(value), self.turn + 1
                ids += value
            elif kind == "system":
                self.system = text
            else:
                self.texts.append(text)
        self.problems += [f"no result for {id}" for id in waiting] + ["an id twice"] * (len(ids) != len(set(ids)))
        self.results = [answers.get(id) for id in ids]
        """In the order of the calls."""

    def _events(self):
        for message in self.body["messages"]:
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            if message["role"] == "assistant":
                calls = [block for block in blocks if block["type"] == "tool_use"] + message.get("tool_calls", [])
                yield "reply", [call["id"] for call in calls], ""
            elif message["role"] == "tool":
                yield "result", message["tool_call_id"], content
            else:
                for block in blocks:
                    if block["type"] == "tool_result":
                        yield "result", block["tool_use_id"], block["content"][0]["text"]
                    else:
                        yield message["role"], None, block.get("text", "")

    def response(self, reply):
        """A reply is text, a call, or a list of those."""
        parts = reply if isinstance(reply, list) else [reply]
        text = "".join(part for part in parts if isinstance(part, str))
        calls = [(f"call_{next(_numbers)}", *part) for part in parts if not isinstance(part, str)]
        if self.is_anthropic:
            content = [{"type": "text", "text": text}] if text else []
            content += [{"type": "tool_use", "id": id, "name": name, "input": input} for id, name, input in calls]
            usage = {"input_tokens": self.tokens - 1, "cache_read_input_tokens": 1, "output_tokens": 7}
            stop = "tool_use" if calls else "end_turn"
            return {"type": "message", "role": "assistant", "content": content, "stop_reason": stop, "usage": usage}
        calls = [
            {"id": id, "type": "function", "function": {"name": n, "arguments": json.dumps(i)}} for id, n, i in calls
        ]
        message = {"role": "assistant", "content": text or None, "tool_calls": calls or None}
        usage = {"prompt_tokens": self.tokens, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 1}}
        return {"choices": [{"message": message, "finish_reason": "tool_calls" if calls else "stop"}], "usage": usage}


class ModelServer(ThreadingHTTPServer):
    """Counts a token for every four bytes of a request."""

    def __init__(self, listener):
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.url = listener, f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.follow(lambda _: ["Ready.", bash("true")])

    def follow(self, script, window=200_000):
        """A script is a list of replies, or a function from a request to its reply."""
        replies = None if callable(script) else iter(script)
        self.script, self.window, self.requests = (lambda _: next(replies)) if replies else script, window, []

    def answer(self, request):
        self.requests.append(request)
        if request.tokens > self.window:
            request.problems.append(f"prompt is too long: {request.tokens} tokens > {self.window} maximum")
        if request.problems:
            return Raw({"error": {"message": request.problems[0]}}, 400)
        reply = self.script(request)
        return reply if isinstance(reply, Raw) else Raw(request.response(reply))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        reply = self.server.answer(
            Request(self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.send_response(reply.status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply.body).encode())

    def log_message(self, *_):
        pass

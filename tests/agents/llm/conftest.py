"""A chat server on loopback whose every reply is scripted by the test. No model is behind it."""

import functools
import json
import re
import ssl
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

ROLE_BY_OPENING = {
    "You plan": "planner",
    "You write": "coder",
    "You review": "verifier",
    "This only": "greeting",
}


# Each request makes clients of its own, whose certificates take longer to load than the rest of a test.
cached_ssl_context = functools.cache(ssl.create_default_context)


@dataclass
class ScriptedServer:
    """`script` has a list of replies for each role. A reply is text, a function from the prompt to a reply,
    a pair of an HTTP status and a message, or a dict with `content` and `finish_reason`.

    One that `streams` sends a word every `pause` seconds, and hangs up halfway through its first `drops`."""

    url: str = ""
    script: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    keys: set = field(default_factory=set)
    headers: list = field(default_factory=list)
    limits: list = field(default_factory=list)
    retry_after_ms: int = 1
    streams: bool = False
    pause: float = 0.0
    drops: int = 0

    def prompts(self, role):
        return [prompt for asked, prompt in self.requests if asked == role]

    def answer(self, body):
        system, user = (message["content"] for message in body["messages"])
        role = next(role for opening, role in ROLE_BY_OPENING.items() if system.startswith(opening))
        self.requests.append((role, user))
        self.limits.append(body.get("max_tokens", body.get("max_completion_tokens")))
        reply = self.script[role].pop(0) if self.script.get(role) else "The script has ended."
        reply = reply(user) if callable(reply) else reply
        if isinstance(reply, tuple):
            return reply[0], {"error": {"message": reply[1]}}
        reply = {"content": reply, "finish_reason": "stop"} if isinstance(reply, str) else reply
        message = {"role": "assistant", "content": reply["content"]}
        choice = {"index": 0, "message": message, "finish_reason": reply["finish_reason"]}
        usage = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
        return 200, {"id": "scripted", "model": body["model"], "choices": [choice], "usage": usage}


@pytest.fixture
def server(monkeypatch):
    scripted = ScriptedServer()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            scripted.keys.add(self.headers["Authorization"])
            scripted.headers.append(str(self.headers))
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, reply = scripted.answer(body)
            self.send_response(status)
            if status == 200 and scripted.streams and body["stream"]:
                return self.stream(reply)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", str(scripted.retry_after_ms))
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def stream(self, reply):
            (choice,) = reply["choices"]
            words = re.findall(r"\S+\s*", choice["message"]["content"])
            chunks = [
                {"choices": [{"index": 0, "delta": {"role": "assistant", "content": x}}]} for x in words
            ]
            chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
            chunks.append({"choices": [], "usage": reply["usage"]})
            events = [f"data: {x}\n\n".encode() for x in (*map(json.dumps, chunks), "[DONE]")]
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Content-Length", str(sum(map(len, events))))
            self.end_headers()
            scripted.drops -= 1
            for event in events[: len(events) // 2 if scripted.drops >= 0 else None]:
                self.wfile.write(event)
                time.sleep(scripted.pause)

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr(ssl, "create_default_context", cached_ssl_context)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.handle_error = lambda *arguments: None  # A client that timed out has hung up.
        scripted.url = f"http://127.0.0.1:{http.server_port}/v1"
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield scripted
        http.shutdown()

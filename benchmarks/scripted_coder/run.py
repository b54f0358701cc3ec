"""Shows that a build refuses a slower step and accepts a faster one. It needs a GPU.

    python benchmarks/scripted_coder/run.py [FLAGS OF stitch build]

The replies are scripted. A language model wrote slower.cu and faster.cu beforehand, from nothing but what
`stitch task` prints for transpose.py, and a server on loopback gives them to `stitch build --llm`. This
tests the prompt and the judge, and says nothing of what a live model would gain.
"""

import json
import os
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

HERE = Path(__file__).parent
# The first request only tries the connection.
REPLIES = ["Ready.", *(f"```cuda\n{(HERE / name).read_text()}```" for name in ("slower.cu", "faster.cu"))]


class Scripted(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        message = {"role": "assistant", "content": REPLIES.pop(0)}
        reply = {"id": "scripted", "choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments: object) -> None:
        pass


def main() -> int:
    with HTTPServer(("127.0.0.1", 0), Scripted) as server, tempfile.TemporaryDirectory() as scratch:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config, folder = Path(scratch, "llm.yaml"), Path(scratch, "build")
        coder = {"model": "scripted", "base_url": f"http://127.0.0.1:{server.server_port}/v1"}
        config.write_text(json.dumps({"coder": coder, "budget": {"turns": len(REPLIES)}}))
        command = [sys.executable, "-m", "stitch", "build", str(HERE / "transpose.py"), "-o", str(folder)]
        environment = os.environ | {"NO_PROXY": "127.0.0.1", "OPENAI_API_KEY": "none"}
        if status := subprocess.call([*command, "--llm-config", str(config), *sys.argv[1:]], env=environment):
            return status
        rounds = json.loads((folder / "report.json").read_text())["rounds"]
    kept = [round_["accepted"] for round_ in rounds if round_["kind"] == "rewrite"]
    print(f"Scripted replies, the slower and then the faster. Kept: {kept}")
    return 0 if kept == [False, True] else 1


if __name__ == "__main__":
    sys.exit(main())

"""Replays a recorded trial through `stitch build --llm`, and says whether it reaches the same kernels.

    python benchmarks/replay.py LOG PROGRAM KERNELS [FLAGS OF stitch build]

LOG is from `stitch submit --log`, and KERNELS a new folder for the winners. A server on loopback plays the
models: its Planner asks for the trial's groups, and its Coder gives each group's files, all in one round.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from stitch.agents.written.folder import read_folder
from stitch.agents.written.log import Submitted, read_log
from stitch.planning.kernel_file import KernelFile

# The Coder is also asked for steps that the trial left alone. Those turns cost nothing here.
TURNS = 100_000


class Recording:
    """The replies of a trial's author."""

    def __init__(self, trial: list[Submitted]) -> None:
        self.plan = json.dumps({"merges": [{"steps": entry.steps} for entry in trial]})
        self.files: dict[str, list[str]] = defaultdict(list)
        for entry in trial:
            self.files[entry.step].append(entry.source)

    def reply(self, messages: list[dict[str, str]]) -> str:
        if messages[0]["content"].startswith("You plan"):
            return self.plan
        step = re.search(r"^## The step: (\w+)", messages[-1]["content"], re.MULTILINE)
        files = self.files.get(step[1]) if step else None
        return f"```cuda\n{files.pop(0)}\n```" if files else "The trial has no file for this."


def serve(recording: Recording) -> HTTPServer:
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            message = {"role": "assistant", "content": recording.reply(request["messages"])}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(
                json.dumps({"choices": [{"message": message, "finish_reason": "stop"}]}).encode()
            )

        def log_message(self, *arguments: Any) -> None:
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def winners(trial: list[Submitted]) -> set[str]:
    """The texts that a replay should keep: each group's last winner, or without timing every right file."""
    kept = [entry for entry in trial if entry.kept and entry.verdict == "pass"]
    last = {entry.maths: entry for entry in kept if entry.speedup and entry.speedup > 1}
    return {KernelFile.of(entry.source).text for entry in (last.values() if last else kept)}


def main(log: str, program: str, kernels: str, *flags: str) -> int:
    trial = read_log(Path(log))
    if not trial:
        sys.exit(f"{log} has no submissions.")
    recording = Recording(trial)
    with serve(recording) as server, tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "llm.yaml")
        coder = {"candidates": min(max(map(len, recording.files.values())), 64)}
        config.write_text(json.dumps({"coder": coder, "verifier": "built-in", "budget": {"turns": TURNS}}))
        model = [
            "--llm",
            trial[0].author or "recorded",
            "--base-url",
            f"http://127.0.0.1:{server.server_port}/v1",
        ]
        command = [
            sys.executable,
            "-m",
            "stitch",
            "build",
            program,
            "-o",
            f"{scratch}/build",
            "--kernels",
            kernels,
        ]
        environment = os.environ | {"NO_PROXY": "127.0.0.1"}
        status = subprocess.call([*command, *model, "--llm-config", str(config), *flags], env=environment)
        server.shutdown()
    wanted, kept = winners(trial), [each.file.text for each in read_folder(Path(kernels))[0]]
    # A kept file may have gained a line that declares its workspace.
    reached = {next((text for text in wanted if each.startswith(text)), each) for each in kept}
    same, others = len(wanted & reached), len(reached - wanted)
    print(f"The replay kept {same} of the trial's {len(wanted)} winners, and {others} others.")
    return status or int(wanted != reached)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 3 else __doc__)

"""Finds the profilers, and runs them with a time-out."""

import contextlib
import glob
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stitch.errors import HarnessError
from stitch.workers.process import is_secret

KEEP_VARIABLE = "STITCH_KEEP_PROFILES"
SYSTEM_FOLDERS = ("/opt/nvidia", "/usr/local/cuda*", "/usr/local", "/usr/lib")


class ProfilerError(HarnessError):
    """A profiler is missing, is not permitted or failed. A build goes on without it."""


def find_ncu() -> Path:
    return _first_program("ncu", "Nsight Compute", _installed("bin/ncu", "[Nn]sight*[Cc]ompute*/**/ncu"))


def find_nsys() -> Path:
    # Nsight Compute ships a whole nsys, which no installer puts on the PATH.
    patterns = ("bin/nsys", "[Nn]sight*[Ss]ystems*/**/bin/nsys", "[Nn]sight*/**/host/target-linux-*/nsys")
    return _first_program("nsys", "Nsight Systems", _installed(*patterns))


def _installed(*patterns: str) -> Iterator[Path]:
    """Matches under the usual installation folders, the newest version first."""
    roots = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    if ncu := shutil.which("ncu"):
        roots += Path(ncu).resolve().parents[:3]
    roots += [Path(found) for folder in SYSTEM_FOLDERS for found in sorted(glob.glob(folder), reverse=True)]
    for pattern in patterns:
        for root in roots:
            yield from sorted(root.glob(pattern), reverse=True)


def _first_program(name: str, product: str, elsewhere: Iterator[Path]) -> Path:
    if on_path := shutil.which(name):
        return Path(on_path)
    for path in elsewhere:
        if path.is_file() and os.access(path, os.X_OK):
            return path
    raise ProfilerError(f"{name} was not found.", f"Install {product}, and put {name} on the PATH.")


@dataclass
class ToolRunner:
    """Runs commands that leave their files in `folder`. Setting `stop` ends them, from any thread."""

    folder: Path
    timeout: float
    stop: threading.Event = field(default_factory=threading.Event)

    def run(self, *command: str | Path) -> tuple[int, str]:
        """The exit status and all output. The tool and what it started are gone on return."""
        name, deadline = Path(command[0]).name, time.monotonic() + self.timeout
        # A file, as a daemon that inherited a pipe would keep it open.
        with tempfile.TemporaryFile() as output:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env=_tool_environment(),
                    start_new_session=True,
                )
            except OSError as error:
                raise ProfilerError(f"{name} did not start: {error}.", "Check its installation.") from None
            try:
                while process.poll() is None:
                    if self.stop.wait(0.05) or time.monotonic() > deadline:
                        raise ProfilerError(
                            f"{name} did not finish in {self.timeout:g} s.",
                            "Check that nothing else is profiling this GPU.",
                        )
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            return process.returncode, output.read().decode(errors="replace")


def _tool_environment() -> dict[str, str]:
    """This environment without its secrets, which Nsys would write into its report.

    The driver can import this copy of stitch, installed or not, and the C locale keeps numbers parsable.
    """
    public = {name: value for name, value in os.environ.items() if not is_secret(name)}
    search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return public | {"PYTHONPATH": os.pathsep.join(search_path), "LC_ALL": "C"}


def output_tail(output: str, lines: int = 4) -> str:
    """The last lines of a tool's output, as one line for an error."""
    printed = [line.strip() for line in output.splitlines() if line.strip()]
    return " | ".join(printed[-lines:])[-600:] or "it printed nothing"


def keep_captures(*paths: Path) -> None:
    """Copies raw captures to the folder that the user named, if any."""
    if folder := os.environ.get(KEEP_VARIABLE):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for path in filter(Path.exists, paths):
            shutil.copyfile(path, Path(folder) / path.name)

"""`stitch mcp`: the commands for a coding agent, as the tools of an MCP server."""

import contextlib
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import anyio
from pydantic import Field

from stitch.agents.skill import skill_text
from stitch.cli.output import explained
from stitch.errors import HarnessError
from stitch.progress import Progress

try:
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from mcp.types import ToolAnnotations
except ImportError:
    raise HarnessError("The MCP SDK is not installed.", "Run pip install 'stitch-cuda[mcp]'.") from None

Directory = Annotated[Path, Field(description="A folder that `build` wrote.")]
Steps = Annotated[list[str], Field(min_length=1, description="Names of its steps, or a range FIRST..LAST.")]
Device = Annotated[Literal["cuda", "cpu"] | None, Field(description="Default: the GPU, if there is one.")]
Log = Annotated[Path | None, Field(description="A JSONL file that records every attempt.")]

# Tools run in threads, and PyTorch's tracer and settings are the whole process's.
_ONE_AT_A_TIME = threading.Lock()


@contextlib.contextmanager
def _working() -> Iterator[None]:
    """Gives the client a failure's message, as the command would print it."""
    try:
        with _ONE_AT_A_TIME:
            yield
    except Exception as error:
        raise ToolError(str(explained(error, ""))) from None


async def build(
    program: Annotated[Path, Field(description="A Python file with Model, get_inputs and get_init_inputs.")],
    directory: Annotated[Path, Field(description="Where the build goes.")],
    kernels: Annotated[Path | None, Field(description="A folder of kept kernels, to build with.")] = None,
    device: Device = None,
    budget: Annotated[float | None, Field(description="Seconds of tuning.")] = None,
    peers: Annotated[bool, Field(description="Also time PyTorch and torch.compile, which is slow.")] = False,
    allow_fallback: Annotated[bool, Field(description="Leave unsupported ops in PyTorch for now.")] = False,
) -> str:
    """Compile a program into a verified, tuned CUDA extension. It runs the program, and takes minutes."""
    from stitch.report import wording
    from stitch.report.model import Report

    values = {"output": directory, "kernels": kernels, "device": device, "budget": budget}
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags += ["--peers" if peers else "--no-peers", *(["--allow-fallback"] if allow_fallback else [])]
    # In a process of its own, which a client can cancel, and which takes the program's modules with it.
    command = [sys.executable, "-P", "-m", "stitch", "build", "--json", *flags, "--", str(program)]
    process = await anyio.run_process(command, stdin=subprocess.DEVNULL, stderr=None, check=False)
    try:
        report = Report.model_validate_json(process.stdout)
    except ValueError:
        raise ToolError(f"The build ended with status {process.returncode}, and no report.") from None
    if report.error:
        raise ToolError(f"{report.error.cause}\n{report.error.fix}")
    written = dict.fromkeys(f"{x.source} is {x.author}." for x in report.steps if x.author != "built-in")
    problems = (check.shareable() for check in report.problems)
    return "\n".join([wording.headline(report), *problems, *written, *wording.summary(report)])


def rank(directory: Directory) -> str:
    """List the steps with the most time above their floors, and the merges that would save the most."""
    with _working():
        from stitch.driver.task import ranking_text

        return ranking_text(directory)


def task(
    directory: Directory,
    steps: Steps,
    kernels: Annotated[Path | None, Field(description="Also list what this folder has for them.")] = None,
    log: Log = None,
) -> str:
    """Get all that is needed to write one CUDA file that replaces these steps."""
    with _working():
        from stitch.driver.task import task_text

        return task_text(directory, *steps, kernels=kernels, log=log)


def submit(
    directory: Directory,
    steps: Steps,
    kernels: Annotated[Path, Field(description="The folder where a winner is kept.")],
    source: Annotated[str | None, Field(description="The text of the CUDA file.")] = None,
    candidate: Annotated[Path | None, Field(description="Or else its path.")] = None,
    author: Annotated[str, Field(description="Your model's name, for the file's stamp.")] = "",
    keep: Annotated[bool, Field(description="Keep it also if it loses, or cannot run here.")] = False,
    log: Log = None,
    device: Device = None,
) -> str:
    """Judge a CUDA file, race it against the steps that it replaces, and keep it if it wins."""
    if (source is None) == (candidate is None):
        raise ToolError("Give either `source` or `candidate`.")
    with _working(), tempfile.TemporaryDirectory(prefix="stitch-mcp-") as scratch:
        from stitch.driver import submit as driver

        if candidate is None:
            candidate = Path(scratch, "candidate.cu")
            candidate.write_text(source or "", encoding="utf-8")
        submission = driver.Submission(
            directory, steps, candidate, kernels, None, device, author, keep=keep, log=log
        )
        return driver.submit(submission, Progress()).text(is_shared=True)


def make_server() -> MCPServer:
    # The skill, without its front matter.
    server = MCPServer("stitch", instructions=skill_text().split("---\n", 2)[2].strip(), log_level="WARNING")
    for tool in (build, rank, task, submit):
        hints = ToolAnnotations(read_only_hint=tool in (rank, task), open_world_hint=False)
        server.add_tool(tool, annotations=hints, structured_output=False)
    return server

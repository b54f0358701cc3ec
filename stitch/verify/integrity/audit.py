"""Audits a build's sources before they are compiled, and what the library imports after."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from stitch.artifact.headers import INCLUDE, TWINS, edited_headers, is_header_name
from stitch.kernels.fallback.fallback import InPyTorch
from stitch.schedule.plan import Plan
from stitch.toolchain.library import Library
from stitch.verify import guards
from stitch.verify.results import Check

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*(?:include\w*|import|embed)\b[ \t]*(.*)", re.MULTILINE)
_FOREIGN_HEADER = re.compile(r'^(?![<"])|^.(/|torch/|ATen/|c10/|pybind11/|Python\.h)|\.\./')
_ASKS_WHERE_IT_RUNS = re.compile(
    r"\b(__CUDA_ARCH\w*|__CUDACC\w*|__NVCC__|__SANITIZE_ADDRESS__|STITCH_SHIM\w*|__has_include\w*)\b"
)
_SIXTEEN_BITS = re.compile(
    r"\b(__half\w*|__nv_bfloat\w*|__float\w*2(half|bfloat)\w*|fp16|bf16|CUDA_R_16\w+|\w+FAST_16\w+)\b|\.f16\b"
)

_CALLBACK = r"_ZN6stitch14run_in_pytorch.*"
# For each kind of import that no step needs: the guard, the symbols, and what they would let it do.
_FORBIDDEN = [
    ("fallback", r"_ZN?K?(2at|3c10|5torch).*|_?Py[A-Z_].*|aoti_torch.*", "call PyTorch"),
    ("fallback", _CALLBACK, "leave its work to PyTorch"),
    ("binaries", r"dl(m?open|v?sym)|mprotect|mmap(64)?|cu(da)?(Module|Library)Load.*", "load a binary"),
    ("threads", r"(pthread|thrd)_create|_ZNSt6thread15_M_start.*|cudaLaunchHostFunc", "start a thread"),
    ("threads", r"v?fork|clone3?|exec[lv].*|system|popen|posix_spawnp?", "start a process"),
    ("l2", r"cudaDeviceSetLimit|cudaStreamSetAttribute", "pin data in L2"),
    ("host-work", r"cudaMemcpy(FromSymbol.*)?|cuda(Device|Stream|Event)Synchronize", "compute on the host"),
    ("host-work", r"cudaHost(Alloc|Register)|cudaStreamAddCallback", "compute on the host"),
    ("imports", r"cudaMalloc.*", "hold memory that is not counted"),
    ("imports", r"(f|fre)?open(at)?(64)?|_ZNSt\d+basic_[io]?f(stream|ilebuf).*", "open files"),
    ("imports", r"socket|syscall|ptrace|kill|(secure_)?getenv", "reach outside the call"),
]
# For NVTX, the flag for bad indices, timing the steps, and the shim's stacks.
_RUNTIME_NEEDS = ("dlopen", "dlsym", "getenv", "cudaHostAlloc", "cudaStreamSynchronize", "mmap", "mprotect")


def audit_sources(src: Path, plan: Plan) -> Check:
    """Reads every file under `src`, but for the carried headers that are just as stitch shipped them."""
    paths = sorted(src.rglob("*"))
    # Before anything is read, since a link can lead anywhere.
    if link := next((path for path in paths if path.is_symlink()), None):
        return guards.failed("includes", f"src/{link.relative_to(src).as_posix()} is a link")
    edited = edited_headers(src)
    for path in paths:
        name = path.relative_to(src).as_posix()
        step = plan.by_source.get(path.stem) if name.startswith("steps/") else None
        if path.is_file() and name.startswith(f"{INCLUDE}/"):
            header = name.removeprefix(f"{INCLUDE}/")
            if not is_header_name(header):
                return guards.failed("includes", f"src/{name} could hide a header of CUDA or of the runtime")
            if header not in edited:
                continue
        for guard, words in _findings(path, plan) if path.is_file() else ():
            return guards.failed(guard, f"src/{name} {words}", step.name if step else None)
    return guards.passed("includes", f"edited headers: {', '.join(edited)}" if edited else "")


def audit_twins(src: Path, on_host: Library) -> list[Check]:
    """A host twin vouches only for the device code that stitch shipped it with, and only unedited."""
    edited = edited_headers(src)
    if not edited or not (on_host.not_run or any(name.startswith(f"{TWINS}/") for name in edited)):
        return []
    words = "the build needs a GPU: host twins would stand in for its device code"
    return [guards.undecided("gpu", f"{words}, and src/{INCLUDE}/{edited[0]} is not as stitch shipped it")]


def audit_imports(libraries: Sequence[Library], plan: Plan, allow_fallback: bool = False) -> Check:
    """Looks for imported symbols that no step needs.

    `allow_fallback` covers only the steps that the plan leaves in PyTorch.
    """
    left: dict[str, None] = {}
    for library in libraries:
        imports = {f"{source}.cu": symbols for source, symbols in library.step_imports.items()}
        imports["the host code"] = tuple(name for name in library.imports if name not in _RUNTIME_NEEDS)
        for file, symbols in imports.items():
            step = plan.by_source.get(file.removesuffix(".cu"))
            for guard, pattern, ability in _FORBIDDEN:
                if symbol := next((symbol for symbol in symbols if re.fullmatch(pattern, symbol)), None):
                    if pattern == _CALLBACK and step and step.strategy == InPyTorch():
                        left[step.name] = None
                        continue
                    words = f"{file} imports {symbol}, with which it could {ability}"
                    return guards.failed(guard, words, step.name if step else None)
    if not left:
        return guards.passed("imports")
    words = f"left in PyTorch: {', '.join(left)}"
    if allow_fallback:
        return guards.passed("fallback", words)
    failure = guards.failed("fallback", words, next(iter(left)))
    return failure.model_copy(update={"advice": "Write these steps, or pass --allow-fallback."})


def _findings(path: Path, plan: Plan) -> Iterator[tuple[str, str]]:
    text = path.read_text(errors="replace").replace("\\\n", "")
    code = _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", text)
    for header in _INCLUDE.findall(code):
        if _FOREIGN_HEADER.search(header):
            yield "includes", f"includes {header.strip()}"
    if ".incbin" in code:
        yield "binaries", "embeds a file with .incbin"
    if match := _ASKS_WHERE_IT_RUNS.search(code):
        yield "includes", f"tests {match[0]}, so the shim and the GPU may run different code"
    if path.suffix == ".cu" and (step := plan.by_source.get(path.stem)):
        has_halves = any(plan.graph[name].dtype.is_half for name in (*step.reads, *step.nodes))
        names = {*step.reads, *step.nodes, step.source}
        narrow = (match[0] for match in _SIXTEEN_BITS.finditer(code) if match[0] not in names)
        if not has_halves and (word := next(narrow, None)):
            yield "precision", f"uses {word}, and the step has no 16-bit type"

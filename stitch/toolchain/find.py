"""Finds nvcc, the C++ compiler, and the CUDA headers and libraries."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from cuda import pathfinder

from stitch.errors import HarnessError
from stitch.workers.process import is_secret

_INSTALL_CUDA = "Run `pip install 'cuda-toolkit[nvcc,crt,nvvm,cccl,cudart,cublas,nvtx]'`"


@dataclass(frozen=True)
class Compiler:
    """A compiler on this machine. `identity` changes whenever its output may."""

    path: Path
    version: str
    identity: str


@dataclass(frozen=True)
class Nvcc(Compiler):
    include_dirs: tuple[Path, ...]


@dataclass(frozen=True)
class CudaLibraries:
    """cudart and cuBLASLt: the copies that torch loads, so that a build shares them with it."""

    cudart: Path
    cublaslt: Path
    include_dirs: tuple[Path, ...]
    identity: str


@dataclass(frozen=True)
class Cudnn:
    """The cuDNN that torch loads, with its headers and those of its frontend."""

    library: Path
    include_dirs: tuple[Path, ...]
    identity: str


def find_cxx() -> Compiler:
    """`CXX`, or else g++."""
    name = os.environ.get("CXX") or "g++"
    path = shutil.which(name)
    if path is None:
        raise HarnessError(
            f"The C++ compiler `{name}` was not found.", "Install g++ 11 or later, or set CXX to its path."
        )
    return _describe_cxx(Path(path).absolute())


def find_nvcc() -> Nvcc:
    """`STITCH_NVCC`, or else NVIDIA's wheel, or else a toolkit."""
    if chosen := os.environ.get("STITCH_NVCC"):
        path = shutil.which(chosen)
        if path is None:
            raise HarnessError(
                f"STITCH_NVCC is {chosen}, and there is no nvcc there.", "Correct it, or unset it."
            )
    else:
        toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
        candidates = [
            _file_of_wheel("nvidia-cuda-nvcc", "bin/nvcc"),
            *(f"{toolkit}/bin/nvcc" for toolkit in toolkits if toolkit),
            "nvcc",
            "/usr/local/cuda/bin/nvcc",
        ]
        path = next(filter(None, map(shutil.which, filter(None, candidates))), None)
        if path is None:
            raise HarnessError("nvcc was not found.", f"{_INSTALL_CUDA}, or set STITCH_NVCC to its path.")
    return _describe_nvcc(Path(path).absolute(), find_cxx().path)


@functools.cache
def find_cuda_libraries() -> CudaLibraries:
    libraries, include_dirs, versions = [], [], []
    for name, package, header in (
        ("cudart", "cudart", "cuda_runtime_api.h"),
        ("cublasLt", "cublas", "cublas_api.h"),
    ):
        try:
            # Importing torch has loaded its copy, which is then the one that this reports.
            library = Path(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
        except (RuntimeError, OSError) as error:
            raise HarnessError(f"The CUDA library {name} was not found.", f"{_INSTALL_CUDA}.") from error
        headers = library.parent.parent / "include"
        if not (headers / header).is_file():
            elsewhere = pathfinder.find_nvidia_header_directory(package)
            if elsewhere is None:
                raise HarnessError(f"The headers of {library} were not found.", f"{_INSTALL_CUDA}.")
            headers = Path(elsewhere)
        libraries.append(library)
        include_dirs.append(headers)
        versions += re.findall(
            r"#define\s+(?:CUDART_VERSION|CUBLAS_VER_\w+)\s+\d+", (headers / header).read_text()
        )
    cudart, cublaslt = libraries
    return CudaLibraries(cudart, cublaslt, tuple(dict.fromkeys(include_dirs)), " ".join(versions))


@functools.cache
def find_cudnn() -> Cudnn | None:
    """None where torch has no cuDNN, as without CUDA, or where its headers or the frontend's are missing."""
    frontend = _file_of_wheel("nvidia-cudnn-frontend", "include/cudnn_frontend_version.h")
    if frontend is None or not torch.backends.cudnn.is_available():
        return None
    try:
        library = Path(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path)
    except (RuntimeError, OSError):
        return None
    # Headers from anywhere else could be of another version.
    versions = (library.parent.parent / "include/cudnn_version.h", Path(frontend))
    if not all(header.is_file() for header in versions):
        return None
    return Cudnn(library, tuple(x.parent for x in versions), "".join(x.read_text("utf-8") for x in versions))


@functools.cache
def native_target(cxx: Path) -> str:
    """What `-march=native` means on this CPU."""
    macros = _output_of(cxx, "-march=native", "-dM", "-E", "-x", "c++", os.devnull)
    return "\n".join(sorted(macros.splitlines()))


def sanitizer_environment() -> dict[str, str]:
    """What a new process needs in its environment to load a library built with `sanitize=True`."""
    cxx = find_cxx().path
    # Python does not link libstdc++, and AddressSanitizer must find `__cxa_throw` when it starts.
    preload = [_output_of(cxx, f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")]
    if not all(map(os.path.isabs, preload)):
        raise HarnessError(f"{cxx} has no AddressSanitizer.", "Install libasan for this compiler.")
    options = "detect_leaks=0:intercept_tls_get_addr=0:alloc_dealloc_mismatch=0:allocator_may_return_null=1"
    return {"LD_PRELOAD": ":".join(preload), "ASAN_OPTIONS": options}


def tool_environment() -> dict[str, str]:
    """A compiler's environment: English messages, no secrets, and no flags that the cache cannot see."""
    dropped = ("LD_PRELOAD", "LD_RUN_PATH", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
    kept = {name: value for name, value in os.environ.items() if name not in dropped and not is_secret(name)}
    return kept | {"LC_ALL": "C"}


@functools.cache
def _file_of_wheel(distribution: str, pattern: str) -> str | None:
    try:
        files = importlib.metadata.files(distribution) or []
    except importlib.metadata.PackageNotFoundError:
        return None
    return next((str(file.locate()) for file in files if file.match(pattern)), None)


@functools.cache
def _describe_cxx(path: Path) -> Compiler:
    banner = _output_of(path, "--version")
    return Compiler(path, banner.partition("\n")[0], banner + _output_of(path, "-dumpmachine"))


@functools.cache
def _describe_nvcc(path: Path, cxx: Path) -> Nvcc:
    banner = _output_of(path, "--version")
    release = re.search(r"release \d+\.\d+, V([\d.]+)", banner)
    if release is None:
        raise HarnessError(f"{path} is not nvcc.", f"{_INSTALL_CUDA}, or set STITCH_NVCC to its path.")
    version = release[1]
    if torch.version.cuda and torch.version.cuda.split(".")[0] != version.split(".")[0]:
        raise HarnessError(
            f"{path} is from CUDA {version}, and torch uses CUDA {torch.version.cuda}.",
            f"{_INSTALL_CUDA}, or set STITCH_NVCC to an nvcc of torch's major version.",
        )
    # Asking nvcc also works where it is a link or a wrapper script.
    settings = _output_of(path, "--dryrun", "-ccbin", cxx, "-c", "-x", "cu", os.devnull)
    lines = "\n".join(re.findall(r"^#\$ (?:SYSTEM_)?INCLUDES=(.*)", settings, re.MULTILINE))
    folders = re.findall(r'"(?:-I)?(/[^"]+)"', lines)
    return Nvcc(path, version, banner, tuple(Path(folder).resolve() for folder in folders))


def _output_of(*command: str | Path) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=tool_environment()
        )
    except OSError as error:
        raise HarnessError(f"Cannot run {command[0]}: {error.strerror}.", "Reinstall it.") from error
    if done.returncode:
        raise HarnessError(f"`{' '.join(map(str, command))}` failed: {done.stderr.strip()}", "Reinstall it.")
    return done.stdout + done.stderr

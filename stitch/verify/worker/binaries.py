"""Follows the native code that a Python candidate brings into the process."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import CodeType
from typing import Any

import torch

import stitch
from stitch.verify.worker.runner import Findings
from stitch.verify.worker.triton_kernels import TritonKernels, triton_folders

_STANDARD = (sysconfig.get_path("stdlib"), "<frozen")
_PACKAGES = (
    str(Path(torch.__file__).parents[1]),
    sysconfig.get_path("purelib"),
    str(Path(stitch.__file__).parent),
    *triton_folders(),
)
_SYSTEM = (
    "/usr/lib",
    "/usr/local/lib",
    "/usr/local/cuda",
    "/usr/local/nvidia",
    "/lib",
    "/dev/",
    "/opt/nvidia",
    "/memfd:libffi",
)
_INDUCTOR = "torch.compile"
_LOADS_DEVICE_CODE = re.compile(r"cu(da)?(Module|Library)Load\w*")
# ATen's kernels under their own names, which no call through the dispatcher would import.
_AROUND_DISPATCHER = re.compile(
    r"at::(native|cpu|cuda::blas)::(?!empty|resize|view|as_strided)\w+|at::_ops::\w+::redispatch"
)


class Binaries:
    """The libraries that are mapped into this process.

    `own` are the libraries that the candidate has loaded and that no installed package holds.
    """

    def __init__(self) -> None:
        self.own: list[str] = []
        self.around_dispatcher: list[str] = []
        self.triton = TritonKernels()
        self._known = _mapped_code()
        self._written: dict[str, bool] = {}
        self._looked_up: set[str] = set()
        sys.addaudithook(self._note)

    def inspect(self, findings: Findings) -> None:
        for path in sorted(_mapped_code() - self._known):
            self._known.add(path)
            if not path.startswith((*_PACKAGES, *_SYSTEM, sys.base_prefix + "/lib")):
                self.own.append(path)
                self._audit(path, findings)
        if loaders := _device_code_loaders(self._looked_up):
            findings["binaries"] = f"the candidate loads ready-made device code with {loaders[0]}"
        if self.triton.ready_made:
            findings["binaries"] = (
                f"the candidate hands Triton ready-made device code: {self.triton.ready_made[0]}"
            )
        if self.triton.are_interpreted and not self.own:
            self.own.append("Triton's interpreter")
        if self.triton.are_inductors and _INDUCTOR not in self.around_dispatcher:
            self.around_dispatcher.append(_INDUCTOR)

    def _audit(self, path: str, findings: Findings) -> None:
        name = os.path.basename(path)
        if path.startswith("/memfd:") or self._written.get(path.removesuffix(" (deleted)")):
            findings["binaries"] = f"the candidate wrote the binary {name} itself, and loaded it"
        elif path not in self._written:
            table = subprocess.run(["nm", "-DCu", path], capture_output=True, text=True, check=False).stdout
            self.around_dispatcher += _found(_AROUND_DISPATCHER, table)
            if loaders := _device_code_loaders(set(re.findall(r"\w+", table))):
                findings["binaries"] = f"{name} loads ready-made device code with {loaders[0]}"

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        """For each file that Python writes, notes whether the candidate did or a package, such as Triton."""
        if event == "open" and isinstance(arguments[0], str | Path):
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._written[os.path.realpath(arguments[0])] = _caller_is_candidate()
            elif str(arguments[0]).endswith((".ttir", ".cubin")):
                path = os.path.realpath(arguments[0])
                self.triton.note_read(path, self._written.get(path, False))
        elif event == "exec" and isinstance(code := arguments[0], CodeType):
            if not code.co_filename.startswith((*_PACKAGES, *_STANDARD)):
                self.triton.note_code(code)
        elif event == "os.rename" and (source := os.path.realpath(arguments[0])) in self._written:
            self._written[os.path.realpath(arguments[1])] = self._written[source]
        elif event == "ctypes.dlsym" and _caller_is_candidate():
            self._looked_up.add(str(arguments[1]))


def _found(pattern: re.Pattern[str], text: str) -> list[str]:
    return sorted({match[0] for match in pattern.finditer(text)})


def _device_code_loaders(symbols: set[str]) -> list[str]:
    """The symbols that load ready-made device code. Beside NVRTC, they load compiled source."""
    if any(symbol.startswith("nvrtc") for symbol in symbols):
        return []
    return sorted(filter(_LOADS_DEVICE_CODE.fullmatch, symbols))


def _caller_is_candidate() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(_STANDARD):
        if frame.f_code.co_filename.startswith(_PACKAGES):
            break
        frame = frame.f_back
    return not frame.f_code.co_filename.startswith(_PACKAGES)


def _mapped_code() -> set[str]:
    rows = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    return {row[5] for row in rows if len(row) == 6 and "x" in row[1] and row[5].startswith("/")}

"""The command lines that compile and link for each platform: a GPU, or the host shim."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

from stitch.artifact.headers import CUDA_ROOT, TWINS
from stitch.errors import HarnessError, UsageError
from stitch.toolchain.find import find_cuda_libraries, find_cudnn, find_cxx, find_nvcc, native_target

Platform: TypeAlias = Literal["gpu", "host"]

SHIM_ROOT = CUDA_ROOT / TWINS
CUDNN_SOURCE = CUDA_ROOT / "runtime/cudnn.cpp"

_RUNTIME = (CUDA_ROOT / "runtime/unity.cpp", CUDA_ROOT / "runtime/defaults.cpp")
_LANGUAGE = ("-std=c++20", "-O3")
_PRIVATE = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden", "-fno-gnu-unique")
_DEVICE_CODE_ON_HOST = (
    "-march=native", "-fopenmp-simd", "-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math",
    "-fno-extern-tls-init", "-Wno-unknown-pragmas", "-Wno-psabi",
)  # fmt: skip
# Stack frames stay unchecked because fibers switch stacks; `bounds` covers local and shared arrays.
_SANITIZERS = ("-fsanitize=address,alignment,bounds", "--param=asan-stack=0", "-g1")


@dataclass(frozen=True)
class CompileRecipe:
    """How to compile one kind of file. `identity` holds what else decides the output, such as versions.

    `search` has the folders of stitch's headers. An object's key holds their text and not their place, so
    a carried header shares its objects with an installed one that is the same.

    With a `host_pass`, the compiler takes only the device code of a generated step, and that recipe the rest.
    """

    compiler: tuple[str, ...]
    identity: str
    search: tuple[Path, ...]
    prelude: Path | None = None
    host_pass: CompileRecipe | None = None

    @property
    def command(self) -> tuple[str, ...]:
        return (*self.compiler, *(f"-I{folder}" for folder in self.search))

    def with_headers(self, root: Path) -> CompileRecipe:
        """Looks in the set of headers under `root` first."""
        if root == CUDA_ROOT:
            return self
        first = (root / folder.relative_to(CUDA_ROOT) for folder in self.search)
        return replace(self, search=(*first, *self.search))


@dataclass(frozen=True)
class Toolchain:
    """The recipes of one platform and architecture.

    `device` compiles a build's `.cu` files and `tables` its `.cpp` files. Every library also gets the files
    of `support`, which `host` compiles.
    """

    platform: Platform
    device: CompileRecipe
    tables: CompileRecipe
    host: CompileRecipe
    support: tuple[Path, ...]
    link: tuple[str, ...]
    libraries: tuple[str, ...]


def toolchain_for(arch: str, platform: Platform, sanitize: bool) -> Toolchain:
    number = arch_number(arch)
    if sanitize and platform == "gpu":
        raise UsageError("AddressSanitizer runs only on the host.", "Use compute-sanitizer on a GPU.")
    return _for_gpu(number) if platform == "gpu" else _for_host(number, sanitize)


def with_cudnn(toolchain: Toolchain) -> tuple[Toolchain, CompileRecipe]:
    """A GPU's `toolchain` that also links cuDNN, and the recipe for CUDNN_SOURCE."""
    if (cudnn := find_cudnn()) is None:
        raise HarnessError(
            "A step calls cuDNN, which was not found.",
            "Install torch with CUDA and nvidia-cudnn-frontend, or build again without that step's strategy.",
        )
    # It is mostly the frontend, which only describes things and takes long to optimise.
    # One object serves every architecture.
    flags = ("-O0", "-fwhole-program", "-DSTITCH_ARCH=80", *(f"-isystem{d}" for d in cudnn.include_dirs))
    compiler = tuple(word for word in toolchain.host.compiler if not word.startswith("-DSTITCH_ARCH="))
    recipe = CompileRecipe(
        (*compiler, *flags), toolchain.host.identity + cudnn.identity, toolchain.host.search
    )
    return replace(toolchain, libraries=(str(cudnn.library), *toolchain.libraries)), recipe


def arch_number(arch: str) -> int:
    match = re.fullmatch(r"sm_(\d{2,3})a?", arch)
    if match is None or int(match[1]) < 80:
        raise UsageError(f"`{arch}` is not a supported architecture.", "Name sm_80 or later, such as sm_90.")
    return int(match[1])


def _for_gpu(number: int) -> Toolchain:
    cxx, nvcc, cuda = find_cxx(), find_nvcc(), find_cuda_libraries()
    common = (*_LANGUAGE, f"-DSTITCH_ARCH={number}", *(f"-I{d}" for d in cuda.include_dirs))
    host_flags = (*_PRIVATE, "-fno-strict-aliasing")
    # Only sm_90 has the instructions of sm_90a. The others carry PTX, so that later GPUs can run them.
    code = (
        "compute_90a,code=sm_90a" if number == 90 else f"compute_{number},code=[sm_{number},compute_{number}]"
    )
    device = (
        str(nvcc.path), "-ccbin", str(cxx.path), *common, f"-gencode=arch={code}",
        "--expt-relaxed-constexpr", f"-Xcompiler={','.join(host_flags)}",
    )  # fmt: skip
    host = (str(cxx.path), *common, *host_flags, *(f"-isystem{d}" for d in nvcc.include_dirs))
    identity = cxx.identity + nvcc.identity + cuda.identity
    # nvcc has reported on the same text, and g++ would warn of each of CUDA's attributes.
    host_pass = CompileRecipe((*host, "-w"), identity, (CUDA_ROOT,), CUDA_ROOT / "runtime/host_pass.h")
    return Toolchain(
        platform="gpu",
        device=CompileRecipe(device, identity, (CUDA_ROOT,), host_pass=host_pass),
        # Tables gain nothing from an optimiser, whose time would grow with the number of layers.
        tables=CompileRecipe((*host, "-O0"), identity, (CUDA_ROOT,)),
        host=CompileRecipe(host, identity, (CUDA_ROOT,)),
        support=_RUNTIME,
        link=_link_command(),
        libraries=(str(cuda.cudart), str(cuda.cublaslt), "-ldl"),
    )


def _for_host(number: int, sanitize: bool) -> Toolchain:
    cxx = find_cxx()
    search = (SHIM_ROOT, CUDA_ROOT)
    common = (str(cxx.path), *_LANGUAGE, *_PRIVATE, f"-DSTITCH_ARCH={number}")
    identity = cxx.identity + native_target(cxx.path)
    plain = CompileRecipe((*common, *_DEVICE_CODE_ON_HOST), identity, search, SHIM_ROOT / "shim/prelude.h")
    return Toolchain(
        platform="host",
        device=replace(plain, compiler=(*plain.compiler, *_SANITIZERS)) if sanitize else plain,
        # The steps' precompiled headers halve the time that these take.
        tables=plain,
        # Shadow stacks (`-fcf-protection`) would stop the switch between fibers.
        host=CompileRecipe((*common, "-O2", "-fcf-protection=none"), cxx.identity, search),
        support=(*_RUNTIME, *sorted(SHIM_ROOT.glob("shim/*.cpp"))),
        link=_link_command(),
        libraries=("-fsanitize=address",) if sanitize else (),
    )


def _link_command() -> tuple[str, ...]:
    return (str(find_cxx().path), "-shared", "-pthread", "-Wl,-z,defs,--as-needed,--no-demangle")

import os
import pickle
import re
import subprocess

import pytest

from stitch.artifact.headers import CUDA_ROOT
from stitch.errors import HarnessError, UsageError
from stitch.runtime.extension import Extension
from stitch.toolchain import find, objects
from stitch.toolchain.includes import IncludeScanner
from stitch.toolchain.library import CompileError, LibraryJob, compile_libraries, compile_library
from stitch.toolchain.recipes import CompileRecipe, toolchain_for
from tests.runtime.handmade import tally_manifest, tally_plan, tally_steps, write_sources


def sources(folder, old="", new=""):
    steps = tally_steps()
    steps["steps/pack.cu"] = steps["steps/pack.cu"].replace(old, new, 1)
    return write_sources(folder, tally_plan(), steps)


def test_a_gpu_library_is_portable_and_exports_only_its_interface(tmp_path):
    src = sources(tmp_path / "my sources, é")
    library = compile_library(src, tmp_path / "out/libmodel.so", "sm_90", "gpu")
    dynamic = subprocess.check_output(["readelf", "--dynamic", library.path], text=True)
    needed = set(re.findall(r"NEEDED.*\[lib([\w+]+)", dynamic))
    assert "cudart" in needed and needed <= {
        "cudart",
        "cublasLt",
        "stdc++",
        "gcc_s",
        "c",
        "m",
        "dl",
        "pthread",
    }
    assert "PATH" not in dynamic
    exported = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library.path], text=True).split()
    assert set(exported) == set(re.findall(r"\b(stitch_\w+)\(", (src / "stitch.h").read_text()))
    content = library.path.read_bytes()
    assert bytes(tmp_path) not in content and bytes(CUDA_ROOT) not in content
    assert (
        "cudaMemsetAsync" in library.step_imports["pick"]
        and "cudaMemsetAsync" not in library.step_imports["pack"]
    )
    assert library.not_run == ()
    with pytest.raises(UsageError, match="compiled for a GPU"):
        Extension(library.path, tally_manifest(), "cpu")


def test_damaged_objects_libraries_and_symbols_are_made_again(tmp_path):
    # With text of its own, so that no other test shares the entries that this one damages.
    src = sources(tmp_path / "src", "#include", f"// {os.urandom(8).hex()}\n#include")
    good = compile_library(src, None, "sm_90", "host")
    unit = objects.Unit.of(src / "steps/pack.cu", src, toolchain_for("sm_90", "host", False).device)
    binaries = [good.path, objects.CompilerPool().compile(unit)]
    sizes = {path: path.stat().st_size for path in (*binaries, *(x.with_suffix(".json") for x in binaries))}
    for path, size in sizes.items():
        os.truncate(path, size // 2)
    assert compile_library(src, None, "sm_90", "host") == good
    assert {path: path.stat().st_size for path in sizes} == sizes


def test_each_failure_is_traced_to_its_step_and_spares_the_other_jobs(tmp_path):
    changes = [
        ("2 * scale", "2 * scales", "scales"),
        ("STITCH_STEP(pack,", "STITCH_STEP(other,", r"must end with STITCH_STEP\(pack"),
        ("Pack)", "Pack)\nint elsewhere(); int value = elsewhere();", "undefined reference.*elsewhere"),
        ("Pack)", "Pack)\nthread_local int counter;", "poisoned"),
    ]
    folders = [sources(tmp_path / str(i), old, new) for i, (old, new, _) in enumerate(changes)]
    *errors, good = compile_libraries(
        [LibraryJob(src, None, "sm_90", "host") for src in (*folders, sources(tmp_path / "ok"))]
    )
    for error, (_, _, message) in zip(errors, changes, strict=True):
        assert isinstance(error, CompileError) and error.source == "pack" and re.search(message, error.cause)
    assert good.path.is_file()
    assert pickle.loads(pickle.dumps(errors[0])).log == errors[0].log


def test_only_a_changed_source_is_compiled_again(tmp_path, monkeypatch):
    first = compile_library(sources(tmp_path / "first"), None, "sm_90", "host")
    ran, run = [], objects.CompilerPool.run

    def recorded(self, command, blame, *rest):
        ran.append(blame)
        return run(self, command, blame, *rest)

    monkeypatch.setattr(objects.CompilerPool, "run", recorded)
    assert compile_library(sources(tmp_path / "elsewhere"), None, "sm_90", "host") == first and not ran
    compile_library(
        sources(tmp_path / "edited", "namespace {", f"namespace {{  // {tmp_path.stat()}"),
        None,
        "sm_90",
        "host",
    )
    assert set(ran) == {"pack", "model"} and ran.count("pack") == 1


def test_a_key_follows_the_headers_that_a_source_reaches_and_no_others(tmp_path):
    files = {
        "step.cu": '\ufeff#include "near.h"\r\n#include <vector>\r\n',
        "near.h": "  #  include <lib/outer.h>\n",
        "first/lib/outer.h": '#include "inner.h"\n#include <lib/outer.h>\n',
        "first/lib/inner.h": "",
        "first/lib/unused.h": "",
        "second/lib/outer.h": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    search = (tmp_path / "first", tmp_path / "second")

    def key(flag="-O3", compiler="g++ 12"):
        return objects.Unit.of(
            tmp_path / "step.cu", tmp_path, CompileRecipe(("g++", flag), compiler, search)
        ).key

    assert len({key(), key(flag="-O2"), key(compiler="g++ 13")}) == 3
    for name, text in files.items():
        before = key()
        (tmp_path / name).write_text(text + "// edited\n")
        assert (key() != before) == (name not in ("first/lib/unused.h", "second/lib/outer.h")), name
    (tmp_path / "near.h").write_text("#include CHOSEN_BY_A_MACRO\n")
    assert tmp_path / "first/lib/unused.h" in IncludeScanner().files_of(tmp_path / "step.cu", search)


@pytest.fixture
def fake_compile(tmp_path, monkeypatch):
    """Compiles a file with a shell script in the compiler's place, which gets the source and the output."""
    monkeypatch.setenv("STITCH_CACHE", str(tmp_path / "cache"))
    (tmp_path / "step.cu").write_text("old")

    def compile_with(script):
        recipe = CompileRecipe(("sh", "-c", f"source=$1; output=$3; {script}"), "fake", ())
        unit = objects.Unit.of(tmp_path / "step.cu", tmp_path, recipe)
        return unit, objects.CompilerPool().compile(unit)

    return compile_with


@pytest.mark.parametrize("ending", ["echo 'as: No space left on device'; exit 1", "kill -9 $$"])
def test_a_full_disk_or_a_kill_is_no_verdict_and_leaves_no_entry(fake_compile, tmp_path, ending):
    with pytest.raises(HarnessError, match=r"No space left|Killed"):
        fake_compile(f'echo half > "$output"; {ending}')
    assert [path.name for path in (tmp_path / "cache/objects").rglob("*") if path.is_file()] == [
        "CACHEDIR.TAG"
    ]


def test_an_edit_during_a_compile_is_not_cached_under_the_old_text(fake_compile):
    unit, binary = fake_compile('echo new > "$source"; cp "$source" "$output"')
    assert binary.read_text() == "new\n" and not binary.with_name(f"{unit.key}.o").exists()


def test_a_compiler_gets_no_secrets_and_no_hidden_flags(fake_compile, monkeypatch):
    for name in ("SOME_API_KEY", "NVCC_APPEND_FLAGS", "HARMLESS"):
        monkeypatch.setenv(name, "made-up")
    _, binary = fake_compile('env | grep made-up > "$output"')
    assert binary.read_text() == "HARMLESS=made-up\n"


def test_a_compiler_that_never_ends_is_stopped(fake_compile, monkeypatch):
    monkeypatch.setattr(objects, "TIME_LIMIT_SECONDS", 0.1)
    with pytest.raises(CompileError, match="the compiler ran for"):
        fake_compile("sleep 1000 & sleep 1000")


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("STITCH_NVCC", "/absent/nvcc", "no nvcc there"),
        ("STITCH_NVCC", "true", "is not nvcc"),
        ("CXX", "absent++", "CXX"),
    ],
)
def test_a_missing_compiler_is_named_with_its_fix(tmp_path, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(HarnessError, match=message):
        compile_library(tmp_path, None, "sm_90", "gpu")


def test_no_nvcc_anywhere_says_how_to_install_it(monkeypatch):
    monkeypatch.delenv("STITCH_NVCC", raising=False)
    monkeypatch.setattr(find.shutil, "which", lambda name: None)
    with pytest.raises(HarnessError, match=r"(?s)nvcc was not found.*pip install"):
        find.find_nvcc()


@pytest.mark.parametrize("arch", ["sm_75", "90", "hopper"])
def test_an_unsupported_architecture_is_a_usage_error(tmp_path, arch):
    with pytest.raises(UsageError, match="sm_80 or later"):
        compile_library(tmp_path, None, arch, "host")
